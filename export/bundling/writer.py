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
from edge_uq.calibration.fitting.advice import report_outlook
from edge_uq.calibration.fitting.fit import fit_calibration
from edge_uq.calibration.fitting.measurement import CalibrationImages, read_rejects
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
    precision, stored = options.precision or Precision.FP32, stored or {}
    if images:
        images = replace(images, rejects=read_rejects(options.reject, track))
    elif cache := stored.get(precision):
        # The run's samples hold only for the views and masks that they were drawn with.
        model = replace(model, stratified=cache.stratified)
    with atomic_folder(options.out) as draft:
        export = _Export(model, options, images, stored, track, draft)
        write = {Precision.FP32: export.in_fp32, Precision.FP16: export.in_fp16, Precision.INT8: export.in_int8}
        main = write[precision]()
        main.bundle.changed(version=options.bundle_version).seal(model.seen)
    if main.cache:
        outputs, calibration = main.for_gate()
        if images:
            export.measured[precision] = main.cache
            report_screening(outputs, images.held_out, calibration, None)
        report_outlook(outputs, calibration, model.classes)
    return export.measured


@dataclass(frozen=True)
class _Calibrated:
    bundle: Bundle
    cache: CalibrationCache | None = None
    """What its calibration was fitted to; None if it has none."""
    calibration: Calibration | None = None

    def for_gate(self) -> agreement.Calibrated:
        assert self.cache and self.calibration
        return agreement.Calibrated(self.cache.measurement.outputs, self.calibration)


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
        return self._calibrate(self._write(self.model, Precision.FP32), self.options.backends())

    def in_fp16(self) -> _Calibrated:
        """The FP32 graphs, and those that round on a CPU as FP16 does on a GPU, serve only the checks."""
        scratch, backends = self.draft / ".scratch", self.options.backends()
        halves = list(map(fp16.to_half, self._folded))
        bundle = self._write(self._with_graphs(halves), Precision.FP16)
        emulated = self._write(self._with_graphs(list(map(fp16.emulating, halves))), Precision.FP16, "", scratch)
        exact = _Calibrated(self._write(self.model, Precision.FP32, "-exact", scratch))
        if self.images:
            exact = self._calibrate(exact.bundle, backends)
        set_self_test_limits(bundle, emulated, exact.bundle)
        lower = self._calibrate(bundle, backends)
        on_gpu = any(BACKENDS[BackendName(name)].on_gpu for name in lower.bundle.manifest.calibrations)
        gated = self._gated(lower, exact, None if on_gpu else emulated)
        shutil.rmtree(scratch)
        return gated

    def in_int8(self) -> _Calibrated:
        """The CPU gets INT8, and GPUs get FP32. TensorRT gets INT8 of its own only in an export for it."""
        asked, cpu = self.options.backends(), [BackendName.CPU]
        for_gpu = self._write(self.model, Precision.FP32, GPU_SUFFIX)
        exact = self._calibrate(for_gpu, cpu if self.options.for_tensorrt else asked)

        def gated(model: Model, suffix: str, backends: list[BackendName]) -> _Calibrated:
            bundle = self._write(model, Precision.INT8, suffix)
            set_self_test_limits(bundle, bundle, exact.bundle)
            return self._gated(self._calibrate(bundle, backends), exact)

        ranges = self._int8_ranges()
        lower = gated(self._with_graphs(list(map(qdq.for_cpu, self._folded, ranges)), ranges), "", cpu)
        assert lower.cache
        bundle = lower.bundle.with_variant(VariantName.GPU, exact.bundle)
        if self.options.for_tensorrt:
            symmetric = self._with_graphs(list(map(qdq.for_tensorrt, self._folded, ranges)), ranges, bits=8)
            bundle = bundle.with_variant(VariantName.TENSORRT, gated(symmetric, "-tensorrt", asked).bundle)
        return replace(lower, bundle=bundle, cache=replace(lower.cache, ranges=ranges[0]))

    @cached_property
    def _folded(self) -> list[onnx.GraphProto]:
        return [folded(member.graph) for member in self.model.members]

    def _write(self, model: Model, precision: Precision, suffix: str = "", folder: Path | None = None) -> Bundle:
        return write_variant(model, self.options.out.resolve().name, folder or self.draft, precision, suffix)

    def _with_graphs(
        self, graphs: Sequence[onnx.GraphProto], ranges: Sequence[qdq.Ranges] = (), bits: int | None = None
    ) -> Model:
        """Return the model with these graphs of a lower precision, which the original's logits do not hold for."""
        members = []
        for number, (member, graph) in enumerate(zip(self.model.members, graphs, strict=True)):
            member = replace(member, graph=graph, logits=None)
            if ranges:
                convolutions = sum(node.op_type == "Conv" for node in graph.node)
                layers = f"{len(ranges[number].layers)} of {convolutions} convolutions"
                log.info("in INT8: %s", layers)
                provenance = member.provenance | {"int8": layers}
                member = replace(member, provenance=provenance, int8_weight_bits=bits or ranges[number].weight_bits)
            members.append(member)
        return replace(self.model, members=members)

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
            return _Calibrated(bundle)
        policy = self.options.policy(model.classes)
        calibration = fit_calibration(
            cache.measurement.outputs, model.classes, policy, knows_lesions=cache.knows_lesions
        )
        calibration = calibration.model_copy(update={"inherited": not self.images, "build": sampler.build})
        if self.images and bundle.manifest.precision is Precision.FP32:
            self.measured[Precision.FP32] = cache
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
        if missing := format_names(method for method in methods if method not in stored.measurement.outputs.samples):
            log.warning("the run was never calibrated for %s, which will refer every image; give --data", missing)
        if not stored.knows_lesions:
            log.warning("the run's samples do not say which images show one lesion, so fewer are cleared; give --data")
        return replace(stored, measurement=stored.measurement.of_methods(methods, self.options.T))

    def _gated(self, lower: _Calibrated, exact: _Calibrated, emulated: Bundle | None = None) -> _Calibrated:
        """Return the lower precision with its gate's figures: those of the run's own gate, where there are no images.

        A CPU computes FP16 in float32, so the gate there judges the samples of `emulated`, which rounds as a GPU does.
        """
        assert lower.cache
        if not self.images:
            served = self.model.methods[0].contains
            found = {method: figures for method, figures in lower.cache.agreement.items() if method in served}
        else:
            outputs, calibration = lower.for_gate()
            if emulated:
                examples = [image.example for image in self.images.held_out]
                T = calibration.stopping.checkpoints[-1] if calibration.stopping else self.options.T
                with closing(open_cpu_unchecked(emulated)) as sampler:
                    drawn = run_dataset(sampler, examples, list(outputs.samples), T, self.track, "Rounding to float16")
                outputs = replace(outputs, samples=drawn.samples)
            found = agreement.compare(exact.for_gate(), agreement.Calibrated(outputs, calibration), self.model.classes)
            agreement.check(found, lower.bundle.manifest.precision)
        return replace(lower, bundle=lower.bundle.changed(agreement=found), cache=replace(lower.cache, agreement=found))
