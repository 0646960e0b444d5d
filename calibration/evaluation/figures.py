"""The figures that say whether a model is fit to ship."""

from collections import Counter
from functools import partial

import numpy as np
from sklearn.metrics import confusion_matrix

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import RESAMPLES, Bootstrap, Estimate
from edge_uq.calibration.evaluation.scoring import ScoredSets, SetResults
from edge_uq.data.splits import Split
from edge_uq.decision import uncertainty
from edge_uq.decision.thresholds import Bin
from edge_uq.result import CalibrationStatus, Reason, Verdict
from edge_uq.sampling.methods import Method
from edge_uq.schema import FrozenModel

Figures = dict[str, Estimate]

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
    overlap: dict[Split, int]
    unknown_classes: tuple[str, ...]
    """The data's classes that the model lacks."""
    unreadable: int
    notes: tuple[str, ...]
    classes: tuple[str, ...]
    critical: tuple[str, ...]
    verdicts: dict[Verdict, int]
    reasons: dict[Reason, int]
    metrics: Figures
    """By the names that `--require` uses."""
    confusion: list[list[int]]
    """Rows are true classes, columns predicted ones."""
    reliability: dict[str, tuple[Bin, ...]]
    referral_by_entropy_limit: tuple[ReferralPoint, ...]
    by_method: dict[Method, MethodFigures]
    by_samples: dict[int, Figures]


def evaluate(scored: ScoredSets, resamples: int = RESAMPLES) -> Evaluation:
    predictor, labels, results = scored.predictor, scored.labels, scored.known.results
    boot = Bootstrap([image.group for image in scored.known.images], resamples)
    samples = scored.known.outputs.samples[scored.method][:].astype(np.float64)
    mean, count = scored.summary(scored.known, scored.method).mean, samples.shape[1]
    right = mean.argmax(axis=1) == labels
    confidence = np.array([result.confidence for result in results])
    by_method = {method: _method_figures(scored, method, boot, resamples) for method in scored.known.outputs.samples}
    figures = by_method[scored.method].metrics | _verdict_figures(scored, boot, confidence, mean.argmax(axis=1))
    for name, answers in scored.outside.items():
        figures |= _outside_figures(name, scored.known, answers, resamples)
    entropy = uncertainty.entropy(mean)
    if (similarity := scored.similarity) is not None:
        figures["similarity_spearman"] = boot.estimate(lambda i: metrics.spearman(entropy[i], similarity[i]))
    ladder = [step for step in _LADDER if step < count and scored.method.is_sampled]
    calibration = predictor.decision_rule.calibration
    return Evaluation(
        model=predictor.name,
        backend=predictor.backend,
        method=scored.method,
        samples=count,
        adaptive=bool(scored.rule),
        calibration=results[0].calibration,
        data=scored.data,
        split=scored.split,
        images=len(labels),
        overlap=scored.overlap,
        unknown_classes=tuple(scored.unknown_classes),
        unreadable=scored.unreadable,
        notes=tuple(scored.notes),
        classes=predictor.classes,
        critical=calibration.policy.critical if calibration else (),
        verdicts={verdict: sum(result.verdict is verdict for result in results) for verdict in Verdict},
        reasons=Counter(reason for result in results for reason in result.reasons),
        metrics=figures,
        confusion=confusion_matrix(labels, mean.argmax(axis=1), labels=range(len(predictor.classes))).tolist(),
        reliability={
            "raw": metrics.reliability(mean.max(axis=1), right),
            "calibrated": metrics.reliability(confidence, right),
        },
        referral_by_entropy_limit=referral_by_limit(boot, entropy, right, labels, len(predictor.classes)),
        by_method=by_method,
        by_samples={step: raw_figures(boot, samples[:, :step].mean(axis=1), labels) for step in [*ladder, count]},
    )


def _raw_values(probabilities: Floats, labels: Integers) -> dict[str, float]:
    right = probabilities.argmax(axis=1) == labels
    return {
        "balanced_accuracy": metrics.balanced_accuracy(right, labels),
        "roc_auc": metrics.roc_auc(probabilities, labels),
        "ece_raw": metrics.ece(probabilities.max(axis=1), right),
        "nll": metrics.nll(probabilities, labels),
        "brier": metrics.brier(probabilities, labels),
    }


def raw_figures(boot: Bootstrap, probabilities: Floats, labels: Integers) -> Figures:
    bounds = boot.bounds(lambda i: list(_raw_values(probabilities[i], labels[i]).values()))
    names = _raw_values(probabilities, labels)
    figures = {name: _estimate(column, len(labels)) for name, column in zip(names, bounds.T, strict=True)}
    return {"accuracy": boot.share(probabilities.argmax(axis=1) == labels)} | figures


def referral_by_share(
    boot: Bootstrap, uncertainty: Floats, right: Flags, labels: Integers
) -> tuple[ReferralPoint, ...]:
    bounds = boot.bounds(lambda i: metrics.referral_by_share(uncertainty[i], right[i], labels[i], REFERRED_SHARES))
    return tuple(_point(bounds[:, row], share, len(labels)) for row, share in enumerate(REFERRED_SHARES))


def referral_by_limit(
    boot: Bootstrap, entropy: Floats, right: Flags, labels: Integers, classes: int
) -> tuple[ReferralPoint, ...]:
    limits = np.log(classes) * np.arange(1, 11) / 10
    bounds = boot.bounds(lambda i: metrics.referral_by_threshold(entropy[i], right[i], labels[i], limits))
    return tuple(_point(bounds[:, row], bounds[0, row, 2], len(labels), limit) for row, limit in enumerate(limits))


def _estimate(bounds: Floats, n: int) -> Estimate:
    return Estimate.of(bounds[0], bounds[1], bounds[2], n)


def _point(bounds: Floats, referred: float, total: int, limit: float | None = None) -> ReferralPoint:
    kept = total - round(referred * total)
    accuracy, balanced = _estimate(bounds[:, 0], kept), _estimate(bounds[:, 1], kept)
    return ReferralPoint(referred=referred, limit=limit, accuracy=accuracy, balanced_accuracy=balanced)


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


def _verdict_figures(scored: ScoredSets, boot: Bootstrap, confidence: Floats, predicted: Integers) -> Figures:
    labels, results = scored.labels, scored.known.results
    right = predicted == labels
    accepted = np.array([result.verdict is Verdict.ACCEPT for result in results])
    figures = {
        "ece": boot.estimate(lambda i: metrics.ece(confidence[i], right[i])),
        "accepted": boot.share(accepted),
        "accepted_accuracy": boot.share(right, accepted),
        "ood": boot.share(np.array([result.ood for result in results])),
        "samples": boot.mean(np.array([result.samples for result in results], float), np.ones(len(results), bool)),
    }
    raw = np.array([result.probabilities[result.label] for result in results])
    for number, name in enumerate(scored.predictor.classes):
        own, called = labels == number, predicted == number
        figures |= {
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

    def separation(scores: Floats, rows: Integers) -> float:
        return metrics.auroc(scores[rows], is_outside[rows])

    return {
        f"auroc.{name}.{score}": boot.estimate(
            partial(separation, np.r_[ours[score], theirs[score]]), len(outside.images)
        )
        for score in ours
    }
