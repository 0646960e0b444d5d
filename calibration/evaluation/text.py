"""An evaluation as tables, for the terminal and the report."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from edge_uq.calibration.evaluation.bootstrap import Estimate, Figures
from edge_uq.calibration.evaluation.clinical import MIN_LESIONS, GroupFigures
from edge_uq.calibration.evaluation.comparison import Comparison
from edge_uq.calibration.evaluation.corruptions import CORRUPTIONS
from edge_uq.calibration.evaluation.figures import CLINICAL, OVERALL, Evaluation
from edge_uq.calibration.evaluation.summary import counted, hits, with_interval
from edge_uq.decision.ood_scores import OOD_SCORES


class FigureCell(NamedTuple):
    estimate: Estimate
    too_small: bool = False
    decimals: int = 3

    def __str__(self) -> str:
        return self.estimate.text(self.decimals) + (" *" if self.too_small else "")


Row = Sequence[str | FigureCell]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: Sequence[Row]
    footnote: str = ""


def tables(evaluation: Evaluation, name_files: bool = False) -> dict[str, Table]:
    """Return the tables in the order of reading. Those of `--by` have the keys `by COLUMN`."""
    figures = evaluation.metrics
    made = _clinical_tables(evaluation) if evaluation.critical else {}
    for column, groups in evaluation.by_group.items():
        made[f"by {column}"] = _group_table(column, groups, evaluation.critical)
    if evaluation.against:
        made |= _comparison_tables(evaluation, evaluation.against, name_files)
    if evaluation.corruptions:
        made |= _corruption_tables(evaluation)

    rows: list[Row] = [[str(verdict), str(count)] for verdict, count in evaluation.verdicts.items()]
    rows += [[f"reason: {reason}", str(count)] for reason, count in evaluation.reasons.items()]
    made["verdicts"] = Table("Counts", ["verdict", "images"], rows)
    shown = [name for name in OVERALL if name in figures and (name != "samples" or evaluation.adaptive)]
    made["overall"] = _explained("Overall", figures, {name: OVERALL[name] for name in shown})
    # Under a policy that rules out, accepting a naevus that is labelled a keratosis is no mistake.
    names = ["cleared", "recall", *([] if evaluation.rules_out else ["wrongly_accepted"]), "coverage"]
    made["true"] = _by_class(evaluation, "By true class", names)
    made["predicted"] = _by_class(evaluation, "By predicted class", ["precision", "confidence", "confidence_raw"])

    points = evaluation.by_method[evaluation.method].referral["entropy"][:6]
    made["referral"] = Table(
        "Referring the images of highest entropy, with raw probabilities",
        ["referred", "n", "accuracy", "balanced_accuracy"],
        [[f"{p.referred:.0%}", str(p.accuracy.n), *map(FigureCell, (p.accuracy, p.balanced_accuracy))] for p in points],
    )
    if outside := [name.removeprefix("ood.") for name in figures if name.startswith("ood.")]:
        rows = [["n", *(str(figures[f"ood.{name}"].n) for name in outside)]]
        rows += [_row(figure, figures, [f"{figure}.{name}" for name in outside]) for figure in ("ood", "accepted")]
        rows += [_row(f"AUROC {score}", figures, [f"auroc.{one}.{score}" for one in outside]) for score in OOD_SCORES]
        made["outside"] = Table("Unfamiliar images", ["set", *outside], rows)
    if len(evaluation.by_method) > 1:
        names = ["balanced_accuracy", "roc_auc", "ece_raw"]
        rows = [_row(str(method), found.metrics, names) for method, found in evaluation.by_method.items()]
        made["methods"] = Table("By method, on the same images, with raw probabilities", ["method", *names], rows)
    return made


def _clinical_tables(evaluation: Evaluation) -> dict[str, Table]:
    missed, caught, spared, referred = evaluation.clearance.values()
    pairs = {
        "cleared": (missed, spared),
        "not cleared": (caught, referred),
        "all": (missed + caught, spared + referred),
    }
    rows: list[Row] = [[name, *(f"{count:,}" for count in (*pair, sum(pair)))] for name, pair in pairs.items()]
    per_class = {f"cleared.{name}": f"share cleared of {evaluation.titles[name]}" for name in evaluation.critical}
    made = {
        "clearance": Table("Cleared against critical", ["images", "critical", "not critical", "all"], rows),
        "clinical": _explained("Clearing", evaluation.metrics, CLINICAL | per_class),
    }
    if len(by_rate := evaluation.by_sensitivity) > 1:
        names, deployed = ["sensitivity", "specificity", "npv", *per_class], f"{evaluation.promised_sensitivity:g}"
        made["sensitivities"] = Table(
            "What other values of --sensitivity would give",
            ["calibrated for", *names],
            [_row(f"{rate} (this bundle)" if rate == deployed else rate, by_rate[rate], names) for rate in by_rate],
            "Classes with too few calibration lesions for a sensitivity get it only together, not each on its own. "
            "Where they are too few even together, nothing is cleared.",
        )
    rows = [[f"{float(share):.0%}", FigureCell(npv, decimals=4)] for share, npv in evaluation.npv_by_prevalence.items()]
    return made | {"prevalence": Table("NPV at other prevalences", ["share critical", "npv"], rows)}


def _group_table(column: str, groups: dict[str, GroupFigures], critical: Sequence[str]) -> Table:
    names = ["sensitivity", "specificity", "npv", "risk_auc"] if critical else ["accepted", "accepted_accuracy"]
    names.append("accuracy")
    judged_by = {"sensitivity", "specificity"} if critical else {"accuracy"}
    rows: list[Row] = [
        [
            f"{name} (too small)" if judged_by.intersection(group.too_small) else name,
            *(FigureCell(group.metrics[figure], figure in group.too_small) for figure in names),
            f"{group.images:,}",
            f"{group.metrics['sensitivity'].n:,}" if critical else f"{group.lesions:,}",
        ]
        for name, group in groups.items()
    ]
    marked = any(set(names).intersection(group.too_small) for group in groups.values())
    footnote = f"* This rests on fewer than {MIN_LESIONS} lesions, which is too few to judge by." if marked else ""
    return Table(f"By {column}", [column, *names, "images", "critical" if critical else "lesions"], rows, footnote)


def _comparison_tables(evaluation: Evaluation, against: Comparison, name_files: bool) -> dict[str, Table]:
    rows: list[Row] = [
        [name, *map(FigureCell, (against.this[name], against.other[name], change)), _judged(name, against)]
        for name, change in against.difference.items()
        if against.this[name].n or against.other[name].n
    ]
    size = f"{counted(against.images, 'image')} of {counted(against.lesions, 'lesion')}"
    title = f"{evaluation.model} against {against.model}, on {size}"
    header = ["figure", "this bundle", "the other", "difference", "judged"]
    made = {"against": Table(title, header, rows, " ".join(against.notes))}
    sides = {"this bundle": against.only_this_clears, "the other": against.only_other_clears}
    ours, theirs = (Counter(miss.true_class for miss in misses) for misses in sides.values())
    made["misses"] = Table(
        "Critical images that only one of them clears",
        ["class", "only this bundle", "only the other"],
        [[evaluation.in_words(name), str(ours[name]), str(theirs[name])] for name in against.critical],
    )
    if name_files:
        rows = [[miss.name, miss.true_class, side, miss.cleared_as] for side in sides for miss in sides[side]]
        made["named misses"] = Table("Which images those are", ["image", "class", "cleared only by", "as"], rows)
    return made


def _judged(name: str, against: Comparison) -> str:
    change = against.difference[name]
    if name in against.unlike or change.low is None or change.high is None:
        return "-"
    if change.low <= 0 <= change.high:
        return "inconclusive"
    return "better" if (change.high < 0) == name.startswith("cleared.") else "worse"


def _corruption_tables(evaluation: Evaluation) -> dict[str, Table]:
    columns = {"critical_cleared": "critical cleared", "specificity": "others cleared", "flagged": "flagged"}
    if not evaluation.critical:
        columns = {"accepted": "accepted", "accepted_accuracy": "right, of those", "flagged": "flagged"}
    rows, class_rows = [], []
    for row in evaluation.corruptions:
        cells = {name: f"{hits(s):,} of {s.n:,}: {with_interval(s)}" if s.n else "-" for name, s in row.metrics.items()}
        meaning = CORRUPTIONS[row.change].meaning if row.strength == 1 else ""
        rows.append([row.name, *(cells[name] for name in columns), meaning])
        class_rows.append([row.name, *(cells[f"cleared.{name}"] for name in evaluation.critical)])
    footnote = "Flagged means unfamiliar, or sent back for a retake. The number is the strength, from 1 to 3."
    made = {
        "corruptions": Table("With changed pictures", ["change", *columns.values(), "what changed"], rows, footnote)
    }
    if len(evaluation.critical) > 1:
        header = ["change", *map(evaluation.in_words, evaluation.critical)]
        made["corruptions by class"] = Table("Cleared with changed pictures, by critical class", header, class_rows)
    return made


def _row(title: str, figures: Figures, names: Iterable[str]) -> Row:
    return [title, *(FigureCell(figures[name]) if name in figures else "-" for name in names)]


def _explained(title: str, figures: Figures, meanings: dict[str, str]) -> Table:
    rows: list[Row] = [[name, FigureCell(figures[name]), str(figures[name].n), meanings[name]] for name in meanings]
    return Table(title, ["figure", "value [95% interval]", "n", "meaning"], rows)


def _by_class(evaluation: Evaluation, title: str, names: list[str]) -> Table:
    rows: list[Row] = []
    for label in evaluation.classes:
        estimates = [evaluation.metrics[f"{name}.{label}"] for name in names]
        mark = ", critical" if label in evaluation.critical else ""
        rows.append([evaluation.in_words(label) + mark, str(estimates[0].n), *map(FigureCell, estimates)])
    return Table(title, ["class", "n", *names], rows)
