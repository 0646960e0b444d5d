"""The self-test. Golden outputs are what the graphs gave for a synthetic image when they were exported."""

from contextlib import ExitStack

import numpy as np

from edge_uq.arrays import Floats, Pixels, Tensors
from edge_uq.backends.protocol import Batch
from edge_uq.bundle.manifest import GOLDEN_FILE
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
        if not (ratio := error_ratio(sampler, bundle.tensors(GOLDEN_FILE))) <= 1:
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
    limits = golden.get("limits", _TOLERANCE)
    if not (ratio := float((np.array(gaps) / limits).max())) <= 1:
        return ratio
    # ONNX puts the mirror at the far side of the outermost pixels, and TensorRT's header in their middle.
    for inset in (0, 0.5):
        if (beyond := (_gaps(_record_beyond_edge(sampler, golden["square"], inset), golden) / limits).max()) <= 1:
            break
    return float(np.maximum(ratio, beyond))


def limits_for(rounding: Sampler, exact: GoldenOutputs) -> GoldenOutputs:
    """Return the tolerances of a lower precision. Each engine rounds differently, by about as much as this one."""
    return {"limits": np.maximum(_ROUNDING_ROOM * _gaps(record(rounding, exact["square"]), exact), _TOLERANCE)}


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
    plain, specs = plain_view(sampler.manifest.views), sampler.manifest.networks[0].masks
    affine = -plain.affine
    affine[:, :, 2] += 2 - 4 * inset / np.array(pixels.shape[1::-1])
    masks = {spec.name: draw_masks(spec, layer, np.array([NO_MASK]), 0) for layer, spec in enumerate(specs)}
    found = sampler.backends[0].run(pixels[None], Batch(Views(affine, plain.colour), np.zeros(1, np.int64), masks))
    return {"features": found.features[0], "statistics": found.statistics[0]}


def _samples(sampler: Sampler) -> int:
    return max(_SAMPLES, len(sampler.manifest.networks))


def _outputs(drawn: ImageOutputs) -> GoldenOutputs:
    return {"probabilities": drawn.samples[Method.BOTH], "features": drawn.features, "statistics": drawn.statistics}


def _gaps(found: GoldenOutputs, golden: GoldenOutputs) -> Floats:
    """Return (3,): the gap in log probability, and as a share of the largest feature and statistic."""
    found = golden | found
    if any(found[name].shape != golden[name].shape for name in found):
        return np.full(3, np.inf)
    # Logarithms, because a saturated softmax hides any change in the logits.
    gaps = [np.abs(np.log(found["probabilities"] + 1e-9) - np.log(golden["probabilities"] + 1e-9)).max()]
    gaps += [np.abs(found[n] - golden[n]).max() / (np.abs(golden[n]).max() + 1e-9) for n in ("features", "statistics")]
    return np.array(gaps, np.float64)
