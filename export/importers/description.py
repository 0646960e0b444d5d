"""What an owner, or a model's own files, say about a network that was trained elsewhere."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from edge_uq.errors import UsageError, check_integer
from edge_uq.export.importers.class_names import settled_classes
from edge_uq.imaging.input_spec import Fit, InputSpec, Interpolation, Normalisation, ResizeThenCrop, Surround
from edge_uq.names import class_key
from edge_uq.views import ViewRanges

DEFAULT_SIZE = 224
PREPROCESSING = ("size", "fit", "interpolation", "crop", "mean", "std", "channels")


@dataclass(frozen=True)
class ModelDescription:
    """None means that nothing was said. docs/own-models.md gives each field's meaning and default."""

    classes: Sequence[str] | None = None
    rename: Mapping[str, str] | None = None
    arch: str | None = None
    weights: str | None = None
    ignore_tensor: Sequence[str] | None = None
    transform_input: bool | None = None
    dropout: float | None = None
    size: int | tuple[int, int] | None = None
    """The side, or (height, width)."""
    fit: str | None = None
    interpolation: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    doubt: str | None = None
    """Why no mean and deviation may be assumed."""
    channels: str | None = None
    crop: float | None = None
    """The share of the resized frame's side that is cut out of its centre."""
    two_steps: ResizeThenCrop | None = None
    """The exact geometry, where it was measured. It takes the place of `crop`."""
    fill: tuple[int, int, int] | None = None
    upright: bool | None = None
    views: ViewRanges | None = None
    features: str | None = None
    stages: Sequence[str] | None = None
    training_data: Path | None = None

    def given(self) -> set[str]:
        """Return the names of the fields that are set."""
        return {one.name for one in fields(self) if getattr(self, one.name) is not None}

    def over(self, defaults: "ModelDescription") -> "ModelDescription":
        """Return this description, with what it leaves open taken from `defaults`."""
        return replace(defaults, **{name: getattr(self, name) for name in self.given()})

    def over_published(self, published: "ModelDescription") -> "ModelDescription":
        """Return this description over what the model's source says. Class names that differ are refused."""
        merged = self.over(published)
        reframed = {"size", "crop"} & set(self.departures(published))
        classes = settled_classes(self.classes, published.classes, self.rename or {})
        return replace(merged, classes=classes, two_steps=None if reframed else merged.two_steps)

    def departures(self, other: "ModelDescription") -> list[str]:
        """Return the fields of the preprocessing that both descriptions set, and set differently."""

        def same(ours: Any, theirs: Any) -> bool:
            if isinstance(ours, str):
                return bool(ours == theirs)
            return np.size(ours) in (1, np.size(theirs)) and np.allclose(ours, theirs, rtol=1e-4, atol=1e-6)

        shared = self.given() & other.given()
        return [
            name for name in PREPROCESSING if name in shared and not same(getattr(self, name), getattr(other, name))
        ]

    def class_names(self) -> tuple[str, ...]:
        names = () if isinstance(self.classes, str) else tuple(str(name).strip() for name in self.classes or ())
        if len(names) < 2 or not all(names) or len(set(map(class_key, names))) < len(names):
            raise UsageError(f"classes must be a list of two or more different names, not {self.classes!r}")
        return names

    def input_spec(self) -> InputSpec:
        filled = self.over(USUAL)
        sides: Any = tuple(filled.size) if isinstance(filled.size, Sequence) else (filled.size, filled.size)
        if len(sides) != 2:
            raise UsageError(f"size must be one number, or (height, width), not {filled.size!r}")
        for side in sides:
            check_integer("size", side, 16, 1024)
        if not (self.two_steps or 0.5 <= (filled.crop or 0) <= 1):
            raise UsageError(f"crop must lie between 0.5 and 1, not {filled.crop}")
        # The margin keeps 224 / (224 / 232) at 232. The rounding is timm's, and for a square also torchvision's.
        height, width = (math.floor(side / (filled.crop or 1) + 1e-9) for side in sides)
        fit = Fit.named(str(filled.fit))
        usual = ResizeThenCrop(height=height, width=width, round_size=height != width or fit is Fit.PAD)
        return InputSpec(
            height=int(sides[0]),
            width=int(sides[1]),
            fit=fit,
            interpolation=Interpolation.named(str(filled.interpolation)),
            surround=Surround.MASK,
            normalisation=self.normalisation(),
            two_steps=self.two_steps or usual,
            fill=self.fill or (0, 0, 0),
            reduced_decoding=False,
        )

    def normalisation(self) -> Normalisation:
        filled = self.over(USUAL)
        mean, std = np.asarray(filled.mean), np.asarray(filled.std)
        if mean.shape != (3,) or not np.isfinite(mean).all():
            raise UsageError(f"mean must be three numbers, not {filled.mean}")
        if std.shape != (3,) or not np.isfinite(std).all() or std.min() <= 0:
            raise UsageError(f"std must be three numbers, above 0, not {filled.std}")
        if std.max() > 2 or np.abs(mean).max() > 1:
            raise UsageError(
                f"mean and std are for levels of 0 to 1, so {filled.mean} and {filled.std} cannot be meant; divide "
                "both by 255. For a network that takes levels of 0 to 255 less a mean, std is 0.0039216"
            )
        if self.channels not in (None, "rgb", "bgr"):
            raise UsageError(f"channels must be rgb or bgr, not {self.channels!r}")
        return Normalisation.model_validate({"mean": mean.tolist(), "std": std.tolist(), "channels": filled.channels})

    def view_ranges(self) -> ViewRanges:
        """Return the given ranges, or mild changes to the plain view. A lesion has no way up; other subjects may.

        The plain view has the middle scale, and must be the input image itself, so given scales are centred on 1.
        """
        if self.views:
            middle = sum(self.views.scale) / 2
            return self.views.model_copy(update={"scale": tuple(scale / middle for scale in self.views.scale)})
        return ViewRanges(
            scale=(0.8, 1.2),
            rotation=10 if self.upright else 180,
            shift=0.03,
            flip_horizontal=True,
            flip_vertical=not self.upright,
            brightness=0.1,
            contrast=0.1,
            saturation=0.1,
            hue=0.01,
        )


USUAL = ModelDescription(
    size=DEFAULT_SIZE,
    fit=Fit.CROP,
    interpolation=Interpolation.BILINEAR,
    crop=1,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    channels="rgb",
)
"""What is assumed where nothing is said: torchvision's Resize and CenterCrop, and ImageNet's statistics."""


@dataclass(frozen=True)
class Loaded:
    """A network, with what its source knows about it."""

    network: nn.Module | Path
    """A module, or an ONNX file."""
    published: ModelDescription = ModelDescription()
    """What its source says."""
    usual: ModelDescription = ModelDescription()
    """What is only likely, from its architecture."""
    transform: Callable[[Any], Any] | None = None
    """The owner's own preprocessing, from which `published` was measured."""
    provenance: Mapping[str, str] = field(default_factory=dict)
    """Its architecture's name and its file's hash, where the network itself does not tell them."""
