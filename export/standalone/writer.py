"""A bundle as one ONNX file, from a camera's frame to the verdict, for hosts that have no code of ours."""

import json
from pathlib import Path

import onnx
from onnx import helper

from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.bundle.manifest import Precision, VariantName
from edge_uq.bundle.signatures import signature_path
from edge_uq.bundle.store import Bundle
from edge_uq.decision.ood_scores import DISTANCES
from edge_uq.errors import ExportError, UsageError
from edge_uq.export.graph.editing import Builder, as_model, replace_nodes
from edge_uq.export.standalone.fixed_graph import settled
from edge_uq.export.standalone.framing_graph import MAX_SIDE, add_framing
from edge_uq.export.standalone.network_graph import add_networks
from edge_uq.export.standalone.self_test import failures, golden_cases
from edge_uq.export.standalone.verdict_graph import MIN_SIDE, REASONS, add_verdict
from edge_uq.predictor import Predictor, Settings
from edge_uq.result import Verdict
from edge_uq.sampling.methods import Method
from edge_uq.storage import atomic_file, check_writable, only_writer

DEFAULT_SAMPLES = 16
_MARK = "edge_uq_standalone"
_VERSION = 2


def check_target(out: Path) -> None:
    """Refuse a target that cannot be written, or that is anything but an earlier standalone file."""
    check_writable(out)
    if out.exists() and not (out.is_file() and _MARK.encode() in out.read_bytes()):
        raise UsageError(f"{out}: exists and is not a standalone file of edge-uq's; choose another --out")


def check_frame(frame: tuple[int, int] | None) -> None:
    """Refuse a size at which no frame could be accepted."""
    if frame is None:
        return
    if len(frame) != 2 or not all(isinstance(side, int) and MIN_SIDE <= side <= MAX_SIDE for side in frame):
        raise UsageError(f"frame {frame}: give a height and a width in whole pixels, each {MIN_SIDE} to {MAX_SIDE}")


def write_standalone(
    bundle: Path,
    out: Path,
    method: Method | str | None = None,
    T: int = DEFAULT_SAMPLES,
    precision: Precision | str | None = None,
    *,
    frame: tuple[int, int] | None = None,
) -> Path:
    """Write the file, once it passes its self-test against the runtime. Its views and masks are seed 0's.

    An INT8 file is for CPUs. For a GPU, give the `precision` fp32, which an INT8 bundle holds too.

    With a `frame` (height, width), the file takes frames of that size alone and all its shapes are fixed, as NPUs and
    phones need. An INT8 bundle then gives its fp32 graphs by default, since Core ML takes no others.
    """
    check_target(out)
    check_frame(frame)
    with only_writer(out):
        contents = _tested_file(Bundle.open(Path(bundle)), method, T, precision, frame)
        with atomic_file(out) as draft:
            draft.write_bytes(contents)
            signature_path(out).unlink(missing_ok=True)
    return out


def _tested_file(
    stored: Bundle,
    method: Method | str | None,
    T: int,
    precision: Precision | str | None,
    frame: tuple[int, int] | None,
) -> bytes:
    if frame and precision is None:
        stored = stored.variant(VariantName.GPU if VariantName.GPU in stored.manifest.variants else None)
    with Predictor(_in_precision(stored, precision), "cpu", warm_up=False) as predictor:
        settings = predictor.settings(T, method)
        _check_calibrated(predictor, settings)
        cases = golden_cases(predictor, settings.method, T, frame)
    model = _model(predictor, settings, frame)
    helper.set_model_props(model, _facts(predictor, settings, frame) | {"self_test": json.dumps(cases)})
    contents = model.SerializeToString()
    if failure := next(failures(open_session(contents, CPU), cases, frame), None):
        raise ExportError(f"the standalone graph differs from the runtime: {failure}")
    return contents


def _in_precision(bundle: Bundle, precision: Precision | str | None) -> Bundle:
    for name in (None, *bundle.manifest.variants):
        if precision in (None, bundle.variant(name).manifest.precision):
            return bundle.variant(name)
    raise UsageError(f"{bundle.folder}: holds no {precision} graphs; export its run with --precision {precision}")


def _check_calibrated(predictor: Predictor, settings: Settings) -> None:
    most = predictor.decision_rule.max_calibrated_samples(settings.method)
    if not most:
        raise ExportError(
            f"{predictor.name} is not calibrated, so it has no verdict to give; calibrate it, or give --data"
        )
    if settings.method.is_sampled and settings.samples > most:
        raise UsageError(f"{predictor.name} is calibrated up to T={most}; lower --T")


def _model(predictor: Predictor, settings: Settings, frame: tuple[int, int] | None) -> onnx.ModelProto:
    graph, spec = helper.make_graph([], predictor.name, [], []), predictor.bundle.manifest.input
    image = add_framing(Builder(graph, "op"), spec, frame)
    sampled = add_networks(image.planes, predictor.bundle, settings.method, settings.samples)
    add_verdict(predictor.decision_rule, settings.method, settings.samples, spec, image, sampled)
    replace_nodes(graph, graph.node)
    return settled(as_model(graph)) if frame else as_model(graph)


def _facts(predictor: Predictor, settings: Settings, frame: tuple[int, int] | None) -> dict[str, str]:
    manifest, rule = predictor.bundle.manifest, predictor.decision_rule
    assert rule.calibration and rule.distances
    facts = {
        _MARK: _VERSION,
        "model": predictor.name,
        "made_by": manifest.made_by,
        "bundle_sha256": predictor.bundle.sha256,
        "method": settings.method,
        "samples": settings.samples,
        "seed": settings.seed,
        "precision": manifest.precision,
        "input": "image: uint8 (height, width, 3), upright, as rows of R, G, B in sRGB",
    }
    as_json = {
        "frame": frame,
        "size": manifest.size,
        "classes": predictor.classes,
        "class_titles": list(map(manifest.title, predictor.classes)),
        "critical": rule.calibration.policy.critical,
        "verdicts": list(Verdict),
        "reasons": REASONS,
        "ood_scores": [name for name in DISTANCES if name in rule.distances.fitted],
    }
    facts |= {name: json.dumps(value, ensure_ascii=False) for name, value in as_json.items()}
    return {name: str(value) for name, value in facts.items()}
