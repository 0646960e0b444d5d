"""Telling what a user's network gives: logits or probabilities, for every class or for the second of two."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.errors import ExportError
from edge_uq.imaging.input_spec import InputSpec

# Below it, float32 probabilities are too coarse for their logarithms to match between engines.
MIN_PROBABILITY = 1e-7


@dataclass(frozen=True)
class OutputKind:
    probabilities: bool
    one_column: bool

    @classmethod
    def of(cls, run: Callable[[Floats], Floats], spec: InputSpec, classes: int) -> "OutputKind":
        """`run` takes one view. Levels far outside 0 to 255 take logits out of 0 to 1, and never probabilities."""
        noise = np.random.default_rng(0).normal(size=(1, *spec.shape)).astype(np.float32)
        found = np.stack([run(mean + spread * noise) for mean in (128, -3000, 3000) for spread in (50, 2000)])
        if found.shape[1:] != (1, classes) and (found.shape[1:], classes) != ((1, 1), 2):
            raise ExportError(
                f"the network gives {found.shape[1:]} for one image, but {classes} classes are named; "
                "name every class, in the order of its outputs"
            )
        if not np.isfinite(found[0]).all():
            raise ExportError("the network gives NaN or infinity; check its weights")
        rows = found[np.isfinite(found).all(axis=(1, 2)), 0]
        bounded, one_column = bool(((rows >= 0) & (rows <= 1)).all()), rows.shape[1] == 1
        if one_column or np.allclose(rows.sum(axis=1), 1, atol=1e-3):
            return cls(bounded, one_column)
        if bounded and np.ptp(rows) > 0.9:
            raise ExportError("the network ends in a sigmoid for each class; edge-uq needs one class for each image")
        return cls(False, False)

    def logits(self, output: Floats) -> Floats:
        if self.one_column:
            output = np.concatenate([1 - output if self.probabilities else 0 * output, output], axis=1)
        return np.log(np.maximum(output, MIN_PROBABILITY)) if self.probabilities else output
