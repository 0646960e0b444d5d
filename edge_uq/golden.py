"""Golden outputs: what the graphs gave for a drawn test picture when they were exported."""

import numpy as np

from edge_uq.arrays import Floats, Square, Tensors
from edge_uq.methods import Method
from edge_uq.sampling import Sampler

Golden = Tensors

_TOLERANCE = 0.01
_ROUNDING_ROOM = 3
_SAMPLES = 2


def drawn_picture(size: int) -> Square:
    """A dark, rippled patch off the centre of a skin-coloured ground; no two views of it are alike."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    patch = np.exp(-((((x - 0.15) / 0.5) ** 2 + ((y + 0.1) / 0.35) ** 2) ** 2))
    shade = patch * (0.8 + 0.2 * np.sin(23 * x + 5 * y * y) * np.cos(17 * y)) + 0.05 * x
    return np.rint(np.array([222, 172, 155]) - shade[..., None] * [115, 110, 105]).astype(np.uint8)


def record(sampler: Sampler, square: Square) -> Golden:
    networks = len(sampler.manifest.networks)
    drawn = sampler.draw(square, [Method.BOTH], max(_SAMPLES, networks))
    return {
        "square": square,
        "probabilities": drawn.samples[Method.BOTH],
        "features": drawn.features,
        "statistics": drawn.statistics,
    }


def excess(sampler: Sampler, golden: Golden) -> float:
    """How far the sampler is from the golden outputs, as a multiple of what is allowed."""
    return float((_gaps(sampler, golden) / golden.get("limits", _TOLERANCE)).max())


def limits_for(rounding: Sampler, exact: Golden) -> Golden:
    """What a lower precision adds to its golden outputs. Each engine rounds otherwise, by about as much as this one."""
    return {"limits": np.maximum(_ROUNDING_ROOM * _gaps(rounding, exact), _TOLERANCE)}


def _gaps(sampler: Sampler, golden: Golden) -> Floats:
    """In log probability, and as a share of the largest feature and of the largest statistic."""
    found = record(sampler, golden["square"])
    if any(found[name].shape != golden[name].shape for name in found):
        return np.full(3, np.inf)
    # Logarithms, because a saturated softmax hides any change in the logits.
    gaps = [np.abs(np.log(found["probabilities"] + 1e-9) - np.log(golden["probabilities"] + 1e-9)).max()]
    gaps += [np.abs(found[n] - golden[n]).max() / (np.abs(golden[n]).max() + 1e-9) for n in ("features", "statistics")]
    return np.array(gaps, np.float64)
