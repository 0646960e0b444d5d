"""One image's explanation: what the network was shown, what drove the risk, the samples, and the scores."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from edge_uq.arrays import Floats, Pixels
from edge_uq.decision import quality
from edge_uq.decision.limits import ood_limits
from edge_uq.decision.thresholds import Policy, calibrated
from edge_uq.decision.verdict import DecisionRule, method_calibration
from edge_uq.explanation import drawing
from edge_uq.explanation.advice import Advice, advise
from edge_uq.explanation.occlusion import HeatMap, heat_map
from edge_uq.explanation.scores import Score, answer_scores, listed
from edge_uq.imaging.loading import InputImage
from edge_uq.result import CalibrationStatus, Result
from edge_uq.runtime.sampler import ImageOutputs, Sampler


@dataclass(frozen=True, eq=False)
class Explanation:
    result: Result
    """The same as `predict` gives."""
    shown: Pixels
    """(height, width, 3): the input image, of which the network saw views."""
    heat_map: HeatMap
    samples: Floats
    """(T, classes): each sample's probabilities before calibration. Their mean is `result.raw_probabilities`."""
    scores: tuple[Score, ...]
    titles: dict[str, str]
    """Each class's name in words."""
    policy: Policy | None

    @property
    def critical(self) -> tuple[str, ...]:
        return self.policy.critical if self.policy else ()

    @property
    def advice(self) -> Advice:
        return advise(self.result, self.policy, self.titles)

    def picture(self) -> Image.Image:
        """Return it as one picture. That of an unfit or unfamiliar image has no diagnosis, risk or heat map."""
        return drawing.sheet(self)


def explain(
    sampler: Sampler,
    rule: DecisionRule,
    image: InputImage,
    quality_scores: Floats,
    outputs: ImageOutputs,
    result: Result,
    adaptive: bool,
) -> Explanation:
    """Explain the result that `rule` gave for these outputs. It runs one more batch, for the heat map."""
    calibration, count = rule.calibration, None if adaptive else result.samples
    fitted, policy = None, calibration.policy if calibration else None
    critical = policy.critical if policy else ()
    titles = {name: sampler.manifest.title(name) for name in rule.classes}
    scores: list[Score] = []
    if calibration and result.calibration is not CalibrationStatus.NONE:
        fitted = method_calibration(calibration, result.method, count)[0]
        scores += answer_scores(result, calibration, fitted, titles)
    (measured,) = rule.distance_scores(outputs.features[None], outputs.statistics[None])
    limits = ood_limits(rule.ood_thresholds(result.method, count)) + rule.picture_limits(measured)
    scores += listed(limits, {**measured, **result.ood_scores, **quality.by_name(quality_scores)}, titles)
    # With no critical class the risk is always 0, and with nothing else it is always 1.
    has_risk = fitted is not None and 0 < len(critical) < len(rule.classes)
    target, classes = ("risk", critical) if has_risk else (f"probability of {result.label}", (result.label,))

    def calibrate(means: Floats, features: Floats) -> Floats:
        if not (calibration and fitted):
            return means
        return calibrated(means, rule.corrections(features), calibration, fitted, rule.classes).probabilities

    heat = heat_map(sampler, image.pixels, target, np.array([name in classes for name in rule.classes]), calibrate)
    return Explanation(result, image.pixels, heat, outputs.samples[result.method], tuple(scores), titles, policy)
