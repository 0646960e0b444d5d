"""Adaptive sampling: when more samples are unlikely to change the answer."""

from typing import Annotated

import numpy as np
from pydantic import Field

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.schema import FrozenModel, stored_as

# Four samples often settle the class, but too seldom the verdict.
CHECKPOINTS = (8, 12, 16, 24, 32)
FORMAT_2_CHECKPOINTS = (4, 8, 12, 16, 24, 32, 48)


class StoppingRule(FrozenModel):
    """It sees raw samples only. A calibration stores its rule, and is fitted to what the rule gives."""

    checkpoints: tuple[int, ...] = Field(min_length=1)
    """The numbers of samples at which it looks. The last one always stops."""
    standard_errors: float = 2.5
    """How far the likeliest class must lead every other."""
    min_spread: Annotated[float, stored_as("least_spread")] = 0.25
    """Divided by the number of samples, it is added to the variance: a few samples can agree by chance."""

    @classmethod
    def up_to(cls, samples: int, networks: int = 1, checkpoints: tuple[int, ...] = CHECKPOINTS) -> "StoppingRule":
        """Return the rule for a calibration of this many samples. Every member of an ensemble runs before it stops."""
        most = min(samples, max(checkpoints[-1], networks))
        return cls(checkpoints=(*(count for count in checkpoints if networks <= count < most), most))

    def settled(self, samples: Floats) -> Flags:
        """Return (...): whether sampling may stop, from (..., T, classes) samples, where T is a checkpoint."""
        count = samples.shape[-2]
        if count >= self.checkpoints[-1]:
            return np.ones(samples.shape[:-2], bool)
        samples = samples.astype(np.float64)
        likeliest = samples.mean(axis=-2).argmax(axis=-1)[..., None]
        leads = np.take_along_axis(samples, likeliest[..., None], axis=-1) - samples
        error = np.sqrt((leads.var(axis=-2, ddof=1) + self.min_spread / count) / count)
        clear = leads.mean(axis=-2) >= self.standard_errors * error
        return np.asarray((clear | (np.arange(samples.shape[-1]) == likeliest)).all(axis=-1))

    def counts(self, samples: Floats) -> Integers:
        """Return (N,): where it would have stopped, from (N, T, classes) samples up to the last checkpoint."""
        stops = np.stack([self.settled(samples[:, :count]) for count in self.checkpoints])
        return np.array(self.checkpoints)[stops.argmax(axis=0)]
