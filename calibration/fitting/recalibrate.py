"""Calibrating a bundle again on a site's own images."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Literal

from edge_uq.bundle.manifest import VariantName, check_version
from edge_uq.bundle.store import Bundle, check_replaceable
from edge_uq.calibration.fitting.adaptation import adapted
from edge_uq.calibration.fitting.advice import refuse_training_set, report_outlook, report_support
from edge_uq.calibration.fitting.fit import UnlabelledSamples, fit_calibration, refit_without_labels
from edge_uq.calibration.fitting.measurement import (
    CalibrationImages,
    measure,
    of_known_classes,
    read_rejects,
    select_held_out,
)
from edge_uq.calibration.fitting.policy import PolicyOptions
from edge_uq.calibration.fitting.sample_cache import measure_once
from edge_uq.calibration.fitting.screening import report_screening
from edge_uq.calibration.outputs import run_dataset
from edge_uq.data.datasets import read_examples, read_unlabelled
from edge_uq.data.grouping import group_images
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.decision.ood_scores import MEASURES
from edge_uq.decision.thresholds import Calibration, Policy
from edge_uq.errors import UsageError
from edge_uq.names import Split
from edge_uq.progress import ProgressCallback, silent
from edge_uq.runtime.registry import BACKENDS, BackendName, candidates, open_first
from edge_uq.runtime.sampler import Sampler
from edge_uq.sampling.methods import DEFAULT_T, check_samples
from edge_uq.storage import atomic_folder, only_writer

log = logging.getLogger(__name__)


def calibrate(
    data: Path,
    model: Path,
    out: Path,
    *,
    unlabelled: bool = False,
    adapt: bool = True,
    critical: Sequence[str] | None = None,
    max_error: float | Literal["none"] | None = None,
    sensitivity: float | None = None,
    prevalence: float | None = None,
    no_check: Sequence[str] = (),
    reject: Sequence[Path] = (),
    T: int = DEFAULT_T,
    parzen: Path | None = None,
    parzen_measure: str = "variance",
    backend: str = "auto",
    columns: Columns = USUAL_COLUMNS,
    bundle_version: str | None = None,
    track: ProgressCallback = silent,
) -> Bundle:
    """Write to `out` a copy of the bundle `model`, calibrated on `data`. The copy is not signed.

    Labelled images refit everything and, with `adapt`, teach a correction where one helps.
    Unlabelled ones refit the image distance and the OOD thresholds, and the bundle
    refers every image. `parzen` is a folder of field images, among which there may be unknown classes.
    """
    check_samples(T)
    check_version(bundle_version)
    with only_writer(out):
        bundle = Bundle.open(model)
        check_replaceable(out)
        classes = bundle.manifest.classes
        backends = candidates(backend)
        old, _ = bundle.calibration(backends[0])
        examples = read_unlabelled(data) if unlabelled else read_examples(data, columns)
        labelled = bool(examples[0].label)
        methods = list(bundle.manifest.methods[0].contains)
        asked = PolicyOptions(critical, max_error, sensitivity, prevalence, no_check)
        policy = _policy(asked, old, classes, labelled, model)
        if old and not labelled:
            methods, T = list(old.by_method), max(map(len, old.by_method.values()))
        _check_parzen(parzen, parzen_measure, bundle)
        field_images = group_images(read_unlabelled(parzen), track) if parzen else []

        rejects = read_rejects(reject, track)
        images, seen = group_images(examples, track), bundle.seen()
        if labelled:
            images = of_known_classes(images, classes, data, ", or give --unlabelled")
            refuse_training_set(data, images, seen)
        images = select_held_out(images, seen, data)
        fingerprints = [image.fingerprint.hex() for image in (*images, *field_images)]
        if labelled:
            report_support(CalibrationImages(images), classes, policy, old)
        else:
            fingerprints += seen.get(Split.CALIBRATION, [])
            log.warning(
                "no labels: `ood` will fit this camera, and every image is referred until you calibrate with labels"
            )
        seen[Split.CALIBRATION] = list(dict.fromkeys(fingerprints))

        def calibrated(sampler: Sampler, target: Bundle) -> Bundle:
            earlier, earlier_distances = sampler.bundle.calibration(sampler.backend)
            if not (labelled or earlier):
                return target
            # No signature covers the cache of samples.
            take_samples = measure if bundle.trusted else measure_once
            measured = take_samples(
                sampler, CalibrationImages(images, (), rejects), methods, T, track, earlier_distances
            )
            is_shown = target.manifest.suffix == bundle.for_backend(backends[0]).manifest.suffix
            if labelled and adapt:
                measured = adapted(measured, classes, policy, report=is_shown)
            outputs, distances = measured.outputs, measured.distances
            if earlier_distances and not labelled:
                distances = replace(distances, correction=earlier_distances.correction)
            field = None
            if parzen:
                field_examples = [image.example for image in field_images]
                sampled = run_dataset(sampler, field_examples, methods, T, track, "Sampling field images")
                field = UnlabelledSamples(sampled.samples, parzen_measure)
            if earlier and not labelled:
                calibration = refit_without_labels(earlier, outputs, policy, field)
            else:
                calibration = fit_calibration(outputs, classes, policy, field, earlier)
            if is_shown:
                report_screening(outputs, images, calibration, earlier)
                if labelled:
                    report_outlook(outputs, calibration, classes, earlier)
            calibration = calibration.model_copy(update={"build": sampler.build})
            return target.with_calibration(sampler.backend, calibration, distances)

        with atomic_folder(out) as draft:
            copy = bundle.copy_to(draft, out.resolve().name)
            for name, able in _backends_by_variant(bundle, backends).items():
                # Closed before the bundle is replaced: Windows cannot remove a file that is open.
                with closing(open_first(bundle.variant(name), able)) as sampler:
                    copy = copy.with_variant(name, calibrated(sampler, copy.variant(name)))
            sealed = copy.changed(version=bundle_version).seal(seen)
    return Bundle(out, sealed.manifest)


def _policy(
    asked: PolicyOptions, old: Calibration | None, classes: Sequence[str], labelled: bool, model: Path
) -> Policy:
    """Return the bundle's policy with the changes that were asked for. Without labels, only its checks can change."""
    if labelled:
        return (asked.over(old.policy) if old else asked).policy(classes)
    if old is None:
        raise UsageError(f"{model}: has never been calibrated, so unlabelled images are not enough; give labelled ones")
    if asked != PolicyOptions(no_check=asked.no_check):
        raise UsageError("--critical, --max-error, --sensitivity and --prevalence need labelled images")
    return old.policy.model_copy(update={"disabled_checks": asked.over(old.policy).disabled_checks()})


def _check_parzen(field_folder: Path | None, name: str, bundle: Bundle) -> None:
    if name not in MEASURES:
        raise UsageError(f"no measure is called {name}; choose from {', '.join(MEASURES)}")
    if field_folder and MEASURES[name].min_samples > 1 and not bundle.manifest.methods[0].is_sampled:
        raise UsageError(f"one pass has no {name}; give --parzen-measure entropy")


def _backends_by_variant(bundle: Bundle, backends: list[BackendName]) -> dict[VariantName | None, list[BackendName]]:
    """Return the back ends to try for each variant. The CPU measures those that none of `backends` runs."""
    found = {}
    for name in (None, *bundle.manifest.variants):
        able = [one for one in backends if bundle.variant_name(one) == name or one is BackendName.CPU]
        if able or BACKENDS[BackendName.CPU].is_installed():
            found[name] = able or [BackendName.CPU]
        else:
            log.warning(
                "without the `cpu` extra, the %s graphs are not calibrated, and refer every image", name or "cpu"
            )
    return found
