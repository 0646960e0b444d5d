"""What a set of images can support, said before any is sampled; and afterwards, what the calibration clears."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.calibration import metrics, risk_control
from edge_uq.calibration.fitting.measurement import CalibrationImages, CalibrationOutputs
from edge_uq.calibration.fitting.promises import Promises
from edge_uq.calibration.fitting.screening import Screening
from edge_uq.calibration.samples import summarise
from edge_uq.data.datasets import class_numbers
from edge_uq.data.grouping import GroupedImage
from edge_uq.data.names import split_named
from edge_uq.decision import thresholds
from edge_uq.decision.correction import CORRECTION
from edge_uq.decision.thresholds import Calibration, Policy, PromisedGroup
from edge_uq.decision.verdict import AcceptRule, method_calibration
from edge_uq.errors import DataError
from edge_uq.names import Split, SplitFingerprints
from edge_uq.progress import format_names

log = logging.getLogger(__name__)

_TIMES_AS_MANY = 3


def refuse_training_set(data: Path, images: Sequence[GroupedImage], seen: SplitFingerprints) -> None:
    """Raise DataError for a set that is named for training, unless a split or the model's record says more."""
    if seen.get(Split.TRAIN) or any(image.example.given_split for image in images):
        return
    path = data.resolve()
    named = (split_named(path.stem) or split_named(path.parent.name)) if path.is_file() else split_named(path.name)
    if named == Split.TRAIN:
        raise DataError(
            f"{data}: its name says that these are training images, whose thresholds would accept far too much; "
            "give images that did not train the network or, if these did not, rename the set"
        )


def report_support(
    images: CalibrationImages, classes: Sequence[str], policy: Policy, earlier: Calibration | None = None
) -> None:
    """Log which of the policy's limits these lesions are enough for, and how many more of which class the rest need."""
    lesions = images.lesions()
    count = int(lesions.max()) + 1
    log.info("%d images of %d lesions calibrate", len(lesions), count)
    if policy.max_error and count < (needed := risk_control.min_lesions(policy.max_error)):
        log.warning(
            "too few for an error limit of %g, so every image will be referred; it takes at least %d more lesions",
            policy.max_error, needed - count,
        )  # fmt: skip
    if not (policy.critical and policy.sensitivity):
        return
    labels = class_numbers([image.example for image in images.held_out], classes)
    promised = Promises(labels, lesions, classes, policy, earlier).promised
    if inherited := [group.classes[0] for group in promised if group.of_maker]:
        log.info("too few lesions of %s here, so the maker's evidence stays for those", format_names(inherited, 20))
    groups = [group for group in promised if not group.of_maker]
    if enough := [_named(group) for group in groups if group.max_cleared is not None]:
        log.info("they support a sensitivity of %g for %s", policy.sensitivity, format_names(enough, 20))
    needed = risk_control.min_lesions(1 - policy.sensitivity)
    for group in groups:
        if group.max_cleared is None:
            remedy = f"add {needed - group.lesions} more"
            if (reachable := risk_control.error_bound(0, group.lesions)) < 0.5:
                remedy += f", or give --sensitivity {int(100 - 100 * reachable) / 100:g}"
            log.warning(
                "nothing will be cleared: a sensitivity of %g needs %d lesions of %s, and there are %d; %s",
                policy.sensitivity, needed, " or ".join(group.classes), group.lesions, remedy,
            )  # fmt: skip
        elif len(group.classes) > 1:
            counts = {name: len(set(lesions[labels == classes.index(name)])) for name in group.classes}
            more = format_names((f"{needed - count} more of {name}" for name, count in counts.items()), 20)
            log.info("a promise for each of %s on its own needs %s", format_names(group.classes, 20), more)


def report_outlook(
    outputs: CalibrationOutputs, calibration: Calibration, classes: Sequence[str], earlier: Calibration | None = None
) -> None:
    """Log what the first method clears of the harmless calibration images, at its default sampling."""
    if not outputs.samples:
        return
    method, samples = next(iter(outputs.samples.items()))
    adaptive = method in calibration.adaptive
    fitted, _ = method_calibration(calibration, method, None if adaptive else samples.shape[1])
    correction, policy = outputs.distances.get(CORRECTION), calibration.policy
    mean = summarise(samples, calibration.stopping if adaptive else None, correction).mean
    _warn_if_it_guesses(mean, outputs, classes)
    if cause := calibration.why_nothing_is_accepted(fitted):
        log.warning("every image will be referred: %s", cause)
    rule = AcceptRule.of(calibration, fitted, classes)
    harmless = ~rule.is_critical[outputs.labels]
    if not (policy.critical and policy.sensitivity and harmless.any()):
        return
    probabilities, barred = thresholds.calibrated(mean, correction, calibration, fitted, classes)
    screened = Screening.of(calibration).reasons(outputs)

    def share_cleared(rule: AcceptRule) -> float:
        decisions = rule.apply(probabilities, screened, barred=barred)
        return float((decisions.accepted & ~rule.is_critical[decisions.labels])[harmless].mean())

    rules = {point.sensitivity: rule.at(point) for point in fitted.alternatives} | {policy.sensitivity: rule}
    earlier = earlier if calibration.maker else None
    promises = Promises(outputs.labels, outputs.lesions, classes, policy, earlier, calibration.lesions is not None)
    log.info("of the %d harmless calibration images:", harmless.sum())
    hoped_threshold = risk_control.MAX_RISK  # As in the fit, no higher sensitivity gets a looser threshold.
    for rate, promised in promises.groups.items():
        groups = [group for group in promised if not group.of_maker]
        risks = {group: promises.lowest_risks(probabilities, group) for group in groups}
        if scarce := [group for group in groups if group.max_cleared is None]:
            missing = risk_control.min_lesions(1 - rate) - scarce[0].lesions
            advice = f"it needs {missing} more lesions of {' or '.join(scarce[0].classes)}"
        else:
            limiting = min(groups, key=lambda group: risks[group][group.max_cleared or 0])
            hoped_threshold = min(hoped_threshold, *(_threshold_with_more(one, risks[one], rate) for one in groups))
            hoped = share_cleared(replace(rules[rate], risk_threshold=hoped_threshold))
            advice = f"{_named(limiting)} sets the limit"
            if hoped >= share_cleared(rules[rate]) + 0.01:
                names = ", ".join(name for name in classes if any(name in group.classes for group in groups))
                added = (_TIMES_AS_MANY - 1) * sum(group.lesions for group in groups)
                advice += f"; {added} more lesions like these ({names}) would clear about {hoped:.0%}"
            else:
                advice += "; more lesions would not help"
        mark = " (chosen)" if rate == policy.sensitivity else ""
        log.info("  --sensitivity %g%s clears %.0f%%: %s", rate, mark, 100 * share_cleared(rules[rate]), advice)
    log.info("more lesions must be an unselected run of patients: picking clear cases would void the promise")


def _named(group: PromisedGroup) -> str:
    return f"{' + '.join(group.classes)} ({group.lesions} lesions)"


def _threshold_with_more(group: PromisedGroup, risks: Floats, sensitivity: float) -> float:
    """Estimate a group's threshold with several times as many lesions, whose bound would lie nearer to the rate."""
    lesions = _TIMES_AS_MANY * group.lesions
    quantile = (risk_control.allowed_errors(lesions, 1 - sensitivity) + 1) / (lesions + 1)
    return float(np.quantile(np.minimum(risks, risk_control.MAX_RISK), quantile, method="weibull"))


def _warn_if_it_guesses(mean: Floats, outputs: CalibrationOutputs, classes: Sequence[str]) -> None:
    present = len(np.unique(outputs.labels))
    score = metrics.balanced_accuracy(mean.argmax(axis=1) == outputs.labels, outputs.labels)
    if present > 1 and score < 1 / present + 0.05:
        log.warning(
            "its balanced accuracy on the calibration images is %.2f, no better than guessing; "
            "check the preprocessing, and that its outputs are in the order %s",
            score,
            format_names(classes, 20),
        )
