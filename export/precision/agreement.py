"""The gate that a lower precision must pass: its answers against FP32's, on held-out images."""

import math
from collections.abc import Sequence
from pathlib import Path

from edge_uq.bundle.manifest import Agreement, Precision
from edge_uq.calibration.conformal import BOUND_LEVEL
from edge_uq.data.datasets import Example, class_key
from edge_uq.decision.thresholds import Policy
from edge_uq.errors import ExportError
from edge_uq.predictor import Predictor
from edge_uq.progress import ProgressCallback
from edge_uq.result import Result, Verdict
from edge_uq.sampling.methods import Method

MAX_CLASS_CHANGES = {Precision.FP16: 0.01, Precision.INT8: 0.03}
MAX_OOD_CHANGES = 0.03


def min_images(precision: Precision) -> int:
    """With fewer, even no change at all leaves the 90% upper bound on the rate of change above its limit."""
    return math.ceil(math.log(1 - BOUND_LEVEL) / math.log(1 - MAX_CLASS_CHANGES[precision]))


def compare(
    exact: Path, lower: Path, backend: str, examples: Sequence[Example], policy: Policy, track: ProgressCallback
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
        return result.verdict is Verdict.ACCEPT and class_key(result.label) != class_key(label)

    rows = list(zip(old, new, labels, strict=True))
    of_critical = [row for row in rows if class_key(row[2]) in set(map(class_key, critical))]
    return Agreement(
        images=len(rows),
        class_changed=sum(before.label != after.label for before, after, _ in rows),
        ood_changed=sum(before.ood != after.ood for before, after, _ in rows),
        newly_wrongly_accepted=sum(
            wrongly_accepted(after, label) and not wrongly_accepted(before, label)
            for before, after, label in of_critical
        ),
    )


def check(found: dict[Method, Agreement], precision: Precision) -> None:
    allowed = MAX_CLASS_CHANGES[precision]
    if failed := {
        method: one
        for method, one in found.items()
        if one.class_changed > allowed * one.images
        or one.ood_changed > MAX_OOD_CHANGES * one.images
        or one.newly_wrongly_accepted
    }:
        figures = "; ".join(f"with {method}, {one}" for method, one in failed.items())
        raise ExportError(
            f"{precision} is refused, and nothing was written. Against FP32, {figures}. "
            f"The limits are {allowed:.0%}, {MAX_OOD_CHANGES:.0%} and none; export at a higher --precision"
        )
