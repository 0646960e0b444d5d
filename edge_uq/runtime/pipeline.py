"""The way from images to results under one set of settings: decoding, sampling and deciding."""

import os
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.backends.thread_pool import ThreadPool, ahead
from edge_uq.decision import quality
from edge_uq.decision.verdict import DecisionRule
from edge_uq.errors import BackendError, EdgeUQError, ImageError
from edge_uq.imaging.loading import Channels, ImageSource, InputImage, load_input_image
from edge_uq.result import Result
from edge_uq.runtime.lifetime import Lifetime
from edge_uq.runtime.sampler import ImageOutputs, Sampler
from edge_uq.sampling.methods import Method
from edge_uq.sampling.stopping import StoppingRule


@dataclass(frozen=True)
class Settings:
    method: Method
    samples: int
    """With a rule, the most that it takes."""
    rule: StoppingRule | None
    seed: int


class Picture(NamedTuple):
    input: InputImage
    quality: Floats


_Decoded = Picture | ImageError


@dataclass
class Pipeline:
    sampler: Sampler
    decision_rule: DecisionRule
    settings: Settings
    channels: Channels

    def picture(self, image: ImageSource | InputImage, roi: Sequence[float] | None = None) -> Picture:
        spec, calibration = self.sampler.manifest.input, self.decision_rule.calibration
        loaded = load_input_image(image, spec, self.channels, roi)
        return Picture(loaded, quality.measure(loaded, spec, calibration.quality_thresholds if calibration else ()))

    def answer(self, picture: Picture) -> tuple[ImageOutputs, Result]:
        drawn = self._draw([picture])
        (answer,) = self._decide([picture], drawn)
        if isinstance(answer, EdgeUQError):
            raise answer
        return drawn[0], answer

    def stream(
        self, images: Iterator[ImageSource], pool: ThreadPool, lifetime: Lifetime, return_errors: bool
    ) -> Generator[Result | EdgeUQError, None, None]:
        """Yield each image's answer, in order. The pool's workers take a group of images each."""

        def answer(group: Sequence[ImageSource | _Decoded]) -> list[Result | EdgeUQError]:
            with lifetime.in_use():
                decoded = pool.share(self._decoded, group)
                return list(self._decide(decoded, self._draw(decoded)))

        def groups() -> Iterator[Future[list[Result | EdgeUQError]]]:
            rule = self.settings.rule
            first_round = rule.checkpoints[0] if rule else self.settings.samples
            together = self.sampler.images_at_once(self.settings.method, first_round)
            # Pixels are taken at once: the caller may fill the same array again, or close the PIL image.
            taken = (one if isinstance(one, str | bytes | os.PathLike) else self._decoded(one) for one in images)
            while group := list(islice(taken, together)):
                with lifetime.in_use():
                    future = pool.submit(answer, group)
                yield future

        with closing(ahead(groups(), pool.count + 1)) as futures:
            for future in futures:
                lifetime.check_process()
                for found in future.result():
                    if isinstance(found, EdgeUQError) and not return_errors:
                        raise found
                    yield found

    def _decoded(self, image: ImageSource | _Decoded) -> _Decoded:
        try:
            return image if isinstance(image, _Decoded) else self.picture(image)
        except ImageError as error:
            return error

    def _draw(self, images: list[_Decoded]) -> list[ImageOutputs]:
        if not (readable := [image.input.pixels for image in images if isinstance(image, Picture)]):
            return []
        pixels, settings = np.stack(readable), self.settings
        if settings.rule:
            corrections = self.decision_rule.corrections
            return self.sampler.sample_adaptive(pixels, settings.method, settings.rule, settings.seed, corrections)
        return self.sampler.draw_many(pixels, [settings.method], range(settings.samples), settings.seed)

    def _decide(self, images: list[_Decoded], drawn: list[ImageOutputs]) -> Iterator[Result | EdgeUQError]:
        distances = []
        if drawn:
            vectors = np.stack([one.features for one in drawn]), np.stack([one.statistics for one in drawn])
            with np.errstate(all="ignore"):  # What is not finite is refused below.
                distances = self.decision_rule.distance_scores(*vectors)
        method, is_adaptive = self.settings.method, bool(self.settings.rule)
        waiting = zip(drawn, distances, strict=True)
        for image in images:
            if isinstance(image, ImageError):
                yield image
                continue
            outputs, scores = next(waiting)
            try:
                outputs.check_finite(self.sampler.backend)
            except BackendError as error:
                yield BackendError(f"{image.input.path or 'image'}: {error}")
                continue
            yield replace(
                self.decision_rule.result(method, outputs.samples[method], scores, image.quality, is_adaptive),
                path=image.input.path,
                seed=self.settings.seed,
                bundle_sha256=self.sampler.bundle.sha256,
                image_sha256=image.input.sha256,
            )
