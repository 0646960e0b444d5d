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
from edge_uq.errors import ExportError
from edge_uq.export.bundling.calibration_cache import Caches, CalibrationCache
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.graph.from_torch import folded
from edge_uq.export.graph.parity import check_parity
from edge_uq.export.graph.partition import write_graphs
from edge_uq.export.precision import agreement, fp16, int8, qdq
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.progress import ProgressCallback
from edge_uq.runtime import self_test
from edge_uq.runtime.registry import BACKENDS, BackendName, open_cpu_unchecked, open_first
from edge_uq.sampling.masks import MaskSpec
from edge_uq.sampling.methods import MAX_T, Method
from edge_uq.storage import atomic_folder
from edge_uq.views import DIMENSIONS, ViewRanges

log = logging.getLogger(__name__)


class ChangedGraphError(ExportError):
    """A lower precision cannot be inherited, because its graph no longer comes out as the one that was gated."""


@dataclass(frozen=True)
class ExportedNetwork:
    graph: onnx.GraphProto
    """From `views` and the masks to `editing.OUTPUTS`."""
    masks: tuple[MaskSpec, ...]
    provenance: dict[str, str | int | float]
    logits: Callable[[Floats, Sequence[Floats]], Floats] | None
    """The original's answer for views and masks, which the written graphs must match."""
    gpu_graph: onnx.GraphProto | None = None
    """The same computation in the form that TensorRT takes, where `graph` is not."""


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
    stored: Caches | None,
    track: ProgressCallback,
) -> Caches:
    """Calibrate on `images`, or else from `stored`. Returns what was measured, by precision.

    `options.out` is replaced only once the new bundle is whole and has passed its gate.
    """
    precision, stored = options.precision or Precision.FP32, stored or {}
    with atomic_folder(options.out) as draft:
        if precision is Precision.FP32:
            measured = _calibrate(_write(model, options, draft), model, options, images, stored.get(precision), track)
            return {precision: measured} if measured else {}
        if images:
            return _measure_lower(model, options, images, stored.get(Precision.FP32), draft, track)
        _inherit_lower(model, options, stored[precision], draft, track)
        return {}


def _measure_lower(
    model: Model,
    options: ExportOptions,
    images: CalibrationImages,
    stored: CalibrationCache | None,
    draft: Path,
    track: ProgressCallback,
) -> Caches:
    """Write a lower precision, calibrate it, and put it through the gate against FP32."""
    scratch = draft / ".scratch"
    exact = _write(model, replace(options, precision=Precision.FP32), scratch / "exact")
    usable = (
        stored is not None
        and stored.covers(model.methods[0].contains, options.T, len(images.held_out))
        and self_test.error_ratio(open_cpu_unchecked(exact), stored.golden) <= 1
    )
    measured_exact = _calibrate(exact, model, options, None if usable else images, stored, track)

    graphs, examples = [folded(member.graph) for member in model.members], [image.example for image in images.train]
    ranges = [
        int8.choose_ranges(graph, member.masks, examples, model.input, model.views, track)
        if options.precision is Precision.INT8
        else None
        for graph, member in zip(graphs, model.members, strict=True)
    ]
    lowered = replace(model, members=list(map(_lowered, model.members, graphs, ranges)))
    bundle = rounding = _write(lowered, options, draft)
    if options.precision is Precision.FP16:
        members = [replace(member, graph=fp16.emulating(member.graph)) for member in lowered.members]
        rounding = _write(replace(lowered, members=members), options, scratch / "emulated")
    limits = self_test.limits_for(open_cpu_unchecked(rounding), exact.tensors(GOLDEN_FILE))
    write_tensors(draft / GOLDEN_FILE, bundle.tensors(GOLDEN_FILE) | limits)
    measured = _calibrate(bundle, model, options, images, None, track)
    assert measured

    bundle = judged = Bundle.open(draft)
    ((backend, (calibration, distances)),) = bundle.calibrations.items()
    if not BACKENDS[BackendName(backend)].on_gpu and options.precision is Precision.FP16:
        judged = rounding.with_calibration(backend, calibration, distances)
        judged.seal(model.seen)
    found = agreement.compare(exact.folder, judged.folder, backend, images.held_out, calibration.policy, track)
    agreement.check(found, bundle.manifest.precision)
    shutil.rmtree(scratch)
    Bundle(draft, bundle.manifest.model_copy(update={"agreement": found})).seal(model.seen)
    caches = {bundle.manifest.precision: replace(measured, agreement=found, ranges=ranges[0])}
    return caches | ({Precision.FP32: measured_exact} if measured_exact else {})


def _inherit_lower(
    model: Model, options: ExportOptions, stored: CalibrationCache, draft: Path, track: ProgressCallback
) -> None:
    """Write again the lower precision that once passed its gate, with the calibration that it had then."""
    (member,) = model.members
    graph = folded(member.graph)
    changed = ChangedGraphError(
        f"these libraries do not give the {options.precision} graph that passed the run's gate; "
        "give --data to gate it again, or export with --precision fp32"
    )
    if stored.ranges and not stored.ranges.fits(graph):
        raise changed
    bundle = _write(replace(model, members=[_lowered(member, graph, stored.ranges)]), options, draft)
    if not self_test.error_ratio(open_cpu_unchecked(bundle), stored.golden) <= 1:
        raise changed
    write_tensors(draft / GOLDEN_FILE, bundle.tensors(GOLDEN_FILE) | {"limits": stored.golden["limits"]})
    gated = {method: found for method, found in stored.agreement.items() if method in model.methods[0].contains}
    _calibrate(
        Bundle(draft, bundle.manifest.model_copy(update={"agreement": gated})), model, options, None, stored, track
    )


def _lowered(member: ExportedNetwork, graph: onnx.GraphProto, ranges: qdq.Ranges | None) -> ExportedNetwork:
    """Return the network in INT8 or, without ranges, in FP16. `graph` is its folded graph."""
    if ranges is None:
        return replace(member, graph=fp16.to_half(graph), logits=None)
    layers = f"{len(ranges.layers)} of {sum(node.op_type == 'Conv' for node in graph.node)} convolutions"
    log.info("in INT8: %s", layers)
    for_cpu, for_gpu = (qdq.to_int8(graph, ranges, symmetric) for symmetric in (False, True))
    return ExportedNetwork(for_cpu, member.masks, member.provenance | {"int8": layers}, None, for_gpu)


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
        networks.append(write_graphs(member.graph, named, folder, member.gpu_graph))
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
    if found and found.held.lesions is None and options.sensitivity is not None:
        raise ExportError("this run's stored calibration does not know its lesions; --sensitivity needs --data")
    if found:
        calibration = fit_calibration(
            found.held, model.classes, options.policy(model.classes), artefacts=model.artefacts
        )
        calibration = calibration.model_copy(update={"inherited": not images, "build": sampler.build})
        bundle = bundle.with_calibration(sampler.backend, calibration, found.distances)
    else:
        log.warning("no calibration images: this bundle refers every image; give --data, or run `edge-uq calibrate`")
    bundle.seal(model.seen)
    return found if images else None
