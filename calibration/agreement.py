"""The gate that a lower precision must pass: its answers against FP32's, on held-out images."""

import math
from collections.abc import Sequence
from pathlib import Path

from edge_uq.calibration.limits import BOUND_LEVEL
from edge_uq.datasets import Example
from edge_uq.errors import ExportError
from edge_uq.manifest import Agreement, Precision
from edge_uq.methods import Method
from edge_uq.predictor import Predictor
from edge_uq.progress import Track
from edge_uq.result import Result, Verdict
from edge_uq.thresholds import Policy

MOST_CLASS_CHANGES = {Precision.FP16: 0.01, Precision.INT8: 0.03}
MOST_OOD_CHANGES = 0.03


def fewest_images(precision: Precision) -> int:
    """With fewer, even no change at all leaves the 90% upper bound on the rate of change above its limit."""
    return math.ceil(math.log(1 - BOUND_LEVEL) / math.log(1 - MOST_CLASS_CHANGES[precision]))


def compare(
    exact: Path, lower: Path, backend: str, examples: Sequence[Example], policy: Policy, track: Track
) -> dict[Method, Agreement]:
    """Each method of two bundles, each under its own calibration and with the sampling that is its default."""
    found = {}
    with Predictor(exact, backend, warm_up=False) as before, Predictor(lower, backend, warm_up=False) as after:
        for method in before.bundle.manifest.methods[0].contains:
            old, new = (
                list(predictor.predict_many((e.path for e in track(examples, f"Comparing {method}")), method=method))
                for predictor in (before, after)
            )
            found[method] = count_changes(old, new, [example.label for example in examples], policy.critical)
    return found


def count_changes(
    old: Sequence[Result], new: Sequence[Result], labels: Sequence[str], critical: Sequence[str]
) -> Agreement:
    def wrongly_accepted(result: Result, label: str) -> bool:
        return result.verdict is Verdict.ACCEPT and result.label.lower() != label.lower()

    rows = list(zip(old, new, labels, strict=True))
    grave = [row for row in rows if row[2].lower() in {name.lower() for name in critical}]
    return Agreement(
        images=len(rows),
        class_changed=sum(before.label != after.label for before, after, _ in rows),
        ood_changed=sum(before.ood != after.ood for before, after, _ in rows),
        newly_wrongly_accepted=sum(
            wrongly_accepted(after, label) and not wrongly_accepted(before, label) for before, after, label in grave
        ),
    )


def check(found: dict[Method, Agreement], precision: Precision) -> None:
    most = MOST_CLASS_CHANGES[precision]
    if failed := {
        method: one
        for method, one in found.items()
        if one.class_changed > most * one.images
        or one.ood_changed > MOST_OOD_CHANGES * one.images
        or one.newly_wrongly_accepted
    }:
        figures = "; ".join(f"with {method}, {one}" for method, one in failed.items())
        raise ExportError(
            f"{precision} is refused, and nothing was written. Against FP32, {figures}. "
            f"The limits are {most:.0%}, {MOST_OOD_CHANGES:.0%} and none; export at a higher --precision"
        )
