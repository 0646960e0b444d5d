"""Samples as small whole numbers, which compress to under three bits each, for a run to keep.

A calibration at T is fitted to the mean of the first T samples, so it is those means that must stay exact. Each
sample therefore makes up for the rounding of those before it, and later samples, which move the mean less, are
rounded more coarsely.
"""

import numpy as np

from edge_uq.arrays import Floats, Tensors
from edge_uq.decision.thresholds import MIN_PROBABILITY

_EXACT_SAMPLES = 3
# What is rounded is the fourth root of a probability, which spreads about equally whether that is large or small.
_POWER = 4
# Sample number t is rounded in steps of t times this, which keeps every mean within about 1%.
_STEP_PER_SAMPLE = 1 / 400
# In standard deviations of the samples. Wider steps would add much to their variance.
_WIDEST_STEP = 1.25
# Under this root, the steps shrink with the class's own mean. An overconfident network's thresholds lie far down.
_SMALL_ROOT = 0.3


def packed(samples: Floats) -> Tensors:
    """Return (N, T, classes) samples as the first few's logarithms, and the rest's steps from their mean."""
    first = np.log(np.maximum(samples[:, :_EXACT_SAMPLES], MIN_PROBABILITY)).astype(np.float16)
    if samples.shape[1] <= _EXACT_SAMPLES:
        return {"log_samples": first}
    centres = (np.maximum(samples.mean(axis=1), MIN_PROBABILITY) ** (1 / _POWER)).astype(np.float16)
    spread = (samples ** (1 / _POWER)).std(axis=1).mean()
    widest = np.array([max(_WIDEST_STEP * spread, _STEP_PER_SAMPLE)], np.float32)
    steps, owed = [], np.zeros(centres.shape)
    for place in range(_EXACT_SAMPLES, samples.shape[1]):
        size = _step_size(centres, place, widest)
        roots = np.maximum(samples[:, place] + owed, 0) ** (1 / _POWER)
        steps.append(np.rint((roots - centres) / size).astype(np.int16))
        owed += samples[:, place] - _probabilities(centres + steps[-1] * size)
    return {"log_samples": first, "centres": centres, "widest_step": widest, "steps": np.stack(steps)}


def unpacked(tensors: Tensors) -> Floats:
    """Return the (N, T, classes) samples."""
    first = np.exp(tensors["log_samples"], dtype=np.float32)
    samples = list((first / first.sum(axis=-1, keepdims=True)).swapaxes(0, 1))
    if "steps" in tensors:
        centres = tensors["centres"]
        for place, steps in enumerate(tensors["steps"], len(samples)):
            samples.append(_probabilities(centres + steps * _step_size(centres, place, tensors["widest_step"])))
    return np.stack(samples, axis=1, dtype=np.float32)


def _step_size(centres: Floats, place: int, widest: Floats) -> Floats:
    return min((place + 1) * _STEP_PER_SAMPLE, widest.item()) * np.minimum(centres.astype(float) / _SMALL_ROOT, 1)


def _probabilities(roots: Floats) -> Floats:
    weights = np.maximum(roots, 0) ** _POWER + MIN_PROBABILITY
    return weights / weights.sum(axis=-1, keepdims=True)
