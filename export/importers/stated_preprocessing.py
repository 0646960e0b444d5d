"""The preprocessing that a model states: in its metadata, or by normalising the picture itself."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from edge_uq.arrays import Floats
from edge_uq.export.importers.class_names import stored_class_names
from edge_uq.export.importers.description import ModelDescription
from edge_uq.imaging.input_spec import Fit

_PREFIXES = ("", "norm_", "normalize_", "normalization_", "image_", "img_", "input_", "pixel_", "data_", "dataset_")
STATISTICS = {
    name: [prefix + name + plural for plural in ("", "s") for prefix in _PREFIXES] for name in ("mean", "std")
}
"""The keys under which each is stored."""
_SIZES = ("img_size", "image_size", "input_size", "val_crop_size", "imgsz")
_SECTION = re.compile("cfg|config|preproc|transform|normali|data|input|args")
_IN_WORDS = (
    *("preprocess", "preprocessing", "normalization", "normalisation", "normalize", "normalise"),
    *("input_range", "pixel_range", "value_range", "input_scale", "pixel_scale"),
)
_HARMLESS_WORDS = re.compile("^true$|imagenet|batch|layer|group|instance", re.IGNORECASE)
_TIMM_FITS = {"center": Fit.CROP, "squash": Fit.SQUASH, "border": Fit.PAD}

_ZERO_TO_ONE = ModelDescription(mean=(0, 0, 0), std=(1, 1, 1))
_LEVELS = ModelDescription(mean=(0, 0, 0), std=(1 / 255,) * 3)
# The values of ONNX's own Image.NominalPixelRange.
_PIXEL_RANGES = {
    "normalized_0_1": _ZERO_TO_ONE,
    "normalized_1_1": ModelDescription(mean=(0.5,) * 3, std=(0.5,) * 3),
    "nominalrange_0_255": _LEVELS,
    "nominalrange_16_235": ModelDescription(mean=(-16 / 219,) * 3, std=(1 / 219,) * 3),
}
_ULTRALYTICS = replace(_ZERO_TO_ONE, fit=Fit.CROP, interpolation="bilinear", crop=1, channels="rgb")

_Record = dict[str, Any]


def stated_preprocessing(*records: Mapping[Any, Any]) -> ModelDescription:
    """Return what these records of metadata or settings say, classes included. The first to say a thing counts."""
    sections = [section for record in records for section in _sections(record, depth=3)]
    stated = _statistics(sections).over(_framing(sections))
    for section in sections:
        if "ultralytics" in f"{section.get('author')} {section.get('description')}".lower():
            stated = stated.over(_ULTRALYTICS)
        if section.keys() & {"image_processor_type", "feature_extractor_type", "do_normalize", "do_rescale"}:
            stated = _from_image_processor(section, stated)
        stated = stated.over(_PIXEL_RANGES.get(str(section.get("image.nominalpixelrange")).lower(), ModelDescription()))
    return replace(stated, classes=stored_class_names(*records))


def stated_by_first_operations(first_layer_input: Callable[[float], Floats]) -> ModelDescription:
    """Return the levels that a network takes, if it normalises them itself before its first layer with weights.

    `first_layer_input` gives what reaches that layer when every number in the input is the same.
    """
    at_zero, at_one = (float(np.median(first_layer_input(level))) for level in (0.0, 1.0))
    if not abs(at_one - at_zero) > 1e-4:  # It standardises each picture, so any levels will do.
        return ModelDescription()
    std = 1 / (at_one - at_zero)
    mean = -at_zero * std + 0.0
    if abs(mean) < 0.3 and 0.8 < std < 3:  # Nothing, or Inception's step from ImageNet's statistics to its own.
        return ModelDescription()
    if std > 20 or mean > 20:
        return _LEVELS
    if (0 < std < 0.35 and 0 <= mean < 0.9) or np.allclose([mean, std], 0.5, atol=0.01):
        return _ZERO_TO_ONE
    return ModelDescription(doubt=f"the network itself subtracts about {mean:.3g} and divides by {std:.3g}")


def _plain(value: Any) -> Any:
    """Return a value as numbers, lists and dictionaries. ONNX and safetensors hold only text."""
    if isinstance(value, Tensor | np.ndarray):
        return np.squeeze(value.tolist()).tolist()
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval, lambda text: ast.literal_eval(re.sub(r"[\s;]+", ",", text))):
            with suppress(ValueError, SyntaxError, TypeError):
                return parse(value.strip())
    return value


def _sections(record: Mapping[Any, Any], depth: int) -> Iterator[_Record]:
    section = {str(key).lower(): value for key, value in {**getattr(record, "__dict__", {}), **record}.items()}
    yield section
    for key, value in section.items():
        if depth and _SECTION.search(key) and not isinstance(value, Tensor | np.ndarray):
            parsed = _plain(value)
            # A list may hold the steps of a stored transform.
            for inner in parsed if isinstance(parsed, list) else [parsed]:
                if isinstance(inner, Mapping):
                    yield from _sections(inner, depth - 1)


def _first(sections: Sequence[_Record], keys: Iterable[str], fits: Callable[[Any], object] = bool) -> Any:
    values = (_plain(section[key]) for section in sections for key in keys if section.get(key) is not None)
    return next((value for value in values if fits(value)), None)


def _are(kind: type, *lengths: int) -> Callable[[Any], bool]:
    """Return a test for a list of numbers. A number alone has the length 1."""

    def fits(value: Any) -> bool:
        numbers = value if isinstance(value, list | tuple) else [value]
        return len(numbers) in lengths and all(isinstance(n, kind) and not isinstance(n, bool) for n in numbers)

    return fits


def _statistics(sections: Sequence[_Record]) -> ModelDescription:
    mean, std = (_first(sections, keys, _are(Real, 3)) for keys in STATISTICS.values())
    for section in sections if mean is None or std is None else ():
        # One number for all channels counts only beside its partner: alone, it could be the mean of anything.
        pair = [_first([section], keys, _are(Real, 1, 3)) for keys in STATISTICS.values()]
        if None not in pair:
            mean, std = (np.resize(numbers, 3).tolist() for numbers in pair)
            break
    if mean is not None and std is not None and min(std) > 2:  # They are in levels of 0 to 255.
        return ModelDescription(mean=[n / 255 for n in mean], std=[n / 255 for n in std])
    if mean is not None and max(mean) <= 1:
        return ModelDescription(mean=mean, std=std)
    for section in sections:
        for key in (*STATISTICS["mean"], *_IN_WORDS):
            value = _plain(section[key]) if key in section else None
            if value not in (None, "", []) and not (isinstance(value, Mapping) or _HARMLESS_WORDS.search(str(value))):
                return ModelDescription(doubt=f"the model's own files say {key} {str(value)[:80]}")
    return ModelDescription(std=std)


def _framing(sections: Sequence[_Record]) -> ModelDescription:
    size = _first(sections, _SIZES, _are(Integral, 1, 2, 3))
    sides = np.resize(size, max(np.size(size), 2)).tolist()
    sides = sides[:2] if sides[-1] == 3 else sides[-2:]
    crop = _first(sections, ("crop_pct", "eval_crop_ratio"), lambda one: isinstance(one, Real) and one)
    if size and (resized := _first(sections, ["val_resize_size"], lambda one: isinstance(one, int))):
        crop = sides[0] / resized
    order = _first(sections, ("image.bitmappixelformat", "channel_order", "color_format", "color_space", "channels"))
    if any(section.get("to_rgb") is False for section in sections):  # OpenMMLab then keeps OpenCV's order.
        order = "bgr"
    return ModelDescription(
        size=(sides[0], sides[1]) if size else None,
        fit=_TIMM_FITS.get(str(_first(sections, ["crop_mode"]))),
        crop=crop,
        interpolation=_first(sections, ["interpolation"], lambda one: isinstance(one, str) and one),
        channels=next((name for name in ("rgb", "bgr") if str(order).lower().startswith(name)), None),
    )


def _from_image_processor(config: _Record, stated: ModelDescription) -> ModelDescription:
    """Return `stated` with what only a transformers image processor's config says."""
    config = {key: _plain(value) for key, value in config.items() if value is not None}
    if config.get("rescale_offset") or config.get("include_top"):
        stated = replace(stated, mean=None, std=None, doubt="the model's image processor normalises twice")
    elif config.get("do_normalize") and stated.mean is None:
        stated = replace(stated, doubt="the model's image processor does not record its mean")
    else:
        statistics = stated if stated.mean is not None and config.get("do_normalize", True) else _ZERO_TO_ONE
        white: float = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
        # Statistics in levels of 0 to 255 have been divided already.
        white /= 255 if statistics is stated and np.min(config.get("image_std", 1)) > 2 else 1
        mean, std = ([n / white for n in one] if one else None for one in (statistics.mean, statistics.std))
        stated = replace(stated, mean=mean, std=std)

    def sides(size: Any) -> tuple[int, int]:
        if isinstance(size, Mapping):
            return size.get("height", size.get("shortest_edge")), size.get("width", size.get("shortest_edge"))
        return size, size

    resized = sides(config.get("size"))
    if all(isinstance(side, int) for side in resized):
        cut = sides(config.get("crop_size", config["size"])) if config.get("do_center_crop", True) else resized
        keeps_shape, crop = "shortest_edge" in str(config["size"]), cut[0] / resized[0]
        if "crop_pct" in config:  # ConvNeXt's processor, which squashes from 384 px.
            keeps_shape, crop = resized[0] < 384, config["crop_pct"] if resized[0] < 384 else 1
        stated = replace(stated, size=cut, crop=crop, fit=Fit.CROP if keeps_shape else Fit.SQUASH)
    filters = {resampling.value: resampling.name.lower() for resampling in Image.Resampling}
    channels = "bgr" if config.get("do_flip_channel_order") else "rgb"
    return replace(stated, channels=channels, interpolation=filters.get(config.get("resample", -1)))
