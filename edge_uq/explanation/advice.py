"""What to do about a result, in a clinician's words. The page and the explanation's picture both say this."""

from collections.abc import Mapping
from dataclasses import dataclass

from edge_uq.decision.limits import LIKELY
from edge_uq.decision.thresholds import Policy
from edge_uq.decision.verdict import THRESHOLD_REASONS
from edge_uq.result import PLAIN_WORDS, Reason, Result, Verdict
from edge_uq.schema import StrEnum

_ABOUT_THE_MODEL = frozenset({Reason.UNCALIBRATED, Reason.NEW_CAMERA})


class Action(StrEnum):
    """What to do. The verdict alone does not say, since selective classification accepts a cancer as a cancer."""

    PRIORITY = "priority"
    REFER = "refer"
    RETAKE = "retake"
    MONITOR = "monitor"
    USE = "use"
    """An accepted label of a model that has no critical class. It does not say that the lesion is harmless."""


@dataclass(frozen=True)
class Advice:
    action: Action
    headline: str
    answer: str
    """The label with its figures, or why there is none."""
    reasons: tuple[str, ...]
    judged: bool
    """False for a picture that is unfit or unfamiliar. Its label, risk and heat map must then not be shown."""

    def may_show(self, reason: Reason) -> bool:
        """Return whether this reason, or a score that stands for it, can be shown without implying a diagnosis."""
        return self.judged or reason not in THRESHOLD_REASONS


def faults_of_the_picture(result: Result) -> list[Reason]:
    """Return the reasons that are neither about the diagnosis nor about the model. With any, no diagnosis is shown."""
    return [reason for reason in result.reasons if reason not in THRESHOLD_REASONS | _ABOUT_THE_MODEL]


def advise(result: Result, policy: Policy | None, titles: Mapping[str, str]) -> Advice:
    """`titles` has each class's name in words. A bundle without a calibration has no policy."""
    if faults_of_the_picture(result):
        return _without_diagnosis(result)
    critical, title = policy.critical if policy else (), titles[result.label]
    reasons = tuple(PLAIN_WORDS[reason] for reason in result.reasons)
    if result.label in critical:
        action, headline = Action.PRIORITY, f"Refer as a priority: {title} is suspected"
    elif result.risk is not None and result.risk >= LIKELY:
        action, headline = Action.PRIORITY, "Refer as a priority: a critical class is likely"
    elif result.verdict is not Verdict.ACCEPT:
        action, headline = Action.REFER, "Refer: a clinician must judge this lesion"
    elif critical:
        action, headline = Action.MONITOR, "Monitor: the risk of a critical class is low"
        reasons = ("A few critical lesions get this answer too. Refer one that changes, or that worries you.",)
    else:
        action, headline = Action.USE, f"Use this answer: {title}"
    return Advice(action, headline, _answer(result, policy, title), reasons, judged=True)


def percent(chance: float) -> str:
    """Rounding must not turn near-certainty into certainty."""
    if chance < 0.001:
        return "under 0.1%"
    return "over 99.9%" if chance > 0.999 else f"{chance:.1%}"


def _without_diagnosis(result: Result) -> Advice:
    reasons = tuple(PLAIN_WORDS[reason] for reason in result.reasons if reason not in THRESHOLD_REASONS)
    if result.verdict is Verdict.RETAKE:
        answer = "Nothing is ruled out. If you cannot get a better picture, a clinician must judge the lesion."
        return Advice(Action.RETAKE, "Retake: the picture is not fit to be judged", answer, reasons, judged=False)
    answer = "Nothing is ruled out. Check that it is the right picture; if it is, a clinician must judge the lesion."
    return Advice(Action.REFER, "Refer: the model cannot judge this picture", answer, reasons, judged=False)


def _answer(result: Result, policy: Policy | None, title: str) -> str:
    if policy is None or result.risk is None:
        return f"The likeliest class is {title}. There is no calibrated confidence or risk."
    label = f"{title} (confidence {percent(result.confidence)})"
    if result.verdict is Verdict.ACCEPT and not policy.rules_out:
        answer = f"The answer is {label}."
    else:
        answer = f"The likeliest class is {label}, which is only a hint."
    return f"The risk of a critical class is {percent(result.risk)}. {answer}" if policy.critical else answer
