"""How a picture becomes a network's input. Training, calibration, every back end and the standalone file use this."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from pydantic import Field

from edge_uq.arrays import Floats
from edge_uq.schema import FrozenModel, StrEnum

Size = tuple[int, int]
"""(width, height), in Pillow's order."""
Box = tuple[int, int, int, int]
"""(left, top, right, bottom) in pixels. The right and bottom edges are not included."""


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
    source: Box
    """The part of the frame that is shown."""
    size: Size
    """What that part is resized to. It is centred on black where it is smaller than the input."""


class Framing(NamedTuple):
    place: Callable[[Size, Size], Placement]
    """From the frame's size and the input's."""
    instruction: str
    """For a host that prepares the input itself."""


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


FRAMINGS = {
    Fit.CROP: Framing(_crop, "cut out the largest central part of the input's shape, and resize that to"),
    Fit.SQUASH: Framing(_squash, "resize all of it, whatever its shape, to"),
    Fit.PAD: Framing(_pad, "resize all of it, keeping its shape, and centre it on black in"),
}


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
        return FRAMINGS[self.fit].place(frame, (self.width, self.height))

    def resize(self, frame: Image.Image) -> Image.Image:
        """Return the part of the frame that is shown, at its size in the input, and not yet padded."""
        source, size = self.place(frame.size)
        return frame.resize(size, Image.Resampling[self.interpolation.name], box=source)

    def instructions(self) -> str:
        """Return the steps from a picture to the input image, as a sentence."""
        field = "cut off any black or white rows and columns around the field of view, " * (self.surround == "crop")
        antialiasing = "" if self.interpolation is Interpolation.NEAREST else "antialiasing "
        return (
            f"Turn the picture upright, {field}{FRAMINGS[self.fit].instruction} {self.height} rows of {self.width} "
            f"pixels, with Pillow's {antialiasing}{self.interpolation} filter or its equal."
        )

    def __str__(self) -> str:
        field = " of the field of view" * (self.surround is Surround.CROP)
        framing = f"{self.height}x{self.width} px, {self.fit}{field}, {self.interpolation}"
        return f"{framing}, {self.normalisation}" if self.normalisation else framing
