"""`edge-uq infer`"""

import json
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.cli import options
from edge_uq.cli.output import console, formats
from edge_uq.cli.output.isic import Submission
from edge_uq.cli.output.pictures import Pictures
from edge_uq.cli.output.resume import appending, check_unused, take_up
from edge_uq.errors import BackendError, EdgeUQError, ImageError, UsageError
from edge_uq.folders import image_files
from edge_uq.predictor import Predictor, Settings
from edge_uq.result import Result
from edge_uq.runtime.registry import BackendName
from edge_uq.sampling.methods import Method
from edge_uq.schema import StrEnum
from edge_uq.storage import atomic_file, only_writer


class Format(StrEnum):
    TABLE = "table"
    JSONL = "jsonl"
    CSV = "csv"
    ISIC = "isic"


_LAYOUTS = {".csv": Format.CSV, ".txt": Format.TABLE}


def infer(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH", help="Images, or folders of them.")],
    model: options.Model = None,
    trust: options.Trust = None,
    samples: options.Samples = None,
    budget: Annotated[
        float | None, typer.Option("--budget-ms", metavar="MS", help="Take the T that fits this time for each image.")
    ] = None,
    method: options.RunMethod = None,
    seed: options.Seed = 0,
    backend: options.Backend = BackendName.AUTO,
    threads: options.Threads = None,
    layout: Annotated[
        Format | None, typer.Option("--format", case_sensitive=False, help="Default: table, or by --out's extension.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the rows here, as they finish.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the rows of --out that still hold, and go on.")
    ] = False,
    explain: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a picture here for each image, which explains its answer.")
    ] = None,
    isic_year: Annotated[
        int | None,
        typer.Option(
            metavar="YEAR", min=2018, max=2019, help="The challenge for --format isic. Default: by the model's classes."
        ),
    ] = None,
) -> None:
    """Classify images, and say for each whether the answer can be accepted.

    Example: edge-uq infer examples/images --T 100
    """
    if budget is not None and samples is not None:
        raise UsageError("--budget-ms chooses T; give one of the two")
    if resume and (not out or budget is not None):
        raise UsageError("--resume needs --out, and the --T of the first run in the place of any --budget-ms")
    with only_writer(out) if out else nullcontext():
        if out and not resume:
            check_unused(out)
        files = [str(file) for file in image_files(paths)]
        pictures = Pictures(explain, files, paths) if explain else None
        # A folder keeps the cores busy without the warm-up's second session, and one image would not repay it.
        predictor = Predictor(
            model or locations.default_bundle(), backend, threads, warm_up=budget is not None, trust=trust
        )
        if budget is not None:
            samples = predictor.samples_within(budget, method)
        settings = predictor.settings(samples, method, seed)
        if budget is None and samples not in (None, settings.samples):
            console.log.warning("method %s takes one pass, whatever --T says", settings.method)
        how_many = f"adaptive T up to {settings.samples}" if settings.rule else f"T={settings.samples}"
        console.log.info(
            "model %s, method %s, %s, back end %s", predictor.name, settings.method, how_many, predictor.backend
        )
        layout = layout or _LAYOUTS.get(out.suffix.lower() if out else ".txt", Format.JSONL)
        job = _Job(predictor, settings, _writer(layout, predictor, settings, files, isic_year), pictures)
        failures = job.run(files, out, resume)
    if failures:
        console.log.error(
            "%d of %d images have no answer%s", failures, len(files), " or no explanation" if explain and resume else ""
        )
        raise typer.Exit(1)


@dataclass(frozen=True)
class _Job:
    predictor: Predictor
    settings: Settings
    writer: formats.Writer
    pictures: Pictures | None

    def run(self, files: list[str], out: Path | None, resume: bool) -> int:
        """Write a row for each file that has none, and return how many files have no answer."""
        total, failures, statuses, header = len(files), 0, set(), self.writer.header()
        if out and resume:
            stored = take_up(out, self.writer, files, self._fixed_fields(), self._row)
            console.log.info("%s: %d of %d images have their rows already", out, total - len(stored.left), total)
            files, failures = stored.left, stored.failures + self._explain_stored(stored.answered)
        with appending(out, header) if out else _printing(header) as write, closing(self._answers(files)) as answers:
            # On a terminal the rows themselves show the progress.
            tracked = out.is_file() if out else sys.stderr.isatty() and not sys.stdout.isatty()
            for file, answer in zip(console.track(files, "Classifying") if tracked else files, answers, strict=True):
                if isinstance(answer, EdgeUQError):
                    failures += 1
                else:
                    statuses.add(answer.calibration)
                write(self._line(file, answer))
        if isinstance(self.writer, formats.Table) and statuses:
            console.log.info("calibration: %s", ", ".join(statuses))
        return failures

    @property
    def _sampling(self) -> tuple[int | None, Method, int]:
        return None if self.settings.rule else self.settings.samples, self.settings.method, self.settings.seed

    def _fixed_fields(self) -> dict[str, object]:
        samples, method, seed = self._sampling
        fields = {"bundle_sha256": self.predictor.bundle.sha256, "method": method, "seed": seed}
        return fields | {"backend": self.predictor.backend} | ({"samples": samples} if samples else {})

    def _answer_key(self) -> str:
        """Return all that an image's answer depends on."""
        from importlib import metadata

        return f"{metadata.version('edge-uq')} {json.dumps(self._fixed_fields())}"

    def _explain_stored(self, answered: dict[str, str]) -> int:
        """Draw the pictures that stored rows lack, given their images' hashes. Return how many could not be drawn."""
        if not self.pictures:
            return 0
        key = self._answer_key()
        missing = [file for file, image in answered.items() if not self.pictures.path(file, image, key).exists()]
        errors = [answer for answer in self._answers(missing) if isinstance(answer, EdgeUQError)]
        for error in errors:
            console.log.error("no explanation: %s", error)
        return len(errors)

    def _answers(self, files: list[str]) -> Generator[Result | EdgeUQError, None, None]:
        if not self.pictures:
            yield from self.predictor.predict_many(files, *self._sampling, return_errors=True)
            return
        key = self._answer_key()
        for file in files:
            try:
                explanation = self.predictor.explain(file, *self._sampling)
            except (ImageError, BackendError) as error:
                yield error
            else:
                picture = self.pictures.path(file, str(explanation.result.image_sha256), key)
                with atomic_file(picture) as draft:
                    explanation.picture().save(draft, "PNG", compress_level=1)
                yield explanation.result

    def _row(self, file: str) -> str:
        (answer,) = self.predictor.predict_many([file], *self._sampling, return_errors=True)
        return self._line(file, answer)

    def _line(self, file: str, answer: Result | EdgeUQError) -> str:
        return self.writer.failure(file, str(answer)) if isinstance(answer, EdgeUQError) else self.writer.row(answer)


def _writer(
    layout: Format, predictor: Predictor, settings: Settings, files: list[str], isic_year: int | None
) -> formats.Writer:
    if layout is Format.ISIC:
        limits = predictor.decision_rule.ood_thresholds(settings.method, None if settings.rule else settings.samples)
        return formats.Isic(Submission(predictor.classes, limits, isic_year), predictor.decision_rule, files)
    if layout is Format.TABLE:
        calibration = predictor.decision_rule.calibration
        critical = calibration.policy.critical if calibration else ()
        return formats.Table(files, predictor.classes, {one: predictor.bundle.manifest.title(one) for one in critical})
    return formats.Csv(predictor.classes) if layout is Format.CSV else formats.JsonLines()


@contextmanager
def _printing(header: str) -> Iterator[Callable[[str], None]]:
    def write(text: str) -> None:
        print(text, end="", flush=True)

    write(header)
    yield write
