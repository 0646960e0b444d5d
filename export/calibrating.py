"""Calibrating a fresh export: on its run's held-out images or, failing that, by inheritance."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_uq import golden, homes
from edge_uq.calibration.evidence import gather
from edge_uq.calibration.familiarity import Familiar
from edge_uq.calibration.fitting import HeldOut
from edge_uq.calibration.limits import quality_limits
from edge_uq.datasets import Example, class_numbers, read_labelled
from edge_uq.errors import BundleError, DataError
from edge_uq.export.inheritance import Bequest
from edge_uq.label_files import USUAL_COLUMNS, Columns
from edge_uq.methods import Method
from edge_uq.parts import Part
from edge_uq.progress import Track, some
from edge_uq.sampling import Sampler
from edge_uq.survey import parts_seen, survey
from edge_uq.training.runs import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Images:
    train: list[Example]
    held: list[Example]
    """Those that shaped no weight, for calibration."""
    groups: Sequence[str] = ()
    """Their lesions. Without training images, the distances are fitted on them in folds."""


def find_images(run: Run, data: Path | None, columns: Columns, track: Track) -> Images | None:
    """The run's images, recognised by their fingerprints, in `data` or else where it was trained."""
    data = data or (Path(run.record.data) if run.record.data and Path(run.record.data).exists() else None)
    if data is None:
        return None
    images = survey(read_labelled(data, run.record.columns if columns == USUAL_COLUMNS else columns), track)
    known = class_numbers([image.example for image in images], run.record.classes) >= 0
    parts = parts_seen(images, run.record.seen)
    found = {}
    for wanted in (Part.TRAIN, Part.CALIBRATION):
        found[wanted] = [i.example for i, part, ok in zip(images, parts, known, strict=True) if ok and part is wanted]
        expected = len(run.record.split[wanted])
        if not found[wanted]:
            raise DataError(f"{data}: holds none of the run's {expected} {wanted} images; point --data at them")
        if len(found[wanted]) < expected:
            log.warning("%s: holds only %d of the run's %d %s images", data, len(found[wanted]), expected, wanted)
    return Images(found[Part.TRAIN], found[Part.CALIBRATION])


def measure(
    sampler: Sampler, images: Images, methods: Sequence[Method], T: int, outputs: golden.Golden, track: Track
) -> Bequest:
    classes = sampler.manifest.classes
    labels = class_numbers(images.held, classes)
    evidence = gather(sampler, images.held, methods, T, track, "Calibrating")
    if images.train:
        familiar = Familiar.gather(sampler, images.train, class_numbers(images.train, classes), track)
        distances = familiar.fit()
        scores = distances.scores(evidence.features, evidence.statistics)
        # A picture's quality does not depend on the weights, so the training images count too.
        pictures = np.concatenate([evidence.quality, familiar.plain.quality])
    else:
        familiar = Familiar.gather(sampler, images.held, labels, track, evidence)
        distances, scores, pictures = familiar.fit(), familiar.held_out_scores(images.groups), evidence.quality
    return Bequest(HeldOut(evidence.samples, labels, scores, quality_limits(pictures)), distances, outputs)


def stored_in(run: Run, needed: bool) -> Bequest | None:
    """The measurement that an earlier export left. Damage to it matters only if there is no other."""
    try:
        return Bequest.read(run.folder)
    except BundleError:
        if needed:
            raise
        return None


def bequeath(run: Run, measured: Bequest, earlier: Bequest | None) -> None:
    """Keep a measurement with its run, unless the run already holds a fuller one or is not ours to change."""
    if homes.is_shipped(run.folder) or not os.access(run.folder, os.W_OK):
        return
    new = measured.held.samples
    if earlier is None or all(m in new and new[m].shape[1] >= s.shape[1] for m, s in earlier.held.samples.items()):
        measured.write(run.folder)


def inherit(sampler: Sampler, bequest: Bequest, methods: Sequence[Method], T: int) -> Bequest | None:
    """A run's stored measurement, if the new graphs give its golden outputs."""
    if not golden.excess(sampler, bequest.golden) <= 1:
        log.warning("the new graphs do not give the run's golden outputs, so its calibration does not apply")
        return None
    stored = bequest.held.samples
    if missing := [method for method in methods if method not in stored]:
        log.warning("the run was never calibrated for %s, which will refer every image; give --data", some(missing))
    samples = {method: stored[method][:, :T] for method in methods if method in stored}
    return replace(bequest, held=replace(bequest.held, samples=samples))
