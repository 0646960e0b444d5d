"""The self-test. Golden outputs are what the graphs gave for a synthetic image when they were exported."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from edge_uq.arrays import Floats, Pixels, Tensors
from edge_uq.backends.protocol import Batch
from edge_uq.bundle.manifest import Precision
from edge_uq.bundle.store import Bundle
from edge_uq.errors import BackendError
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.runtime.sampler import ImageOutputs, Sampler
from edge_uq.sampling.masks import draw_masks
from edge_uq.sampling.methods import NO_MASK, Method
from edge_uq.views import Views, plain_view

GoldenOutputs = Tensors

_TOLERANCE = 0.01
_ROUNDING_ROOM = 3
# Moving this share of the levels by one tips a few roundings at random, as another sound engine does.
_NUDGED_SHARE, _NUDGES = 0.001, 8
_NUDGE_ROOM, _MIN_RMS_LIMIT = 2, 0.005
_SAMPLES = 2


def synthetic_image(spec: InputSpec) -> Pixels:
    """Return (height, width, 3): a dark, rippled patch off the centre of plain skin. No two views of it are alike."""
    y, x = np.mgrid[-1 : 1 : spec.height * 1j, -1 : 1 : spec.width * 1j]
    patch = np.exp(-((((x - 0.15) / 0.5) ** 2 + ((y + 0.1) / 0.35) ** 2) ** 2))
    shade = patch * (0.8 + 0.2 * np.sin(23 * x + 5 * y * y) * np.cos(17 * y)) + 0.05 * x
    return np.rint(np.array([222, 172, 155]) - shade[..., None] * [115, 110, 105]).astype(np.uint8)


def record(sampler: Sampler, pixels: Pixels) -> GoldenOutputs:
    return {"square": pixels, **_outputs(sampler.draw(pixels, [Method.BOTH], _samples(sampler)))}


def checked(bundle: Bundle, sampler: Sampler) -> Sampler:
    """Return the sampler if it gives the bundle's golden outputs. Otherwise close it, and raise BackendError."""
    with ExitStack() as unless_passed:
        unless_passed.callback(sampler.close)
        if not (ratio := error_ratio(sampler, bundle.golden())) <= 1:
            raise BackendError(
                f"{bundle.folder}: the {sampler.backend} back end fails its self-test, {ratio:.3g} times as far from "
                "the golden outputs as is allowed; use another back end, or export again with these libraries"
            )
        unless_passed.pop_all()
    return sampler


def error_ratio(sampler: Sampler, golden: GoldenOutputs) -> float:
    """Return how far the sampler is from the golden outputs, as a multiple of what is allowed.

    The picture runs second in a batch, and then mirrored from beyond its edge. A GPU captures the second run of a
    shape and replays the third, so there the batch runs three times, and the picture changes its place each time.
    """
    places = (1,) if sampler.backend == "cpu" else (0, 1, 0)
    gaps = [_gaps(_record_beside_another(sampler, golden["square"], place), golden) for place in places]
    limits = _limits(golden, sampler.manifest.precision)
    if not (ratio := float((np.array(gaps) / limits).max())) <= 1:
        return ratio
    # ONNX puts the mirror at the far side of the outermost pixels, and TensorRT's header in their middle.
    for inset in (0, 0.5):
        if (beyond := (_gaps(_record_beyond_edge(sampler, golden["square"], inset), golden) / limits).max()) <= 1:
            break
    return float(np.maximum(ratio, beyond))


def limits_for(rounding: Sampler, exact: GoldenOutputs) -> GoldenOutputs:
    """Return the tolerances of a lower precision, from a sampler that rounds as it does, and FP32's golden outputs.

    No single output may be off by much more than the precision itself, or a sound engine, puts it. In INT8 that alone
    would pass an engine whose sums overflow, so the features and statistics as a whole must be about as near too.
    """
    pixels = exact["square"]
    rounded = record(rounding, pixels)
    largest = np.maximum(_ROUNDING_ROOM * _gaps(rounded, exact)[:3], _TOLERANCE)
    if rounding.manifest.precision is not Precision.INT8:
        return {"limits": largest}
    nudged = pixels ^ (np.random.default_rng(0).random((_NUDGES, *pixels.shape)) < _NUDGED_SHARE)
    sound = _NUDGE_ROOM * np.max([_gaps(record(rounding, one), rounded) for one in nudged], axis=0)
    return {"limits": np.maximum(largest, sound[:3]), "rms_limits": np.maximum(sound[3:], _MIN_RMS_LIMIT)}


def _limits(golden: GoldenOutputs, precision: Precision) -> Floats:
    """Return (5,): the limit on each of `_gaps`."""
    largest = golden.get("limits", np.full(3, _TOLERANCE))
    if precision is Precision.INT8 and "rms_limits" not in golden:
        # Formats 2 and 3. A sound engine is nearer to the golden outputs than FP32 is, and one that overflows is not.
        largest = np.r_[np.maximum(largest[:2] / _ROUNDING_ROOM, _TOLERANCE), largest[2]]
    return np.r_[largest, golden.get("rms_limits", np.ones(2))]


def _record_beside_another(sampler: Sampler, pixels: Pixels, place: int) -> GoldenOutputs:
    pair = np.stack([~pixels[::-1]] * 2)
    pair[place] = pixels
    drawn = sampler.draw_many(pair, [Method.BOTH], range(_samples(sampler)), 0)[place]
    drawn.check_finite(sampler.backend)
    return _outputs(drawn)


def _record_beyond_edge(sampler: Sampler, pixels: Pixels, inset: float) -> GoldenOutputs:
    """Run the plain view's reflection in mirrors that lie `inset` pixels inside the right and the lower edge.

    A back end that mirrors there shows the network the plain view again, so this needs no golden outputs of its own.
    """
    plain = plain_view(sampler.manifest.views)
    affine = -plain.affine
    affine[:, :, 2] += 2 - 4 * inset / np.array(pixels.shape[1::-1])
    return _record_view(sampler, pixels, replace(plain, affine=affine))


def _record_view(sampler: Sampler, pixels: Pixels, view: Views) -> GoldenOutputs:
    """Return the first network's features and statistics for one view, without dropout."""
    specs = sampler.manifest.networks[0].masks
    masks = {spec.name: draw_masks(spec, layer, np.array([NO_MASK]), 0) for layer, spec in enumerate(specs)}
    found = sampler.backends[0].run(pixels[None], Batch(view, np.zeros(1, np.int64), masks))
    return {"features": found.features[0], "statistics": found.statistics[0]}


def _samples(sampler: Sampler) -> int:
    return max(_SAMPLES, len(sampler.manifest.networks))


def _outputs(drawn: ImageOutputs) -> GoldenOutputs:
    return {"probabilities": drawn.samples[Method.BOTH], "features": drawn.features, "statistics": drawn.statistics}


def _gaps(found: GoldenOutputs, golden: GoldenOutputs) -> Floats:
    """Return (5,): the largest gap in log probability, and then the features' and the statistics' gaps.

    Those come first as the largest gap over the largest value, and then as a ratio of root mean squares.
    """
    found = golden | found
    if any(found[name].shape != golden[name].shape for name in ("probabilities", "features", "statistics")):
        return np.full(5, np.inf)
    # Logarithms, because a saturated softmax hides any change in the logits.
    gaps = [np.abs(np.log(found["probabilities"] + 1e-9) - np.log(golden["probabilities"] + 1e-9)).max()]
    for order in (np.inf, 2):
        for name in ("features", "statistics"):
            size = np.linalg.norm(golden[name], order)
            gaps.append(np.linalg.norm(found[name] - golden[name], order) / (size + 1e-9))
    return np.array(gaps, np.float64)
