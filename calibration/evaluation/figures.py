"""The figures that say whether a model is fit to ship."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation import clinical
from edge_uq.calibration.evaluation.bootstrap import RESAMPLES, Bootstrap, Estimate, Figures
from edge_uq.calibration.evaluation.clinical import Answers, Clearance, GroupFigures
from edge_uq.calibration.evaluation.comparison import Comparison, compare
from edge_uq.calibration.evaluation.groups import column_key
from edge_uq.calibration.evaluation.robustness import CorruptionFigures
from edge_uq.calibration.evaluation.scoring import UNKNOWN_CLASSES, ScoredSets, SetResults
from edge_uq.calibration.samples import running_means
from edge_uq.decision import uncertainty
from edge_uq.decision.thresholds import Bin, PromisedGroup
from edge_uq.names import Split
from edge_uq.result import CalibrationStatus, Reason, Verdict
from edge_uq.sampling.methods import Method
from edge_uq.schema import FrozenModel

REFERRED_SHARES = np.arange(10) / 10
_LADDER = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)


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


class Evaluation(FrozenModel):
    model: str
    backend: str
    method: Method
    samples: int
    """For each image; with adaptive sampling, at most."""
    adaptive: bool
    calibration: CalibrationStatus
    data: str
    split: str
    images: int
    lesions: int
    overlap: dict[Split, int]
    unknown_classes: tuple[str, ...]
    """The data's classes that the model lacks."""
    unknown_cleared: int
    """How many images of those classes were cleared."""
    unreadable: int
    notes: tuple[str, ...]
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
    clearance: Clearance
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
    by_group: dict[str, dict[str, GroupFigures]]
    """By column, then by group."""
    against: Comparison | None
    corruptions: tuple[CorruptionFigures, ...]
    """Empty unless they were asked for. The first is of the unchanged pictures."""

    def in_words(self, name: str) -> str:
        """Return a class's title, followed by the name that the figures use if that says something else."""
        title = self.titles.get(name, name)
        return title if column_key(title) == column_key(name) else f"{title} ({name})"

    def outside_sets(self) -> list[str]:
        """Return the names of the sets that should be unfamiliar."""
        return [name.removeprefix("ood.") for name in self.metrics if name.startswith("ood.")]


def evaluate(
    scored: ScoredSets, resamples: int = RESAMPLES, corruptions: Sequence[CorruptionFigures] = ()
) -> Evaluation:
    predictor, labels, images, results = scored.predictor, scored.labels, scored.known.images, scored.known.results
    answers, classes = Answers.of(predictor, images, results), len(predictor.classes)
    boot, mean = Bootstrap(answers.lesion, resamples), scored.summary(scored.known, scored.method).mean
    predicted = np.array([predictor.classes.index(result.label) for result in results])
    raw_right = mean.argmax(axis=1) == labels
    confidence = np.array([result.confidence for result in results])
    methods = scored.known.samples or [scored.method]
    by_method = {method: _method_figures(scored, method, boot, resamples) for method in methods}
    figures = by_method[scored.method].metrics | clinical.overall_figures(answers, boot, resamples)
    figures |= _verdict_figures(scored, answers, boot, confidence, predicted)
    for name, outside in scored.outside.items():
        figures |= _outside_figures(name, scored.known, outside, resamples)
    entropy = uncertainty.entropy(mean)
    if (similarity := scored.similarity) is not None:
        figures["similarity_spearman"] = boot.estimate(lambda i: metrics.spearman(entropy[i], similarity[i]))
    reliability = {
        "raw": metrics.reliability(mean.max(axis=1), raw_right),
        "calibrated": metrics.reliability(confidence, answers.right),
    }
    if answers.has_risk:
        reliability["risk"] = metrics.reliability(answers.risk, answers.critical)
    calibration, fitted = predictor.decision_rule.calibration, scored.fitted()
    # A method that was not calibrated has no promise, whatever the bundle's other methods have.
    policy, unknown = calibration.policy if calibration and fitted else None, scored.outside.get(UNKNOWN_CLASSES)
    return Evaluation(
        model=predictor.name,
        backend=predictor.backend,
        method=scored.method,
        samples=scored.settings.samples,
        adaptive=bool(scored.settings.rule),
        calibration=results[0].calibration,
        data=scored.data,
        split=scored.split,
        images=len(labels),
        lesions=len(set(answers.lesion)),
        overlap=scored.overlap,
        unknown_classes=tuple(scored.unknown_classes),
        unknown_cleared=int(Answers.of(predictor, unknown.images, unknown.results).cleared.sum()) if unknown else 0,
        unreadable=scored.unreadable,
        notes=tuple(scored.notes),
        classes=predictor.classes,
        titles={name: predictor.bundle.manifest.title(name) for name in predictor.classes},
        critical=answers.critical_classes,
        rules_out=clinical.rules_out(predictor),
        promised_sensitivity=policy.sensitivity if policy and policy.critical else None,
        promised_groups=calibration.promised if calibration and fitted else (),
        # Formats 1 and 2, which have no sensitivity, fitted their error limit without a bound by lesion.
        promised_max_error=policy.max_error if policy and policy.sensitivity else None,
        prevalence=policy.prevalence if policy else None,
        why_nothing_is_accepted=None if answers.accepted.any() else _why_nothing_is_accepted(scored),
        clearance=Clearance.of(answers),
        verdicts={verdict: sum(result.verdict is verdict for result in results) for verdict in Verdict},
        reasons=Counter(reason for result in results for reason in result.reasons),
        metrics=figures,
        confusion=np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, -1).tolist(),
        reliability=reliability,
        referral_by_entropy_limit=referral_by_limit(boot, entropy, raw_right, labels, classes),
        by_method=by_method,
        by_samples=_by_samples(scored, boot),
        by_sensitivity=clinical.by_sensitivity(scored, answers, boot),
        npv_by_prevalence=clinical.npv_by_prevalence(figures["sensitivity"], figures["specificity"]),
        by_group={
            column: clinical.by_group(answers, [grouping[image.example] for image in images], resamples)
            for column, grouping in scored.groupings.items()
        },
        against=compare(scored, scored.rival, resamples) if scored.rival else None,
        corruptions=tuple(corruptions),
    )


def _why_nothing_is_accepted(scored: ScoredSets) -> str | None:
    calibration, fitted = scored.predictor.decision_rule.calibration, scored.fitted()
    if calibration is None or fitted is None:
        return "it has no calibration for this method; run `edge-uq calibrate` on labelled images"
    return calibration.why_nothing_is_accepted(fitted)


def raw_figures(boot: Bootstrap, probabilities: Floats, labels: Integers) -> Figures:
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
    accuracy, balanced = Estimate.from_bounds(bounds[:, 0], kept), Estimate.from_bounds(bounds[:, 1], kept)
    return ReferralPoint(referred=referred, limit=limit, accuracy=accuracy, balanced_accuracy=balanced)


def _by_samples(scored: ScoredSets, boot: Bootstrap) -> dict[int, Figures]:
    if not scored.known.samples:
        return {}
    samples, count = scored.known.samples[scored.method], scored.settings.samples
    steps = [*(step for step in _LADDER if step < count and scored.method.is_sampled), count]
    means = enumerate(running_means(samples), 1)
    return {step: raw_figures(boot, mean, scored.labels) for step, mean in means if step in steps}


def _method_figures(scored: ScoredSets, method: Method, boot: Bootstrap, resamples: int) -> MethodFigures:
    known = scored.summary(scored.known, method)
    mean, scores = known.mean, known.scores
    figures = raw_figures(boot, mean, scored.labels)
    for name, answers in scored.outside.items():
        theirs = scored.summary(answers, method).scores
        figures |= _aurocs(name, scored.known, scores, answers, theirs, resamples)
    right = mean.argmax(axis=1) == scored.labels
    referral = {name: referral_by_share(boot, values, right, scored.labels) for name, values in scores.items()}
    return MethodFigures(metrics=figures, referral=referral)


def _verdict_figures(
    scored: ScoredSets, answers: Answers, boot: Bootstrap, confidence: Floats, predicted: Integers
) -> Figures:
    labels, results, right, accepted = scored.labels, scored.known.results, answers.right, answers.accepted
    balanced = np.array([scored.predictor.decision_rule.balanced_probabilities(one).argmax() for one in results])
    figures = {
        "balanced_accuracy": boot.weighted(partial(metrics.balanced_accuracy, balanced == labels, labels)),
        "ece": boot.weighted(partial(metrics.ece, confidence, right)),
        "ood": boot.share(np.array([result.ood for result in results])),
        "samples": boot.mean(np.array([result.samples for result in results], float)),
    }
    raw = np.array([result.raw_probabilities[result.label] for result in results])
    for number, name in enumerate(scored.predictor.classes):
        own, called = labels == number, predicted == number
        figures |= {
            f"cleared.{name}": boot.share(answers.cleared, own),
            f"recall.{name}": boot.share(right, own),
            f"wrongly_accepted.{name}": boot.share(accepted & ~right, own),
            f"coverage.{name}": boot.share(np.array([name in result.prediction_set for result in results]), own),
            f"precision.{name}": boot.share(right, called),
            f"confidence.{name}": boot.mean(confidence, called),
            f"confidence_raw.{name}": boot.mean(raw, called),
        }
    return figures


def _outside_figures(name: str, known: SetResults, outside: SetResults, resamples: int) -> Figures:
    boot = Bootstrap([image.group for image in outside.images], resamples)
    return _aurocs(name, known, known.distances(), outside, outside.distances(), resamples) | {
        f"ood.{name}": boot.share(np.array([result.ood for result in outside.results])),
        f"accepted.{name}": boot.share(np.array([result.verdict is Verdict.ACCEPT for result in outside.results])),
    }


def _aurocs(
    name: str,
    known: SetResults,
    ours: dict[str, Floats],
    outside: SetResults,
    theirs: dict[str, Floats],
    resamples: int,
) -> Figures:
    groups = [f"in/{image.group}" for image in known.images] + [f"out/{image.group}" for image in outside.images]
    boot, is_outside = Bootstrap(groups, resamples), np.arange(len(groups)) >= len(known.images)
    return {
        f"auroc.{name}.{score}": boot.weighted(
            partial(metrics.auroc, np.r_[ours[score], theirs[score]], is_outside), is_outside
        )
        for score in ours
        if score in theirs
    }
