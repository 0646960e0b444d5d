"""Running a bundle's graphs over many images, and keeping the raw outputs."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.backends.thread_pool import ahead
from edge_uq.calibration.samples import Samples, blocks, empty_samples, stopping_counts
from edge_uq.data.datasets import Example
from edge_uq.decision import quality
from edge_uq.decision.correction import CORRECTION
from edge_uq.decision.verdict import DecisionRule
from edge_uq.errors import BackendError
from edge_uq.imaging.artefacts import Artefact
from edge_uq.imaging.loading import load_input_image
from edge_uq.progress import ProgressCallback
from edge_uq.result import Result
from edge_uq.runtime.sampler import ImageOutputs, Sampler
from edge_uq.sampling.methods import Method
from edge_uq.sampling.stopping import StoppingRule


@dataclass(frozen=True)
class DatasetOutputs:
    samples: dict[Method, Samples]
    """For each method, (N, T, classes)."""
    features: Floats
    """(N, D)"""
    statistics: Floats
    """(N, K)"""
    quality: Floats
    """(N, ...), from `quality.measure`."""

    def results(self, decision_rule: DecisionRule, method: Method, rule: StoppingRule | None) -> list[Result]:
        """Return what a predictor would have answered: from all the samples, or from as many as the rule takes."""
        distances = decision_rule.distances.scores(self.features, self.statistics) if decision_rule.distances else {}
        return replay(decision_rule, method, rule, self.samples[method], distances, self.quality)


def replay(
    decision_rule: DecisionRule,
    method: Method,
    rule: StoppingRule | None,
    samples: Samples,
    distances: dict[str, Floats],
    quality_scores: Floats,
) -> list[Result]:
    """Return the results for N images' samples, their (N,) distances and their (N, ...) quality scores."""
    counts = stopping_counts(samples, rule, distances.get(CORRECTION)) if rule else [None] * len(samples)
    results = []
    for image, drawn in enumerate(chain.from_iterable(blocks(samples))):
        scores = {name: values[image] for name, values in distances.items()}
        taken = drawn[: counts[image]]
        results.append(decision_rule.result(method, taken, scores, quality_scores[image], adaptive=bool(rule)))
    return results


def run_dataset(
    sampler: Sampler,
    examples: Sequence[Example],
    methods: Sequence[Method],
    samples: int,
    track: ProgressCallback,
    description: str,
    *,
    seed: int = 0,
    artefact: Artefact | None = None,
) -> DatasetOutputs:
    """Return every image's outputs. With an `artefact`, the network sees each image after it."""
    spec, count = sampler.manifest.input, len(examples)
    together = sampler.images_at_once(max(methods, key=lambda one: one.varies_views, default=Method.SINGLE), samples)

    def run_group(start: int) -> list[tuple[ImageOutputs, Floats]]:
        images = [load_input_image(example.path, spec) for example in examples[start : start + together]]
        pixels = [
            artefact(image.pixels, np.random.default_rng(number)) if artefact else image.pixels
            for number, image in enumerate(images, start)
        ]
        drawn = sampler.draw_many(np.stack(pixels), methods, range(samples), seed)
        return [(one, quality.measure(image, spec)) for one, image in zip(drawn, images, strict=True)]

    groups = (sampler.pool.submit(run_group, start) for start in range(0, count, together))
    with closing(ahead(groups, sampler.pool.count + 1)) as futures:
        finished = (row for future in futures for row in future.result())
        for number, (example, (one, scores)) in enumerate(zip(track(examples, description), finished, strict=True)):
            try:
                one.check_finite(sampler.backend)
            except BackendError as error:
                raise BackendError(f"{example.path}: {error}") from error
            if number == 0:
                vectors = (
                    np.empty((count, len(first)), first.dtype) for first in (one.features, one.statistics, scores)
                )
                outputs = DatasetOutputs({m: empty_samples(count, *one.samples[m].shape) for m in methods}, *vectors)
            for method in methods:
                outputs.samples[method][number] = one.samples[method]
            outputs.features[number], outputs.statistics[number] = one.features, one.statistics
            outputs.quality[number] = scores
    return outputs
