"""From a network that was trained elsewhere to a bundle."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from edge_uq.bundle import Bundle
from edge_uq.calibration.site import check_enough_lesions, of_known_classes
from edge_uq.datasets import read_labelled
from edge_uq.errors import ExportError, UsageError
from edge_uq.export.bundling import Model, write_bundle
from edge_uq.export.calibrating import Images
from edge_uq.export.onnx_models import OnnxClassifier
from edge_uq.export.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from edge_uq.export.targets import Target
from edge_uq.export.torch_models import torch_member
from edge_uq.label_files import USUAL_COLUMNS, Columns
from edge_uq.methods import DEFAULT_T, Method
from edge_uq.parts import Part, Seen
from edge_uq.progress import Track, silent, some
from edge_uq.survey import parts_seen, survey
from edge_uq.thresholds import DEFAULT_MAX_ERROR
from edge_uq.views import ViewRanges

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str]


def export(
    module: nn.Module | _Path,
    out: _Path,
    *,
    classes: Sequence[str],
    data: _Path | None = None,
    training_data: _Path | None = None,
    method: Method | str | None = None,
    size: int | None = None,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    channels: str = "rgb",
    crop: float = 1,
    upright: bool = False,
    views: ViewRanges | None = None,
    features: str | None = None,
    stages: Sequence[str] = (),
    critical: Sequence[str] | None = None,
    max_error: float = DEFAULT_MAX_ERROR,
    T: int = DEFAULT_T,
    precision: str = "fp32",
    engine: str = "onnx",
    backend: str = "auto",
    columns: Columns = USUAL_COLUMNS,
    track: Track = silent,
) -> Bundle:
    """Export a PyTorch classifier, or the ONNX file of one, to the bundle `out`. The module is not changed.

    It takes (N, 3, size, size), as (level / 255 - mean) / std, and gives a score for each of `classes`, in that order.
    `data` is labelled images that did not train it; without them the bundle refers every image. `method` is `both`
    by default, and `tta` for an ONNX file. docs/own-models.md describes the rest.
    """
    if not isinstance(module, nn.Module | str | os.PathLike):
        raise UsageError(f"export takes a torch.nn.Module or an ONNX file's path, not a {type(module).__name__}")
    source = module if isinstance(module, nn.Module) else OnnxClassifier(Path(module))
    is_onnx = isinstance(source, OnnxClassifier)
    chosen = Method.named(method or (Method.TTA if is_onnx else Method.BOTH))
    if is_onnx and chosen.varies_masks:
        raise ExportError(f"an ONNX file has lost its dropout, so it cannot serve {chosen}; use method tta or single")
    if chosen is Method.BSM:
        raise ExportError("bsm is for runs that edge-uq trained so; use method single, which is the same one pass")
    names = _checked(classes)
    own_size = source.size if isinstance(source, OnnxClassifier) else None
    preprocessing = Preprocessing(size or own_size or Preprocessing.size, mean, std, channels, crop)
    log.info("preprocessing: %d px, %s, mean %s, std %s, crop %g", preprocessing.size, channels, mean, std, crop)
    target = Target.checked(Path(out), names, critical, max_error, T, precision, engine, backend)
    if training_data and not data:
        raise UsageError("training images cannot calibrate a network; give other labelled images as data too")
    images, seen = (
        _images(Path(data), Path(training_data) if training_data else None, names, columns, track)
        if data
        else (None, {})
    )
    target.check_images(images)
    if isinstance(source, OnnxClassifier):
        member = source.member(preprocessing, len(names), features, stages)
    else:
        member = torch_member(source, preprocessing, len(names), chosen, features, stages)
    model = Model([member], names, preprocessing.size, views or preprocessing.views(upright), chosen.contains, seen)
    write_bundle(model, target, images, None, track)
    return Bundle.open(Path(out))


def _checked(classes: Sequence[str]) -> tuple[str, ...]:
    names = () if isinstance(classes, str) else tuple(str(name).strip() for name in classes)
    if len(names) < 2 or not all(names) or len({name.lower() for name in names}) < len(names):
        raise UsageError(f"classes must be a list of two or more different names, not {classes!r}")
    return names


def _images(
    data: Path, training_data: Path | None, classes: Sequence[str], columns: Columns, track: Track
) -> tuple[Images, Seen]:
    """A `train/` folder counts as training images, and `test/` is spared for `evaluate` if there are others."""
    offered = of_known_classes(survey(read_labelled(data, columns), track), classes, data)
    train = [image for image in offered if image.example.given_part == "train"]
    if training_data:
        train += of_known_classes(survey(read_labelled(training_data, columns), track), classes, training_data)
    seen = {Part.TRAIN: [image.fingerprint.hex() for image in train]}
    lesions = {image.example.lesion for image in train} - {""}
    parts = parts_seen(offered, seen)
    fresh = [image for image, part in zip(offered, parts, strict=True) if not (part or image.example.lesion in lesions)]
    held = [image for image in fresh if image.example.given_part != "test"] or fresh
    for count, what in (
        (len(offered) - len(fresh), "training images or their lesions"),
        (len(fresh) - len(held), "under test/"),
    ):
        if count:
            log.info("%s: %d images are %s, and do not calibrate", data, count, what)
    check_enough_lesions(held, data)
    if absent := {i.example.label.lower() for i in held} - {i.example.label.lower() for i in train or held}:
        log.warning("no training image is of class %s, whose images will look unfamiliar", some(sorted(absent)))
    seen[Part.CALIBRATION] = [image.fingerprint.hex() for image in held]
    return Images(
        [image.example for image in train], [image.example for image in held], [image.group for image in held]
    ), seen
