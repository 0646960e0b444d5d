"""Keeping the latest measurements, so that another policy on the same images draws no sample again."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from edge_uq.bundle.locations import cache_folder
from edge_uq.calibration.fitting.measurement import CalibrationImages, Measurement, measure
from edge_uq.calibration.fitting.tensor_files import read_checked_tensors, write_checked_tensors
from edge_uq.calibration.samples import SampleFile
from edge_uq.decision.ood_scores import Distances
from edge_uq.errors import BundleError, EdgeUQError
from edge_uq.progress import ProgressCallback
from edge_uq.runtime.sampler import Sampler
from edge_uq.sampling.methods import Method
from edge_uq.storage import sha256

log = logging.getLogger(__name__)

_MAX_FILES = 6


def measure_once(
    sampler: Sampler,
    images: CalibrationImages,
    methods: Sequence[Method],
    T: int,
    track: ProgressCallback,
    earlier: Distances | None = None,
) -> Measurement:
    """Return what `measure` gives, from the cache if these graphs have met these images on this back end before."""
    if not images.held_out[0].example.label:  # Unlabelled images choose no policy.
        return measure(sampler, images, methods, T, track, earlier)
    path = cache_folder() / "samples" / f"{_key(sampler, images, methods, T, earlier)}.safetensors"
    with suppress(OSError, BundleError):
        found = Measurement.from_tensors(read_checked_tensors(path))
        log.info("these images were sampled before; using %s", path)
        return found.of_methods(methods, T)
    found = measure(sampler, images, methods, T, track, earlier)
    if not any(isinstance(samples, SampleFile) for samples in found.outputs.samples.values()):
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_checked_tensors(path, found.tensors())
            for old in sorted(path.parent.glob("*.safetensors"), key=lambda one: one.stat().st_mtime)[:-_MAX_FILES]:
                old.unlink()
        except (OSError, EdgeUQError) as error:
            log.info("the samples are not kept for another policy (%s)", error)
    return found


def _key(
    sampler: Sampler, images: CalibrationImages, methods: Sequence[Method], T: int, earlier: Distances | None
) -> str:
    """Return a hash of all that decides a measurement."""
    bundle = sampler.bundle
    settings = bundle.manifest.model_dump(include={"classes", "input", "views", "stratified", "artefacts"})
    facts: list[object] = [metadata.version("edge-uq"), sampler.backend, sampler.build, methods, T, settings]
    for network in bundle.manifest.networks:
        facts += [sha256(bundle.folder / name) for name in (network.backbone, network.head, network.weights)]
        facts.append(network.masks)
    for listed in (images.held_out, images.train):
        facts.append([(sha256(one.example.path), one.example.label, one.example.collection) for one in listed])
    facts.append([[sha256(example.path) for example in listed] for listed in images.rejects])
    facts.append(earlier.check.biases.tolist() if earlier and earlier.check else None)
    return hashlib.sha256(repr([*facts, images.lesions().tolist()]).encode()).hexdigest()[:32]
