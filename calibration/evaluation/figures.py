"""The figures that say whether a model is fit to ship."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation import clinical
from edge_uq.calibration.evaluation.bootstrap import Bootstrap, Estimate, Figures
from edge_uq.calibration.evaluation.comparison import Comparison, compare
from edge_uq.calibration.evaluation.groups import column_key
from edge_uq.calibration.evaluation.robustness import CorruptionFigures
from edge_uq.calibration.evaluation.scoring import UNKNOWN_CLASSES, ScoredSets, SetResults
from edge_uq.calibration.evaluation.selection import Scope
from edge_uq.calibration.samples import running_means
from edge_uq.decision import uncertainty
from edge_uq.decision.ood_scores import DISTANCES
from edge_uq.decision.thresholds import Bin, PromisedGroup, calibrated
from edge_uq.decision.verdict import THRESHOLD_REASONS, AcceptRule
from edge_uq.result import CalibrationStatus, Reason, Verdict
from edge_uq.sampling.methods import Method
from edge_uq.schema import FrozenModel

SIMILARITY = "similarity_spearman"
CLINICAL = {
    "sensitivity": "share of critical images not cleared",
    "lesion_sensitivity": "share of critical lesions with no photograph cleared",
    "specificity": "share of the other images cleared",
    "npv": "share of cleared images that are not critical",
    "risk_auc": "AUROC of the risk, for critical against the rest",
    "risk_ece": "calibration error of the risk",
}
OVERALL = {
    "accepted": "share of images accepted",
    "accepted_accuracy": "share of accepted images whose label is right",
    "ood": "share flagged as unfamiliar",
    "balanced_accuracy": "mean recall, deciding as if all classes were equally common",
    "accuracy": "share whose label is right",
    "roc_auc": "each class against the rest, averaged, raw",
    "ece": "calibration error of the confidence",
    "ece_raw": "calibration error of the raw probability",
    "nll": "negative log-likelihood, raw",
    "brier": "Brier score, raw",
    "samples": "mean number of samples",
    SIMILARITY: "entropy against similarity to training",
}
PER_CLASS = ("cleared", "recall", "wrongly_accepted", "coverage", "precision", "confidence", "confidence_raw")
REFERRED_SHARES = np.arange(10) / 10
_LADDER = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
_UNCALIBRATED = "it has no calibration for this method; run `edge-uq calibrate` on labelled images"


class ReferralPoint(FrozenModel):
    referred: float
    """The share of the images."""
    limit: float | None = None
    accuracy: Estimate
    balanced_accuracy: Estimate


class MethodFigures(FrozenModel):
    """From raw probabilities, as in the papers."""

    metrics: Figures
    referral: dict[str, tuple[ReferralPoint, ...]]
    """By the measure that ranks the images."""


class Evaluation(Scope):
    """What `--json` stores."""

    model: str
    backend: str
    method: Method
    samples: int
    """For each image; with adaptive sampling, at most."""
    adaptive: bool
    calibration: CalibrationStatus
    images: int
    lesions: int
    unknown_cleared: int
    """How many images of the `unknown_classes` were cleared."""
    classes: tuple[str, ...]
    titles: dict[str, str]
    """Each class's name in words."""
    critical: tuple[str, ...]
    rules_out: bool
    """Whether `accept` means harmless and nothing else. Otherwise it vouches for the label, which may be a cancer."""
    promised_sensitivity: float | None
    promised_groups: tuple[PromisedGroup, ...]
    promised_max_error: float | None
    prevalence: float | None
    """The critical share that the probabilities were set for, if it is not the calibration images' own."""
    why_nothing_is_accepted: str | None
    clearance: dict[str, int]
    verdicts: dict[Verdict, int]
    reasons: dict[Reason, int]
    metrics: Figures
    """By the names that `--require` uses."""
    confusion: list[list[int]]
    """Rows are true classes, columns predicted ones."""
    reliability: dict[str, tuple[Bin, ...]]
    referral_by_entropy_limit: tuple[ReferralPoint, ...]
    """From raw probabilities, as are `by_method` and `by_samples`."""
    by_method: dict[Method, MethodFigures]
    by_samples: dict[int, Figures]
    """Empty unless the samples were kept."""
    by_sensitivity: dict[str, Figures]
    npv_by_prevalence: Figures
    by_group: dict[str, dict[str, clinical.GroupFigures]]
    """By column, then by group."""
    against: Comparison | None
    corruptions: tuple[CorruptionFigures, ...]
    """Empty unless they were asked for. The first is of the unchanged pictures."""

    def in_words(self, name: str) -> str:
        """Return a class's title, followed by the name that the figures use if that says something else."""
        title = self.titles.get(name, name)
        return title if column_key(title) == column_key(name) else f"{title} ({name})"


def evaluate(scored: ScoredSets, corruptions: Sequence[CorruptionFigures] = ()) -> Evaluation:
    predictor, method, labels, known = scored.predictor, scored.settings.method, scored.labels, scored.known
    answers, results, classes = known.answers, known.results, len(predictor.classes)
    mean = scored.summary(known, method).mean
    raw_right, entropy = mean.argmax(axis=1) == labels, uncertainty.entropy(mean)
    predicted = np.array([predictor.classes.index(result.label) for result in results])
    confidence = np.array([result.confidence for result in results])

    by_method = {kept: _method_figures(scored, kept) for kept in known.samples or [method]}
    figures = by_method[method].metrics | clinical.overall_figures(answers)
    figures |= _verdict_figures(scored, confidence, predicted)
    for name, outside in scored.outside.items():
        figures |= _aurocs(name, known, known.scores(DISTANCES), outside, outside.scores(DISTANCES))
        figures[f"ood.{name}"] = outside.answers.boot.share(np.array([result.ood for result in outside.results]))
        figures[f"accepted.{name}"] = outside.answers.boot.share(outside.answers.accepted)
    if (similarity := scored.similarity) is not None:
        figures[SIMILARITY] = answers.boot.estimate(lambda rows: metrics.spearman(entropy[rows], similarity[rows]))
    reliability = {
        "raw": metrics.reliability(mean.max(axis=1), raw_right),
        "calibrated": metrics.reliability(confidence, answers.right),
    }
    if answers.has_risk:
        reliability["risk"] = metrics.reliability(answers.risk, answers.critical)

    # A method that was not calibrated has no promise, whatever the bundle's other methods have.
    fitted, unknown = scored.fitted(), scored.outside.get(UNKNOWN_CLASSES)
    calibration = predictor.decision_rule.calibration if fitted else None
    policy = calibration.policy if calibration else None
    obstacle = None
    if not answers.accepted.any():
        obstacle = calibration.why_nothing_is_accepted(fitted) if calibration and fitted else _UNCALIBRATED
    return Evaluation(
        **dict(scored.scope),
        model=predictor.name,
        backend=predictor.backend,
        method=method,
        samples=scored.settings.samples,
        adaptive=bool(scored.settings.rule),
        calibration=results[0].calibration,
        images=len(labels),
        lesions=len(set(answers.lesion)),
        unknown_cleared=int(unknown.answers.cleared.sum()) if unknown else 0,
        classes=predictor.classes,
        titles={name: predictor.bundle.manifest.title(name) for name in predictor.classes},
        critical=answers.critical_classes,
        rules_out=clinical.rules_out(predictor),
        promised_sensitivity=policy.sensitivity if policy and policy.critical else None,
        promised_groups=calibration.promised if calibration else (),
        # Formats 1 and 2, which have no sensitivity, fitted their error limit without a bound by lesion.
        promised_max_error=policy.max_error if policy and policy.sensitivity else None,
        prevalence=policy.prevalence if policy else None,
        why_nothing_is_accepted=obstacle,
        clearance=clinical.clearance(answers),
        verdicts={verdict: sum(result.verdict is verdict for result in results) for verdict in Verdict},
        reasons=Counter(reason for result in results for reason in result.reasons),
        metrics=figures,
        confusion=np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, -1).tolist(),
        reliability=reliability,
        referral_by_entropy_limit=referral_by_limit(answers.boot, entropy, raw_right, labels, classes),
        by_method=by_method,
        by_samples=_by_samples(scored),
        by_sensitivity=_by_sensitivity(scored, mean, predicted),
        npv_by_prevalence=clinical.npv_by_prevalence(figures["sensitivity"], figures["specificity"]),
        by_group={
            column: clinical.by_group(answers, [grouping[image.example] for image in known.images])
            for column, grouping in scored.groupings.items()
        },
        against=compare(scored, scored.rival) if scored.rival else None,
        corruptions=tuple(corruptions),
    )


def _raw_figures(scored: ScoredSets, probabilities: Floats) -> Figures:
    boot, labels = scored.known.answers.boot, scored.labels
    right = probabilities.argmax(axis=1) == labels
    return {
        "accuracy": boot.share(right),
        "balanced_accuracy": boot.weighted(partial(metrics.balanced_accuracy, right, labels)),
        "roc_auc": boot.weighted(partial(metrics.roc_auc, probabilities, labels)),
        "ece_raw": boot.weighted(partial(metrics.ece, probabilities.max(axis=1), right)),
        "nll": boot.weighted(partial(metrics.nll, probabilities, labels)),
        "brier": boot.weighted(partial(metrics.brier, probabilities, labels)),
    }


def referral_by_share(
    boot: Bootstrap, uncertainty: Floats, right: Flags, labels: Integers
) -> tuple[ReferralPoint, ...]:
    bounds = boot.weighted_bounds(partial(metrics.referral_by_share, uncertainty, right, labels, REFERRED_SHARES))
    return tuple(_point(bounds[:, row], share, len(labels)) for row, share in enumerate(REFERRED_SHARES))


def referral_by_limit(
    boot: Bootstrap, entropy: Floats, right: Flags, labels: Integers, classes: int
) -> tuple[ReferralPoint, ...]:
    limits = np.log(classes) * np.arange(1, 11) / 10
    bounds = boot.weighted_bounds(partial(metrics.referral_by_threshold, entropy, right, labels, limits))
    return tuple(_point(bounds[:, row], bounds[0, row, 2], len(labels), limit) for row, limit in enumerate(limits))


def _point(bounds: Floats, referred: float, total: int, limit: float | None = None) -> ReferralPoint:
    kept = total - round(referred * total)
    accuracy, balanced = (Estimate.of(value, low, high, kept) for value, low, high in bounds.T[:2])
    return ReferralPoint(referred=referred, limit=limit, accuracy=accuracy, balanced_accuracy=balanced)


def _by_samples(scored: ScoredSets) -> dict[int, Figures]:
    method, count = scored.settings.method, scored.settings.samples
    if not scored.known.samples:
        return {}
    steps = [*(step for step in _LADDER if step < count and method.is_sampled), count]
    means = enumerate(running_means(scored.known.samples[method]), 1)
    return {step: _raw_figures(scored, mean) for step, mean in means if step in steps}


def _by_sensitivity(scored: ScoredSets, mean: Floats, predicted: Integers) -> dict[str, Figures]:
    """Return what a calibration with each stored `--sensitivity` would give here, the deployed one among them."""
    fitted, calibration = scored.fitted(), scored.predictor.decision_rule.calibration
    answers, results, classes = scored.known.answers, scored.known.results, scored.predictor.classes
    if not (fitted and calibration and calibration.policy.sensitivity and answers.critical_classes):
        return {}
    screens = set(Reason) - THRESHOLD_REASONS
    screened = {reason: np.array([reason in result.reasons for result in results]) for reason in screens}
    probabilities = np.array([list(result.probabilities.values()) for result in results])
    _, barred = calibrated(mean, None, calibration, fitted, classes)
    rule, by_rate = AcceptRule.of(calibration, fitted, classes), {}
    for point in fitted.alternatives:
        accepted = rule.at(point).apply(probabilities, screened, predicted, barred).accepted
        by_rate[point.sensitivity] = replace(answers, accepted=accepted)
    by_rate[calibration.policy.sensitivity] = answers
    return {f"{rate:g}": clinical.share_figures(by_rate[rate]) for rate in sorted(by_rate)}


def _method_figures(scored: ScoredSets, method: Method) -> MethodFigures:
    known, boot = scored.summary(scored.known, method), scored.known.answers.boot
    figures, right = _raw_figures(scored, known.mean), known.mean.argmax(axis=1) == scored.labels
    for name, outside in scored.outside.items():
        figures |= _aurocs(name, scored.known, known.scores, outside, scored.summary(outside, method).scores)
    referral = {name: referral_by_share(boot, values, right, scored.labels) for name, values in known.scores.items()}
    return MethodFigures(metrics=figures, referral=referral)


def _verdict_figures(scored: ScoredSets, confidence: Floats, predicted: Integers) -> Figures:
    labels, results, answers = scored.labels, scored.known.results, scored.known.answers
    boot, right = answers.boot, answers.right
    balanced = np.array([scored.predictor.decision_rule.balanced_probabilities(one).argmax() for one in results])
    figures = {
        "balanced_accuracy": boot.weighted(partial(metrics.balanced_accuracy, balanced == labels, labels)),
        "ece": boot.weighted(partial(metrics.ece, confidence, right)),
        "ood": boot.share(np.array([result.ood for result in results])),
        "samples": boot.mean(np.array([result.samples for result in results], float)),
    }
    raw = np.array([result.raw_probabilities[result.label] for result in results])
    for number, name in enumerate(scored.predictor.classes):
        of_class, called = labels == number, predicted == number
        figures |= {
            f"cleared.{name}": boot.share(answers.cleared, of_class),
            f"recall.{name}": boot.share(right, of_class),
            f"wrongly_accepted.{name}": boot.share(answers.accepted & ~right, of_class),
            f"coverage.{name}": boot.share(np.array([name in result.prediction_set for result in results]), of_class),
            f"precision.{name}": boot.share(right, called),
            f"confidence.{name}": boot.mean(confidence, called),
            f"confidence_raw.{name}": boot.mean(raw, called),
        }
    return figures


def _aurocs(
    name: str, known: SetResults, ours: dict[str, Floats], outside: SetResults, theirs: dict[str, Floats]
) -> Figures:
    """Return how well each score that both sets have tells the outside one from the known."""
    groups = [f"in/{image.group}" for image in known.images] + [f"out/{image.group}" for image in outside.images]
    boot, is_outside = Bootstrap(groups), np.arange(len(groups)) >= len(known.images)
    joined = {f"auroc.{name}.{score}": np.r_[ours[score], theirs[score]] for score in ours if score in theirs}
    return {key: boot.weighted(partial(metrics.auroc, both, is_outside), is_outside) for key, both in joined.items()}
