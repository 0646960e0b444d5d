"""The ways of sampling, and which view, mask and network each sample gets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_uq.arrays import Integers
from edge_uq.errors import check_integer
from edge_uq.schema import StrEnum

DEFAULT_T = 100
MAX_T = 4096
NO_MASK = -1


def check_samples(samples: int) -> None:
    check_integer("T", samples, 1, MAX_T)


class Method(StrEnum):
    BOTH = "both"
    DROPOUT = "dropout"
    TTA = "tta"
    SINGLE = "single"
    BSM = "bsm"

    @property
    def varies_views(self) -> bool:
        return self in (Method.BOTH, Method.TTA)

    @property
    def varies_masks(self) -> bool:
        return self in (Method.BOTH, Method.DROPOUT)

    @property
    def is_sampled(self) -> bool:
        return self.varies_views or self.varies_masks

    @property
    def contains(self) -> tuple["Method", ...]:
        """The methods that an export of this one calibrates, itself first. BSM is calibrated as `single`."""
        within = (Method.DROPOUT, Method.TTA) if self is Method.BOTH else ()
        return (self, *within, Method.SINGLE) if self.is_sampled else (Method.SINGLE,)


@dataclass(frozen=True)
class Rows:
    """Forward passes: for each, the number of its view, of its mask and of its network."""

    view: Integers
    mask: Integers
    network: Integers

    def __len__(self) -> int:
        return len(self.view)

    @classmethod
    def of(cls, method: Method, samples: range, networks: int) -> "Rows":
        """Sample i has view i, mask i or both, and the networks take turns. `single` runs each network once."""
        number = np.arange(samples.start, samples.stop) if method.is_sampled else np.arange(networks)
        return cls(
            number if method.varies_views else np.zeros_like(number),
            number if method.varies_masks else np.full_like(number, NO_MASK),
            number % networks,
        )

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in ("view", "mask", "network")))
