"""`edge-uq infer`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from edge_uq import homes
from edge_uq.cli import console, formats, options
from edge_uq.engines import BackendName
from edge_uq.errors import EdgeUQError, UsageError
from edge_uq.folders import image_files
from edge_uq.isic import Submission
from edge_uq.predictor import Predictor
from edge_uq.records import Word


class Format(Word):
    TABLE = "table"
    JSONL = "jsonl"
    CSV = "csv"
    ISIC = "isic"


def infer(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, or folders of them.")],
    model: options.Model = None,
    samples: options.Samples = None,
    budget: Annotated[
        float | None, typer.Option("--budget-ms", metavar="MS", help="Take the T that fits this time for each image.")
    ] = None,
    method: options.RunMethod = None,
    seed: options.Seed = 0,
    backend: options.Backend = BackendName.AUTO,
    threads: Annotated[int | None, typer.Option(metavar="N", help="Default: the cores, up to 8.")] = None,
    layout: Annotated[Format, typer.Option("--format", case_sensitive=False, help="Of the output.")] = Format.TABLE,
    isic_year: Annotated[
        int | None, typer.Option(min=2018, max=2019, help="For --format isic. Default: by the model's classes.")
    ] = None,
) -> None:
    """Classify images, and say for each whether the answer can be accepted.

    Example: edge-uq infer examples/images --T 100
    """
    if budget is not None and samples is not None:
        raise UsageError("--budget-ms chooses T; give one of the two")
    files = [str(file) for file in image_files(paths)]
    # A folder's images keep the cores busy without the warm-up's second session, and one image would not repay it.
    predictor = Predictor(model or homes.default_bundle(), backend, threads, warm_up=budget is not None)
    if budget is not None:
        samples = predictor.samples_within(budget, method)
    settings = predictor.settings(samples, method, seed)
    chosen, count = settings.method, None if settings.rule else settings.samples
    if budget is None and samples not in (None, count):
        console.log.warning("method %s takes one pass, whatever --T says", chosen)
    how_many = f"T={count}" if count else f"adaptive T up to {settings.samples}"
    console.log.info("model %s, method %s, %s, back end %s", predictor.name, chosen, how_many, predictor.backend)
    writer: formats.Writer
    if layout is Format.ISIC:
        writer = formats.Isic(
            Submission(predictor.classes, predictor.judge.ood_limits(chosen, count), isic_year), files
        )
    elif layout is Format.TABLE:
        writer = formats.Table(files, predictor.classes)
    else:
        writer = formats.Csv(predictor.classes) if layout is Format.CSV else formats.JsonLines()

    _write(writer.header())
    failures = 0
    statuses = set()
    # On a terminal the rows themselves show the progress.
    shown = files if sys.stdout.isatty() or not sys.stderr.isatty() else console.track(files, "Classifying")
    for file, answer in zip(
        shown, predictor.predict_many(files, samples, method, seed, return_errors=True), strict=True
    ):
        if isinstance(answer, EdgeUQError):
            failures += 1
            _write(writer.failure(file, str(answer)))
        else:
            statuses.add(answer.calibration)
            _write(writer.row(answer))
    if layout is Format.TABLE and statuses:
        console.log.info("calibration: %s", ", ".join(statuses))
    if failures:
        console.log.error("%d of %d images have no answer", failures, len(files))
        raise typer.Exit(1)


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()
