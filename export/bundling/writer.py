"""From ONNX graphs to a calibrated bundle, whatever they were made from."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import onnx

from edge_uq.bundle.manifest import Precision, VariantName
from edge_uq.bundle.store import Bundle
from edge_uq.calibration.fitting.fit import fit_calibration
from edge_uq.calibration.fitting.measurement import CalibrationImages, read_rejects
from edge_uq.calibration.fitting.outlook import report_outlook
from edge_uq.calibration.fitting.sample_cache import measure_once
from edge_uq.calibration.fitting.screening import report_screening
from edge_uq.calibration.outputs import run_dataset
from edge_uq.decision.thresholds import Calibration
from edge_uq.errors import ExportError
from edge_uq.export.bundling.calibration_cache import Caches, CalibrationCache
from edge_uq.export.bundling.graph_files import GPU_SUFFIX, Model, set_self_test_limits, write_variant
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.graph.from_torch import folded
from edge_uq.export.precision import agreement, fp16, int8, qdq
from edge_uq.progress import ProgressCallback, format_names
from edge_uq.runtime import self_test
from edge_uq.runtime.registry import BACKENDS, BackendName, open_cpu_unchecked, open_first
from edge_uq.runtime.sampler import Sampler
from edge_uq.storage import atomic_folder

log = logging.getLogger(__name__)


class ChangedGraphError(ExportError):
    """A lower precision cannot be inherited, because its graph no longer comes out as the one that was gated."""

    def __init__(self, precision: Precision) -> None:
        super().__init__(
            f"these libraries do not give the {precision} graph that passed the run's gate; "
            "give --data to gate it again, or export with --precision fp32"
        )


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
    if images:
        images = replace(images, rejects=read_rejects(options.reject, track))
    elif stored:
        # The run's samples hold only for the views and masks that they were drawn with.
        cache = stored.get(options.precision or Precision.FP32)
        model = replace(model, stratified=cache.stratified) if cache else model
    with atomic_folder(options.out) as draft:
        export = _Export(model, options, images, stored or {}, track, draft)
        write = {Precision.FP32: export.in_fp32, Precision.FP16: export.in_fp16, Precision.INT8: export.in_int8}
        main = write[options.precision or Precision.FP32]()
        main.bundle.changed(version=options.bundle_version).seal(model.seen)
    if main.cache:
        held, calibration = main.for_gate()
        if images:
            report_screening(held, images.held_out, calibration, None)
        report_outlook(held, calibration, model.classes)
    return export.measured


@dataclass(frozen=True)
class _Calibrated:
    bundle: Bundle
    cache: CalibrationCache | None
    """What its calibration was fitted to; None if it has none."""
    calibration: Calibration | None = None

    def for_gate(self) -> agreement.Calibrated:
        assert self.cache and self.calibration
        return agreement.Calibrated(self.cache.measurement.held, self.calibration)


@dataclass
class _Export:
    """One export into the folder `draft`. Each variant is written, calibrated on its own outputs, and gated."""

    model: Model
    options: ExportOptions
    images: CalibrationImages | None
    stored: Caches
    track: ProgressCallback
    draft: Path
    measured: Caches = field(default_factory=dict)

    def in_fp32(self) -> _Calibrated:
        return self._exact(self.draft, self.options.backends())

    def in_fp16(self) -> _Calibrated:
        scratch, backends = self.draft / ".scratch", self.options.backends()
        halves = list(map(fp16.to_half, self._folded))
        bundle = self._write(self._with_graphs(halves), self.draft, Precision.FP16)
        emulated = self._write(self._with_graphs(list(map(fp16.emulating, halves))), scratch, Precision.FP16)
        exact = self._exact(scratch, backends, "-exact", calibrated=self.images is not None)
        set_self_test_limits(bundle, emulated, exact.bundle)
        lower = self._calibrate(bundle, backends)
        judged = lower
        if self.images and not any(BACKENDS[BackendName(name)].on_gpu for name in lower.bundle.manifest.calibrations):
            judged = self._with_samples_of(emulated, lower)
        bundle = self._gated(lower, exact, judged)
        shutil.rmtree(scratch)
        return replace(lower, bundle=bundle)

    def in_int8(self) -> _Calibrated:
        """The CPU gets INT8, and GPUs get FP32. TensorRT gets INT8 of its own only in an export for it."""
        asked, cpu = self.options.backends(), [BackendName.CPU]
        exact = self._exact(self.draft, cpu if self.options.for_tensorrt else asked, GPU_SUFFIX)
        ranges = self._int8_ranges()
        graphs = list(map(qdq.for_cpu, self._folded, ranges))
        bundle = self._write(self._with_graphs(graphs, ranges), self.draft, Precision.INT8)
        set_self_test_limits(bundle, bundle, exact.bundle)
        lower = self._calibrate(bundle, cpu)
        bundle = self._gated(lower, exact, ranges=ranges[0]).with_variant(VariantName.GPU, exact.bundle)
        if not self.options.for_tensorrt:
            return replace(lower, bundle=bundle)
        symmetric = self._with_graphs(list(map(qdq.for_tensorrt, self._folded, ranges)), ranges, bits=8)
        own = self._write(symmetric, self.draft, Precision.INT8, "-tensorrt")
        set_self_test_limits(own, own, exact.bundle)
        gated = self._gated(self._calibrate(own, asked), exact, kept=False)
        return replace(lower, bundle=bundle.with_variant(VariantName.TENSORRT, gated))

    @cached_property
    def _folded(self) -> list[onnx.GraphProto]:
        return [folded(member.graph) for member in self.model.members]

    def _write(self, model: Model, folder: Path, precision: Precision, suffix: str = "") -> Bundle:
        return write_variant(model, self.options.out.resolve().name, folder, precision, suffix)

    def _with_graphs(
        self, graphs: Sequence[onnx.GraphProto], ranges: Sequence[qdq.Ranges] = (), bits: int | None = None
    ) -> Model:
        """Return the model with these graphs of a lower precision, which the original's logits do not hold for."""
        members = [
            replace(one, graph=graph, logits=None) for one, graph in zip(self.model.members, graphs, strict=True)
        ]
        for number, own in enumerate(ranges):
            convolutions = sum(node.op_type == "Conv" for node in graphs[number].node)
            layers = f"{len(own.layers)} of {convolutions} convolutions"
            log.info("in INT8: %s", layers)
            provenance = members[number].provenance | {"int8": layers}
            members[number] = replace(members[number], provenance=provenance, int8_weight_bits=bits or own.weight_bits)
        return replace(self.model, members=members)

    def _exact(
        self, folder: Path, backends: list[BackendName], suffix: str = "", calibrated: bool = True
    ) -> _Calibrated:
        bundle = self._write(self.model, folder, Precision.FP32, suffix)
        if not calibrated:
            return _Calibrated(bundle, None)
        exact = self._calibrate(bundle, backends)
        if self.images and exact.cache:
            self.measured[Precision.FP32] = exact.cache
        return exact

    def _int8_ranges(self) -> list[qdq.Ranges]:
        """Return each network's ranges. They come from training images, so those that a run has kept still serve."""
        earlier = self.stored.get(Precision.INT8)
        kept = earlier.ranges if earlier else None
        if kept and kept.fits(self._folded[0]) and (kept.weight_bits == qdq.SAFE_WEIGHT_BITS or not self.images):
            return [kept]
        if not self.images:
            raise ChangedGraphError(Precision.INT8)
        model, examples = self.model, [image.example for image in self.images.train]
        return [
            int8.choose_ranges(graph, member.masks, examples, model.input, model.views, self.track)
            for graph, member in zip(self._folded, model.members, strict=True)
        ]

    def _calibrate(self, bundle: Bundle, backends: list[BackendName]) -> _Calibrated:
        """Fit a calibration to the images' samples or, without images, to those that the run has kept."""
        model, cache = self.model, None
        with closing(open_first(bundle, backends)) as sampler:
            if self.images:
                measurement = measure_once(sampler, self.images, model.methods[0].contains, self.options.T, self.track)
                cache = CalibrationCache(measurement, bundle.golden(), model.stratified)
            else:
                cache = self._inherited(sampler)
        if not cache:
            log.warning(
                "no calibration images: this bundle refers every image; give --data, or run `edge-uq calibrate`"
            )
            return _Calibrated(bundle, None)
        policy = self.options.policy(model.classes)
        calibration = fit_calibration(cache.measurement.held, model.classes, policy)
        lesions = calibration.lesions if cache.knows_lesions else None
        facts = {"inherited": not self.images, "build": sampler.build, "lesions": lesions}
        calibration = calibration.model_copy(update=facts)
        bundle = bundle.with_calibration(sampler.backend, calibration, cache.measurement.distances)
        return _Calibrated(bundle, cache, calibration)

    def _inherited(self, sampler: Sampler) -> CalibrationCache | None:
        """Return what the run has kept of the exported methods, if the sampler gives its golden outputs."""
        precision, methods = sampler.manifest.precision, self.model.methods[0].contains
        stored = self.stored.get(precision)
        if not (stored and self_test.error_ratio(sampler, stored.golden) <= 1):
            if precision is not Precision.FP32:
                raise ChangedGraphError(precision)
            if stored:
                log.warning("the new graphs do not give the run's golden outputs, so its calibration does not apply")
            return None
        if missing := format_names(method for method in methods if method not in stored.measurement.held.samples):
            log.warning("the run was never calibrated for %s, which will refer every image; give --data", missing)
        if not stored.knows_lesions:
            log.warning("the run's samples do not say which images show one lesion, so each counts as one; give --data")
        return replace(stored, measurement=stored.measurement.of_methods(methods, self.options.T))

    def _with_samples_of(self, emulated: Bundle, lower: _Calibrated) -> _Calibrated:
        """A CPU computes FP16 in float32, so the gate there needs the samples of a graph that rounds as a GPU does."""
        assert self.images and lower.cache
        examples, held = [image.example for image in self.images.held_out], lower.cache.measurement.held
        stopping = lower.for_gate().calibration.stopping
        T = stopping.checkpoints[-1] if stopping else self.options.T
        with closing(open_cpu_unchecked(emulated)) as sampler:
            samples = run_dataset(sampler, examples, list(held.samples), T, self.track, "Rounding to float16").samples
        measurement = replace(lower.cache.measurement, held=replace(held, samples=samples))
        return replace(lower, cache=replace(lower.cache, measurement=measurement))

    def _gated(
        self,
        lower: _Calibrated,
        exact: _Calibrated,
        judged: _Calibrated | None = None,
        ranges: qdq.Ranges | None = None,
        kept: bool = True,
    ) -> Bundle:
        """Return the lower precision with its gate's figures. If `kept`, the run keeps them with its samples."""
        assert lower.cache
        precision = lower.bundle.manifest.precision
        if not self.images:
            served = self.model.methods[0].contains
            return lower.bundle.changed(agreement={m: one for m, one in lower.cache.agreement.items() if m in served})
        found = agreement.compare(exact.for_gate(), (judged or lower).for_gate(), self.model.classes)
        agreement.check(found, precision)
        if kept:
            self.measured[precision] = replace(lower.cache, agreement=found, ranges=ranges)
        return lower.bundle.changed(agreement=found)
