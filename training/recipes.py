"""Named sets of training choices."""

from typing import Any, Literal

from pydantic import Field, ValidationError

from edge_uq.errors import UsageError
from edge_uq.records import Record, first_fault
from edge_uq.views import ViewRanges


class Recipe(Record):
    name: str
    arch: str = "efficientnet_b0"
    pretrained: bool = True
    size: int = Field(default=224, ge=16, le=1024)
    dropout: float = Field(default=0.2, ge=0, lt=1)
    views: ViewRanges

    loss: Literal["ce", "mixup", "bootstrap", "bsm"] = "ce"
    mixup_alpha: float = 0.3
    optimiser: Literal["adam", "adamw"]
    learning_rate: float
    weight_decay: float = 0
    schedule: Literal["one-cycle", "restarts", "exponential"]
    epochs: int = Field(ge=1)
    batch_size: int = Field(default=32, ge=2)
    balanced: bool = True
    """Draw every class equally often, and judge epochs by balanced accuracy."""
    patience: int | None = None
    """Stop after this many epochs without a gain, and keep the best. None runs them all and keeps the last."""
    frozen_stride: int = 0
    """Pretrained stages up to this stride are left as they are."""
    rebalance: bool = False
    """After training, take the pull towards common classes out of the last layer's bias."""
    bfloat16: bool = False

    seed: int = Field(default=0, ge=0)
    split_seed: int = Field(default=0, ge=0)
    excluded_classes: tuple[str, ...] = ()
    label_noise: float = Field(default=0, ge=0, lt=1)
    train_fraction: float = Field(default=1, gt=0, le=1)

    def changed(self, **changes: Any) -> "Recipe":
        """This recipe with other values; None leaves a value as it is."""
        try:
            return Recipe.model_validate(dict(self) | {k: v for k, v in changes.items() if v is not None})
        except ValidationError as error:
            raise UsageError(first_fault(error)) from error


_ANY_WAY_UP = ViewRanges(ratio=1.1, rotation=180, flip_horizontal=True, flip_vertical=True)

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
    optimiser="adam",
    learning_rate=5e-4,
    weight_decay=5e-4,
    schedule="exponential",
    epochs=100,
    balanced=False,
    patience=20,
)

RECIPES = {recipe.name: recipe for recipe in (FINETUNE, COMBALIA, GE)}


def recipe_named(name: str) -> Recipe:
    if name.lower() not in RECIPES:
        raise UsageError(f"no recipe is called {name}; choose from {', '.join(RECIPES)}")
    return RECIPES[name.lower()]
