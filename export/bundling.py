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

from edge_uq import golden
from edge_uq.arrays import Floats
from edge_uq.bundle import Bundle, write_tensors
from edge_uq.calibration import agreement
from edge_uq.calibration.fitting import fit_calibration
from edge_uq.engines import open_first, untested_cpu
from edge_uq.export import calibrating, half
from edge_uq.export.calibrating import Images
from edge_uq.export.conversion import folded
from edge_uq.export.graphs import write_graphs
from edge_uq.export.inheritance import Bequest
from edge_uq.export.parity import check_parity
from edge_uq.export.quantisation import quantise
from edge_uq.export.targets import Target
from edge_uq.manifest import BUNDLE_VERSION, GOLDEN_FILE, SOBOL_FILE, Manifest, Network, Precision
from edge_uq.masks import MaskSpec
from edge_uq.methods import MAX_T, Method
from edge_uq.parts import Seen
from edge_uq.progress import Track
from edge_uq.storage import staged_folder
from edge_uq.views import DIMENSIONS, ViewRanges

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    graph: onnx.GraphProto
    """From `views` and the masks to `surgery.OUTPUTS`."""
    masks: tuple[MaskSpec, ...]
    provenance: dict[str, str | int | float]
    logits: Callable[[Floats, Sequence[Floats]], Floats] | None
    """The original's answer for views and masks, which the written graphs must match."""


@dataclass(frozen=True)
class Model:
    members: Sequence[Member]
    classes: tuple[str, ...]
    size: int
    views: ViewRanges
    methods: tuple[Method, ...]
    seen: Seen


def write_bundle(
    model: Model, target: Target, images: Images | None, stored: Bequest | None, track: Track
) -> Bequest | None:
    """Calibrate on `images`, or else from `stored`. Returns the FP32 measurement, if one was made.

    `target.out` is replaced only once the new bundle is whole and has passed its gate.
    """
    with staged_folder(target.out) as draft:
        if target.precision is Precision.FP32:
            return _calibrate(_write(model, target, draft), model, target, images, stored, track)
        assert images is not None
        scratch = draft / ".scratch"
        exact = _write(model, replace(target, precision=Precision.FP32), scratch / "exact")
        enough = stored if stored and stored.covers(model.methods[0].contains, target.T, len(images.held)) else None
        measured = _calibrate(exact, model, target, None if enough else images, enough, track)
        if not Bundle.open(exact.folder).manifest.calibrations:
            measured = _calibrate(exact, model, target, images, None, track)
        _write_lower(model, target, images, Bundle.open(exact.folder), draft, scratch / "emulated", track)
        shutil.rmtree(scratch)
        return measured


def _write_lower(
    model: Model, target: Target, images: Images, exact: Bundle, draft: Path, spare: Path, track: Track
) -> None:
    lowered = replace(model, members=[_lowered(member, model, target, images, track) for member in model.members])
    bundle = rounding = _write(lowered, target, draft)
    if target.precision is Precision.FP16:
        members = [replace(member, graph=half.emulating(member.graph)) for member in lowered.members]
        rounding = _write(replace(lowered, members=members), target, spare)
    limits = golden.limits_for(untested_cpu(rounding), exact.tensors(GOLDEN_FILE))
    write_tensors(draft / GOLDEN_FILE, bundle.tensors(GOLDEN_FILE) | limits)
    _calibrate(bundle, model, target, images, None, track)

    bundle = judged = Bundle.open(draft)
    ((backend, (calibration, distances)),) = bundle.calibrations.items()
    if backend == "cpu" and target.precision is Precision.FP16:
        judged = rounding.with_calibration(backend, calibration, distances)
        judged.seal(model.seen)
    found = agreement.compare(exact.folder, judged.folder, backend, images.held, target.policy, track)
    agreement.check(found, target.precision)
    Bundle(draft, bundle.manifest.model_copy(update={"agreement": found})).seal(model.seen)


def _lowered(member: Member, model: Model, target: Target, images: Images, track: Track) -> Member:
    if target.precision is Precision.FP16:
        return replace(member, graph=half.to_half(folded(member.graph)), logits=None)
    graph, layers = quantise(folded(member.graph), member.masks, images.train, model.size, model.views, track)
    log.info("in INT8: %s", layers)
    return Member(graph, member.masks, member.provenance | {"int8": layers}, None)


def _write(model: Model, target: Target, folder: Path) -> Bundle:
    """The graphs, the views' points and the golden outputs."""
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
            gap = check_parity(member.logits, named, model.size, model.views, folder)
            log.info("its logits match the original's within %.1e", gap)
    manifest = Manifest(
        format_version=BUNDLE_VERSION,
        name=target.out.resolve().name,
        made_by=f"edge-uq {metadata.version('edge-uq')}",
        methods=model.methods,
        classes=model.classes,
        size=model.size,
        views=model.views,
        precision=target.precision,
        networks=tuple(networks),
    )
    bundle = Bundle(folder, manifest)
    # Stored, so that a device needs no SciPy and no later SciPy can change the views under a calibration.
    points = qmc.Sobol(DIMENSIONS, bits=16, rng=np.random.default_rng(0)).random(MAX_T)
    write_tensors(folder / SOBOL_FILE, {"points": (points * 2**16).astype(np.uint16)})
    write_tensors(folder / GOLDEN_FILE, golden.record(untested_cpu(bundle), golden.drawn_picture(model.size)))
    return bundle


def _calibrate(
    bundle: Bundle, model: Model, target: Target, images: Images | None, stored: Bequest | None, track: Track
) -> Bequest | None:
    """Calibrate and seal. Returns what was measured; nothing, if it was inherited."""
    sampler, methods = open_first(bundle, target.backends), model.methods[0].contains
    found: Bequest | None
    try:
        if images:
            found = calibrating.measure(sampler, images, methods, target.T, bundle.tensors(GOLDEN_FILE), track)
        else:
            found = stored and calibrating.inherit(sampler, stored, methods, target.T)
    finally:
        sampler.close()
    if found:
        calibration = fit_calibration(found.held, model.classes, target.policy)
        calibration = calibration.model_copy(update={"inherited": not images, "build": sampler.build})
        bundle = bundle.with_calibration(sampler.backend, calibration, found.distances)
    else:
        log.warning("no calibration images: this bundle refers every image; give --data, or run `edge-uq calibrate`")
    bundle.seal(model.seen)
    return found if images else None
