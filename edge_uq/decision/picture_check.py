"""The learnt check of the picture: one linear layer on the channel statistics that the network gives anyway."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edge_uq.arrays import Flags, Floats, Tensors
from edge_uq.result import Reason

LEARNT_REASONS = {f"check/{reason}": reason for reason in Reason}
"""By the names of the check's scores, which are kept beside the distances."""


@dataclass(frozen=True)
class PictureCheck:
    """Each row scores one kind of unfit picture against a usable one. Above 0, the picture is of that kind."""

    weights: Floats
    """(rows, K)"""
    biases: Floats
    """(rows,), with the threshold taken off."""
    reasons: tuple[Reason, ...]
    """For each row."""

    def scores(self, statistics: Floats) -> dict[str, Floats]:
        """Return (...) for each reason. In each of `parts`, all but the highest row's reason get minus infinity."""
        return {name: score for part in self.parts for name, score in part._leading_scores(statistics).items()}

    @cached_property
    def parts(self) -> list["PictureCheck"]:
        """The rows for spoilt pictures, and those for a maker's rejects. Fitted apart, their scores do not compare."""
        return [self.rows(chosen) for chosen in (~self.is_reject, self.is_reject) if chosen.any()]

    @property
    def is_reject(self) -> Flags:
        return np.array([reason is Reason.UNSUITABLE for reason in self.reasons], bool)

    def _leading_scores(self, statistics: Floats) -> dict[str, Floats]:
        rows = np.vecdot(self.weights, statistics[..., None, :]) + self.biases
        highest, leader = rows.max(axis=-1), rows.argmax(axis=-1)
        leads = np.array([gives[leader] for gives in self.rows_by_name.values()])
        return dict(zip(self.rows_by_name, np.where(leads, highest, -np.inf), strict=True))

    @cached_property
    def rows_by_name(self) -> dict[str, Flags]:
        """For the name of each score, (rows,): the rows that give its reason."""
        return {f"check/{reason}": np.array([one is reason for one in self.reasons]) for reason in self.reasons}

    def rows(self, chosen: Flags) -> "PictureCheck":
        reasons = tuple(reason for reason, kept in zip(self.reasons, chosen, strict=True) if kept)
        return PictureCheck(self.weights[chosen], self.biases[chosen], reasons)

    def __add__(self, other: "PictureCheck") -> "PictureCheck":
        weights, biases = np.concatenate([self.weights, other.weights]), np.concatenate([self.biases, other.biases])
        return PictureCheck(weights, biases, self.reasons + other.reasons)

    def tensors(self) -> Tensors:
        reasons = np.frombuffer(" ".join(self.reasons).encode(), np.uint8)
        return {"check.weights": self.weights, "check.biases": self.biases, "check.reasons": reasons}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "PictureCheck | None":
        if "check.weights" not in tensors:
            return None
        reasons = tuple(map(Reason, bytes(tensors["check.reasons"]).decode().split()))
        return cls(tensors["check.weights"], tensors["check.biases"], reasons)
