"""Finding the input spec that an owner's own transform computes.

The transform is measured and not read: flat frames give its normalisation, ramps its scale, and textures its filter
and rounding. So torchvision's, timm's, an image processor and a plain function all come in the same way.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from edge_uq.arrays import Floats
from edge_uq.errors import ExportError, first_line
from edge_uq.export.importers.description import ModelDescription
from edge_uq.imaging.input_spec import Fit, InputSpec, Interpolation, Normalisation, ResizeThenCrop, Size
from edge_uq.imaging.loading import load_input_image, load_picture

Transform = Callable[[Any], Any]
"""From a PIL image to what the network takes, (3, height, width)."""

# A mean, in levels of 0 to 255. Resizing floats and not whole levels makes up to 0.3, and another filter over 1.
_TOLERANCE = 0.5
_RANDOM_TRIALS = 12
_MEND = (
    "a bundle can resize with Pillow's filters, cut out or pad the centre, and normalise. Put any other step inside "
    "the network, or describe the nearest preprocessing with size, fit, interpolation, crop, mean and std"
)


def describe_transform(transform: Transform) -> ModelDescription:
    """Return the preprocessing that gives what `transform` gives, or refuse it if there is none."""
    texture = _texture((131, 97))
    first = _planes(transform, texture)
    if any(not np.array_equal(first, _planes(transform, texture)) for _ in range(_RANDOM_TRIALS)):
        raise ExportError("the transform is random; give the one that the network is evaluated with")
    if first.shape != _planes(transform, _texture((97, 131))).shape:
        raise ExportError("the transform's output follows the frame's shape; end it with a crop or resize to one size")
    normalisation = _normalisation(transform)

    def levels(picture: Image.Image) -> Floats:
        return _levels(transform, picture, normalisation)

    spec = _framing(levels, InputSpec(height=first.shape[1], width=first.shape[2]))
    assert spec.two_steps is not None
    return ModelDescription(
        size=(spec.height, spec.width),
        fit=spec.fit,
        interpolation=spec.interpolation,
        crop=spec.height / spec.two_steps.height,
        two_steps=spec.two_steps,
        fill=spec.fill,
        mean=normalisation.mean,
        std=normalisation.std,
        channels=normalisation.channels,
    )


def check_transform(transform: Transform, spec: InputSpec, paths: Iterable[Path]) -> None:
    """Refuse a spec whose input image is not the transform's, for any of these files."""
    assert spec.normalisation is not None
    for path in paths:
        picture = load_picture(path)
        picture.info.clear()
        if (gap := _gap(spec, [(picture, _levels(transform, picture, spec.normalisation))])) > _TOLERANCE:
            raise ExportError(f"{path}: the transform and the bundle ({spec}) disagree by {gap:.1f} levels; {_MEND}")


def _planes(transform: Transform, picture: Image.Image) -> Floats:
    """Return the transform's output, (3, height, width)."""
    try:
        try:
            output = transform(picture)
        except TypeError:  # It was written for the tensors that torchvision.io decodes.
            output = transform(pil_to_tensor(picture))
        if isinstance(output, Image.Image):
            output = transform(pil_to_tensor(picture))
        planes = torch.as_tensor(output["pixel_values"][0] if isinstance(output, Mapping) else output).float().numpy()
    except Exception as error:  # This runs the owner's code, which may raise anything.
        raise ExportError(
            f"the transform must turn a PIL image into a tensor, and fails: {first_line(error)}"
        ) from error
    if planes.ndim != 3 or len(planes) != 3:
        raise ExportError(f"the transform gives a tensor of {planes.shape}, not (3, height, width)")
    return planes


def _normalisation(transform: Transform) -> Normalisation:
    def centre(colour: str) -> Floats:
        planes = _planes(transform, Image.new("RGB", (256, 256), colour))
        return planes[:, planes.shape[1] // 2, planes.shape[2] // 2].astype(float)

    black, white, red = map(centre, ("black", "white", "red"))
    if not (white > black).all():
        raise ExportError(f"the transform's colours depend on the picture; {_MEND}")
    scale = 1 / (white - black)
    # Six digits take away float32's rounding, and leave 0.485 as it was written.
    mean, std = ([float(f"{value:.6g}") + 0.0 for value in values] for values in (-black * scale, scale))
    return Normalisation.model_validate({"mean": mean, "std": std, "channels": "rgb" if red[0] > black[0] else "bgr"})


def _levels(transform: Transform, picture: Image.Image, normalisation: Normalisation) -> Floats:
    """Return the transform's output as an input image: (height, width, 3) in RGB, in levels of 0 to 255."""
    mean, std = normalisation.in_levels()
    return (_planes(transform, picture) * std + mean)[normalisation.order].transpose(1, 2, 0)


def _texture(size: Size) -> Image.Image:
    """Return blotches, which show a shift, under grain, which shows the filter."""
    rng = np.random.default_rng(size)
    blotches = Image.fromarray(rng.integers(64, 192, (size[1] // 8 + 2, size[0] // 8 + 2, 3), np.uint8)).resize(size)
    return Image.fromarray((np.asarray(blotches) + rng.integers(-32, 33, (size[1], size[0], 3))).astype(np.uint8))


def _gap(spec: InputSpec, pairs: Sequence[tuple[Image.Image, Floats]]) -> float:
    """Return the largest mean difference, in levels, between the spec's input images and the wanted ones."""
    return max(float(np.abs(load_input_image(picture, spec).pixels - wanted).mean()) for picture, wanted in pairs)


def _resized(levels: Callable[[Image.Image], Floats], frame: Size) -> tuple[int, int]:
    """Return about what (height, width) a frame is resized to, from how steep two ramps become."""
    across, down = np.meshgrid(*(np.arange(side) * 256 // side for side in frame))
    ramps = levels(Image.fromarray(np.dstack([across, down, 0 * down]).astype(np.uint8)))
    shown = (levels(Image.new("RGB", frame, "white")) - levels(Image.new("RGB", frame)))[..., 0] > 250
    row, column = (side // 2 for side in shown.shape)
    lines = [ramps[shown[:, column], column, 1][1:-1], ramps[row, shown[row], 0][1:-1]]
    slopes = [np.polyfit(np.arange(len(line)), line, 1)[0] if len(line) > 1 else 0 for line in lines]
    if min(slopes) < 0.01:
        raise ExportError(f"the transform turns, mirrors or recolours the picture; {_MEND}")
    return round(256 / slopes[0]), round(256 / slopes[1])


def _framing(levels: Callable[[Image.Image], Floats], spec: InputSpec) -> InputSpec:
    """Return `spec` with the fit, filter, rounding and fill that reproduce `levels`."""
    wide, tall = _resized(levels, (768, 256)), _resized(levels, (256, 768))
    squashed = abs(wide[1] - tall[1]) < 0.2 * tall[1]
    guesses = {Fit.SQUASH: wide} if squashed else {Fit.CROP: (wide[0], tall[1]), Fit.PAD: (tall[0], wide[1])}
    corner = levels(Image.new("RGB", (768, 256)))[0, 0]
    fill = tuple(np.rint(corner).clip(0, 255).astype(int).tolist())
    spec = spec.model_copy(update={"interpolation": Interpolation.BILINEAR, "fill": fill})

    def roundings(fit: Fit, height: int, width: int) -> list[dict[str, object]]:
        return [
            {"fit": fit, "two_steps": ResizeThenCrop(height=height, width=width, round_size=size, round_offset=offset)}
            for size, offset in product((False, True), (True, False))
        ]

    def nearest(start: InputSpec, changes: Iterable[dict[str, object]]) -> InputSpec:
        return min((start.model_copy(update=change) for change in changes), key=lambda one: _gap(one, pairs))

    def measured(*frames: Size) -> list[tuple[Image.Image, Floats]]:
        return [(picture, levels(picture)) for picture in map(_texture, frames)]

    width, height = spec.width, spec.height
    pairs = measured((2 * width + 3, 4 * height // 3), (4 * width // 3, 2 * height + 7))
    sizes = product(guesses.items(), (0, -1, 1), (0, -1, 1))
    spec = nearest(spec, (one for (fit, (h, w)), dh, dw in sizes for one in roundings(fit, h + dh, w + dw)))
    spec = nearest(spec, ({"interpolation": interpolation} for interpolation in Interpolation))
    # Frames whose free side comes to four lengths in a row, and three quarters of a pixel, tell the roundings apart.
    assert spec.two_steps is not None
    width, height = spec.two_steps.width, spec.two_steps.height
    free = (0.7 if spec.fit is Fit.PAD else 1.3) * width // 1
    pairs += measured(*((round(3 * (free + more + 0.75)), 3 * height) for more in range(4)))
    spec = nearest(spec, roundings(spec.fit, height, width))
    assert spec.two_steps is not None
    spec = nearest(spec, [{}, {"two_steps": spec.two_steps.model_copy(update={"as_tensor": True})}])
    if (gap := _gap(spec, pairs)) > _TOLERANCE:
        raise ExportError(f"the transform and the nearest bundle ({spec}) disagree by {gap:.1f} levels; {_MEND}")
    return spec
