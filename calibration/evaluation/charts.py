"""The report's charts."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edge_uq.calibration.evaluation.bootstrap import Estimate
from edge_uq.calibration.evaluation.figures import Evaluation
from edge_uq.calibration.evaluation.scoring import ScoredSets
from edge_uq.decision.ood_scores import DISTANCES, MEASURES
from edge_uq.decision.verdict import method_calibration

STYLE = {
    # Class and folder names are the user's text: dollar signs in them are not mathematics.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def panels(count: int, height: float = 3.0, across: int = 3) -> tuple[Figure, list[Axes]]:
    across = min(across, count)
    down = -(-count // across)
    figure = Figure(figsize=(3.5 * across, height * down))
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]


def band(axes: Axes, x: Sequence[float], estimates: Sequence[Estimate], label: str | None = None) -> None:
    """A line inside its 95% interval."""
    value, low, high = np.array([(e.value, e.low, e.high) for e in estimates], float).T
    (line,) = axes.plot(x, value, marker=".", label=label)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.12, linewidth=0)


def reliability(evaluation: Evaluation) -> Figure:
    figure, (curve, counts) = panels(2, 3.3)
    curve.plot([0, 1], [0, 1], color="grey", linewidth=0.8, linestyle="--")
    for side, (name, bins) in enumerate(evaluation.reliability.items()):
        filled = np.array([(b.confidence, b.accuracy, b.count) for b in bins if b.count], float)
        error = evaluation.metrics["ece_raw" if name == "raw" else "ece"]
        curve.plot(filled[:, 0], filled[:, 1], linewidth=1, label=f"{name}, ECE {error.value:.3f}")
        curve.scatter(filled[:, 0], filled[:, 1], s=6 + 200 * filled[:, 2] / evaluation.images)
        counts.bar(np.arange(10) / 10 + 0.03 + 0.04 * side, [b.count for b in bins], 0.04, label=name)
    curve.set(xlabel="confidence", ylabel="share right", xlim=(0, 1.03), ylim=(-0.03, 1.03))
    counts.set(xlabel="confidence", ylabel="images")
    curve.legend()
    counts.legend()
    return figure


def referral(evaluation: Evaluation) -> Figure:
    figure, (plain, balanced, by_limit) = panels(3)
    for measure, points in evaluation.by_method[evaluation.method].referral.items():
        shares = [point.referred for point in points]
        band(plain, shares, [point.accuracy for point in points], measure)
        band(balanced, shares, [point.balanced_accuracy for point in points], measure)
    points = evaluation.referral_by_entropy_limit
    limits = [point.limit or 0 for point in points]
    band(by_limit, limits, [point.accuracy for point in points], "accuracy")
    band(by_limit, limits, [point.balanced_accuracy for point in points], "balanced accuracy")
    by_limit.plot(limits, [point.referred for point in points], color="grey", linestyle=":", label="share referred")
    plain.set(xlabel="share referred", ylabel="accuracy of the rest")
    balanced.set(xlabel="share referred", ylabel="balanced accuracy of the rest")
    by_limit.set(xlabel="referred above this entropy")
    plain.legend()
    by_limit.legend()
    return figure


def right_and_wrong(scored: ScoredSets) -> Figure:
    results = scored.known.results
    right = np.array([r.label == scored.predictor.classes[n] for r, n in zip(results, scored.labels, strict=True)])
    names = [name for name in MEASURES if name in results[0].ood_scores]
    figure, all_axes = panels(len(names), 2.6)
    for axes, name in zip(all_axes, names, strict=True):
        values = np.array([result.ood_scores[name] for result in results])
        _histograms(axes, {"right": values[right], "wrong": values[~right]}, name, legend=axes is all_axes[0])
    return figure


def unfamiliarity(scored: ScoredSets) -> Figure:
    first = scored.known.results[0]
    calibration = scored.predictor.decision_rule.calibration
    count = None if scored.rule else first.samples
    limits = deciding = scored.predictor.decision_rule.ood_thresholds(scored.method, count)
    if calibration and scored.method.calibration_key in calibration.by_method:
        limits = deciding | method_calibration(calibration, scored.method, count)[0].ood_thresholds
    names = sorted(first.ood_scores, key=lambda name: name not in deciding)
    sets = {scored.data + " (scored)": scored.known} | scored.outside
    figure, all_axes = panels(len(names), 2.6)
    for axes, name in zip(all_axes, names, strict=True):
        values = {title: np.array([r.ood_scores[name] for r in answers.results]) for title, answers in sets.items()}
        _histograms(axes, values, name, legend=axes is all_axes[0], logarithmic=name in DISTANCES)
        if name in limits:
            axes.axvline(limits[name], color="black", linewidth=1, linestyle="-" if name in deciding else ":")
    return figure


def confusion(evaluation: Evaluation) -> Figure:
    counts = np.array(evaluation.confusion)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = min(2.2 + 0.4 * len(counts), 14)
    figure = Figure(figsize=(side, side))
    axes = figure.add_subplot()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts if len(counts) <= 30 else counts[:0]):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour)
    names = [name[:24] for name in evaluation.classes]
    axes.set_xticks(range(len(counts)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(counts)), names)
    axes.set(xlabel="predicted", ylabel="true")
    return figure


def against_samples(evaluation: Evaluation) -> Figure:
    figure, all_axes = panels(3, 2.6)
    steps = list(evaluation.by_samples)
    for axes, name in zip(all_axes, ("balanced_accuracy", "roc_auc", "nll"), strict=True):
        band(axes, steps, [figures[name] for figures in evaluation.by_samples.values()])
        axes.set(xscale="log", xlabel="T", ylabel=name)
        axes.set_xticks(steps, [str(step) for step in steps])
        axes.minorticks_off()
    return figure


def _histograms(axes: Axes, sets: dict[str, np.ndarray], name: str, legend: bool, logarithmic: bool = False) -> None:
    everything = np.concatenate(list(sets.values()))
    edges = np.histogram_bin_edges(everything, 25)
    if logarithmic and 0 < 10 * everything.min() < everything.max():
        edges = np.geomspace(everything.min(), everything.max(), 26)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    drawn = [
        axes.stairs(np.histogram(v, edges)[0] / max(len(v), 1), edges, fill=True, alpha=0.45) for v in sets.values()
    ]
    axes.set(xlabel=name, ylabel="share of the set")
    if legend:
        titles = [f"{title[:32]}, n={len(values)}" for title, values in sets.items()]
        axes.figure.legend(drawn, titles, loc="outside upper left", ncols=3)
