"""A bundle as one ONNX file, from the input image to the verdict, for hosts that have no code of ours."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from edge_uq.backends.gpu_batch import graph_feed
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.backends.protocol import OUTPUTS, Capacity
from edge_uq.bundle.manifest import GOLDEN_FILE
from edge_uq.bundle.store import Bundle
from edge_uq.decision.ood_scores import DISTANCES
from edge_uq.decision.quality import CHECKS
from edge_uq.errors import ExportError, UsageError
from edge_uq.export.graph.editing import Builder, as_model, replace_nodes
from edge_uq.export.standalone.verdict_graph import REASONS, add_verdict
from edge_uq.predictor import Predictor
from edge_uq.result import CalibrationStatus, Verdict
from edge_uq.runtime.batching import BatchPlanner
from edge_uq.sampling.methods import Method
from edge_uq.storage import atomic_file, check_writable

DEFAULT_SAMPLES = 16
_MARK = "edge_uq_standalone"
_EVERYTHING = Capacity(1, 2**20, 2**20)


def check_target(out: Path) -> None:
    """Refuse a target that cannot be written, or that is anything but an earlier standalone file."""
    check_writable(out)
    if out.exists() and not (out.is_file() and _MARK.encode() in out.read_bytes()):
        raise UsageError(f"{out}: exists and is not a standalone file of edge-uq's; choose another --out")


def write_standalone(bundle: Path, out: Path, method: Method | str | None = None, T: int = DEFAULT_SAMPLES) -> Path:
    """Write the file, once it gives the runtime's answer for the golden picture. Its views and masks are seed 0's."""
    check_target(out)
    with Predictor(bundle, "cpu", warm_up=False) as predictor:
        settings, decision_rule = predictor.settings(T, method), predictor.decision_rule
        golden = predictor.bundle.tensors(GOLDEN_FILE)
        # The file is given the input image alone, so the checks of the source are left to its host.
        thresholds = decision_rule.calibration.quality_thresholds if decision_rule.calibration else {}
        of_source = {name: value for name, value in thresholds.items() if CHECKS[name].of_source}
        if decision_rule.calibration:
            own = {"quality_thresholds": dict(thresholds.items() - of_source.items())}
            predictor.decision_rule = replace(
                decision_rule, calibration=decision_rule.calibration.model_copy(update=own)
            )
        expected = predictor.predict(golden["square"], T, method)
    if expected.calibration is CalibrationStatus.NONE:
        raise ExportError(
            f"{predictor.name} is not calibrated, so it has no verdict to give; calibrate it, or give --data"
        )
    if expected.calibration is CalibrationStatus.OTHER_T:
        raise UsageError(
            f"{predictor.name} is calibrated up to T={decision_rule.max_calibrated_samples(settings.method)}; lower --T"
        )

    spec = predictor.bundle.manifest.input
    pixels = helper.make_tensor_value_info("square", TensorProto.UINT8, spec.shape)
    graph = helper.make_graph([], predictor.name, [pixels], [])
    build = Builder(graph, "verdict")
    samples, features, statistics = _add_networks(build, predictor.bundle, settings.method, settings.samples)
    add_verdict(build, decision_rule, settings.method, settings.samples, spec, samples, features, statistics)
    replace_nodes(graph, graph.node)
    model = as_model(graph)
    limit = max(0.001, float(golden["limits"][0]) / 4) if "limits" in golden else 0.001
    distances = [name for name in DISTANCES if name in expected.ood_scores]
    facts = {
        _MARK: "1",
        "model": predictor.name,
        "made_by": predictor.bundle.manifest.made_by,
        "method": settings.method,
        "samples": settings.samples,
        "precision": predictor.bundle.manifest.precision,
        "size": json.dumps(predictor.bundle.manifest.size),
        "input": f"square: uint8 {spec.shape}, rows of R, G, B in sRGB. {spec.instructions()}",
        "source_thresholds": json.dumps(of_source),
        "classes": json.dumps(predictor.classes, ensure_ascii=False),
        "critical": json.dumps(
            decision_rule.calibration.policy.critical if decision_rule.calibration else (), ensure_ascii=False
        ),
        "verdicts": json.dumps(list(Verdict)),
        "reasons": json.dumps(REASONS),
        "ood_scores": json.dumps(distances),
        "golden_square": golden["square"].tobytes().hex(),
        "golden_probabilities": json.dumps(list(expected.probabilities.values())),
        "golden_ood_scores": json.dumps([expected.ood_scores[name] for name in distances]),
        "golden_verdict": list(Verdict).index(expected.verdict),
        "golden_tolerance": limit,
    }
    helper.set_model_props(model, {name: str(value) for name, value in facts.items()})
    contents = model.SerializeToString()
    (found,) = open_session(contents, CPU).run(["probabilities"], {"square": golden["square"]})
    if not (gap := np.abs(found - list(expected.probabilities.values())).max()) <= limit:
        raise ExportError(f"the standalone graph differs from the runtime by {gap:.2g} (limit {limit:.2g})")
    with atomic_file(out) as draft:
        draft.write_bytes(contents)
    return out


def _add_networks(build: Builder, bundle: Bundle, method: Method, samples: int) -> tuple[str, str, str]:
    """Add each network, with its views and masks as constants. Returns (T, classes), (D,) and (K,), by name."""
    spec, outputs = bundle.manifest.input, []
    for number, _, batch in BatchPlanner(bundle).steps([method], range(samples), 0, _EVERYTHING):
        stored = onnx.load(bundle.folder / bundle.manifest.networks[number].sampler).graph
        prefix, feed = f"network{number}/", graph_feed(np.zeros((1, *spec.shape), np.uint8), batch)
        sampler = onnx.compose.add_prefix_graph(stored, prefix)
        for name in (value.name for value in stored.input):
            if name in ("square", "squares"):
                # TensorRT allows no operator on uint8 but the Cast.
                build("Reshape", build("Cast", "square", to=TensorProto.FLOAT), feed[name].shape, output=prefix + name)
            else:
                build("Identity", feed[name], output=prefix + name)
        build.graph.node.extend(sampler.node)
        build.graph.initializer.extend(sampler.initializer)
        outputs.append([prefix + name for name in OUTPUTS])
    rows = build("Concat", *(probabilities for probabilities, _, _ in outputs), axis=0)
    _, features, statistics = outputs[0]
    after_plain = build("Slice", rows, [1], [1 + samples], [0])
    return after_plain, build("Reshape", features, [-1]), build("Reshape", statistics, [-1])
