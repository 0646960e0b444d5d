"""A set of input images, and the batches that are drawn from it."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from edge_uq.arrays import Floats, Integers, PixelBatch, Pixels
from edge_uq.data.datasets import Example
from edge_uq.imaging import artefacts
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.imaging.loading import load_input_image
from edge_uq.imaging.spoiling import partly_spoilt
from edge_uq.progress import ProgressCallback
from edge_uq.training.recipes import Recipe
from edge_uq.views import DIMENSIONS, Views, make_views, render

_OTHER_CAMERAS = {artefacts.darker_skin: 0.25, artefacts.other_processing: 0.3, artefacts.resaved: 0.1}
_SPOILT_SHARE = 0.28


@dataclass(frozen=True)
class ImageSet:
    pixels: PixelBatch
    labels: Integers

    @classmethod
    def load(
        cls, examples: Sequence[Example], labels: Integers, spec: InputSpec, track: ProgressCallback
    ) -> "ImageSet":
        # Backed by a nameless file, so that a large set need not fit in memory and a kill leaves nothing behind.
        with tempfile.TemporaryFile() as file:
            for example in track(examples, "Resizing images"):
                file.write(load_input_image(example.path, spec).pixels.tobytes())
            file.flush()
            return cls(np.memmap(file, np.uint8, "r", shape=(len(examples), *spec.shape)), labels)

    def __len__(self) -> int:
        return len(self.labels)

    def draw(self, chosen: Integers, views: Views) -> torch.Tensor:
        """Return (N, height, width, 3): each chosen image's own view, or the same view of all if there is only one."""
        return _rendered([np.asarray(self.pixels[image]) for image in chosen], views)

    def augmented(self, chosen: Integers, recipe: Recipe, rng: np.random.Generator) -> tuple[torch.Tensor, Floats]:
        """Return a random training view of each chosen image, and (N,): how spoilt it is, from 0 to 1."""
        views = make_views(recipe.training_views or recipe.views, rng.random((len(chosen), DIMENSIONS)))
        harmless = (_OTHER_CAMERAS if recipe.robust else {}) | (artefacts.HARMLESS if recipe.artefacts else {})
        images = [artefacts.with_artefacts(np.asarray(self.pixels[image]), harmless, rng) for image in chosen]
        spoilt = np.zeros(len(chosen), np.float32)
        if recipe.robust:
            for row in np.flatnonzero(rng.random(len(chosen)) < _SPOILT_SHARE):
                images[row], spoilt[row] = partly_spoilt(images[row], rng)
        return _rendered(images, views), spoilt


def _rendered(images: Sequence[Pixels], views: Views) -> torch.Tensor:
    drawn = [render(image, views[np.array([row % len(views)])]) for row, image in enumerate(images)]
    return torch.from_numpy(np.concatenate(drawn))


def epoch_batches(
    labels: Integers, batch_size: int, class_power: float | None, rng: np.random.Generator
) -> list[Integers]:
    """Return as many draws as there are images, in batches of nearly equal size.

    A class is drawn in proportion to its size to the `class_power`. Without one, every image is drawn once.
    """
    if class_power is None:
        order = np.arange(len(labels))
    else:
        present = rng.permutation(np.unique(labels))
        weights = np.bincount(labels)[present] ** float(class_power)
        draws = np.ceil(len(labels) * weights / weights.sum()).astype(int)
        # Cycling through a shuffled class shows its images equally often, which drawing with replacement does not.
        order = np.concatenate(
            [np.resize(rng.permutation(np.flatnonzero(labels == c)), n) for c, n in zip(present, draws, strict=True)]
        )
    return np.array_split(rng.permutation(order)[: len(labels)], max(1, len(labels) // batch_size))
