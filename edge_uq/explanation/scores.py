"""Each score that the verdict rests on, beside its threshold."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from edge_uq.decision.limits import Comparison, Limit, Scores, barring_limits
from edge_uq.decision.thresholds import Calibration, MethodCalibration, rescale
from edge_uq.decision.verdict import AcceptRule
from edge_uq.result import Reason, Result


@dataclass(frozen=True)
class Score:
    name: str
    value: float
    must_be: Comparison
    threshold: float | None
    """None where no value would pass."""
    reason: Reason
    """What the result says if it does not pass."""
    passed: bool
    title: str | None = None
    """The name with its class in words, if it holds one."""

    def texts(self) -> tuple[str, str]:
        """Return the value and what it must be, with enough digits to tell it from the threshold and from 1."""
        others = {1.0, self.threshold or 0.0} - {self.value}
        digits = 3
        while digits < 17 and any(f"{self.value:.{digits}g}" == f"{other:.{digits}g}" for other in others):
            digits += 1
        limit = "none would pass" if self.threshold is None else f"{self.must_be} {self.threshold:.{digits}g}"
        return f"{self.value:.{digits}g}", limit


def listed(limits: Iterable[Limit], scores: Scores, titles: Mapping[str, str]) -> Iterator[Score]:
    """Yield the rows that apply to one image. `titles` has each class's name in words, in the classes' order."""
    for limit in limits:
        name, title, value = limit.title, None, float(limit.read(scores, limit.score))
        # The learnt check gives minus infinity for every reason but its leading one.
        if name is None or value == -np.inf or (limit.unless and limit.read(scores, limit.unless)):
            continue
        if limit.of_class is not None:
            name, title = (f"{name} of {words}" for words in list(titles.items())[limit.of_class])
        yield Score(name, value, limit.must_be, limit.threshold, limit.reason, bool(limit.passed(scores)), title)


def answer_scores(
    result: Result, calibration: Calibration, fitted: MethodCalibration, titles: Mapping[str, str]
) -> list[Score]:
    """Return what the accept rule asks of the calibrated probabilities."""
    classes, label = list(titles), result.label
    rule, chances = AcceptRule.of(calibration, fitted, classes), np.array(list(result.probabilities.values()))
    scores = rule.scores(chances, np.array(classes.index(label)), barred=False)
    rows = list(listed(rule.limits(), scores, titles))
    if Reason.CRITICAL_LIKELY in result.reasons:
        rows = [replace(row, reason=Reason.CRITICAL_LIKELY) for row in rows]
    if rule.rules_out and scores["called critical"]:
        # To be cleared, the label would have to fall behind a harmless class.
        harmless = max(chances[~rule.is_critical].tolist(), default=None)
        name, title = f"chance of {label}", f"chance of {titles[label]}"
        rows.append(Score(name, result.confidence, "under", harmless, Reason.CRITICAL_LIKELY, False, title))
    if fitted.maker:
        # The rule knows only whether the image is `barred`. These are the limits behind that.
        mean = np.array(list(result.raw_probabilities.values()))
        makers = {"maker's chance": rescale(mean, fitted.maker.slope, np.array(fitted.maker.offsets))}
        rows += listed(barring_limits(calibration, fitted.maker, classes), makers, titles)
    return rows
