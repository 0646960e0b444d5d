"""`edge-uq benchmark`"""

import json
import sys
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.bundle.store import Bundle
from edge_uq.cli import options
from edge_uq.cli.options import option
from edge_uq.cli.output import console
from edge_uq.errors import BackendError
from edge_uq.folders import image_files
from edge_uq.progress import silent
from edge_uq.runtime.registry import BackendName, installed_backends
from edge_uq.sampling.methods import Method, check_samples
from edge_uq.schema import StrEnum


class Format(StrEnum):
    TABLE = "table"
    JSONL = "jsonl"


def benchmark(
    images: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH", help="Images like yours. Default: a drawn picture.")
    ] = None,
    model: Annotated[list[Path] | None, option("BUNDLE", "Repeat it to compare precisions. Default: as infer.")] = None,
    method: Annotated[
        list[Method] | None, option("NAME", "A method to time; repeat it for several. Default: all.")
    ] = None,
    samples: Annotated[list[int] | None, option("N", "Default: adaptive, 16 and 100.", "--T", "-T")] = None,
    backend: Annotated[
        list[BackendName] | None, option("NAME", "cpu, webgpu, cuda or tensorrt. Default: all here.")
    ] = None,
    threads: options.Threads = None,
    seconds: Annotated[float, option("S", "How long each measurement takes.", min=0, max=3600)] = 1,
    layout: Annotated[Format, option(None, "The format of the output.", "--format")] = Format.TABLE,
) -> None:
    """Measure latency, throughput and peak memory on this machine.

    Example: edge-uq benchmark --method both --T 16
    """
    from edge_uq import benchmark as timing

    for count in samples or []:
        check_samples(count)
    files = image_files(images or [])
    bundles = [Bundle.open(folder) for folder in model or [locations.default_bundle()]]
    for bundle, wanted in product(bundles, method or []):
        bundle.manifest.check_method(wanted)
    # On a terminal the rows themselves show the progress, and a bar would be drawn over them.
    track = silent if layout is Format.JSONL and sys.stdout.isatty() else console.track
    timings: list[timing.Timing] = []
    for bundle in bundles:
        for name in backend or installed_backends():
            cases = timing.cases(bundle, name, method, samples)
            try:
                for case in track(cases, f"Timing {bundle.manifest.name} on {name}"):
                    timings.append(timing.measure_apart(case, files, seconds))
                    if layout is Format.JSONL:
                        print(json.dumps(asdict(timings[-1])), flush=True)
            except BackendError as error:
                if backend:
                    raise
                console.log.warning("%s is left out: %s", name, error)
    if not timings:
        raise BackendError("no back end works here")
    if layout is Format.TABLE:
        header = ("model", "precision", "backend", "method", "T", "p50 ms", "p95 ms", "runs", "images/s", "peak MB")
        rows = [
            (
                *(one.model, one.precision, one.backend, one.method),
                f"adaptive ({one.samples:.1f})" if one.adaptive else f"{one.samples:g}",
                *(f"{one.p50_ms:.1f}", f"{one.p95_ms:.1f}", one.runs, f"{one.images_per_second:.1f}"),
                ("-" if one.peak_mb is None else f"{one.peak_mb:.0f}")
                + (f" + {one.gpu_mb:.0f} GPU" if one.gpu_mb else ""),
            )
            for one in timings
        ]
        print(console.columns([header, *rows]))
