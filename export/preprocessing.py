"""What a user's network expects of a picture."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.errors import UsageError, check_whole
from edge_uq.views import ViewRanges

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """The network is given (level / 255 - mean) / std, of the centre square at `size` pixels."""

    size: int = 224
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    """Both in the order of `channels`."""
    channels: str = "rgb"
    crop: float = 1
    """The share of the square's side that the plain view shows."""

    def __post_init__(self) -> None:
        check_whole("size", self.size, 16, 1024)
        for name, values in (("mean", self.mean), ("std", self.std)):
            if np.shape(values) != (3,) or not np.isfinite(values).all() or (name == "std" and min(values) <= 0):
                raise UsageError(f"{name} must be three numbers{', above 0' * (name == 'std')}, not {values}")
        if min(self.std) > 2:
            raise UsageError("mean and std are for levels of 0 to 1; divide yours by 255")
        if self.channels not in ("rgb", "bgr"):
            raise UsageError(f"channels must be rgb or bgr, not {self.channels!r}")
        if not 0.5 <= self.crop <= 1:
            raise UsageError(f"crop must lie between 0.5 and 1, not {self.crop}")

    @property
    def order(self) -> list[int]:
        return [0, 1, 2] if self.channels == "rgb" else [2, 1, 0]

    def in_levels(self) -> tuple[Floats, Floats]:
        """The mean and the deviation in levels of 0 to 255, each (3, 1, 1)."""
        mean, std = (255 * np.array(values, np.float32).reshape(3, 1, 1) for values in (self.mean, self.std))
        return mean, std

    def views(self, upright: bool) -> ViewRanges:
        """Mild changes around the plain view. A lesion has no way up; other subjects may."""
        area = self.crop**2
        return ViewRanges(
            scale=(0.8 * area, 1.2 * area),
            rotation=10 if upright else 180,
            shift=0.03,
            flip_horizontal=True,
            flip_vertical=not upright,
            brightness=0.1,
            contrast=0.1,
            saturation=0.1,
            hue=0.01,
        )
