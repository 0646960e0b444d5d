"""The table that a verdict comes from: each row is a score, a comparison, a threshold and a reason.

The runtime applies it to arrays, a standalone file to its graph's values, and an explanation lists it.
"""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from edge_uq.decision import quality
from edge_uq.decision.ood_scores import DISTANCES, OOD_SCORES
from edge_uq.decision.picture_check import LEARNT_REASONS
from edge_uq.decision.thresholds import Calibration, MakerScaling, maker_limits
from edge_uq.result import Reason

Comparison = Literal["at least", "at most", "under"]
Scores = Mapping[str, Any]
"""By name, (...) or (..., classes) values: NumPy's, or those of a graph, which take the same operators."""

LIKELY = 0.5
"""From this risk on, a critical class is likely and not only possible."""
_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_UNREACHABLE = float(np.finfo(np.float32).max)


class Limit(NamedTuple):
    score: str
    must_be: Comparison
    threshold: float | None
    """None where no value would be enough."""
    reason: Reason
    """What the result says if the score fails."""
    title: str | None = None
    """What an explanation calls the score. Without one, the row is not shown."""
    unless: str | None = None
    """A score of 0 or 1. Where it is 1, the row does not apply."""
    of_class: int | None = None
    """The class that is meant, where the scores have a value for each."""

    def read(self, scores: Scores, name: str) -> Any:
        return scores[name] if self.of_class is None else scores[name][..., self.of_class]

    def passed(self, scores: Scores) -> Any:
        """Return (...). Each comparison asks that all is well, so that a NaN fails it."""
        threshold = _UNREACHABLE if self.threshold is None else self.threshold
        passed = _COMPARISONS[self.must_be](self.read(scores, self.score), threshold)
        return passed | (self.read(scores, self.unless) > 0) if self.unless else passed


def failures(limits: Iterable[Limit], scores: Scores) -> dict[Reason, Any]:
    """Return (...) for each reason of these rows: whether any that gives it fails."""
    failed: dict[Reason, Any] = {}
    for limit in limits:
        fails = ~limit.passed(scores)
        failed[limit.reason] = failed[limit.reason] | fails if limit.reason in failed else fails
    if Reason.CRITICAL_LIKELY in failed:
        # What is likely is not called possible as well.
        failed[Reason.CRITICAL_POSSIBLE] = failed[Reason.CRITICAL_POSSIBLE] & ~failed[Reason.CRITICAL_LIKELY]
    return failed


def quality_limits(thresholds: Mapping[str, float]) -> list[Limit]:
    """Return the rows for `quality.by_name`'s scores, from the stored thresholds. Near black is always too dark."""
    limits = [Limit(quality.HIGHEST, "at least", quality.DARKEST_USABLE, Reason.TOO_DARK, "highest level")]
    for name, check in quality.CHECKS.items():
        if name in thresholds:
            limits.append(Limit(name, check.must_be, check.sign * thresholds[name], check.reason, check.title))
    return limits


def learnt_limits(scores: Scores, disabled: Collection[Reason]) -> list[Limit]:
    """Return a row for each of the learnt check's own among these scores."""
    reasons = {name: LEARNT_REASONS[name] for name in scores if name in LEARNT_REASONS}
    return [Limit(name, "at most", 0, one, "learnt check") for name, one in reasons.items() if one not in disabled]


def ood_limits(thresholds: Mapping[str, float]) -> list[Limit]:
    return [
        Limit(name, "at most", threshold, OOD_SCORES[name].reason, f"{name} distance" if name in DISTANCES else name)
        for name, threshold in thresholds.items()
    ]


def rule_out_limits(risk_threshold: float | None) -> list[Limit]:
    """Return the accept rule where only the risk counts. `AcceptRule.scores` describes the scores."""
    highest_risk = LIKELY if risk_threshold is None else min(risk_threshold, LIKELY)
    return [
        Limit("risk", "under", highest_risk, Reason.CRITICAL_POSSIBLE, "risk"),
        Limit("barred", "at most", 0, Reason.CRITICAL_POSSIBLE),
        Limit("risk", "under", LIKELY, Reason.CRITICAL_LIKELY),
        Limit("called critical", "at most", 0, Reason.CRITICAL_LIKELY),
    ]


def selective_limits(
    accept_threshold: float | None, risk_threshold: float | None, set_thresholds: Mapping[int, float]
) -> list[Limit]:
    """Return the accept rule where the label counts too. `set_thresholds` are the critical classes', by place."""
    possible = Reason.CRITICAL_POSSIBLE
    limits = [
        Limit("confidence", "at least", accept_threshold, Reason.UNCERTAIN, "confidence"),
        Limit("barred", "at most", 0, possible, unless="called critical"),
    ]
    if risk_threshold is not None:
        limits.append(Limit("risk", "under", risk_threshold, possible, "risk", unless="called critical"))
    # The prediction set may hold no critical class but the label.
    for place, threshold in set_thresholds.items():
        limits.append(Limit("chance", "under", threshold, possible, "chance", unless="is label", of_class=place))
    return limits


def barring_limits(calibration: Calibration, maker: MakerScaling, classes: Sequence[str]) -> list[Limit]:
    """Return the rows behind `barred`: the maker's limit on each critical class that a site had too few lesions of."""
    name, thresholds = "maker's chance", maker_limits(calibration.promised, maker, classes).tolist()
    return [
        Limit(name, "under", threshold, Reason.CRITICAL_POSSIBLE, name, of_class=place)
        for place, threshold in enumerate(thresholds)
        if threshold <= 1
    ]
