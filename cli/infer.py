"""`edge-uq infer`"""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.cli import options
from edge_uq.cli.output import console, formats
from edge_uq.cli.output.isic import Submission
from edge_uq.cli.output.resume import appending, check_unused, take_up
from edge_uq.errors import EdgeUQError, UsageError
from edge_uq.folders import image_files
from edge_uq.predictor import Predictor, Settings
from edge_uq.runtime.registry import BackendName
from edge_uq.schema import StrEnum


class Format(StrEnum):
    TABLE = "table"
    JSONL = "jsonl"
    CSV = "csv"
    ISIC = "isic"


_LAYOUTS = {".csv": Format.CSV, ".txt": Format.TABLE}


def infer(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH", help="Images, or folders of them.")],
    model: options.Model = None,
    samples: options.Samples = None,
    budget: Annotated[
        float | None, typer.Option("--budget-ms", metavar="MS", help="Take the T that fits this time for each image.")
    ] = None,
    method: options.RunMethod = None,
    seed: options.Seed = 0,
    backend: options.Backend = BackendName.AUTO,
    threads: Annotated[int | None, typer.Option(metavar="N", help="Default: the cores, up to 8.")] = None,
    layout: Annotated[
        Format | None, typer.Option("--format", case_sensitive=False, help="Default: table, or by --out's extension.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the rows here, as they finish.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the images that --out has no row for.")] = False,
    isic_year: Annotated[
        int | None, typer.Option(min=2018, max=2019, help="For --format isic. Default: by the model's classes.")
    ] = None,
) -> None:
    """Classify images, and say for each whether the answer can be accepted.

    Example: edge-uq infer examples/images --T 100
    """
    if budget is not None and samples is not None:
        raise UsageError("--budget-ms chooses T; give one of the two")
    if resume and (not out or budget is not None):
        raise UsageError("--resume needs --out, and the --T of the first run in the place of any --budget-ms")
    if out and not resume:
        check_unused(out)
    files = [str(file) for file in image_files(paths)]
    # A folder's images keep the cores busy without the warm-up's second session, and one image would not repay it.
    predictor = Predictor(model or locations.default_bundle(), backend, threads, warm_up=budget is not None)
    if budget is not None:
        samples = predictor.samples_within(budget, method)
    settings = predictor.settings(samples, method, seed)
    chosen, count = settings.method, None if settings.rule else settings.samples
    if budget is None and samples not in (None, count):
        console.log.warning("method %s takes one pass, whatever --T says", chosen)
    how_many = f"T={count}" if count else f"adaptive T up to {settings.samples}"
    console.log.info("model %s, method %s, %s, back end %s", predictor.name, chosen, how_many, predictor.backend)
    writer = _writer(
        layout or _LAYOUTS.get(out.suffix.lower() if out else ".txt", Format.JSONL),
        predictor,
        settings,
        files,
        isic_year,
    )

    total, failures, statuses = len(files), 0, set()
    if out and resume:
        files, failures = take_up(
            out, writer, files, lambda file: writer.row(predictor.predict(file, samples, method, seed))
        )
        console.log.info("%s: %d of %d images have their rows already", out, total - len(files), total)
    with appending(out, writer.header()) if out else _printing(writer.header()) as write:
        # On a terminal the rows themselves show the progress.
        shown = (
            console.track(files, "Classifying") if out or (sys.stderr.isatty() and not sys.stdout.isatty()) else files
        )
        with closing(predictor.predict_many(files, samples, method, seed, return_errors=True)) as answers:
            for file, answer in zip(shown, answers, strict=True):
                if isinstance(answer, EdgeUQError):
                    failures += 1
                    write(writer.failure(file, str(answer)))
                else:
                    statuses.add(answer.calibration)
                    write(writer.row(answer))
    if isinstance(writer, formats.Table) and statuses:
        console.log.info("calibration: %s", ", ".join(statuses))
    if failures:
        console.log.error("%d of %d images have no answer", failures, total)
        raise typer.Exit(1)


def _writer(
    layout: Format, predictor: Predictor, settings: Settings, files: list[str], isic_year: int | None
) -> formats.Writer:
    if layout is Format.ISIC:
        limits = predictor.decision_rule.ood_thresholds(settings.method, None if settings.rule else settings.samples)
        return formats.Isic(Submission(predictor.classes, limits, isic_year), files)
    if layout is Format.TABLE:
        return formats.Table(files, predictor.classes)
    return formats.Csv(predictor.classes) if layout is Format.CSV else formats.JsonLines()


@contextmanager
def _printing(header: str) -> Iterator[Callable[[str], None]]:
    def write(text: str) -> None:
        print(text, end="", flush=True)

    write(header)
    yield write
