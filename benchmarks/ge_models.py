"""The models behind `ge.py`: each is trained and sampled once, and kept in the work folder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration.evaluation.bootstrap import Bootstrap
from edge_uq.data.datasets import Example, class_numbers, read_labelled
from edge_uq.data.grouping import group_images
from edge_uq.data.splits import Split, make_split
from edge_uq.export.dropout.masked_network import MaskedNetwork
from edge_uq.progress import silent
from edge_uq.sampling.masks import draw_masks
from edge_uq.storage import atomic_file
from edge_uq.training.batches import ImageSet
from edge_uq.training.pipeline import train, training_labels
from edge_uq.training.recipes import GE
from edge_uq.training.runs import Run
from edge_uq.views import DIMENSIONS, Views, make_views, plain_view

SKIN, BREAST = "skin-benign-malignant", "breast-ultrasound"
CLASSES = ("benign", "malignant")


@dataclass(frozen=True)
class Scale:
    size: int
    epochs: dict[str, int]
    members: dict[float, int]
    """The largest ensemble, by augmentation probability."""
    views: int
    ensemble_views: int
    bfloat16: bool


SMALL = Scale(96, {SKIN: 10, BREAST: 20}, {0.5: 5, 0.9: 1}, views=64, ensemble_views=16, bfloat16=True)
FULL = Scale(224, {SKIN: 100, BREAST: 100}, {0.5: 10, 0.9: 10}, views=128, ensemble_views=128, bfloat16=False)


@dataclass(frozen=True)
class Images:
    name: str
    examples: list[Example]
    labels: Integers
    boot: Bootstrap


@cache
def images(data: Path, part: Split, every: int = 1) -> Images:
    """A part of the split that training makes of this data."""
    chosen = make_split(group_images(read_labelled(data)), GE.split_shares)[part][::every]
    examples = [image.example for image in chosen]
    groups = Bootstrap([image.group for image in chosen])
    return Images(f"{data.name}-{part}-{every}", examples, class_numbers(examples, CLASSES), groups)


# Even for a finished run, `train` reads every image to see that nothing has changed.
_trained = cache(train)


@dataclass(frozen=True)
class Model:
    work: Path
    scale: Scale
    data: Path
    loss: str = "ce"
    noise: float = 0
    probability: float = 0.5
    seed: int = 0

    @property
    def folder(self) -> Path:
        return (
            self.work / f"{self.data.name}-{self.scale.size}-{self.loss}-{self.noise:g}-{self.probability}-{self.seed}"
        )

    def run(self) -> Run:
        recipe = GE.changed(
            size=self.scale.size,
            epochs=self.scale.epochs[self.data.name],
            bfloat16=self.scale.bfloat16,
            loss=self.loss,
            label_noise=self.noise,
            seed=self.seed,
            views=GE.views.model_copy(update={"probability": self.probability}),
        )
        return _trained(self.data, self.folder, recipe)

    def features(self, of: Images) -> Floats:
        """(N, D), from the plain view."""
        return self._kept(f"{of.name}-features", lambda: self._features(of, [plain_view(GE.views)])[:, 0])

    def plain(self, of: Images) -> Floats:
        """(N, 2) probabilities: the paper's TTA:0."""
        return self._kept(f"{of.name}-plain", lambda: self._head(self.features(of)))

    def tta(self, of: Images, count: int) -> Floats:
        """(N, count, 2), from independent random views as in the paper."""
        ranges = GE.views.model_copy(update={"probability": self.probability})
        uniform = np.random.default_rng(self.seed).random((count, len(of.labels), DIMENSIONS))
        views = [make_views(ranges, numbers) for numbers in uniform]
        return self._kept(f"{of.name}-tta-{count}", lambda: self._head(self._features(of, views)))

    def dropout(self, of: Images, count: int) -> Floats:
        """(N, count, 2)"""

        def sample() -> Floats:
            (spec,) = MaskedNetwork(self.run().network(), [], self.run().record.recipe.input_spec).masks
            return self._head(self.features(of)[:, None] * draw_masks(spec, 0, np.arange(count), 0))

        return self._kept(f"{of.name}-dropout-{count}", sample)

    def noisy_labels(self) -> tuple[Integers, Flags]:
        """The training labels that this model was given, and which of them were flipped."""
        own = images(self.data, Split.TRAIN)
        given = training_labels(own.examples, CLASSES, GE.changed(label_noise=self.noise))
        return given, given != own.labels

    def _features(self, of: Images, views: list[Views]) -> Floats:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        network = MaskedNetwork(self.run().network(), [], self.run().record.recipe.input_spec).to(
            device, memory_format=torch.channels_last
        )
        squares = ImageSet.load(of.examples, of.labels, self.run().record.recipe.input_spec, silent)
        chunks = np.array_split(np.arange(len(squares)), -(-len(squares) // 64))
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=self.scale.bfloat16):
            by_view = [
                torch.cat([network(squares.draw(c, view[c % len(view)]).to(device))[1] for c in chunks])
                for view in views
            ]
        return torch.stack(by_view, dim=1).float().cpu().numpy()

    def _head(self, features: Floats) -> Floats:
        with torch.no_grad():
            return self.run().network().body.get_classifier()(torch.from_numpy(features)).double().softmax(-1).numpy()

    def _kept(self, name: str, make: Callable[[], Floats]) -> Floats:
        path = self.folder / f"{name}.npy"
        if not path.exists():
            values = make()
            with atomic_file(path) as draft, draft.open("wb") as file:
                np.save(file, values)
        return np.load(path)
