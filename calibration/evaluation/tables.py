"""An evaluation as tables of text, for the terminal and the report."""

from dataclasses import dataclass

from edge_uq.calibration.evaluation.figures import Evaluation, Figures
from edge_uq.calibration.evaluation.gate import OVERALL
from edge_uq.decision.ood_scores import OOD_SCORES


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


MEANINGS = {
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


def headline(evaluation: Evaluation) -> str:
    return (
        f"{evaluation.model} on {evaluation.data} ({evaluation.split}): {evaluation.images} images, "
        f"method {evaluation.method}, {'adaptive T<=' if evaluation.adaptive else 'T='}{evaluation.samples}, "
        f"back end {evaluation.backend}, "
        f"calibration {evaluation.calibration}"
    )


def tables(evaluation: Evaluation) -> dict[str, Table]:
    figures = evaluation.metrics
    verdicts = [[str(verdict), str(count)] for verdict, count in evaluation.verdicts.items()]
    verdicts += [[f"reason: {reason}", str(count)] for reason, count in evaluation.reasons.items()]
    shown = [name for name in OVERALL if name in figures and (name != "samples" or evaluation.adaptive)]
    overall = [[name, str(figures[name]), str(figures[name].n), MEANINGS[name]] for name in shown]
    referral = evaluation.by_method[evaluation.method].referral["entropy"]
    made = {
        "verdicts": Table("Counts", ["verdict", "images"], verdicts),
        "overall": Table("Overall", ["figure", "value [95% interval]", "n", "meaning"], overall),
        "true": _by_class(evaluation, "By true class", ["recall", "wrongly_accepted", "coverage"]),
        "predicted": _by_class(evaluation, "By predicted class", ["precision", "confidence", "confidence_raw"]),
        "referral": Table(
            "Referring the images of highest entropy",
            ["referred", "n", "accuracy", "balanced_accuracy"],
            [[f"{p.referred:.0%}", str(p.accuracy.n), str(p.accuracy), str(p.balanced_accuracy)] for p in referral[:6]],
        ),
    }
    if outside := [name.removeprefix("ood.") for name in figures if name.startswith("ood.")]:
        rows = [["n", *(str(figures[f"ood.{name}"].n) for name in outside)]]
        rows += [[figure, *_cells(figures, [f"{figure}.{name}" for name in outside])] for figure in ("ood", "accepted")]
        rows += [[f"AUROC {s}", *_cells(figures, [f"auroc.{name}.{s}" for name in outside])] for s in OOD_SCORES]
        made["outside"] = Table("Unfamiliar images", ["set", *outside], rows)
    if len(evaluation.by_method) > 1:
        names = ["balanced_accuracy", "roc_auc", "ece_raw"]
        rows = [[str(method), *_cells(own.metrics, names)] for method, own in evaluation.by_method.items()]
        made["methods"] = Table("By method, on the same images", ["method", *names], rows)
    return made


def _cells(figures: Figures, names: list[str]) -> list[str]:
    return [str(figures.get(name, "-")) for name in names]


def _by_class(evaluation: Evaluation, title: str, names: list[str]) -> Table:
    rows = [
        [
            label + " (critical)" * (label in evaluation.critical),
            str(evaluation.metrics[f"{names[0]}.{label}"].n),
            *_cells(evaluation.metrics, [f"{name}.{label}" for name in names]),
        ]
        for label in evaluation.classes
    ]
    return Table(title, ["class", "n", *names], rows)
