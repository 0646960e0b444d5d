"""A standalone file's self-test: drawn frames, and for each the bounds of every output, taken from the runtime."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from edge_uq.arrays import Pixels
from edge_uq.bundle.manifest import Precision
from edge_uq.decision.ood_scores import DISTANCES
from edge_uq.export.standalone.verdict_graph import MIN_SIDE, REASONS, compression_limit
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.imaging.loading import load_input_image
from edge_uq.predictor import Predictor
from edge_uq.result import Verdict
from edge_uq.runtime.self_test import synthetic_image
from edge_uq.sampling.methods import Method

_TRIES = 9
# Engines round differently, and a lower precision magnifies that. A change of light by this share does a little more.
_EXACT_JITTER, _ROUNDED_JITTER = 0.0005, 0.015
_LEAST_ROOM, _LEAST_SHARE = 1e-5, 1e-4
Case = dict[str, Any]
"""A frame's `shape`, its bytes in hexadecimal as `image`, and for each of the `outputs` a `low` and a `high`."""


def golden_cases(predictor: Predictor, method: Method, T: int, fixed: tuple[int, int] | None) -> list[Case]:
    """Return the self-test. Its bounds hold the runtime's answers for each frame under slight changes of light.

    For a `fixed` size the frames are still stored small, and the host stretches them.
    """
    manifest, cases = predictor.bundle.manifest, []
    jitter = _EXACT_JITTER if manifest.precision is Precision.FP32 else _ROUNDED_JITTER
    rng = np.random.default_rng(0)
    for frame in _frames(manifest.input):
        gains = 1 + jitter * np.linspace(-1, 1, _TRIES)
        tries = [(frame * gain + rng.random(frame.shape)).clip(0, 255).astype(np.uint8) for gain in gains]
        answers = [runtime_outputs(predictor, _stretched(one, fixed), method, T) for one in tries]
        bounds = {name: _bounds(np.array([answer[name] for answer in answers]), jitter) for name in answers[0]}
        cases.append({"shape": frame.shape, "image": frame.tobytes().hex(), "outputs": bounds})
    return cases


def failures(session: Any, cases: list[Case], fixed: tuple[int, int] | None = None) -> Iterator[str]:
    """Run the self-test in an ONNX Runtime session, as a host does, and yield each output that is out of bounds."""
    names = [output.name for output in session.get_outputs()]
    for case in cases:
        frame = np.frombuffer(bytes.fromhex(case["image"]), np.uint8).reshape(case["shape"])
        for name, found in zip(names, session.run(None, {"image": _stretched(frame, fixed)}), strict=True):
            low, high = case["outputs"][name]["low"], case["outputs"][name]["high"]
            if not (len(found) == len(low) and np.all((low <= found) & (found <= high))):
                yield f"`{name}` is {found}, and not between {np.array(low)} and {np.array(high)}"


def runtime_outputs(predictor: Predictor, frame: Pixels, method: Method | str, T: int) -> dict[str, list[float]]:
    """Return the runtime's result for a frame, in the form of a standalone file's outputs."""
    image = load_input_image(frame, predictor.bundle.manifest.input)
    result = predictor.predict(image, T, method)
    numbers = ("confidence", "risk", "entropy", "variance", "bhattacharyya", "mutual_information")
    return {
        "verdict": [list(Verdict).index(result.verdict)],
        "label": [predictor.classes.index(result.label)],
        **{name: [value] for name in numbers if (value := getattr(result, name)) is not None},
        "probabilities": list(result.probabilities.values()),
        "raw_probabilities": list(result.raw_probabilities.values()),
        "ood": [int(result.ood)],
        "ood_scores": [result.ood_scores[name] for name in DISTANCES if name in result.ood_scores],
        "prediction_set": [int(name in result.prediction_set) for name in predictor.classes],
        "reasons": [int(reason in result.reasons) for reason in REASONS],
        "jpeg_limit": [compression_limit(predictor.decision_rule) / min(image.magnification, 1.0)],
    }


def _stretched(frame: Pixels, size: tuple[int, int] | None) -> Pixels:
    """Return the frame at a (height, width), by a rule in whole numbers that every host can follow exactly."""
    if size is None:
        return frame
    rows, columns = (np.arange(new) * old // new for new, old in zip(size, frame.shape, strict=False))
    return frame.take(columns, axis=1)[rows]


def _frames(spec: InputSpec) -> list[Pixels]:
    """Return a lesion in a round field between black bars, and a small, dark strip that must be retaken."""
    longest = max(spec.height, spec.width, 4 * MIN_SIDE)
    side = longest * 9 // 7
    lesion = synthetic_image(InputSpec(height=side, width=side))
    grain = np.random.default_rng(0).integers(0, 24, (side, side, 1), np.uint8)
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    field = (lesion - grain) * (np.hypot(x, y) < 1.25)[..., None]
    strip = lesion[side // 2 :][: 2 * MIN_SIDE, : 5 * MIN_SIDE] // 12
    return [np.pad(field, ((0, 0), (side // 8, side // 5), (0, 0))), strip]


def _bounds(tries: np.ndarray, jitter: float) -> dict[str, list[float]]:
    """Return the range of (tries, values). Floats get room on each side: twice that range, and a share."""
    low, high = tries.min(axis=0), tries.max(axis=0)
    if tries.dtype.kind != "f":
        return {"low": low.tolist(), "high": high.tolist()}
    room = 2 * (high - low) + jitter * np.abs(high) + _LEAST_ROOM
    # A small measure varies by more than its own size, and an output that is stuck at 0 would otherwise pass.
    floor = np.where(low > _LEAST_ROOM, _LEAST_SHARE * low, -np.inf)
    return {"low": np.maximum(low - room, floor).tolist(), "high": (high + room).tolist()}
