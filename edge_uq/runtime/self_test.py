"""The self-test. Golden outputs are what the graphs gave for a synthetic image when they were exported."""

from contextlib import ExitStack

import numpy as np

from edge_uq.arrays import Floats, Pixels, Tensors
from edge_uq.bundle.manifest import GOLDEN_FILE
from edge_uq.bundle.store import Bundle
from edge_uq.errors import BackendError
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.runtime.sampler import Sampler
from edge_uq.sampling.methods import Method

GoldenOutputs = Tensors

_TOLERANCE = 0.01
_ROUNDING_ROOM = 3
_SAMPLES = 2


def synthetic_image(spec: InputSpec) -> Pixels:
    """Return (height, width, 3): a dark, rippled patch off the centre of plain skin. No two views of it are alike."""
    y, x = np.mgrid[-1 : 1 : spec.height * 1j, -1 : 1 : spec.width * 1j]
    patch = np.exp(-((((x - 0.15) / 0.5) ** 2 + ((y + 0.1) / 0.35) ** 2) ** 2))
    shade = patch * (0.8 + 0.2 * np.sin(23 * x + 5 * y * y) * np.cos(17 * y)) + 0.05 * x
    return np.rint(np.array([222, 172, 155]) - shade[..., None] * [115, 110, 105]).astype(np.uint8)


def record(sampler: Sampler, pixels: Pixels) -> GoldenOutputs:
    networks = len(sampler.manifest.networks)
    drawn = sampler.draw(pixels, [Method.BOTH], max(_SAMPLES, networks))
    return {
        "square": pixels,
        "probabilities": drawn.samples[Method.BOTH],
        "features": drawn.features,
        "statistics": drawn.statistics,
    }


def checked(bundle: Bundle, sampler: Sampler) -> Sampler:
    """Return the sampler if it gives the bundle's golden outputs. Otherwise close it, and raise BackendError."""
    with ExitStack() as unless_passed:
        unless_passed.callback(sampler.close)
        if not (ratio := error_ratio(sampler, bundle.tensors(GOLDEN_FILE))) <= 1:
            raise BackendError(
                f"{bundle.folder}: the {sampler.backend} back end fails its self-test, {ratio:.3g} times as far from "
                "the golden outputs as is allowed; use another back end, or export again with these libraries"
            )
        unless_passed.pop_all()
    return sampler


def error_ratio(sampler: Sampler, golden: GoldenOutputs) -> float:
    """Return how far the sampler is from the golden outputs, as a multiple of what is allowed."""
    return float((_gaps(sampler, golden) / golden.get("limits", _TOLERANCE)).max())


def limits_for(rounding: Sampler, exact: GoldenOutputs) -> GoldenOutputs:
    """Return the tolerances of a lower precision. Each engine rounds differently, by about as much as this one."""
    return {"limits": np.maximum(_ROUNDING_ROOM * _gaps(rounding, exact), _TOLERANCE)}


def _gaps(sampler: Sampler, golden: GoldenOutputs) -> Floats:
    """Return (3,): the gap in log probability, and as a share of the largest feature and statistic."""
    found = record(sampler, golden["square"])
    if any(found[name].shape != golden[name].shape for name in found):
        return np.full(3, np.inf)
    # Logarithms, because a saturated softmax hides any change in the logits.
    gaps = [np.abs(np.log(found["probabilities"] + 1e-9) - np.log(golden["probabilities"] + 1e-9)).max()]
    gaps += [np.abs(found[n] - golden[n]).max() / (np.abs(golden[n]).max() + 1e-9) for n in ("features", "statistics")]
    return np.array(gaps, np.float64)
