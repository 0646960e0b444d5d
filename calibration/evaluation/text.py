"""An evaluation as sentences and tables, for the terminal and the report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from edge_uq.calibration.evaluation.bootstrap import Estimate, Figures
from edge_uq.calibration.evaluation.clinical import MIN_LESIONS, GroupFigures
from edge_uq.calibration.evaluation.comparison import Comparison
from edge_uq.calibration.evaluation.figures import Evaluation
from edge_uq.calibration.evaluation.gate import CLINICAL, OVERALL
from edge_uq.decision.ood_scores import OOD_SCORES
from edge_uq.progress import format_names
from edge_uq.result import CalibrationStatus

MEANINGS = {
    "sensitivity": "share of critical images not cleared",
    "lesion_sensitivity": "share of critical lesions with no photograph cleared",
    "specificity": "share of the other images cleared",
    "npv": "share of cleared images that are not critical",
    "risk_auc": "AUROC of the risk, for critical against the rest",
    "risk_ece": "calibration error of the risk",
    "accepted": "share of images accepted",
    "accepted_accuracy": "share of accepted images that are right",
    "ood": "share flagged as unfamiliar",
    "balanced_accuracy": "mean recall of the classes",
    "accuracy": "share right",
    "roc_auc": "each class against the rest, averaged",
    "ece": "calibration error of the confidence",
    "ece_raw": "calibration error of the raw probability",
    "nll": "negative log-likelihood, raw",
    "brier": "Brier score, raw",
    "samples": "mean number of samples",
    "similarity_spearman": "entropy against similarity to training",
}


@dataclass(frozen=True)
class FigureCell:
    estimate: Estimate
    too_small: bool = False
    decimals: int = 3

    def __str__(self) -> str:
        return self.estimate.text(self.decimals) + " *" * self.too_small


Cell = str | FigureCell


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    footnote: str = ""


def percent(share: float) -> str:
    """Return a share with one decimal. Only all is 100%, and only none is 0%."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def headline(evaluation: Evaluation) -> str:
    return (
        f"{evaluation.model} on {evaluation.data} ({evaluation.split}): {evaluation.images} images, "
        f"method {evaluation.method}, {'adaptive T<=' if evaluation.adaptive else 'T='}{evaluation.samples}, "
        f"back end {evaluation.backend}, "
        f"calibration {evaluation.calibration}"
    )


def summary(evaluation: Evaluation) -> list[str]:
    """Return what was found, in a few short paragraphs for a reader who knows no machine learning."""
    figures, met = evaluation.metrics, sum(evaluation.overlap.values())
    tested = f"The model was tested on {_count(evaluation.images, 'image')} of {_count(evaluation.lesions, 'lesion')}"
    tested += (
        f". It was made with {met:,} of those images, so expect worse on new ones." if met else " that it had not met."
    )
    if evaluation.calibration is CalibrationStatus.NONE:
        found = [f"{tested} It has no calibration for this method, so it accepts and clears nothing."]
    elif not evaluation.critical:
        found = [f"{tested} None of its classes is critical, so it has no sensitivity, specificity or NPV."]
        found.append(f"It accepted {_with_interval(figures['accepted'])} of the images.")
        if figures["accepted_accuracy"].n:
            found[-1] += f" Of those, {_with_interval(figures['accepted_accuracy'])} were right."
    else:
        meaning = (
            "An image is cleared when the model accepts it as a class that is not critical, which would send the "
            f"patient home. Critical means {format_names(evaluation.critical, 12)}."
        )
        found = [f"{tested} {meaning}", _misses(evaluation), _spared(evaluation)]
    if evaluation.unknown_classes:
        found.append(
            f"The figures leave out {_count(figures['ood.unknown'].n, 'image')} of classes that the model lacks "
            f"({format_names(evaluation.unknown_classes)}). It cleared {evaluation.unknown_cleared:,} of them."
        )
    if against := evaluation.against:
        found.append(
            f"Compared with {against.model} on {_count(against.images, 'image')}, it cleared "
            f"{_count(len(against.only_this_clears), 'critical image')} that the other did not, and the other cleared "
            f"{len(against.only_other_clears):,} that it did not."
        )
    return found


def _misses(evaluation: Evaluation) -> str:
    sensitivity, missed = evaluation.metrics["sensitivity"], evaluation.clearance.critical_cleared
    if not sensitivity.n:
        return "No image is of a critical class, so these figures cannot say how many such lesions it would miss."
    text = (
        f"Of {_count(sensitivity.n, 'critical image')}, it cleared {missed:,}. "
        f"That is a sensitivity of {_with_interval(sensitivity)}."
    )
    by_class = {name: evaluation.metrics[f"cleared.{name}"] for name in evaluation.critical}
    if missed and len(by_class) > 1:
        name, worst = max(by_class.items(), key=lambda pair: pair[1].value or 0)
        text += f" It missed {name} most often: {round((worst.value or 0) * worst.n):,} of {worst.n:,}."
    if absent := [name for name, cleared in by_class.items() if not cleared.n]:
        text += f" No image shows {format_names(absent, 12)}."
    if promised := evaluation.promised_sensitivity:
        text += f" It was calibrated for a sensitivity of at least {100 * promised:g}%."
        if short := [name for name, cleared in by_class.items() if (cleared.low or 0) > 1 - promised]:
            text += f" On these images it falls short of that for {format_names(short, 12)}, by more than chance."
    return text


def _spared(evaluation: Evaluation) -> str:
    specificity, npv = evaluation.metrics["specificity"], evaluation.metrics["npv"]
    if not specificity.n:
        return "Every image is of a critical class, so these figures cannot say how many others it would clear."
    text = (
        f"Of {_count(specificity.n, 'other image')}, it cleared {evaluation.clearance.other_cleared:,}. "
        f"That is a specificity of {_with_interval(specificity)}."
    )
    if npv.n:
        text += (
            f" Of all the images that it cleared, {_with_interval(npv)} were not critical. This negative predictive "
            f"value (NPV) holds where {percent(1 - specificity.n / evaluation.images)} of images are critical, as here."
        )
    return text


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _with_interval(share: Estimate) -> str:
    value, low, high = (percent(number or 0) for number in (share.value, share.low, share.high))
    return f"{value} ({low} to {high})"


def tables(evaluation: Evaluation) -> dict[str, Table]:
    """Return the tables in the order of reading. Those of `--by` have the keys `by COLUMN`."""
    figures = evaluation.metrics
    made = _clinical_tables(evaluation) if evaluation.critical else {}
    for column, groups in evaluation.by_group.items():
        made[f"by {column}"] = _group_table(column, groups, evaluation.critical)
    if evaluation.against:
        made |= _comparison_tables(evaluation.model, evaluation.against)
    verdicts: list[list[Cell]] = [[str(verdict), str(count)] for verdict, count in evaluation.verdicts.items()]
    verdicts += [[f"reason: {reason}", str(count)] for reason, count in evaluation.reasons.items()]
    shown = [name for name in OVERALL if name in figures and (name != "samples" or evaluation.adaptive)]
    referral = evaluation.by_method[evaluation.method].referral["entropy"]
    made |= {
        "verdicts": Table("Counts", ["verdict", "images"], verdicts),
        "overall": _explained("Overall", figures, shown),
        "true": _by_class(evaluation, "By true class", ["cleared", "recall", "wrongly_accepted", "coverage"]),
        "predicted": _by_class(evaluation, "By predicted class", ["precision", "confidence", "confidence_raw"]),
        "referral": Table(
            "Referring the images of highest entropy",
            ["referred", "n", "accuracy", "balanced_accuracy"],
            [
                [f"{p.referred:.0%}", str(p.accuracy.n), FigureCell(p.accuracy), FigureCell(p.balanced_accuracy)]
                for p in referral[:6]
            ],
        ),
    }
    if outside := evaluation.outside_sets():
        rows: list[list[Cell]] = [["n", *(str(figures[f"ood.{name}"].n) for name in outside)]]
        rows += [[figure, *_cells(figures, [f"{figure}.{name}" for name in outside])] for figure in ("ood", "accepted")]
        rows += [[f"AUROC {s}", *_cells(figures, [f"auroc.{name}.{s}" for name in outside])] for s in OOD_SCORES]
        made["outside"] = Table("Unfamiliar images", ["set", *outside], rows)
    if len(evaluation.by_method) > 1:
        names = ["balanced_accuracy", "roc_auc", "ece_raw"]
        rows = [[str(method), *_cells(own.metrics, names)] for method, own in evaluation.by_method.items()]
        made["methods"] = Table("By method, on the same images", ["method", *names], rows)
    return made


def _clinical_tables(evaluation: Evaluation) -> dict[str, Table]:
    counts, figures = evaluation.clearance, evaluation.metrics
    cleared, kept = (
        (counts.critical_cleared, counts.other_cleared),
        (counts.critical_not_cleared, counts.other_not_cleared),
    )
    pairs = {"cleared": cleared, "not cleared": kept, "all": (cleared[0] + kept[0], cleared[1] + kept[1])}
    per_class = [f"cleared.{name}" for name in evaluation.critical]
    made = {
        "clearance": Table(
            "Cleared against critical",
            ["images", "critical", "not critical", "all"],
            [[name, *(f"{count:,}" for count in (*pair, sum(pair)))] for name, pair in pairs.items()],
        ),
        "clinical": _explained("Clearing", figures, [*CLINICAL, *per_class]),
    }
    if len(evaluation.by_sensitivity) > 1:
        names, deployed = ["sensitivity", "specificity", "npv", *per_class], f"{evaluation.promised_sensitivity:g}"
        made["sensitivities"] = Table(
            "What other values of --sensitivity would give",
            ["calibrated for", *names],
            [
                [rate + " (this bundle)" * (rate == deployed), *_cells(own, names)]
                for rate, own in evaluation.by_sensitivity.items()
            ],
            "Classes with too few calibration lesions for a sensitivity get it only together, not each on its own. "
            "Where they are too few even together, nothing is cleared.",
        )
    if evaluation.npv_by_prevalence:
        made["prevalence"] = Table(
            "NPV at other prevalences",
            ["share critical", "npv"],
            [
                [f"{float(share):.0%}", FigureCell(npv, decimals=4)]
                for share, npv in evaluation.npv_by_prevalence.items()
            ],
        )
    return made


def _group_table(column: str, groups: dict[str, GroupFigures], critical: Sequence[str]) -> Table:
    names = ["sensitivity", "specificity", "npv", "risk_auc"] if critical else ["accepted", "accepted_accuracy"]
    names.append("accuracy")
    judged_by = {"sensitivity", "specificity"} if critical else {"accuracy"}
    rows: list[list[Cell]] = [
        [
            name + " (too small)" * bool(judged_by.intersection(group.too_small)),
            *(FigureCell(group.metrics[figure], figure in group.too_small) for figure in names),
            f"{group.images:,}",
            f"{group.metrics['sensitivity'].n:,}" if critical else f"{group.lesions:,}",
        ]
        for name, group in groups.items()
    ]
    marked = any(set(names).intersection(group.too_small) for group in groups.values())
    footnote = f"* This rests on fewer than {MIN_LESIONS} lesions, which is too few to judge by." * marked
    return Table(f"By {column}", [column, *names, "images", "critical" if critical else "lesions"], rows, footnote)


def _comparison_tables(model: str, against: Comparison) -> dict[str, Table]:
    rows: list[list[Cell]] = [
        [name, *map(FigureCell, (against.this[name], against.other[name], change)), _judged(name, change)]
        for name, change in against.difference.items()
        if against.this[name].n or against.other[name].n
    ]
    made = {
        "against": Table(
            f"{model} against {against.model}, on {_count(against.images, 'image')} "
            f"of {_count(against.lesions, 'lesion')}",
            ["figure", "this bundle", "the other", "difference", "judged"],
            rows,
            " ".join(against.notes),
        )
    }
    if against.critical:
        ours, theirs = (
            Counter(miss.true_class for miss in misses)
            for misses in (against.only_this_clears, against.only_other_clears)
        )
        made["misses"] = Table(
            "Critical images that only one of them clears",
            ["class", "only this bundle", "only the other"],
            [[name, str(ours[name]), str(theirs[name])] for name in against.critical],
        )
    return made


def misses_by_name(against: Comparison) -> Table:
    """Return the critical images that only one bundle clears. It names files, so it is not among `tables`."""
    sides = {"this bundle": against.only_this_clears, "the other": against.only_other_clears}
    return Table(
        "Which images those are",
        ["image", "class", "cleared only by", "as"],
        [[miss.name, miss.true_class, side, miss.cleared_as] for side, misses in sides.items() for miss in misses],
    )


def _judged(name: str, change: Estimate) -> str:
    if change.low is None or change.high is None:
        return "-"
    if change.low <= 0 <= change.high:
        return "inconclusive"
    return "better" if (change.high < 0) == name.startswith("cleared.") else "worse"


def _cells(figures: Figures, names: list[str]) -> list[Cell]:
    return [FigureCell(figures[name]) if name in figures else "-" for name in names]


def _explained(title: str, figures: Figures, names: list[str]) -> Table:
    def meaning(name: str) -> str:
        return MEANINGS.get(name) or f"share of {name.removeprefix('cleared.')} images cleared"

    rows: list[list[Cell]] = [[name, FigureCell(figures[name]), str(figures[name].n), meaning(name)] for name in names]
    return Table(title, ["figure", "value [95% interval]", "n", "meaning"], rows)


def _by_class(evaluation: Evaluation, title: str, names: list[str]) -> Table:
    rows: list[list[Cell]] = [
        [
            label + " (critical)" * (label in evaluation.critical),
            str(evaluation.metrics[f"{names[0]}.{label}"].n),
            *_cells(evaluation.metrics, [f"{name}.{label}" for name in names]),
        ]
        for label in evaluation.classes
    ]
    return Table(title, ["class", "n", *names], rows)
