"""From ONNX graphs to a calibrated bundle, whatever they were made from."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
from scipy.stats import qmc

from edge_uq.arrays import Floats
from edge_uq.bundle.manifest import BUNDLE_VERSION, GOLDEN_FILE, SOBOL_FILE, Manifest, Network, Precision
from edge_uq.bundle.store import Bundle, write_tensors
from edge_uq.calibration.fitting.fit import fit_calibration
from edge_uq.calibration.fitting.measurement import CalibrationImages, measure
from edge_uq.data.splits import SplitFingerprints
from edge_uq.export.bundling.calibration_cache import CalibrationCache
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.graph.from_torch import folded
from edge_uq.export.graph.parity import check_parity
from edge_uq.export.graph.partition import write_graphs
from edge_uq.export.precision import agreement, fp16
from edge_uq.export.precision.int8 import quantise
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.progress import ProgressCallback
from edge_uq.runtime import self_test
from edge_uq.runtime.registry import BACKENDS, BackendName, open_cpu_unchecked, open_first
from edge_uq.sampling.masks import MaskSpec
from edge_uq.sampling.methods import MAX_T, Method
from edge_uq.storage import atomic_folder
from edge_uq.views import DIMENSIONS, ViewRanges

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportedNetwork:
    graph: onnx.GraphProto
    """From `views` and the masks to `editing.OUTPUTS`."""
    masks: tuple[MaskSpec, ...]
    provenance: dict[str, str | int | float]
    logits: Callable[[Floats, Sequence[Floats]], Floats] | None
    """The original's answer for views and masks, which the written graphs must match."""


@dataclass(frozen=True)
class Model:
    members: Sequence[ExportedNetwork]
    classes: tuple[str, ...]
    input: InputSpec
    views: ViewRanges
    methods: tuple[Method, ...]
    seen: SplitFingerprints
    artefacts: bool = False


def write_bundle(
    model: Model,
    options: ExportOptions,
    images: CalibrationImages | None,
    stored: CalibrationCache | None,
    track: ProgressCallback,
) -> CalibrationCache | None:
    """Calibrate on `images`, or else from `stored`. Returns the FP32 measurement, if one was made.

    `options.out` is replaced only once the new bundle is whole and has passed its gate.
    """
    with atomic_folder(options.out) as draft:
        if options.precision in (None, Precision.FP32):
            return _calibrate(_write(model, options, draft), model, options, images, stored, track)
        assert images is not None
        scratch = draft / ".scratch"
        exact = _write(model, replace(options, precision=Precision.FP32), scratch / "exact")
        enough = (
            stored if stored and stored.covers(model.methods[0].contains, options.T, len(images.held_out)) else None
        )
        measured = _calibrate(exact, model, options, None if enough else images, enough, track)
        if not Bundle.open(exact.folder).manifest.calibrations:
            measured = _calibrate(exact, model, options, images, None, track)
        _write_lower(model, options, images, Bundle.open(exact.folder), draft, scratch / "emulated", track)
        shutil.rmtree(scratch)
        return measured


def _write_lower(
    model: Model,
    options: ExportOptions,
    images: CalibrationImages,
    exact: Bundle,
    draft: Path,
    spare: Path,
    track: ProgressCallback,
) -> None:
    lowered = replace(model, members=[_lowered(member, model, options, images, track) for member in model.members])
    bundle = rounding = _write(lowered, options, draft)
    if options.precision is Precision.FP16:
        members = [replace(member, graph=fp16.emulating(member.graph)) for member in lowered.members]
        rounding = _write(replace(lowered, members=members), options, spare)
    limits = self_test.limits_for(open_cpu_unchecked(rounding), exact.tensors(GOLDEN_FILE))
    write_tensors(draft / GOLDEN_FILE, bundle.tensors(GOLDEN_FILE) | limits)
    _calibrate(bundle, model, options, images, None, track)

    bundle = judged = Bundle.open(draft)
    ((backend, (calibration, distances)),) = bundle.calibrations.items()
    if not BACKENDS[BackendName(backend)].on_gpu and options.precision is Precision.FP16:
        judged = rounding.with_calibration(backend, calibration, distances)
        judged.seal(model.seen)
    found = agreement.compare(exact.folder, judged.folder, backend, images.held_out, calibration.policy, track)
    agreement.check(found, bundle.manifest.precision)
    Bundle(draft, bundle.manifest.model_copy(update={"agreement": found})).seal(model.seen)


def _lowered(
    member: ExportedNetwork, model: Model, options: ExportOptions, images: CalibrationImages, track: ProgressCallback
) -> ExportedNetwork:
    if options.precision is Precision.FP16:
        return replace(member, graph=fp16.to_half(folded(member.graph)), logits=None)
    examples = [image.example for image in images.train]
    graph, layers = quantise(folded(member.graph), member.masks, examples, model.input, model.views, track)
    log.info("in INT8: %s", layers)
    return ExportedNetwork(graph, member.masks, member.provenance | {"int8": layers}, None)


def _write(model: Model, options: ExportOptions, folder: Path) -> Bundle:
    """Write the graphs, the views' points and the golden outputs."""
    folder.mkdir(parents=True, exist_ok=True)
    networks = []
    for number, member in enumerate(model.members):
        named = Network(
            backbone=f"backbone-{number}.onnx",
            head=f"head-{number}.onnx",
            sampler=f"sampler-{number}.onnx",
            weights=f"weights-{number}.bin",
            masks=member.masks,
            provenance=member.provenance,
        )
        networks.append(write_graphs(member.graph, named, folder))
        if member.logits:
            gap = check_parity(member.logits, named, model.input, model.views, folder)
            log.info("its logits match the original's within %.1e", gap)
    manifest = Manifest(
        format_version=BUNDLE_VERSION,
        name=options.out.resolve().name,
        made_by=f"edge-uq {metadata.version('edge-uq')}",
        methods=model.methods,
        classes=model.classes,
        input=model.input,
        views=model.views,
        artefacts=model.artefacts,
        precision=options.precision or Precision.FP32,
        networks=tuple(networks),
    )
    bundle = Bundle(folder, manifest)
    # Stored, so that a device needs no SciPy and no later SciPy can change the views under a calibration.
    points = qmc.Sobol(DIMENSIONS, bits=16, rng=np.random.default_rng(0)).random(MAX_T)
    write_tensors(folder / SOBOL_FILE, {"points": (points * 2**16).astype(np.uint16)})
    write_tensors(
        folder / GOLDEN_FILE, self_test.record(open_cpu_unchecked(bundle), self_test.synthetic_image(model.input))
    )
    return bundle


def _calibrate(
    bundle: Bundle,
    model: Model,
    options: ExportOptions,
    images: CalibrationImages | None,
    stored: CalibrationCache | None,
    track: ProgressCallback,
) -> CalibrationCache | None:
    """Calibrate and seal. Returns what was measured; nothing, if it was inherited."""
    sampler, methods = open_first(bundle, options.backends()), model.methods[0].contains
    found: CalibrationCache | None
    try:
        if images:
            found = CalibrationCache(*measure(sampler, images, methods, options.T, track), bundle.tensors(GOLDEN_FILE))
        else:
            found = stored and stored.inherit(sampler, methods, options.T)
    finally:
        sampler.close()
    if found:
        calibration = fit_calibration(found.held, model.classes, options.policy(model.classes))
        calibration = calibration.model_copy(update={"inherited": not images, "build": sampler.build})
        bundle = bundle.with_calibration(sampler.backend, calibration, found.distances)
    else:
        log.warning("no calibration images: this bundle refers every image; give --data, or run `edge-uq calibrate`")
    bundle.seal(model.seen)
    return found if images else None
