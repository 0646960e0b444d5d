"""Writing one variant of a model into a bundle's folder: its graphs, and their golden outputs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
from scipy.stats import qmc

from edge_uq.arrays import Floats
from edge_uq.bundle.manifest import BUNDLE_VERSION, SOBOL_FILE, Manifest, Network, Precision
from edge_uq.bundle.store import Bundle, write_tensors
from edge_uq.class_titles import usual_title
from edge_uq.export.graph.parity import check_parity
from edge_uq.export.graph.partition import write_graphs
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.names import SplitFingerprints
from edge_uq.runtime import self_test
from edge_uq.runtime.registry import open_cpu_unchecked
from edge_uq.sampling.masks import MaskSpec
from edge_uq.sampling.methods import MAX_T, Method
from edge_uq.views import BLOCK, DIMENSIONS, ViewRanges

log = logging.getLogger(__name__)

GPU_SUFFIX = "-gpu"


@dataclass(frozen=True)
class ExportedNetwork:
    graph: onnx.GraphProto
    """From `views` and the masks to `editing.OUTPUTS`."""
    masks: tuple[MaskSpec, ...]
    provenance: dict[str, str | int | float]
    logits: Callable[[Floats, Sequence[Floats]], Floats] | None
    """The original's answer for views and masks, which the written graphs must match."""
    int8_weight_bits: int | None = None
    gives_probabilities: bool = False
    """Whether that answer is probabilities, from which the logits cannot be had again where the original is sure."""


@dataclass(frozen=True)
class Model:
    members: Sequence[ExportedNetwork]
    classes: tuple[str, ...]
    input: InputSpec
    views: ViewRanges
    methods: tuple[Method, ...]
    seen: SplitFingerprints
    artefacts: bool = False
    stratified: bool = True


def write_variant(model: Model, name: str, folder: Path, precision: Precision, suffix: str = "") -> Bundle:
    """Write the graphs, the views' points and the golden outputs, and return them as a bundle that is not sealed."""
    folder.mkdir(parents=True, exist_ok=True)
    # The CPU's INT8 graphs get no sampler graph. The file of that name is the GPU's, as in every other bundle.
    with_sampler = precision is not Precision.INT8 or bool(suffix)
    sampler_suffix = "" if suffix == GPU_SUFFIX else suffix
    networks = []
    for number, member in enumerate(model.members):
        named = Network(
            backbone=f"backbone-{number}{suffix}.onnx",
            head=f"head-{number}{suffix}.onnx",
            sampler=f"sampler-{number}{sampler_suffix}.onnx",
            weights=f"weights-{number}{suffix}.bin",
            # Only here: a CPU starts sooner from weights that it need not convert.
            widened_sampler=f"sampler-{number}-widened.pb" if suffix == GPU_SUFFIX else None,
            masks=member.masks,
            int8_weight_bits=member.int8_weight_bits,
            provenance=member.provenance,
        )
        networks.append(write_graphs(member.graph, named, folder, model.input.shape[:2], with_sampler))
        if member.logits:
            gap = check_parity(member.logits, named, model.input, model.views, folder, member.gives_probabilities)
            log.info("its logits match the original's within %.1e", gap)
    manifest = Manifest(
        format_version=BUNDLE_VERSION,
        name=name,
        made_by=f"edge-uq {metadata.version('edge-uq')}",
        methods=model.methods,
        classes=model.classes,
        class_titles={name: usual_title(name) for name in model.classes},
        input=model.input,
        views=model.views,
        stratified=model.stratified,
        artefacts=model.artefacts,
        suffix=suffix,
        precision=precision,
        networks=tuple(networks),
    )
    bundle = Bundle(folder, manifest)
    # Stored, so that a device needs no SciPy and no later SciPy can change the views under a calibration.
    points = qmc.Sobol(DIMENSIONS, bits=16, rng=np.random.default_rng(0)).random(MAX_T)
    if model.stratified:
        # Shuffled within each block. Sobol's own order would tie some of a view's numbers to its flip and turn.
        order = np.random.default_rng(0).permuted(np.arange(MAX_T).reshape(-1, BLOCK), axis=1)
        points = points[order.ravel()]
    write_tensors(folder / SOBOL_FILE, {"points": (points * 2**16).astype(np.uint16)})
    golden = self_test.record(open_cpu_unchecked(bundle), self_test.synthetic_image(model.input))
    write_tensors(folder / manifest.golden_file, golden)
    return bundle


def set_self_test_limits(lower: Bundle, rounding: Bundle, exact: Bundle) -> None:
    """Add a lower precision's limits to its golden outputs. `rounding` rounds on a CPU as its engines will."""
    limits = self_test.limits_for(open_cpu_unchecked(rounding), exact.golden())
    write_tensors(lower.folder / lower.manifest.golden_file, lower.golden() | limits)
