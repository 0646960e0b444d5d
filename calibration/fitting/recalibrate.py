"""Calibrating a bundle again on a site's own images."""

import logging
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path

from edge_uq.bundle.store import Bundle, check_replaceable
from edge_uq.calibration.fitting.fit import (
    UnlabelledSamples,
    distance_levels,
    fit_calibration,
    fit_distance_thresholds,
    measure_thresholds,
    named_quality_thresholds,
    nested_counts,
)
from edge_uq.calibration.fitting.measurement import (
    CalibrationImages,
    CalibrationOutputs,
    measure,
    of_known_classes,
    select_held_out,
)
from edge_uq.calibration.fitting.policy import make_policy
from edge_uq.calibration.fitting.support import report_support
from edge_uq.calibration.outputs import run_dataset
from edge_uq.calibration.samples import summarise, thinned
from edge_uq.data.datasets import read_examples, read_unlabelled
from edge_uq.data.grouping import group_images
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.data.splits import Split, SplitFingerprints
from edge_uq.decision.ood_scores import MEASURES
from edge_uq.decision.thresholds import Calibration, MethodCalibration, Policy
from edge_uq.errors import UsageError
from edge_uq.progress import ProgressCallback, silent
from edge_uq.runtime.registry import open_sampler
from edge_uq.sampling.methods import DEFAULT_T, Method, check_samples
from edge_uq.sampling.stopping import StoppingRule
from edge_uq.storage import atomic_folder

log = logging.getLogger(__name__)


def calibrate(
    data: Path,
    model: Path,
    out: Path,
    *,
    unlabelled: bool = False,
    critical: Sequence[str] | None = None,
    max_error: float | None = None,
    sensitivity: float | None = None,
    T: int = DEFAULT_T,
    parzen: Path | None = None,
    parzen_measure: str = "variance",
    backend: str = "auto",
    columns: Columns = USUAL_COLUMNS,
    track: ProgressCallback = silent,
) -> Bundle:
    """Write to `out` a copy of the bundle `model`, calibrated on `data`.

    Labelled images refit everything. Unlabelled ones refit the image distance and the OOD thresholds, and the bundle
    refers every image. `parzen` is a folder of field images, among which there may be unknown classes.
    """
    check_samples(T)
    bundle = Bundle.open(model)
    check_replaceable(out)
    classes = bundle.manifest.classes
    sampler = open_sampler(bundle, backend)
    old, old_distances = bundle.calibration(sampler.backend)
    examples = read_unlabelled(data) if unlabelled else read_examples(data, columns)
    labelled = bool(examples[0].label)
    methods = list(dict.fromkeys(method.calibration_key for method in bundle.manifest.methods))
    if labelled:
        policy = _policy(classes, old, critical, max_error, sensitivity)
    elif old is None or old_distances is None:
        raise UsageError(f"{model}: has never been calibrated, so unlabelled images are not enough; give labelled ones")
    elif critical or max_error is not None or sensitivity is not None:
        raise UsageError("--critical, --max-error and --sensitivity need labelled images")
    else:
        methods, T = list(old.by_method), max(map(len, old.by_method.values()))
    if parzen_measure not in MEASURES:
        raise UsageError(f"no measure is called {parzen_measure}; choose from {', '.join(MEASURES)}")
    if parzen and MEASURES[parzen_measure].min_samples > 1 and not bundle.manifest.methods[0].is_sampled:
        raise UsageError(f"one pass has no {parzen_measure}; give --parzen-measure entropy")
    field_images = [image.example for image in group_images(read_unlabelled(parzen), track)] if parzen else []

    images, seen = group_images(examples, track), bundle.seen()
    if labelled:
        images = of_known_classes(images, classes, data, ", or give --unlabelled")
    images = select_held_out(images, seen, data)
    if labelled:
        report_support(CalibrationImages(images), classes, policy)
    held, distances = measure(
        sampler, CalibrationImages(images), methods, T, track, None if labelled else old_distances
    )
    field = None
    if parzen:
        outputs = run_dataset(sampler, field_images, methods, T, track, "Sampling field images")
        field = UnlabelledSamples(outputs.samples, parzen_measure)
    prints = [image.fingerprint.hex() for image in images]
    if labelled or old is None:
        calibration = fit_calibration(held, classes, policy, field, bundle.manifest.artefacts)
        seen = _calibrated_on(seen, prints)
    else:
        calibration = _with_new_thresholds(old, held, field, bundle.manifest.artefacts)
        seen = _calibrated_on(seen, prints + seen.get(Split.CALIBRATION, []))
        log.warning(
            "no labels: `ood` now fits this camera, and every image is referred until you calibrate with labels"
        )

    with atomic_folder(out) as draft:
        calibration = calibration.model_copy(update={"build": sampler.build})
        copy = bundle.copy_to(draft, out.resolve().name)
        copy.with_calibration(sampler.backend, calibration, distances).seal(seen)
    return Bundle.open(out)


def _policy(
    classes: Sequence[str],
    old: Calibration | None,
    critical: Sequence[str] | None,
    max_error: float | None,
    sensitivity: float | None,
) -> Policy:
    """What is not given stays as it was."""
    if old:
        critical = critical or old.policy.critical or ["none"]
        max_error = old.policy.max_error if max_error is None else max_error
        sensitivity = old.policy.sensitivity if sensitivity is None else sensitivity
    return make_policy(classes, critical, max_error, sensitivity)


def _with_new_thresholds(
    old: Calibration, held: CalibrationOutputs, field: UnlabelledSamples | None, artefacts: bool
) -> Calibration:
    samples = {method: thinned(own) for method, own in held.samples.items()}

    def refitted(fitted: MethodCalibration, method: Method, taken: int | StoppingRule) -> MethodCalibration:
        found = measure_thresholds(summarise(samples[method], taken), method, taken, field)
        return fitted.model_copy(update={"ood_thresholds": found, "baseline": None})

    changes = {
        "by_method": {
            method: tuple(map(refitted, fitted, repeat(method), nested_counts(method, samples[method])))
            for method, fitted in old.by_method.items()
        },
        "adaptive": {
            method: refitted(one, method, old.stopping) for method, one in old.adaptive.items() if old.stopping
        },
        "distance_thresholds": fit_distance_thresholds(held, artefacts),
        "distance_levels": distance_levels(held),
        "distance_images": len(held.labels),
        "ood_measure": field.measure if field else None,
        "quality_thresholds": named_quality_thresholds(held.quality_thresholds),
        "new_camera": True,
    }
    return old.model_copy(update=changes)


def _calibrated_on(seen: SplitFingerprints, prints: list[str]) -> SplitFingerprints:
    return seen | {Split.CALIBRATION: list(dict.fromkeys(prints))}
