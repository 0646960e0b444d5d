"""Running a bundle's graphs over many images, and keeping the raw samples."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from edge_uq import quality
from edge_uq.arrays import Floats, Square
from edge_uq.datasets import Example
from edge_uq.errors import BackendError
from edge_uq.images import working_square
from edge_uq.methods import Method
from edge_uq.progress import Track
from edge_uq.result import Result
from edge_uq.sampling import Drawn, Sampler
from edge_uq.stopping import StoppingRule
from edge_uq.verdict import Judge

_FILTERS = (Image.Resampling.BOX, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


@dataclass(frozen=True)
class Evidence:
    samples: dict[Method, Floats]
    """For each method, (N, T, classes)."""
    features: Floats
    """(N, D)"""
    statistics: Floats
    """(N, K)"""
    quality: Floats
    """(N, 5), from `quality.measure`."""

    def results(self, judge: Judge, method: Method, rule: StoppingRule | None) -> list[Result]:
        """What a predictor would have answered: from all the samples, or from as many as the rule takes."""
        samples = self.samples[method]
        counts = rule.counts(samples) if rule else [samples.shape[1]] * len(samples)
        rows = zip(samples, counts, self.features, self.statistics, self.quality, strict=True)
        return [
            judge.result(method, own[:count], features, statistics, scores, bool(rule))
            for own, count, features, statistics, scores in rows
        ]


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
    together = sampler.images_at_once(max(methods, key=lambda m: m.varies_views, default=Method.SINGLE), samples)
    drawn: list[Drawn] = []
    scores, waiting = [], []
    for number, example in enumerate(track(examples, description), 1):
        square = working_square(example.path, sampler.manifest.size)
        scores.append(quality.measure(square))
        waiting.append(_resave(square, rng) if resaved else square)
        if len(waiting) == together or number == len(examples):
            drawn += sampler.draw_many(np.stack(waiting), methods, range(samples), seed)
            waiting.clear()
    for example, one in zip(examples, drawn, strict=True):
        try:
            one.check_finite(sampler.backend)
        except BackendError as error:
            raise BackendError(f"{example.path}: {error}") from error
    return Evidence(
        {method: np.stack([one.samples[method] for one in drawn]) for method in methods},
        np.stack([one.features for one in drawn]),
        np.stack([one.statistics for one in drawn]),
        np.array(scores),
    )


def _resave(square: Square, rng: np.random.Generator) -> Square:
    side = round(len(square) * 2 ** rng.uniform(-0.7, 1.2))
    file = io.BytesIO()
    resized = Image.fromarray(square).resize((side, side), _FILTERS[rng.integers(len(_FILTERS))])
    resized.save(file, "JPEG", quality=int(rng.integers(50, 96)))
    return working_square(file.getvalue(), len(square))
