"""Calibrating a bundle again on a site's own images."""

import logging
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.bundle import Bundle, check_replaceable
from edge_uq.calibration.evidence import Evidence, gather
from edge_uq.calibration.familiarity import Familiar
from edge_uq.calibration.fitting import (
    Field,
    HeldOut,
    fit_calibration,
    named_quality_limits,
    nested_counts,
    ood_limits,
    spread_limits,
)
from edge_uq.calibration.limits import quality_limits
from edge_uq.calibration.policy import make_policy
from edge_uq.calibration.summaries import summarise
from edge_uq.datasets import class_numbers, read_examples, read_unlabelled
from edge_uq.engines import open_sampler
from edge_uq.errors import DataError, UsageError
from edge_uq.label_files import USUAL_COLUMNS, Columns
from edge_uq.methods import DEFAULT_T, Method, check_samples
from edge_uq.parts import Part, Seen
from edge_uq.progress import Track, silent, some
from edge_uq.stopping import StoppingRule
from edge_uq.storage import staged_folder
from edge_uq.survey import Surveyed, parts_seen, survey
from edge_uq.thresholds import DEFAULT_MAX_ERROR, Calibration, Policy, Procedure

log = logging.getLogger(__name__)

FEWEST_LESIONS = 20


def calibrate(
    data: Path,
    model: Path,
    out: Path,
    *,
    unlabelled: bool = False,
    critical: Sequence[str] | None = None,
    max_error: float | None = None,
    T: int = DEFAULT_T,
    parzen: Path | None = None,
    parzen_measure: str = "variance",
    backend: str = "auto",
    columns: Columns = USUAL_COLUMNS,
    track: Track = silent,
) -> Bundle:
    """Write to `out` a copy of the bundle `model`, calibrated on `data`.

    Labelled images refit everything. Unlabelled ones refit the image distance and the OOD limits, and the new bundle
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
    methods = list(dict.fromkeys(method.procedure for method in bundle.manifest.methods))
    if labelled:
        policy = _policy(classes, old, critical, max_error)
    elif old is None or old_distances is None:
        raise UsageError(f"{model}: has never been calibrated, so unlabelled images are not enough; give labelled ones")
    elif critical or max_error is not None:
        raise UsageError("--critical and --max-error need labelled images")
    else:
        methods, T = list(old.procedures), max(map(len, old.procedures.values()))
    if parzen and parzen_measure != "entropy" and not bundle.manifest.methods[0].is_sampled:
        raise UsageError(f"one pass has no {parzen_measure}; give --parzen-measure entropy")
    field_images = [image.example for image in survey(read_unlabelled(parzen), track)] if parzen else []

    images = _usable(survey(examples, track), bundle, labelled, data)
    examples = [image.example for image in images]
    labels = class_numbers(examples, classes) if labelled else np.zeros(len(examples), int)
    evidence = gather(sampler, examples, methods, T, track, "Sampling")
    field = None
    if parzen:
        field = Field(gather(sampler, field_images, methods, T, track, "Sampling field images").samples, parzen_measure)
    familiar = Familiar.gather(sampler, examples, labels, track, evidence)
    kept_lesion = old_distances.lesion if old_distances and not labelled else None
    scores = familiar.held_out_scores([image.group for image in images], kept_lesion)
    seen = bundle.seen()
    prints = [image.fingerprint.hex() for image in images]
    if labelled or old is None:
        calibration = fit_calibration(
            HeldOut(evidence.samples, labels, scores, quality_limits(evidence.quality)), classes, policy, field
        )
        seen = _calibrated_on(seen, prints)
    else:
        calibration = _with_new_limits(old, evidence, scores, field)
        seen = _calibrated_on(seen, prints + seen.get(Part.CALIBRATION, []))
        log.warning(
            "no labels: `ood` now fits this camera, and every image is referred until you calibrate with labels"
        )

    with staged_folder(out) as draft:
        calibration = calibration.model_copy(update={"build": sampler.build})
        copy = bundle.copy_to(draft, out.resolve().name)
        copy.with_calibration(sampler.backend, calibration, familiar.fit(lesion=kept_lesion)).seal(seen)
    return Bundle.open(out)


def _policy(
    classes: Sequence[str], old: Calibration | None, critical: Sequence[str] | None, max_error: float | None
) -> Policy:
    """What is not given stays as it was."""
    if old and not critical:
        critical = old.policy.critical or ["none"]
    if max_error is None:
        max_error = old.policy.max_error if old else DEFAULT_MAX_ERROR
    return make_policy(classes, critical, max_error)


def of_known_classes(
    images: list[Surveyed], classes: Sequence[str], data: Path, other_mend: str = ""
) -> list[Surveyed]:
    unknown = class_numbers([image.example for image in images], classes) < 0
    names = some(sorted({image.example.label for image, odd in zip(images, unknown, strict=True) if odd}))
    if unknown.all():
        raise DataError(
            f"{data}: its classes ({names}) are not the model's ({some(classes, 20)}); rename them{other_mend}"
        )
    if unknown.any():
        log.warning("%d images of classes that the model does not have are left out: %s", unknown.sum(), names)
    return [image for image, odd in zip(images, unknown, strict=True) if not odd]


def check_enough_lesions(images: Sequence[Surveyed], data: Path) -> None:
    if (lesions := len({image.group for image in images})) < FEWEST_LESIONS:
        raise DataError(
            f"{data}: {lesions} separate lesions that the model was not trained on; "
            f"calibration needs at least {FEWEST_LESIONS}, and several hundred to accept much"
        )


def _usable(images: list[Surveyed], bundle: Bundle, labelled: bool, data: Path) -> list[Surveyed]:
    """Without the images that chose the weights, the test images, and classes that the model does not have."""
    if labelled:
        images = of_known_classes(images, bundle.manifest.classes, data, ", or give --unlabelled")
    parts = parts_seen(images, bundle.seen())
    spent = {Part.TRAIN, Part.STOPPING}
    if spent & set(parts):
        spent.add(Part.TEST)  # This is the model's own data: its test part is spared for `evaluate`.
    if count := sum(part in spent for part in parts):
        log.warning("%d images from the model's %s parts are left out", count, some(p for p in Part if p in spent))
    images = [image for image, part in zip(images, parts, strict=True) if part not in spent]
    others = [image for image in images if image.example.given_part != "test"]
    if 0 < len(others) < len(images):
        log.info("%d images under test/ are spared for `edge-uq evaluate`", len(images) - len(others))
        images = others
    check_enough_lesions(images, data)
    return images


def _with_new_limits(
    old: Calibration, evidence: Evidence, scores: dict[str, Floats], field: Field | None
) -> Calibration:
    samples = evidence.samples

    def refitted(procedure: Procedure, method: Method, taken: int | StoppingRule) -> Procedure:
        found = spread_limits(summarise(samples[method], taken), method, taken, field)
        return procedure.model_copy(update={"ood_limits": found})

    changes = {
        "procedures": {
            method: tuple(map(refitted, fitted, repeat(method), nested_counts(method, samples[method])))
            for method, fitted in old.procedures.items()
        },
        "adaptive": {
            method: refitted(one, method, old.stopping) for method, one in old.adaptive.items() if old.stopping
        },
        "distance_limits": ood_limits(scores),
        "ood_measure": field.measure if field else None,
        "quality_limits": named_quality_limits(quality_limits(evidence.quality)),
        "new_camera": True,
    }
    return old.model_copy(update=changes)


def _calibrated_on(seen: Seen, prints: list[str]) -> Seen:
    return seen | {Part.CALIBRATION: list(dict.fromkeys(prints))}
