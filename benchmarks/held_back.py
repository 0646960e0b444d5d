"""The images that a model was neither trained nor calibrated on."""

from pathlib import Path

from edge_uq import Predictor
from edge_uq.data.datasets import read_labelled
from edge_uq.data.grouping import GroupedImage, group_images
from edge_uq.data.splits import Split, known_splits


def held_back(data: Path, predictor: Predictor) -> list[GroupedImage]:
    images = group_images(read_labelled(data))
    parts = known_splits(images, predictor.bundle.seen())
    return [image for image, part in zip(images, parts, strict=True) if part is Split.TEST]
