"""Checking the written graphs against the original network, under the same views and masks."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.special import softmax

from edge_uq.arrays import Floats
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.bundle.manifest import Network
from edge_uq.errors import ExportError
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.runtime.self_test import synthetic_image
from edge_uq.sampling.masks import draw_masks
from edge_uq.views import DIMENSIONS, ViewRanges, make_views, render

LOGIT_TOLERANCE = 1e-4
# The sampler graph draws its own views, and float32 places their pixels a hair away from OpenCV's.
_SAMPLER_TOLERANCE = 2e-3
# Engines' sigmoids differ by 1e-7 near 0 and 1. Added under a logarithm, this keeps that within the tolerance.
_PROBABILITY_FLOOR = 1e-2


def check_parity(
    original: Callable[[Floats, Sequence[Floats]], Floats],
    network: Network,
    input_spec: InputSpec,
    ranges: ViewRanges,
    folder: Path,
    as_probabilities: bool = False,
) -> float:
    """Return the largest gap to the original's logits, as a share of the largest logit where that exceeds 1.

    There are more rows than views, which shows up any tensor that was cut along another axis than the batch.
    """
    pixels = synthetic_image(input_spec)
    views = make_views(ranges, np.random.default_rng(0).random((3, DIMENSIONS)), input_spec.aspect)
    drawn = render(pixels, views)
    view_of = np.array([0, 0, 1, 2, 2], np.int64)
    masks = {spec.name: draw_masks(spec, layer, np.arange(-1, 4), 0) for layer, spec in enumerate(network.masks)}
    expected = original(drawn[view_of], list(masks.values()))
    rows = {"view_of": view_of, **masks}
    try:
        backbone, head, sampler = (
            open_session(folder / name, CPU) for name in (network.backbone, network.head, network.sampler)
        )
        shared = dict(zip((o.name for o in backbone.get_outputs()), backbone.run(None, {"views": drawn}), strict=True))
        (in_two,) = head.run(["logits"], shared | rows)
        image = {"squares": pixels[None], "square_of": np.zeros(3, np.int64), "first_rows": np.zeros(1, np.int64)}
        (in_one,) = sampler.run(["logits"], {"affine": views.affine, "colour": views.colour, **image, **rows})
    except ImportError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise ExportError(f"the exported graph does not run: {error}") from error
    _gap(in_one, expected, as_probabilities, _SAMPLER_TOLERANCE, network.sampler)
    return _gap(in_two, expected, as_probabilities, LOGIT_TOLERANCE, network.head)


def _gap(found: Floats, expected: Floats, as_probabilities: bool, tolerance: float, name: str) -> float:
    largest = np.abs(found if as_probabilities else expected).max()
    if as_probabilities:
        found, expected = (np.log(shares + _PROBABILITY_FLOOR) for shares in (softmax(found, axis=1), expected))
    gap = np.abs(found - expected).max() / max(1, largest) if found.shape == expected.shape else np.inf
    if not gap <= tolerance:
        raise ExportError(f"{name} differs from the original by {gap:.2g} (limit {tolerance}); nothing was written")
    return float(gap)
