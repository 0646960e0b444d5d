"""The images of one split of a model's own data."""

from pathlib import Path

from edge_uq import Predictor
from edge_uq.data.datasets import read_labelled
from edge_uq.data.grouping import GroupedImage, group_images
from edge_uq.data.splits import known_splits
from edge_uq.names import Split


def by_split(data: Path, predictor: Predictor) -> dict[Split, list[GroupedImage]]:
    images = group_images(read_labelled(data))
    known = known_splits(images, predictor.bundle.seen())
    return {split: [image for image, own in zip(images, known, strict=True) if own is split] for split in Split}


def held_back(data: Path, predictor: Predictor) -> list[GroupedImage]:
    """Return those that the model was neither trained nor calibrated on."""
    return by_split(data, predictor)[Split.TEST]
