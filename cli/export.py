"""`edge-uq export`"""

from pathlib import Path
from typing import Annotated

import typer

from edge_uq import homes
from edge_uq.cli import console, options
from edge_uq.cli.inspect import summary
from edge_uq.engines import BackendName, Engine
from edge_uq.manifest import Precision
from edge_uq.methods import DEFAULT_T, Method
from edge_uq.thresholds import DEFAULT_MAX_ERROR


def export(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="Several make an ensemble. Default: your one run under ./models, or the shipped one.",
        ),
    ] = None,
    method: Annotated[Method, typer.Option(case_sensitive=False, help="both also serves the others.")] = Method.BOTH,
    out: Annotated[Path | None, typer.Option(metavar="BUNDLE", help="Default: models/RUN-METHOD.")] = None,
    engine: Annotated[Engine, typer.Option(case_sensitive=False, help="tensorrt needs the GPU here.")] = Engine.ONNX,
    precision: Annotated[
        Precision, typer.Option(case_sensitive=False, help="Lower ones must pass a gate.")
    ] = Precision.FP32,
    critical: options.Critical = None,
    max_error: Annotated[float, typer.Option(metavar="RATE", help=options.MAX_ERROR_HELP)] = DEFAULT_MAX_ERROR,
    data: Annotated[Path | None, typer.Option(help="Where the run's images are now, if they have moved.")] = None,
    samples: options.LargestT = DEFAULT_T,
    backend: options.Backend = BackendName.AUTO,
) -> None:
    """Export a run to a calibrated bundle, with its dropout intact.

    Example: edge-uq export --method both
    """
    from edge_uq.export.pipeline import default_out, export_runs
    from edge_uq.training.runs import Run

    opened = [Run.open(folder) for folder in runs or [homes.default_run(method)]]
    out = out or default_out([run.record.name for run in opened], method, precision)
    bundle = export_runs(
        opened,
        out,
        method,
        critical=critical,
        max_error=max_error,
        data=data,
        T=samples,
        precision=precision,
        engine=engine,
        backend=backend,
        track=console.track,
    )
    console.log.info("%s", summary(bundle))
    print(console.printable(str(out)))
