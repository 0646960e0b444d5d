"""Running a bundle's graphs over many images, and keeping the raw samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.data.datasets import Example
from edge_uq.decision import quality
from edge_uq.decision.ood_scores import uncertainty_scores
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
    samples: dict[Method, Floats]
    """For each method, (N, T, classes)."""
    features: Floats
    """(N, D)"""
    statistics: Floats
    """(N, K)"""
    quality: Floats
    """(N, 5), from `quality.measure`."""

    def results(self, decision_rule: DecisionRule, method: Method, rule: StoppingRule | None) -> list[Result]:
        """Return what a predictor would have answered: from all the samples, or from as many as the rule takes."""
        samples = self.samples[method]
        counts = rule.counts(samples) if rule else [samples.shape[1]] * len(samples)
        rows = zip(samples, counts, self.features, self.statistics, self.quality, strict=True)
        return [
            decision_rule.result(method, own[:count], features, statistics, scores, bool(rule))
            for own, count, features, statistics, scores in rows
        ]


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
    rng = np.random.default_rng(0)
    together = sampler.images_at_once(max(methods, key=lambda m: m.varies_views, default=Method.SINGLE), samples)
    drawn: list[ImageOutputs] = []
    scores, waiting = [], []
    for number, example in enumerate(track(examples, description), 1):
        pixels = load_input_image(example.path, sampler.manifest.input).pixels
        scores.append(quality.measure(pixels))
        waiting.append(artefact(pixels, rng) if artefact else pixels)
        if len(waiting) == together or number == len(examples):
            drawn += sampler.draw_many(np.stack(waiting), methods, range(samples), seed)
            waiting.clear()
    for example, one in zip(examples, drawn, strict=True):
        try:
            one.check_finite(sampler.backend)
        except BackendError as error:
            raise BackendError(f"{example.path}: {error}") from error
    return DatasetOutputs(
        {method: np.stack([one.samples[method] for one in drawn]) for method in methods},
        np.stack([one.features for one in drawn]),
        np.stack([one.statistics for one in drawn]),
        np.array(scores),
    )


@dataclass(frozen=True)
class Summary:
    """Many images' samples, reduced to their means and their uncertainty measures."""

    mean: Floats
    """(N, classes)"""
    scores: dict[str, Floats]
    """Each (N,)."""


def summarise(samples: Floats, taken: int | StoppingRule | None = None) -> Summary:
    """Summarise (N, T, classes): the first `taken` samples of each image, those that a rule takes, or all."""
    if not isinstance(taken, StoppingRule):
        first = samples[:, :taken].astype(np.float64)
        return Summary(first.mean(axis=1), uncertainty_scores(first))
    stop = np.searchsorted(taken.checkpoints, taken.counts(samples)), np.arange(len(samples))
    each = [summarise(samples, count) for count in taken.checkpoints]
    scores = {name: np.stack([one.scores[name] for one in each])[stop] for name in each[0].scores}
    return Summary(np.stack([one.mean for one in each])[stop], scores)
