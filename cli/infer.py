"""`edge-uq infer`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from edge_uq import homes
from edge_uq.cli import console, formats, options
from edge_uq.engines import BackendName
from edge_uq.errors import BackendError, ImageError, UsageError
from edge_uq.folders import find_images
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
    method: options.RunMethod = None,
    seed: options.Seed = 0,
    backend: options.Backend = BackendName.AUTO,
    layout: Annotated[Format, typer.Option("--format", case_sensitive=False, help="Of the output.")] = Format.TABLE,
    isic_year: Annotated[
        int | None, typer.Option(min=2018, max=2019, help="For --format isic. Default: by the model's classes.")
    ] = None,
) -> None:
    """Classify images, and say for each whether the answer can be accepted.

    Example: edge-uq infer examples/images --T 100
    """
    files = [str(file) for path in paths for file in _files(path)]
    predictor = Predictor(model or homes.default_bundle(), backend)
    chosen, count = predictor.settings(samples, method, seed)
    if samples not in (None, count):
        console.log.warning("method %s takes one pass, whatever --T says", chosen)
    console.log.info("model %s, method %s, T=%d, back end %s", predictor.name, chosen, count, predictor.backend)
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
    for file in files if sys.stdout.isatty() or not sys.stderr.isatty() else console.track(files, "Classifying"):
        try:
            result = predictor.predict(file, samples, method, seed)
        except (ImageError, BackendError) as error:
            failures += 1
            _write(writer.failure(file, str(error)))
        else:
            statuses.add(result.calibration)
            _write(writer.row(result))
    if layout is Format.TABLE and statuses:
        console.log.info("calibration: %s", ", ".join(statuses))
    if failures:
        console.log.error("%d of %d images have no answer", failures, len(files))
        raise typer.Exit(1)


def _files(path: Path) -> list[Path]:
    files = list(find_images(path)) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{path}: no images in this folder")
    return files


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()
