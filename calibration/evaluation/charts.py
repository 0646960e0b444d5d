"""The report's charts. Each is a figure of its own, so that a narrow screen can put one under another."""

import textwrap
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edge_uq.arrays import Floats
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import Estimate
from edge_uq.calibration.evaluation.clinical import Answers
from edge_uq.calibration.evaluation.figures import Evaluation
from edge_uq.calibration.evaluation.scoring import ScoredSets, SetResults
from edge_uq.decision.ood_scores import DISTANCES, MEASURES, OOD_SCORES
from edge_uq.decision.thresholds import Bin

STYLE = {
    # Class and folder names are the user's text: dollar signs in them are not mathematics.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "legend.fontsize": 8,
    # The browser draws the text, so it may be in any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "edge-uq",
}
_SHARES = (0, 0.25, 0.5, 0.75, 1)
_MAX_NUMBERED_CLASSES = 30


def panels(count: int, height: float = 3.0, across: int = 3) -> tuple[Figure, list[Axes]]:
    """Return one figure of several panels, as the benchmarks draw the papers' figures."""
    across = min(across, count)
    down = -(-count // across)
    figure = Figure(figsize=(3.5 * across, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]


def band(axes: Axes, x: Sequence[float], estimates: Sequence[Estimate], label: str | None = None) -> None:
    """Draw a line inside its 95% interval."""
    value, low, high = _ends(estimates)
    (line,) = axes.plot(x, value, marker=".", label=label)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.12, linewidth=0)


def roc(evaluation: Evaluation, answers: Answers) -> list[Figure]:
    """Return the ROC curve of the risk, with what the whole accept rule gives as points. None if it is undefined."""
    figures = evaluation.metrics
    if figures["risk_auc"].value is None:
        return []
    figure, axes = _unit_square("1 - specificity: other images not cleared", "sensitivity")
    curve = metrics.roc_curve(answers.risk, answers.critical)
    axes.plot(*curve.T, label=f"risk, AUROC {figures['risk_auc'].value:.3f}")
    deployed = f"{evaluation.promised_sensitivity or 0:g}"
    if others := [found for rate, found in evaluation.by_sensitivity.items() if rate != deployed]:
        x, y = 1 - _ends(found["specificity"] for found in others), _ends(found["sensitivity"] for found in others)
        axes.plot(x[0], y[0], "o", color="grey", fillstyle="none", label="other --sensitivity")
    x, y = 1 - _ends([figures["specificity"]])[:, 0], _ends([figures["sensitivity"]])[:, 0]
    axes.plot([*x[1:], np.nan, x[0], x[0]], [y[0], y[0], np.nan, *y[1:]], color="C3", linewidth=1)
    axes.plot(x[0], y[0], "o", color="C3", markersize=5, label="this bundle")
    axes.legend(loc="lower right")
    return [figure]


def risk_reliability(evaluation: Evaluation) -> list[Figure]:
    if "risk" not in evaluation.reliability:
        return []
    figure, axes = _unit_square("risk that the model gave", "share that was critical")
    _reliability_curve(axes, evaluation.reliability["risk"], f"risk, ECE {evaluation.metrics['risk_ece'].value:.3f}")
    axes.legend(loc="upper left")
    return [figure]


def npv(evaluation: Evaluation) -> list[Figure]:
    by_prevalence, measured = evaluation.npv_by_prevalence, evaluation.metrics["npv"].value
    if not by_prevalence or measured is None:
        return []
    figure, axes = _chart("prevalence: share of images that are critical", "NPV")
    band(axes, [float(share) for share in by_prevalence], list(by_prevalence.values()))
    axes.plot(evaluation.metrics["sensitivity"].n / evaluation.images, measured, "o", color="C3", label="these images")
    axes.legend(loc="lower left")
    return [figure]


def reliability(evaluation: Evaluation) -> list[Figure]:
    (first, curve), (second, counts) = _unit_square("confidence", "share right"), _chart("confidence", "images")
    for name, error in (("raw", "ece_raw"), ("calibrated", "ece")):
        bins = evaluation.reliability[name]
        _reliability_curve(curve, bins, f"{name}, ECE {evaluation.metrics[error].value:.3f}")
        counts.stairs([b.count for b in bins], np.linspace(0, 1, len(bins) + 1), fill=True, alpha=0.45, label=name)
    curve.legend(loc="upper left")
    counts.legend(loc="upper left")
    return [first, second]


def referral(evaluation: Evaluation) -> list[Figure]:
    first, plain = _chart("share referred", "accuracy of the rest")
    second, balanced = _chart("share referred", "balanced accuracy of the rest")
    third, by_limit = _chart("referred above this entropy", "")
    for measure, points in evaluation.by_method[evaluation.method].referral.items():
        shares = [point.referred for point in points]
        band(plain, shares, [point.accuracy for point in points], measure)
        band(balanced, shares, [point.balanced_accuracy for point in points], measure)
    points = evaluation.referral_by_entropy_limit
    limits = [point.limit or 0 for point in points]
    band(by_limit, limits, [point.accuracy for point in points], "accuracy")
    band(by_limit, limits, [point.balanced_accuracy for point in points], "balanced accuracy")
    by_limit.plot(limits, [point.referred for point in points], color="grey", linestyle=":", label="share referred")
    plain.legend(loc="lower right")
    by_limit.legend(loc="center right")
    return [first, second, third]


def right_and_wrong(known: SetResults) -> list[Figure]:
    return [
        _histograms({"right": values[known.answers.right], "wrong": values[~known.answers.right]}, name, place == 0)
        for place, (name, values) in enumerate(known.scores(MEASURES).items())
    ]


def unfamiliarity(scored: ScoredSets, outside: dict[str, SetResults]) -> list[Figure]:
    """Return each score's histograms: of the scores that decide and, where there is an outside set, of the others."""
    count, fitted = None if scored.settings.rule else scored.settings.samples, scored.fitted()
    deciding = scored.predictor.decision_rule.ood_thresholds(scored.settings.method, count)
    limits = deciding | (fitted.ood_thresholds if fitted else {})
    names = [*deciding, *(name for name in OOD_SCORES if outside and name not in deciding)]
    sets = {title: results.scores(names) for title, results in ({"scored images": scored.known} | outside).items()}
    drawn: list[Figure] = []
    for name in scored.known.scores(names):
        values = {title: scores[name] for title, scores in sets.items() if name in scores}
        drawn.append(_histograms(values, name, legend=not drawn, limit=limits.get(name), decides=name in deciding))
    return drawn


def confusion(evaluation: Evaluation) -> list[Figure]:
    counts = np.array(evaluation.confusion)
    names = [textwrap.fill(_label(evaluation.in_words(name), 64), 32, max_lines=2) for name in evaluation.classes]
    longest = max(len(line) for name in names for line in name.split("\n"))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    grid, margin = min(1.2 + 0.3 * len(counts), 12), 0.5 + 0.07 * longest
    side = grid + margin + 0.1
    figure = Figure(figsize=(side, side))
    axes = figure.add_axes((margin / side, margin / side, grid / side, grid / side))
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    if len(counts) <= _MAX_NUMBERED_CLASSES:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour)
    axes.set_xticks(range(len(counts)), names, rotation=90)
    axes.set_yticks(range(len(counts)), names)
    figure.supxlabel("the model's label", x=(margin + grid / 2) / side, fontsize="medium")
    figure.supylabel("true", y=(margin + grid / 2) / side, fontsize="medium")
    return [figure]


def against_samples(evaluation: Evaluation) -> list[Figure]:
    steps, drawn = list(evaluation.by_samples), []
    if len(steps) < 2:
        return []
    for name in ("balanced_accuracy", "roc_auc", "nll"):
        figure, axes = _chart("T", name)
        band(axes, steps, [figures[name] for figures in evaluation.by_samples.values()])
        axes.set_xscale("log")
        axes.set_xticks(steps, [str(step) for step in steps])
        axes.minorticks_off()
        drawn.append(figure)
    return drawn


def _chart(x_label: str, y_label: str, height: float = 2.9) -> tuple[Figure, Axes]:
    # Fixed margins and label places: measuring the text to lay it out takes longer than all the drawing.
    figure = Figure(figsize=(3.4, height))
    axes = figure.add_axes((0.19, 0.48 / height, 0.77, 1 - 0.58 / height))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_label_coords(0.5, -0.28 / (height - 0.58))
    axes.yaxis.set_label_coords(-0.19, 0.5)
    axes.locator_params(nbins=5)
    return figure, axes


def _unit_square(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure, axes = _chart(x_label, y_label)
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8, linestyle="--")
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), xticks=_SHARES, yticks=_SHARES)
    return figure, axes


def _reliability_curve(axes: Axes, bins: Sequence[Bin], label: str) -> None:
    stated, found, counts = np.array([(b.confidence, b.accuracy, b.count) for b in bins if b.count], float).T
    (line,) = axes.plot(stated, found, linewidth=1, label=label)
    axes.scatter(stated, found, s=6 + 200 * counts / counts.sum(), color=line.get_color(), clip_on=False)


def _histograms(
    sets: dict[str, Floats], name: str, legend: bool, limit: float | None = None, decides: bool = False
) -> Figure:
    figure, axes = _chart(f"{name} distance" if name in DISTANCES else name, "share of the set", 2.4)
    everything = np.concatenate(list(sets.values()))
    edges = np.histogram_bin_edges(everything, 25)
    if name in DISTANCES and 0 < 10 * everything.min() < everything.max():
        edges = np.geomspace(everything.min(), everything.max(), 26)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    drawn = [
        axes.stairs(np.histogram(v, edges)[0] / max(len(v), 1), edges, fill=True, alpha=0.45) for v in sets.values()
    ]
    if limit is not None:
        axes.axvline(limit, color="black", linewidth=1, linestyle="-" if decides else ":")
    if legend:
        axes.set_ylim(top=axes.get_ylim()[1] * (1 + 0.12 * len(sets)))
        titles = [f"{_label(title, 24)}, n={len(values)}" for title, values in sets.items()]
        axes.legend(drawn, titles, loc="upper right", frameon=True, edgecolor="none")
    return figure


def _ends(estimates: Iterable[Estimate]) -> Floats:
    """Return (3, count): the values, the low ends and the high ends. What is undefined is NaN."""
    return np.array([(e.value, e.low, e.high) for e in estimates], float).T


def _label(text: str, length: int) -> str:
    """Return the user's text cut short, and without the characters that would make the SVG invalid."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:length])
