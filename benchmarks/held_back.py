"""The images that a model was neither trained nor calibrated on."""

from pathlib import Path

from edge_uq import Predictor
from edge_uq.datasets import read_labelled
from edge_uq.parts import Part
from edge_uq.survey import Surveyed, parts_seen, survey


def held_back(data: Path, predictor: Predictor) -> list[Surveyed]:
    images = survey(read_labelled(data))
    parts = parts_seen(images, predictor.bundle.seen())
    return [image for image, part in zip(images, parts, strict=True) if part is Part.TEST]
