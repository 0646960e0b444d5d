"""What an owner, or a model's own files, say about a network that was trained elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

from edge_uq.data.datasets import class_key
from edge_uq.errors import UsageError, check_integer
from edge_uq.imaging.input_spec import Fit, InputSpec, Interpolation, Normalisation, Surround
from edge_uq.views import ViewRanges

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULT_SIZE = 224


@dataclass(frozen=True)
class ModelDescription:
    """None means that nothing was said. docs/own-models.md gives each field's meaning and default."""

    classes: Sequence[str] | None = None
    arch: str | None = None
    dropout: float | None = None
    size: int | tuple[int, int] | None = None
    """The side, or (height, width)."""
    fit: str | None = None
    interpolation: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    channels: str | None = None
    crop: float | None = None
    """The share of the input image's side that the plain view shows."""
    upright: bool | None = None
    views: ViewRanges | None = None
    features: str | None = None
    stages: Sequence[str] | None = None
    training_data: Path | None = None

    def given(self) -> set[str]:
        """Return the names of the fields that are set."""
        return {field.name for field in fields(self) if getattr(self, field.name) is not None}

    def over(self, defaults: "ModelDescription") -> "ModelDescription":
        """Return this description, with what it leaves open taken from `defaults`."""
        return replace(defaults, **{name: getattr(self, name) for name in self.given()})

    def class_names(self) -> tuple[str, ...]:
        names = () if isinstance(self.classes, str) else tuple(str(name).strip() for name in self.classes or ())
        if len(names) < 2 or not all(names) or len(set(map(class_key, names))) < len(names):
            raise UsageError(f"classes must be a list of two or more different names, not {self.classes!r}")
        return names

    def input_spec(self) -> InputSpec:
        size = DEFAULT_SIZE if self.size is None else self.size
        sides = tuple(size) if isinstance(size, Sequence) else (size, size)
        if len(sides) != 2:
            raise UsageError(f"size must be one number, or (height, width), not {size!r}")
        for side in sides:
            check_integer("size", side, 16, 1024)
        return InputSpec(
            height=int(sides[0]),
            width=int(sides[1]),
            fit=Fit.named(self.fit or Fit.CROP),
            interpolation=Interpolation.named(self.interpolation or Interpolation.LANCZOS),
            surround=Surround.MASK,
            normalisation=self.normalisation(),
        )

    def normalisation(self) -> Normalisation:
        mean = IMAGENET_MEAN if self.mean is None else self.mean
        std = IMAGENET_STD if self.std is None else self.std
        for name, values in (("mean", mean), ("std", std)):
            if np.shape(values) != (3,) or not np.isfinite(values).all() or (name == "std" and min(values) <= 0):
                raise UsageError(f"{name} must be three numbers{', above 0' * (name == 'std')}, not {values}")
        if min(std) > 2:
            raise UsageError("mean and std are for levels of 0 to 1; divide yours by 255")
        if self.channels not in (None, "rgb", "bgr"):
            raise UsageError(f"channels must be rgb or bgr, not {self.channels!r}")
        numbers = {"mean": list(map(float, mean)), "std": list(map(float, std))}
        return Normalisation.model_validate({**numbers, "channels": self.channels or "rgb"})

    def view_ranges(self) -> ViewRanges:
        """Return the given ranges, or mild changes to the plain view. A lesion has no way up; other subjects may."""
        crop = 1 if self.crop is None else self.crop
        if not 0.5 <= crop <= 1:
            raise UsageError(f"crop must lie between 0.5 and 1, not {crop}")
        return self.views or ViewRanges(
            scale=(0.8 * crop**2, 1.2 * crop**2),
            rotation=10 if self.upright else 180,
            shift=0.03,
            flip_horizontal=True,
            flip_vertical=not self.upright,
            brightness=0.1,
            contrast=0.1,
            saturation=0.1,
            hue=0.01,
        )
