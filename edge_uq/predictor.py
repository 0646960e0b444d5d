"""The public class: a bundle on a back end, from images to results."""

import importlib
import os
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn, overload

import numpy as np
from PIL import Image

from edge_uq.arrays import Floats
from edge_uq.backends.thread_pool import ThreadPool, ahead
from edge_uq.bundle import locations
from edge_uq.bundle.signatures import Trust
from edge_uq.bundle.store import Bundle
from edge_uq.decision import quality
from edge_uq.decision.lesions import lesion_result
from edge_uq.decision.verdict import DecisionRule
from edge_uq.errors import BackendError, EdgeUQError, ImageError, UsageError, check_integer, check_same_process
from edge_uq.imaging.loading import Channels, ImageSource, InputImage, load_input_image
from edge_uq.result import Result
from edge_uq.runtime import budget
from edge_uq.runtime.forking import never_free_in_a_child
from edge_uq.runtime.registry import candidates, open_first
from edge_uq.runtime.sampler import ImageOutputs
from edge_uq.runtime.self_test import synthetic_image
from edge_uq.sampling.methods import DEFAULT_T, Method, check_samples
from edge_uq.sampling.stopping import StoppingRule

if TYPE_CHECKING:
    from edge_uq.explanation.explanation import Explanation


class _Picture(NamedTuple):
    input: InputImage
    quality: Floats


_Decoded = _Picture | ImageError


@dataclass(frozen=True)
class Settings:
    method: Method
    samples: int
    """With a rule, the most that it takes."""
    rule: StoppingRule | None
    seed: int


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
        self._pool, self._process = ThreadPool(threads), os.getpid()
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
        self._calls, self._closed = 0, False
        self._change = threading.Condition()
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
        if os.getpid() != self._process:  # The threads and the device stayed with the parent, which closes them.
            return
        with self._change:
            self._closed = True
            self._change.wait_for(lambda: not self._calls)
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
        settings = self.settings(T, method, seed)
        picture = self._picture(image, channels, roi)
        with self._in_use():
            return self._answer(picture, settings)[1]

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
        return self._stream(iter(images), self.settings(T, method, seed), channels, return_errors)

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

        settings = self.settings(T, method, seed)
        picture = self._picture(image, channels, roi)
        with self._in_use():
            outputs, result = self._answer(picture, settings)
            return explain(
                self.sampler, self.decision_rule, picture.input, picture.quality, outputs, result, bool(settings.rule)
            )

    def samples_within(self, milliseconds: float, method: Method | str | None = None) -> int:
        """Return the largest calibrated T at which this machine answers a decoded image in time, and at least 1."""
        settings = self.settings(1, method)
        picture = synthetic_image(self.bundle.manifest.input)
        maximum = (
            (self.decision_rule.max_calibrated_samples(settings.method) or DEFAULT_T)
            if settings.method.is_sampled
            else 1
        )
        return budget.largest_within(milliseconds, maximum, lambda T: self.predict(picture, T, settings.method))

    def settings(self, T: int | None = None, method: Method | str | None = None, seed: int = 0) -> Settings:
        """Return what `predict` would do with these arguments, or raise UsageError."""
        self._check_process()
        manifest = self.bundle.manifest
        chosen = manifest.check_method(method)
        rule = self.decision_rule.stopping_rule(chosen) if T is None else None
        samples = rule.checkpoints[-1] if rule else DEFAULT_T if T is None else T
        check_samples(samples)
        check_integer("seed", seed, 0, 2**63 - 1)
        return Settings(chosen, int(samples) if chosen.is_sampled else len(manifest.networks), rule, int(seed))

    def _check_process(self) -> None:
        check_same_process(self._process, f"the predictor for {self.name}")

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._check_process()
        with self._change:
            if self._closed:
                raise UsageError(f"the predictor for {self.name} is closed; open another")
            self._calls += 1
        try:
            yield
        finally:
            with self._change:
                self._calls -= 1
                self._change.notify_all()

    def _warm_up(self) -> None:
        """Pay now for what the first images would: sessions, buffers, and on a GPU the capture of the usual batch."""
        for backend in self.sampler.backends:
            backend.warm_up()
        settings, picture = self.settings(), synthetic_image(self.bundle.manifest.input)
        for _ in range(2):
            self.sampler.draw(picture, [settings.method], settings.rule.checkpoints[0] if settings.rule else 1)

    def _stream(
        self, images: Iterator[ImageSource], settings: Settings, channels: Channels, return_errors: bool
    ) -> Generator[Result | EdgeUQError, None, None]:
        def decode(image: ImageSource) -> _Decoded:
            try:
                return self._picture(image, channels)
            except ImageError as error:
                return error

        def answer(group: Sequence[ImageSource | _Decoded]) -> list[Result | EdgeUQError]:
            with self._in_use():
                decoded = self._pool.share(lambda one: one if isinstance(one, _Decoded) else decode(one), group)
                return list(self._decide(decoded, self._draw(decoded, settings), settings))

        def groups() -> Iterator[Future[list[Result | EdgeUQError]]]:
            first_round = settings.rule.checkpoints[0] if settings.rule else settings.samples
            together = self.sampler.images_at_once(settings.method, first_round)
            # Pixels are taken at once: the caller may fill the same array again, or close the PIL image.
            taken = (image if isinstance(image, str | bytes | os.PathLike) else decode(image) for image in images)
            while group := list(islice(taken, together)):
                with self._in_use():
                    future = self._pool.submit(answer, group)
                yield future

        with closing(ahead(groups(), self._pool.count + 1)) as futures:
            for future in futures:
                self._check_process()
                for found in future.result():
                    if isinstance(found, EdgeUQError) and not return_errors:
                        raise found
                    yield found

    def _picture(
        self, image: ImageSource | InputImage, channels: Channels, roi: Sequence[float] | None = None
    ) -> _Picture:
        spec = self.bundle.manifest.input
        loaded = load_input_image(image, spec, channels, roi)
        calibration = self.decision_rule.calibration
        return _Picture(loaded, quality.measure(loaded, spec, calibration.quality_thresholds if calibration else ()))

    def _answer(self, picture: _Picture, settings: Settings) -> tuple[ImageOutputs, Result]:
        drawn = self._draw([picture], settings)
        (answer,) = self._decide([picture], drawn, settings)
        if isinstance(answer, EdgeUQError):
            raise answer
        return drawn[0], answer

    def _draw(self, images: list[_Decoded], settings: Settings) -> list[ImageOutputs]:
        if not (readable := [image.input.pixels for image in images if isinstance(image, _Picture)]):
            return []
        if settings.rule:
            return self.sampler.sample_adaptive(
                np.stack(readable), settings.method, settings.rule, settings.seed, self.decision_rule.corrections
            )
        return self.sampler.draw_many(np.stack(readable), [settings.method], range(settings.samples), settings.seed)

    def _decide(
        self, images: list[_Decoded], drawn: list[ImageOutputs], settings: Settings
    ) -> Iterator[Result | EdgeUQError]:
        distances = []
        if drawn:
            vectors = np.stack([one.features for one in drawn]), np.stack([one.statistics for one in drawn])
            with np.errstate(all="ignore"):  # What is not finite is refused below.
                distances = self.decision_rule.distance_scores(*vectors)
        method, waiting = settings.method, zip(drawn, distances, strict=True)
        for image in images:
            if isinstance(image, ImageError):
                yield image
                continue
            one, scores = next(waiting)
            try:
                one.check_finite(self.backend)
            except BackendError as error:
                yield BackendError(f"{image.input.path or 'image'}: {error}")
                continue
            result = self.decision_rule.result(method, one.samples[method], scores, image.quality, bool(settings.rule))
            yield replace(
                result,
                path=image.input.path,
                seed=settings.seed,
                bundle_sha256=self.bundle.sha256,
                image_sha256=image.input.sha256,
            )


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
