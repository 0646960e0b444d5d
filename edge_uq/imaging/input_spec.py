"""How a picture becomes a network's input. Training, calibration, every back end and the standalone file use this."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from pydantic import Field

from edge_uq.arrays import Floats
from edge_uq.imaging import tensor_resize
from edge_uq.schema import FrozenModel, StrEnum

Size = tuple[int, int]
"""(width, height), in Pillow's order."""
Box = tuple[int, int, int, int]
"""(left, top, right, bottom) in pixels. The right and bottom edges are not included."""

MAX_RESIZED_SIDE = 8192


class Fit(StrEnum):
    """How a frame of any shape is brought to the input's shape."""

    CROP = "crop"
    SQUASH = "squash"
    PAD = "pad"


class Interpolation(StrEnum):
    NEAREST = "nearest"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    LANCZOS = "lanczos"


class Surround(StrEnum):
    """What is done about black or white around the field of view."""

    IGNORE = "ignore"
    """It counts as part of the picture, as in formats 1 and 2."""
    MASK = "mask"
    """The network sees it, and the quality checks leave it out."""
    CROP = "crop"
    """The frame is also cut down to the field of view before it is fitted."""


class Placement(NamedTuple):
    source: tuple[float, float, float, float]
    """The part of the frame that is shown, as (left, top, right, bottom). An edge may lie within a pixel."""
    size: Size
    """What that part is resized to. It is centred on the fill where it is smaller than the input."""

    @property
    def magnification(self) -> float:
        """Input pixels for each pixel of the frame, along the side that has more."""
        left, top, right, bottom = self.source
        return max(self.size[0] / (right - left), self.size[1] / (bottom - top))


def _crop(frame: Size, target: Size) -> Placement:
    scale = min(frame[0] / target[0], frame[1] / target[1])
    width, height = (max(1, round(side * scale)) for side in target)
    left, top = (frame[0] - width) // 2, (frame[1] - height) // 2
    return Placement((left, top, left + width, top + height), target)


def _squash(frame: Size, target: Size) -> Placement:
    return Placement((0, 0, *frame), target)


def _pad(frame: Size, target: Size) -> Placement:
    scale = min(target[0] / frame[0], target[1] / frame[1])
    return Placement((0, 0, *frame), (max(1, round(frame[0] * scale)), max(1, round(frame[1] * scale))))


FRAMINGS: dict[Fit, Callable[[Size, Size], Placement]] = {Fit.CROP: _crop, Fit.SQUASH: _squash, Fit.PAD: _pad}
"""Each places a frame, from the frame's size and the input's."""


class ResizeThenCrop(FrozenModel):
    """The geometry of torchvision, timm and transformers: resize the whole frame, and then cut out the centre.

    They round in different places, and half a pixel's shift can move a probability by more than 0.01.
    """

    height: int = Field(gt=0)
    width: int = Field(gt=0)
    """With `height`, what the resized frame covers (crop), becomes (squash) or fits within (pad)."""
    round_size: bool = False
    """The resized frame's free side is rounded, as in timm's own resizing. Otherwise it is rounded down."""
    round_offset: bool = True
    """The cut's corner is rounded, halves to even, as in torchvision. Otherwise it is rounded down."""
    as_tensor: bool = False
    """The levels are rounded as PyTorch's resizing of uint8 tensors rounds them. Otherwise Pillow resizes."""

    def steps(self, frame: Size, target: Size, fit: Fit) -> tuple[Size, Box]:
        """Return the size of the resized frame, and the part of that which is cut out."""
        resized = [self.width, self.height]
        if fit is not Fit.SQUASH:
            is_wider = frame[0] * self.height > frame[1] * self.width
            fixed, free = (1, 0) if is_wider == (fit is Fit.CROP) else (0, 1)
            length = frame[free] * resized[fixed] / frame[fixed]
            resized[free] = max(1, round(length) if self.round_size else int(length))
        width, height = map(min, resized, target)
        left, top = (
            round(spare / 2) if self.round_offset else spare // 2 for spare in (resized[0] - width, resized[1] - height)
        )
        return (resized[0], resized[1]), (left, top, left + width, top + height)

    def place(self, frame: Size, target: Size, fit: Fit) -> Placement:
        resized, (left, top, right, bottom) = self.steps(frame, target, fit)
        x0, x1 = (edge * frame[0] / resized[0] for edge in (left, right))
        y0, y1 = (edge * frame[1] / resized[1] for edge in (top, bottom))
        return Placement((x0, y0, x1, y1), (right - left, bottom - top))


class Normalisation(FrozenModel):
    """The network is given (level / 255 - mean) / std, with both in the order of `channels`."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    channels: Literal["rgb", "bgr"] = "rgb"

    @property
    def order(self) -> list[int]:
        """The place in an RGB pixel of each channel that the network takes."""
        return [0, 1, 2] if self.channels == "rgb" else [2, 1, 0]

    def in_levels(self) -> tuple[Floats, Floats]:
        """Return the mean and the standard deviation in levels of 0 to 255, each (3, 1, 1)."""
        mean, std = (255 * np.array(values, np.float32).reshape(3, 1, 1) for values in (self.mean, self.std))
        return mean, std

    def __str__(self) -> str:
        mean, std = (" ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"{self.channels}, mean {mean}, std {std}"


class InputSpec(FrozenModel):
    """All that says how a picture becomes the network's input. The defaults are those of formats 1 and 2."""

    height: int = Field(gt=0)
    width: int = Field(gt=0)
    fit: Fit = Fit.CROP
    interpolation: Interpolation = Interpolation.LANCZOS
    surround: Surround = Surround.IGNORE
    normalisation: Normalisation | None = None
    """The exported graphs apply it themselves. Formats 1 and 2 did not record it."""
    two_steps: ResizeThenCrop | None = None
    """Where it is given, it places the frame, in the way that `fit` names."""
    fill: tuple[int, int, int] = (0, 0, 0)
    """The colour of any padding."""
    reduced_decoding: bool = True
    """A large JPEG may be decoded at a fraction of its size, which is faster and a little softer."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of an input image: (height, width, 3)."""
        return self.height, self.width, 3

    @property
    def aspect(self) -> float:
        """The width over the height."""
        return self.width / self.height

    def place(self, frame: Size) -> Placement:
        """Return which part of a frame of this size is shown, and how large."""
        if self.two_steps:
            return self.two_steps.place(frame, (self.width, self.height), self.fit)
        return FRAMINGS[self.fit](frame, (self.width, self.height))

    def resize(self, frame: Image.Image) -> Image.Image:
        """Return the part of the frame that is shown, at its size in the input, and not yet padded."""
        resampling = Image.Resampling[self.interpolation.name]
        if self.two_steps:
            resized, cut = self.two_steps.steps(frame.size, (self.width, self.height), self.fit)
            # Resized whole, a sliver would fill the memory. It takes the one step below, which rounds otherwise.
            if max(resized) <= MAX_RESIZED_SIDE:
                if self.two_steps.as_tensor and self.interpolation in tensor_resize.FILTERS and frame.mode != "CMYK":
                    pixels = tensor_resize.resize_as_tensor(np.asarray(frame), resized, self.interpolation)
                    return Image.fromarray(pixels).crop(cut)
                return frame.resize(resized, resampling).crop(cut)
        source, size = self.place(frame.size)
        return frame.resize(size, resampling, box=source)

    def __str__(self) -> str:
        field = " of the field of view" if self.surround is Surround.CROP else ""
        first = self.two_steps or self
        cut = f" (the centre of {first.height}x{first.width})" if (first.height, first.width) != self.shape[:2] else ""
        framing = f"{self.height}x{self.width} px{cut}, {self.fit}{field}, {self.interpolation}"
        return f"{framing}, {self.normalisation}" if self.normalisation else framing
