"""What a bundle clears and flags when its pictures are changed, for `--corruptions`."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
from PIL import Image

from edge_uq.calibration.evaluation.bootstrap import Bootstrap, Figures
from edge_uq.calibration.evaluation.clinical import Answers, critical_classes
from edge_uq.calibration.evaluation.corruptions import CORRUPTIONS, shrunk
from edge_uq.data.grouping import GroupedImage
from edge_uq.errors import UsageError
from edge_uq.imaging.loading import load_picture
from edge_uq.names import class_key
from edge_uq.predictor import Predictor
from edge_uq.progress import ProgressCallback, format_names, silent
from edge_uq.sampling.methods import Method
from edge_uq.schema import FrozenModel

UNCHANGED = "none"
MAX_HARMLESS = 300
_TIMES_THE_INPUT = 4


class CorruptionFigures(FrozenModel):
    change: str
    """A name in `CORRUPTIONS`, or `UNCHANGED`."""
    strength: int
    """From 1 to 3, or 0 for the unchanged pictures."""
    metrics: Figures

    @property
    def name(self) -> str:
        return row_name(self.change, self.strength)


def row_name(change: str, strength: int) -> str:
    return f"{change}-{strength}" if strength else change


def steps(changes: Sequence[str] = tuple(CORRUPTIONS)) -> list[tuple[str, int]]:
    """Return each row's change and strength, the unchanged one first."""
    if unknown := [name for name in changes if name not in CORRUPTIONS]:
        raise UsageError(f"no change is called {format_names(unknown)}; choose from {', '.join(CORRUPTIONS)}")
    return [(UNCHANGED, 0), *((change, strength) for change in changes for strength in (1, 2, 3))]


def figure_names(critical: Sequence[str]) -> list[str]:
    """Return the figures of each row. None of them but `flagged` depends on how many harmless images were drawn."""
    if not critical:
        return ["accepted", "accepted_accuracy", "flagged"]
    return ["critical_cleared", "sensitivity", "specificity", "flagged", *(f"cleared.{name}" for name in critical)]


def measure(
    predictor: Predictor,
    images: Sequence[GroupedImage],
    changes: Sequence[str] = tuple(CORRUPTIONS),
    *,
    T: int | None = None,
    method: Method | None = None,
    seed: int = 0,
    track: ProgressCallback = silent,
) -> tuple[CorruptionFigures, ...]:
    """Return the figures of the unchanged pictures, and of each of `changes` at each strength.

    It takes every image of a critical class and a seeded draw of the others. A row is the same whichever other
    changes are asked for.
    """
    rows, critical = steps(changes), critical_classes(predictor)
    images, spec = _chosen(images, critical, seed), predictor.bundle.manifest.input

    def pictures() -> Iterator[Image.Image]:
        for image in track(images, "Scoring changed pictures"):
            frame = shrunk(load_picture(image.example.path), _TIMES_THE_INPUT * max(spec.height, spec.width))
            yield from predictor.sampler.pool.share(partial(_changed, frame, image.example.name, seed), rows)

    with closing(predictor.predict_many(pictures(), T, method, seed)) as results:
        answers = Answers.of(predictor, [image for image in images for _ in rows], results)
    boot, found = Bootstrap([image.group for image in images]), []
    for place, (change, strength) in enumerate(rows):
        row = answers.among(slice(place, None, len(rows)))
        shares = row.shares() | {
            "critical_cleared": (row.cleared, row.critical),
            "flagged": (row.flagged, np.ones_like(row.flagged)),
        }
        figures = {name: boot.share(*shares[name]) for name in figure_names(critical)}
        found.append(CorruptionFigures(change=change, strength=strength, metrics=figures))
    return tuple(found)


def _chosen(images: Sequence[GroupedImage], critical: Sequence[str], seed: int) -> list[GroupedImage]:
    keys = {class_key(name) for name in critical}
    others = [place for place, image in enumerate(images) if class_key(image.example.label) not in keys]
    left_out = set(np.random.default_rng(seed).permutation(others)[MAX_HARMLESS:].tolist())
    return [image for place, image in enumerate(images) if place not in left_out]


def _changed(frame: Image.Image, image_name: str, seed: int, step: tuple[str, int]) -> Image.Image:
    change, strength = step
    if not strength:
        return frame
    rng = np.random.default_rng([seed, zlib.crc32(f"{change}/{image_name}".encode(errors="replace"))])
    # A copy, because saving an image sets attributes on it, and other threads draw on this frame too.
    return CORRUPTIONS[change].draw(frame.copy(), CORRUPTIONS[change].strengths[strength - 1], rng)
