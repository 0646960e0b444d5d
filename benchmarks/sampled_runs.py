"""The models behind the papers' tables. Each is trained and sampled once, in PyTorch, and kept in its folder."""

import argparse
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
import torch

from edge_uq.arrays import Floats, Integers
from edge_uq.calibration.evaluation import charts
from edge_uq.calibration.evaluation.bootstrap import Bootstrap
from edge_uq.data.datasets import class_numbers, read_labelled
from edge_uq.data.grouping import GroupedImage, group_images
from edge_uq.export.dropout.masked_network import MaskedNetwork
from edge_uq.names import Split
from edge_uq.progress import silent
from edge_uq.sampling.masks import draw_masks
from edge_uq.storage import atomic_file
from edge_uq.training.batches import ImageSet
from edge_uq.training.pipeline import train
from edge_uq.training.recipes import Recipe
from edge_uq.training.runs import RUN_FILE, Run
from edge_uq.views import DIMENSIONS, Views, make_views, plain_view

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def study_arguments(description: str | None, holds: str, full: str | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=f"the folder that holds {holds}")
    parser.add_argument("--work", type=Path, default=Path(__file__).with_name("work"), help="where the runs are kept")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="where the results are written")
    if full:
        parser.add_argument("--full", action="store_true", help=full)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    matplotlib.rcParams.update(charts.STYLE)
    return parser.parse_args()


@cache
def all_images(data: Path) -> list[GroupedImage]:
    return group_images(read_labelled(data))


@dataclass(frozen=True)
class Images:
    name: str
    members: list[GroupedImage] = field(compare=False)
    labels: Integers = field(compare=False)
    """Class numbers, or -1 for a class that the model lacks."""

    @classmethod
    def unknown(cls, name: str, members: list[GroupedImage]) -> "Images":
        return cls(name, members, np.full(len(members), -1))

    @cached_property
    def boot(self) -> Bootstrap:
        return Bootstrap([image.group for image in self.members])


@dataclass(frozen=True)
class Model:
    data: Path
    folder: Path
    recipe: Recipe = field(compare=False)

    @cached_property
    def run(self) -> Run:
        if (self.folder / RUN_FILE).exists() and (run := Run.open(self.folder)).record.weights_sha256:
            return run
        return train(self.data, self.folder, self.recipe)

    def part(self, split: Split) -> Images:
        by_name = {image.example.name: image for image in all_images(self.data)}
        members = [by_name[name] for name in self.run.record.split[split]]
        return Images(split, members, class_numbers([image.example for image in members], self.run.record.classes))

    def left_out(self, label: str) -> Images:
        return Images.unknown(label, [image for image in all_images(self.data) if image.example.label == label])

    def features(self, of: Images) -> Floats:
        """(N, D), from the plain view."""
        return self._kept(f"{of.name}-features", lambda: self._features(of, [plain_view(self.recipe.views)])[:, 0])

    def logits(self, features: Floats) -> Floats:
        with torch.no_grad():
            return self.run.network().body.get_classifier()(torch.from_numpy(features)).double().numpy()

    def plain(self, of: Images) -> Floats:
        """(N, classes) probabilities, from one pass."""
        return self._kept(f"{of.name}-plain", lambda: self._head(self.features(of)))

    def tta(self, of: Images, count: int) -> Floats:
        """(N, count, classes), from independent random views as in the papers."""
        return self._kept(f"{of.name}-tta-{count}", lambda: self._head(_view_features(self, of, count)))

    def dropout(self, of: Images, count: int) -> Floats:
        """(N, count, classes)"""
        name = f"{of.name}-dropout-{count}"
        return self._kept(name, lambda: self._head(self.features(of)[:, None] * self._masks(count)))

    def both(self, of: Images, count: int) -> Floats:
        """(N, count, classes), from the views of `tta` and the masks of `dropout`."""
        name = f"{of.name}-both-{count}"
        return self._kept(name, lambda: self._head(_view_features(self, of, count) * self._masks(count)))

    def _network(self) -> MaskedNetwork:
        return MaskedNetwork(self.run.network(), [], self.recipe.input_spec)

    def _masks(self, count: int) -> Floats:
        (before_last_layer,) = self._network().masks
        return draw_masks(before_last_layer, 0, np.arange(count), 0)

    def _features(self, of: Images, views: list[Views]) -> Floats:
        network = self._network().to(_DEVICE, memory_format=torch.channels_last)
        loaded = ImageSet.load([image.example for image in of.members], of.labels, self.recipe.input_spec, silent)
        chunks = np.array_split(np.arange(len(loaded)), -(-len(loaded) // 32))
        with torch.no_grad(), torch.autocast(_DEVICE, torch.bfloat16, enabled=self.recipe.bfloat16):
            by_view = [
                torch.cat([network(loaded.draw(c, view[c % len(view)]).to(_DEVICE))[1] for c in chunks])
                for view in views
            ]
        return torch.stack(by_view, dim=1).float().cpu().numpy()

    def _head(self, features: Floats) -> Floats:
        return torch.from_numpy(self.logits(features)).softmax(-1).numpy()

    def _kept(self, name: str, make: Callable[[], Floats]) -> Floats:
        path = self.folder / f"{name}.npy"
        if not path.exists():
            values = make()
            with atomic_file(path) as draft, draft.open("wb") as file:
                np.save(file, values)
        return np.load(path)


@lru_cache(maxsize=1)
def _view_features(model: Model, of: Images, count: int) -> Floats:
    uniform = np.random.default_rng(model.recipe.seed).random((count, len(of.labels), DIMENSIONS))
    return model._features(of, [make_views(model.recipe.views, numbers) for numbers in uniform])
