"""Named sets of training choices."""

from typing import Any, Literal

from pydantic import Field, ValidationError

from edge_uq.errors import UsageError
from edge_uq.imaging.input_spec import Fit, InputSpec, Interpolation, Surround
from edge_uq.names import Split
from edge_uq.schema import FrozenModel, first_error
from edge_uq.views import ViewRanges


class Recipe(FrozenModel):
    name: str
    arch: str = "efficientnet_b0"
    pretrained: bool = True
    size: int = Field(default=224, ge=16, le=1024)
    fit: Fit = Fit.CROP
    interpolation: Interpolation = Interpolation.LANCZOS
    surround: Surround = Surround.IGNORE
    dropout: float = Field(default=0.2, ge=0, lt=1)
    views: ViewRanges
    """For test-time augmentation, and for training unless it has ranges of its own."""
    training_views: ViewRanges | None = None
    artefacts: bool = False
    """Train with colour casts, round fields, rulers and ink marks."""
    robust: bool = False
    """Also train with darker skin and other cameras' processing, and teach the network to doubt spoilt pictures."""

    loss: Literal["ce", "mixup", "bootstrap", "bsm"] = "ce"
    noise_model: Literal["linear-probe", "beta-mixture"] = "linear-probe"
    """How `bootstrap` and `bsm` find wrong labels. Ge et al. use the beta mixture."""
    mixup_alpha: float = 0.3
    optimiser: Literal["adam", "adamw"]
    learning_rate: float = Field(gt=0)
    weight_decay: float = 0
    schedule: Literal["one-cycle", "restarts", "exponential"]
    epochs: int = Field(ge=1)
    batch_size: int = Field(default=32, ge=2)
    balanced: bool = True
    """Draw classes by `class_power`, not every image once, and judge epochs by balanced accuracy."""
    class_power: float = Field(default=0, ge=0, le=1)
    """A class is drawn in proportion to its number of images to this power; at 0, all equally often."""
    patience: int | None = None
    """Stop after this many epochs without a gain, and keep the best. None runs them all and keeps the last."""
    frozen_stride: int = Field(default=0, ge=0)
    """Pretrained stages up to this stride are left as they are."""
    keep_initial: float = Field(default=0, ge=0, lt=1)
    """With an initial run: its weights' share in an average with the trained ones (Wortsman et al. 2022)."""
    rebalance: bool = False
    """After training, take the pull towards common classes out of the last layer's bias."""
    bfloat16: bool = False

    seed: int = Field(default=0, ge=0)
    split_seed: int = Field(default=0, ge=0)
    split_shares: dict[Split, float] = {  # noqa: RUF012 (pydantic copies it)
        Split.TRAIN: 0.64,
        Split.STOPPING: 0.06,
        Split.CALIBRATION: 0.1,
        Split.TEST: 0.2,
    }
    excluded_classes: tuple[str, ...] = ()
    label_noise: float = Field(default=0, ge=0, lt=1)
    train_fraction: float = Field(default=1, gt=0, le=1)

    @property
    def bootstraps(self) -> bool:
        return self.loss in ("bootstrap", "bsm")

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(
            height=self.size, width=self.size, fit=self.fit, interpolation=self.interpolation, surround=self.surround
        )

    @property
    def network_size(self) -> int:
        return self.views.size or self.size

    def changed(self, **changes: Any) -> "Recipe":
        """Return this recipe with other values; None leaves a value as it is."""
        try:
            return Recipe.model_validate(dict(self) | {k: v for k, v in changes.items() if v is not None})
        except ValidationError as error:
            raise UsageError(first_error(error)) from error


_ANY_WAY_UP = ViewRanges(ratio=1.1, rotation=180, flip_horizontal=True, flip_vertical=True)

# Test-time views show nearly all of the frame, and the plain one exactly all. Training goes further.
_WHOLE_FRAME_VIEWS = ViewRanges(
    scale=(0.9, 1.1),
    rotation=10,
    quarter_turns=True,
    flip_horizontal=True,
    flip_vertical=True,
    brightness=0.08,
    contrast=0.08,
    saturation=0.08,
    hue=0.005,
)

_WHOLE_FRAME_TRAINING = ViewRanges(
    scale=(0.55, 1.2),
    ratio=1.25,
    rotation=30,
    quarter_turns=True,
    shift=0.03,
    flip_horizontal=True,
    flip_vertical=True,
    brightness=0.18,
    contrast=0.18,
    saturation=0.18,
    hue=0.015,
)

WHOLE_FRAME = Recipe(
    name="whole-frame",
    arch="efficientnet_lite0.ra_in1k",
    size=160,
    fit=Fit.SQUASH,
    interpolation=Interpolation.BICUBIC,
    surround=Surround.CROP,
    views=_WHOLE_FRAME_VIEWS,
    training_views=_WHOLE_FRAME_TRAINING,
    artefacts=True,
    optimiser="adamw",
    learning_rate=1.5e-3,
    weight_decay=0.05,
    schedule="one-cycle",
    epochs=25,
    class_power=0.5,
    rebalance=True,
    # A limit on the share of cancers that are cleared needs 45 calibration lesions of each.
    split_shares={Split.TRAIN: 0.68, Split.STOPPING: 0.04, Split.CALIBRATION: 0.15, Split.TEST: 0.13},
)

CROPPED = WHOLE_FRAME.changed(
    name="cropped",
    size=192,
    robust=True,
    views=_WHOLE_FRAME_VIEWS.model_copy(update={"scale": (0.5, 0.85), "size": 128}),
    training_views=_WHOLE_FRAME_TRAINING.model_copy(update={"scale": (0.38, 1.08), "size": 128}),
)

TEACHER = WHOLE_FRAME.changed(
    name="teacher", arch="convnext_tiny.fb_in22k", learning_rate=1.5e-4, epochs=11, frozen_stride=4
)

FINETUNE = Recipe(
    name="finetune",
    views=_ANY_WAY_UP.model_copy(
        update={"scale": (0.45, 0.9), "brightness": 0.15, "contrast": 0.15, "saturation": 0.15, "hue": 0.02}
    ),
    optimiser="adamw",
    learning_rate=1e-3,
    weight_decay=0.05,
    schedule="one-cycle",
    epochs=12,
    frozen_stride=4,
    rebalance=True,
)

# Combalia et al. 2020, section 4. The paper gives no period, patience or batch size.
COMBALIA = Recipe(
    name="combalia",
    views=_ANY_WAY_UP.model_copy(
        update={"scale": (0.4, 0.6), "brightness": 0.1, "contrast": 0.1, "saturation": 0.1, "hue": 0.03}
    ),
    optimiser="adam",
    learning_rate=1e-3,
    schedule="restarts",
    epochs=60,
    patience=15,
)

# Ge et al., section 3.2. The paper gives no limit on epochs.
GE = Recipe(
    name="ge",
    arch="resnet18",
    pretrained=False,
    views=ViewRanges(
        rotation=10,
        shift=22 / 224,
        flip_horizontal=True,
        brightness=0.15,
        contrast=0.15,
        saturation=0.15,
        hue=0.15,
        probability=0.5,
    ),
    noise_model="beta-mixture",
    optimiser="adam",
    learning_rate=5e-4,
    weight_decay=5e-4,
    schedule="exponential",
    epochs=100,
    balanced=False,
    patience=20,
)

RECIPES = {recipe.name: recipe for recipe in (WHOLE_FRAME, CROPPED, TEACHER, FINETUNE, COMBALIA, GE)}


def recipe_named(name: str) -> Recipe:
    if name.lower() not in RECIPES:
        raise UsageError(f"no recipe is called {name}; choose from {', '.join(RECIPES)}")
    return RECIPES[name.lower()]
