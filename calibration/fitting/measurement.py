"""Choosing the images for a calibration, and sampling them. `export` and `calibrate` both do it here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_uq.arrays import Floats, Integers, Tensors
from edge_uq.calibration import conformal
from edge_uq.calibration.fitting.by_collection import collection_numbers, loosest
from edge_uq.calibration.fitting.ood import InDistributionFeatures
from edge_uq.calibration.fitting.picture_check import HeldOut, picture_check, shows_skin_lesions
from edge_uq.calibration.outputs import run_dataset
from edge_uq.calibration.samples import Samples
from edge_uq.data.datasets import Example, class_numbers, read_unlabelled
from edge_uq.data.grouping import GroupedImage, group_images
from edge_uq.data.splits import select
from edge_uq.decision.ood_scores import Distances
from edge_uq.decision.quality import CHECKS
from edge_uq.errors import DataError
from edge_uq.names import Split, SplitFingerprints
from edge_uq.progress import ProgressCallback, format_names
from edge_uq.runtime.sampler import Sampler
from edge_uq.sampling.methods import Method

log = logging.getLogger(__name__)

MIN_LESIONS = 20
_MIN_REJECTS = 10
_DARKEST_SKIN = 0.4
"""The share of the light that `artefacts.darker_skin` leaves, near its strongest."""


@dataclass(frozen=True)
class CalibrationImages:
    held_out: list[GroupedImage]
    """Those that shaped no weight. They fit every threshold."""
    train: Sequence[GroupedImage] = ()
    """They fit the OOD distances. Without any, the held-out images do, in folds."""
    rejects: Sequence[Sequence[Example]] = ()
    """Sets of pictures that must never be judged."""
    darker_skin: bool = False
    """Whether the network was trained on these images darkened. Any other clears melanomas in dark pictures."""

    def lesions(self) -> Integers:
        """Return (N,): a number for each held-out image's lesion."""
        return np.unique([image.group for image in self.held_out], return_inverse=True)[1]


@dataclass(frozen=True)
class CalibrationOutputs:
    """All that a calibration needs from N images that shaped neither the weights nor the distances."""

    samples: dict[Method, Samples]
    """For each method, (N, T, classes)."""
    labels: Integers
    lesions: Integers
    """(N,): a number that the images of one lesion, or of one patient, share."""
    distances: dict[str, Floats]
    """With the scores of the learnt check."""
    quality_thresholds: Floats | None = None
    """For each of `quality.CHECKS`; infinite for one that is off. Formats 1 and 2 have none, or the first four."""
    quality: Floats | None = None
    """(N, ...), from `quality.measure`."""
    collections: Integers | None = None
    """(N,): a number for each image's collection."""


@dataclass(frozen=True)
class Measurement:
    """Raw samples, not thresholds: any policy can be fitted to them."""

    outputs: CalibrationOutputs
    distances: Distances
    features: Floats | None = None
    """(N, D), for a site's correction. A run does not keep them."""

    def of_methods(self, methods: Sequence[Method], T: int) -> "Measurement":
        """Return what it holds of these methods, in this order, up to T."""
        stored = self.outputs.samples
        samples: dict[Method, Samples] = {
            method: stored[method][:, :T] if method.is_sampled else stored[method]
            for method in methods
            if method in stored
        }
        return replace(self, outputs=replace(self.outputs, samples=samples))

    def tensors(self) -> Tensors:
        outputs = self.outputs
        tensors = {f"samples/{method}": samples[:] for method, samples in outputs.samples.items()}
        tensors |= {f"scores/{name}": scores for name, scores in outputs.distances.items()}
        tensors |= {f"distances/{name}": array for name, array in self.distances.tensors().items()}
        optional: dict[str, np.ndarray | None] = {
            "quality_limits": outputs.quality_thresholds,
            "quality": outputs.quality,
            "collections": outputs.collections,
            "features": self.features,
        }
        tensors |= {name: array for name, array in optional.items() if array is not None}
        return tensors | {"labels": outputs.labels, "lesions": outputs.lesions}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "Measurement":
        outputs = CalibrationOutputs(
            {Method(name): samples for name, samples in under(tensors, "samples/").items()},
            tensors["labels"],
            tensors["lesions"],
            dict(sorted(under(tensors, "scores/").items())),
            tensors.get("quality_limits"),
            tensors.get("quality"),
            tensors.get("collections"),
        )
        return cls(outputs, Distances.from_tensors(under(tensors, "distances/")), tensors.get("features"))


def under(tensors: Tensors, prefix: str) -> Tensors:
    """Return the tensors whose names start with the prefix, without it."""
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def of_known_classes(
    images: list[GroupedImage], classes: Sequence[str], data: Path, other_remedy: str = ""
) -> list[GroupedImage]:
    """Return the images whose class the model has, and name the other classes in a warning."""
    unknown = class_numbers([image.example for image in images], classes) < 0
    names = format_names(sorted({image.example.label for image, odd in zip(images, unknown, strict=True) if odd}))
    if unknown.all():
        raise DataError(
            f"{data}: its classes ({names}) are not the model's ({format_names(classes, 20)}); "
            f"rename them{other_remedy}"
        )
    if unknown.any():
        log.warning("%d images of classes that the model does not have are left out: %s", unknown.sum(), names)
    return [image for image, odd in zip(images, unknown, strict=True) if not odd]


def select_held_out(images: list[GroupedImage], known: SplitFingerprints, data: Path) -> list[GroupedImage]:
    """Return the images that may calibrate, or raise DataError if they show too few lesions."""
    chosen = select(images, Split.CALIBRATION, known)
    if (lesions := len({image.group for image in chosen.images})) < MIN_LESIONS:
        others = f" (left out: {chosen.describe_left_out()}; put others under val/)" if chosen.left_out else ""
        raise DataError(
            f"{data}: {lesions} separate lesions may calibrate the model{others}; "
            f"calibration needs at least {MIN_LESIONS}, and several hundred to accept much"
        )
    if chosen.left_out:
        log.warning("%s: images that do not calibrate: %s", data, chosen.describe_left_out())
    return chosen.images


def read_rejects(folders: Sequence[Path], track: ProgressCallback) -> list[list[Example]]:
    """Return the readable pictures of each `--reject` folder."""
    found = []
    for folder in folders:
        found.append([image.example for image in group_images(read_unlabelled(folder), track)])
        if len(found[-1]) < _MIN_REJECTS:
            raise DataError(f"{folder}: --reject needs at least {_MIN_REJECTS} pictures to learn from; add more")
    return found


def measure(
    sampler: Sampler,
    images: CalibrationImages,
    methods: Sequence[Method],
    T: int,
    track: ProgressCallback,
    earlier: Distances | None = None,
) -> Measurement:
    """Return the held-out images' outputs, with the distances and the checks that are fitted to the images.

    `earlier` is from the bundle that is calibrated again. Unlabelled images need it, and keep its per-class distances.
    """
    classes = sampler.manifest.classes
    held_out, train = ([image.example for image in listed] for listed in (images.held_out, images.train))
    kept = None if held_out[0].label else earlier
    labels = np.zeros(len(held_out), np.int64) if kept else class_numbers(held_out, classes)
    skin = shows_skin_lesions(classes, held_out, sampler.manifest.input)
    sampled = run_dataset(sampler, held_out, methods, T, track, "Calibrating")
    if train:
        features = InDistributionFeatures.measure(sampler, train, class_numbers(train, classes), track, skin)
        distances = features.fit()
        scores = distances.scores(sampled.features, sampled.statistics)
        # A picture's quality does not depend on the weights, so the training images count too.
        quality = np.concatenate([sampled.quality, features.plain.quality])
    else:
        features = InDistributionFeatures.measure(sampler, held_out, labels, track, skin, sampled)
        distances, quality = features.fit(kept=kept), sampled.quality
        scores = features.held_out_scores([image.group for image in images.held_out], kept)
    collections = collection_numbers(held_out)
    judged = HeldOut(sampled.statistics, collections, None if train else images.lesions())
    earlier_check = earlier.check if earlier else None
    check, learnt = picture_check(sampler, train or held_out, judged, images.rejects, earlier_check, skin, track)
    limits = _quality_limits(quality, [*held_out, *train], skin, images.darker_skin)
    outputs = CalibrationOutputs(
        sampled.samples, labels, images.lesions(), scores | learnt, limits, sampled.quality, collections
    )
    return Measurement(outputs, replace(distances, check=check), sampled.features)


def _quality_limits(scores: Floats, examples: Sequence[Example], skin: bool, darker_skin: bool) -> Floats:
    """Return a threshold for each of CHECKS from the examples' (N, ...) scores, or infinity for one that is off."""
    limits = loosest(conformal.quality_thresholds, scores, collection_numbers(examples))
    if skin and darker_skin:
        limits[list(CHECKS).index("too-dark")] *= _DARKEST_SKIN
    unused = [check.replaced or (check.only_for_skin and not skin) for check in CHECKS.values()]
    return np.where(unused, np.inf, limits)
