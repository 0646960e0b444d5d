"""Running a bundle's graphs over many images, and keeping the raw samples."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from edge_uq.arrays import Floats, Square
from edge_uq.datasets import Example
from edge_uq.errors import BackendError
from edge_uq.images import working_square
from edge_uq.methods import Method
from edge_uq.progress import Track
from edge_uq.sampling import Sampler

_FILTERS = (Image.Resampling.BOX, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


@dataclass(frozen=True)
class Evidence:
    samples: dict[Method, Floats]
    """For each method, (N, T, classes)."""
    features: Floats
    """(N, D)"""
    statistics: Floats
    """(N, K)"""
    brightest: Floats
    """(N,): each working square's highest level."""


def gather(
    sampler: Sampler,
    examples: Sequence[Example],
    methods: Sequence[Method],
    samples: int,
    track: Track,
    description: str,
    *,
    seed: int = 0,
    resaved: bool = False,
) -> Evidence:
    """With `resaved`, each image is first resized and compressed again, as happens between camera and archive."""
    rng = np.random.default_rng(0)
    drawn, brightest = [], []
    for example in track(examples, description):
        square = working_square(example.path, sampler.manifest.size)
        brightest.append(square.max())
        try:
            drawn.append(sampler.draw(_resave(square, rng) if resaved else square, methods, samples, seed))
        except BackendError as error:
            raise BackendError(f"{example.path}: {error}") from error
    return Evidence(
        {method: np.stack([one.samples[method] for one in drawn]) for method in methods},
        np.stack([one.features for one in drawn]),
        np.stack([one.statistics for one in drawn]),
        np.array(brightest, np.float32),
    )


def _resave(square: Square, rng: np.random.Generator) -> Square:
    side = round(len(square) * 2 ** rng.uniform(-0.7, 1.2))
    file = io.BytesIO()
    resized = Image.fromarray(square).resize((side, side), _FILTERS[rng.integers(len(_FILTERS))])
    resized.save(file, "JPEG", quality=int(rng.integers(50, 96)))
    return working_square(file.getvalue(), len(square))
