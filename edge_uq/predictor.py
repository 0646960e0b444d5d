"""The public class: a bundle on a back end, from images to results."""

import importlib
import os
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn, overload

import numpy as np
from PIL import Image

from edge_uq.backends.thread_pool import ThreadPool
from edge_uq.bundle import locations
from edge_uq.bundle.signatures import Trust
from edge_uq.bundle.store import Bundle
from edge_uq.decision.lesions import lesion_result
from edge_uq.decision.verdict import DecisionRule
from edge_uq.errors import EdgeUQError, UsageError, check_integer
from edge_uq.imaging.loading import Channels, ImageSource, InputImage
from edge_uq.result import Result
from edge_uq.runtime import budget
from edge_uq.runtime.lifetime import Lifetime, never_free_in_a_child
from edge_uq.runtime.pipeline import Pipeline, Settings
from edge_uq.runtime.registry import candidates, open_first
from edge_uq.runtime.self_test import synthetic_image
from edge_uq.sampling.methods import DEFAULT_T, Method, check_samples

if TYPE_CHECKING:
    from edge_uq.explanation.explanation import Explanation


__all__ = ["Predictor", "Settings"]


class Predictor:
    """A bundle, checked and self-tested on a back end. Several threads may share one.

    >>> with Predictor.reference() as predictor:
    ...     result = predictor.predict("lesion.jpg")
    >>> result.label, result.confidence, result.verdict
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str] | Bundle,
        backend: str = "auto",
        threads: int | None = None,
        *,
        warm_up: bool = True,
        trust: Trust = None,
    ) -> None:
        """Without `warm_up` it starts sooner, and single images take longer.

        `trust` lists the files of public keys, one of which must have signed the bundle. Default: EDGE_UQ_TRUST.
        """
        if threads is not None:
            check_integer("threads", threads, 1, 1024)
        self._pool = ThreadPool(threads)
        # The files are checked while the back end's library loads, and the calibration is read while the graphs open.
        opening = self._pool.submit(_opened, bundle, trust)
        backends = candidates(backend)
        self.bundle = opening.result()
        self.name, self.classes = self.bundle.manifest.name, self.bundle.manifest.classes
        self._pool.submit(lambda: self.bundle.calibrations)
        self._pool.submit(_load_ahead)
        self.sampler = open_first(self.bundle, backends, self._pool)
        never_free_in_a_child(self.sampler)
        self.backend = self.sampler.backend
        calibration = self.bundle.calibration(self.backend, self.sampler.build)
        self.decision_rule = DecisionRule(self.name, self.backend, self.classes, *calibration)
        self._lifetime = Lifetime(f"the predictor for {self.name}")
        if warm_up:
            self._warm_up()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a predictor cannot be copied or sent to another process; open one in each process, as in the pool's "
            "initializer, or use predict_many, which keeps every core busy"
        )

    def close(self) -> None:
        """Wait for the calls that are running, then free the device and end the threads."""
        # In a forked child, the threads and the device stayed with the parent, which closes them.
        if os.getpid() != self._lifetime.process:
            return
        self._lifetime.end()
        self._pool.shutdown()
        self.sampler.close()

    @classmethod
    def reference(cls, backend: str = "auto", threads: int | None = None) -> "Predictor":
        """Return the shipped dermoscopy model. Its licence is non-commercial."""
        return cls(locations.shipped("bundle"), backend, threads)

    def predict(
        self,
        image: ImageSource | InputImage,
        T: int | None = None,
        method: Method | str | None = None,
        seed: int = 0,
        channels: Channels = "rgb",
        *,
        roi: Sequence[float] | None = None,
    ) -> Result:
        """Return the result for one image: a path, a file's bytes, a PIL image, or a uint8 array in `channels` order.

        `T` is the number of samples; without it, sampling stops when the answer is settled. `single` and `bsm` always
        take one pass. `method` defaults to the one that the bundle was exported with. `roi` is the region
        (left, top, right, bottom) that holds the lesion and some skin around it; nothing outside it is looked at.
        """
        pipeline = self._pipeline(T, method, seed, channels)
        picture = pipeline.picture(image, roi)
        with self._lifetime.in_use():
            return pipeline.answer(picture)[1]

    @overload
    def predict_many(
        self,
        images: Iterable[ImageSource],
        T: int | None = ...,
        method: Method | str | None = ...,
        seed: int = ...,
        channels: Channels = ...,
        *,
        return_errors: Literal[False] = ...,
    ) -> Generator[Result, None, None]: ...

    @overload
    def predict_many(
        self,
        images: Iterable[ImageSource],
        T: int | None = ...,
        method: Method | str | None = ...,
        seed: int = ...,
        channels: Channels = ...,
        *,
        return_errors: Literal[True],
    ) -> Generator[Result | EdgeUQError, None, None]: ...

    def predict_many(
        self,
        images: Iterable[ImageSource],
        T: int | None = None,
        method: Method | str | None = None,
        seed: int = 0,
        channels: Channels = "rgb",
        *,
        return_errors: bool = False,
    ) -> Generator[Result | EdgeUQError, None, None]:
        """Yield `predict`'s result for each image, in order. Files are decoded ahead, and images share batches.

        An image without an answer raises its error when its turn comes, or with `return_errors` yields it.
        """
        _check_several(images, "predict_many")
        return self._pipeline(T, method, seed, channels).stream(iter(images), self._pool, self._lifetime, return_errors)

    def predict_lesion(
        self,
        images: Iterable[ImageSource],
        T: int | None = None,
        method: Method | str | None = None,
        seed: int = 0,
        channels: Channels = "rgb",
    ) -> Result:
        """Return one result for all the photographs of one lesion. It is accepted only if each usable one is.

        Use it in place of asking again until an answer is `accept`, which voids the calibration's promise. The
        result's `photographs_sha256` has the hash of each photograph, including any that was set aside.
        """
        _check_several(images, "predict_lesion")
        if not (results := list(self.predict_many(images, T, method, seed, channels))):
            raise UsageError("predict_lesion needs at least one photograph")
        if not (calibration := self.decision_rule.calibration):
            return lesion_result(results, ())
        return lesion_result(results, calibration.policy.critical, calibration.policy.rules_out)

    def explain(
        self,
        image: ImageSource | InputImage,
        T: int | None = None,
        method: Method | str | None = None,
        seed: int = 0,
        channels: Channels = "rgb",
        *,
        roi: Sequence[float] | None = None,
    ) -> "Explanation":
        """Return `predict`'s result with what led to it: the input, a heat map, the samples and every score."""
        from edge_uq.explanation.explanation import explain

        pipeline = self._pipeline(T, method, seed, channels)
        picture, is_adaptive = pipeline.picture(image, roi), bool(pipeline.settings.rule)
        with self._lifetime.in_use():
            outputs, result = pipeline.answer(picture)
            return explain(self.sampler, self.decision_rule, *picture, outputs, result, is_adaptive)

    def samples_within(self, milliseconds: float, method: Method | str | None = None) -> int:
        """Return the largest calibrated T at which this machine answers a decoded image in time, and at least 1."""
        chosen, picture = self.settings(1, method).method, synthetic_image(self.bundle.manifest.input)
        maximum = 1
        if chosen.is_sampled:
            maximum = self.decision_rule.max_calibrated_samples(chosen) or DEFAULT_T
        return budget.largest_within(milliseconds, maximum, lambda T: self.predict(picture, T, chosen))

    def settings(self, T: int | None = None, method: Method | str | None = None, seed: int = 0) -> Settings:
        """Return what `predict` would do with these arguments, or raise UsageError."""
        self._lifetime.check_process()
        manifest = self.bundle.manifest
        chosen = manifest.check_method(method)
        rule = self.decision_rule.stopping_rule(chosen) if T is None else None
        if T is None:
            T = rule.checkpoints[-1] if rule else DEFAULT_T
        check_samples(T)
        check_integer("seed", seed, 0, 2**63 - 1)
        return Settings(chosen, int(T) if chosen.is_sampled else len(manifest.networks), rule, int(seed))

    def _pipeline(self, T: int | None, method: Method | str | None, seed: int, channels: Channels) -> Pipeline:
        return Pipeline(self.sampler, self.decision_rule, self.settings(T, method, seed), channels)

    def _warm_up(self) -> None:
        """Pay now for what the first images would: sessions, buffers, and on a GPU the capture of the usual batch."""
        for backend in self.sampler.backends:
            backend.warm_up()
        settings, picture = self.settings(), synthetic_image(self.bundle.manifest.input)
        for _ in range(2):
            self.sampler.draw(picture, [settings.method], settings.rule.checkpoints[0] if settings.rule else 1)


def _opened(bundle: str | os.PathLike[str] | Bundle, trust: Trust) -> Bundle:
    if not isinstance(bundle, Bundle):
        return Bundle.open(Path(bundle), trust)
    return bundle if trust is None else Bundle.open(bundle.folder, trust)


def _check_several(images: object, call: str) -> None:
    if isinstance(images, str | bytes | os.PathLike | Image.Image) or (
        isinstance(images, np.ndarray) and images.ndim < 4
    ):
        raise UsageError(f"{call} takes several images; give one to predict")


def _load_ahead() -> None:
    """What the self-test and the first image would otherwise stop to import."""
    importlib.import_module("numpy.random")
    Image.preinit()
