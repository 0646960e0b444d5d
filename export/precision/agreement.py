"""The gate that a lower precision must pass: its answers against FP32's, on held-out images."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

from edge_uq.bundle.manifest import Agreement, Precision
from edge_uq.calibration import risk_control
from edge_uq.data.datasets import class_key
from edge_uq.data.grouping import GroupedImage
from edge_uq.decision.thresholds import Policy
from edge_uq.errors import ExportError
from edge_uq.predictor import Predictor
from edge_uq.progress import ProgressCallback
from edge_uq.result import Result, Verdict
from edge_uq.sampling.methods import Method

MAX_CLASS_CHANGES = {Precision.FP16: 0.01, Precision.INT8: 0.03}
MAX_OOD_CHANGES = 0.03
MAX_BOUND_RISE = 0.01
"""In the upper bound on the share of critical lesions that are wrongly accepted."""


def min_images(precision: Precision) -> int:
    """Return the images that a gate needs. With fewer, even no change leaves the 90% upper bound above the limit."""
    return risk_control.min_lesions(MAX_CLASS_CHANGES[precision])


def compare(
    exact: Path, lower: Path, backend: str, images: Sequence[GroupedImage], policy: Policy, track: ProgressCallback
) -> dict[Method, Agreement]:
    """Return the agreement of two bundles on each method, each under its own calibration and default sampling."""
    found = {}
    with Predictor(exact, backend, warm_up=False) as before, Predictor(lower, backend, warm_up=False) as after:
        for method in before.bundle.manifest.methods[0].contains:
            old, new = (
                list(
                    predictor.predict_many(
                        (i.example.path for i in track(images, f"Comparing {method}")), method=method
                    )
                )
                for predictor in (before, after)
            )
            found[method] = count_changes(old, new, images, policy.critical)
    return found


def count_changes(
    old: Sequence[Result], new: Sequence[Result], images: Sequence[GroupedImage], critical: Sequence[str]
) -> Agreement:
    names = set(map(class_key, critical))
    of_critical = [class_key(image.example.label) in names for image in images]
    before, after = (
        [
            result.verdict is Verdict.ACCEPT and class_key(result.label) != class_key(image.example.label) and counts
            for result, image, counts in zip(results, images, of_critical, strict=True)
        ]
        for results in (old, new)
    )

    def lesions(chosen: Sequence[bool]) -> int:
        return len({image.group for image in compress(images, chosen)})

    def bound(wrong: Sequence[bool]) -> float:
        return float(risk_control.error_bound(lesions(wrong), lesions(of_critical)))

    return Agreement(
        images=len(images),
        class_changed=sum(one.label != other.label for one, other in zip(old, new, strict=True)),
        ood_changed=sum(one.ood != other.ood for one, other in zip(old, new, strict=True)),
        newly_wrongly_accepted=sum(now and not then for then, now in zip(before, after, strict=True)),
        error_bounds=(bound(before), bound(after)) if any(of_critical) else None,
    )


def check(found: dict[Method, Agreement], precision: Precision) -> None:
    """Each graph has its own calibration and errs on other images, so it is their bounds that are compared."""
    allowed = MAX_CLASS_CHANGES[precision]
    if failed := {
        method: one
        for method, one in found.items()
        if one.class_changed > allowed * one.images
        or one.ood_changed > MAX_OOD_CHANGES * one.images
        or (one.error_bounds and one.error_bounds[1] > one.error_bounds[0] + MAX_BOUND_RISE)
    }:
        figures = "; ".join(f"with {method}, {one}" for method, one in failed.items())
        raise ExportError(
            f"{precision} is refused, and nothing was written. Against FP32, {figures}. "
            f"The limits are {allowed:.0%}, {MAX_OOD_CHANGES:.0%} and a rise of {100 * MAX_BOUND_RISE:g} point; "
            "export at a higher --precision"
        )
