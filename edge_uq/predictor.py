"""The runtime's front door."""

import importlib
import os
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, overload

import numpy as np
from PIL import Image

from edge_uq import budget, homes, quality
from edge_uq.arrays import Floats, Square
from edge_uq.backends.cpu import CpuBackend
from edge_uq.bundle import Bundle
from edge_uq.engines import candidates, open_first
from edge_uq.errors import BackendError, EdgeUQError, ImageError, UsageError, check_whole
from edge_uq.golden import drawn_picture
from edge_uq.images import Channels, ImageSource, source_path, working_square
from edge_uq.methods import DEFAULT_T, Method, check_samples
from edge_uq.result import Result
from edge_uq.sampling import Drawn
from edge_uq.stopping import StoppingRule
from edge_uq.verdict import Judge
from edge_uq.workers import Workers, ahead


class _Picture(NamedTuple):
    path: str | None
    square: Square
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
        bundle: str | os.PathLike[str],
        backend: str = "auto",
        threads: int | None = None,
        *,
        warm_up: bool = True,
    ) -> None:
        """Without `warm_up` it starts sooner, and single images take longer."""
        if threads is not None:
            check_whole("threads", threads, 1, 1024)
        self._workers = Workers(threads)
        # The files are checked while the back end's library loads, and the calibration is read while the graphs open.
        opening = self._workers.submit(Bundle.open, Path(bundle))
        backends = candidates(backend)
        self.bundle = opening.result()
        self.name, self.classes = self.bundle.manifest.name, self.bundle.manifest.classes
        self._workers.submit(lambda: self.bundle.calibrations)
        self._workers.submit(_load_ahead)
        self.sampler = open_first(self.bundle, backends, self._workers)
        self.backend = self.sampler.backend
        calibration = self.bundle.calibration(self.backend, self.sampler.build)
        self.judge = Judge(self.name, self.backend, self.classes, *calibration)
        self._calls, self._closed = 0, False
        self._change = threading.Condition()
        if warm_up:
            self._warm_up()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for the calls that are running, then free the device and end the threads."""
        with self._change:
            self._closed = True
            self._change.wait_for(lambda: not self._calls)
        self._workers.shutdown()
        self.sampler.close()

    @classmethod
    def reference(cls, backend: str = "auto", threads: int | None = None) -> "Predictor":
        """The shipped dermoscopy model. Its licence is non-commercial."""
        return cls(homes.shipped("bundle"), backend, threads)

    def predict(
        self,
        image: ImageSource,
        T: int | None = None,
        method: Method | str | None = None,
        seed: int = 0,
        channels: Channels = "rgb",
    ) -> Result:
        """Judge one image: a path, an image file's bytes, a PIL image, or a uint8 array in `channels` order.

        `T` is the number of samples; without it, sampling stops when the answer is settled. `single` and `bsm` always
        take one pass. `method` defaults to the one that the bundle was exported with.
        """
        settings = self.settings(T, method, seed)
        decoded: list[_Decoded] = [self._picture(image, channels)]
        with self._in_use():
            (answer,) = self._judge(decoded, self._draw(decoded, settings), settings)
        if isinstance(answer, EdgeUQError):
            raise answer
        return answer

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
        """`predict` for each image, in order. Files are decoded ahead, and images share batches.

        An image without an answer raises its error when its turn comes, or with `return_errors` yields it.
        """
        if isinstance(images, str | bytes | os.PathLike) or (isinstance(images, np.ndarray) and images.ndim < 4):
            raise UsageError("predict_many takes several images; give one to predict")
        return self._stream(iter(images), self.settings(T, method, seed), channels, return_errors)

    def samples_within(self, milliseconds: float, method: Method | str | None = None) -> int:
        """The largest calibrated T at which this machine answers a decoded image within the time, and at least 1."""
        settings = self.settings(1, method)
        picture = drawn_picture(self.bundle.manifest.size)
        most = (self.judge.largest_samples(settings.method) or DEFAULT_T) if settings.method.is_sampled else 1
        return budget.largest_within(milliseconds, most, lambda T: self.predict(picture, T, settings.method))

    def settings(self, T: int | None = None, method: Method | str | None = None, seed: int = 0) -> Settings:
        """What `predict` would do with these arguments, or a UsageError."""
        manifest = self.bundle.manifest
        if method is not None and method not in manifest.methods:
            raise UsageError(f"{self.name} does not serve method {method}; it serves {', '.join(manifest.methods)}")
        chosen = Method(method or manifest.methods[0])
        rule = self.judge.stopping_rule(chosen) if T is None else None
        samples = rule.checkpoints[-1] if rule else DEFAULT_T if T is None else T
        check_samples(samples)
        check_whole("seed", seed, 0, 2**63 - 1)
        return Settings(chosen, int(samples) if chosen.is_sampled else len(manifest.networks), rule, int(seed))

    @contextmanager
    def _in_use(self) -> Iterator[None]:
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
        for engine in self.sampler.engines:
            if isinstance(engine, CpuBackend):
                engine.widen()
        settings, picture = self.settings(), drawn_picture(self.bundle.manifest.size)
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
                decoded = self._workers.share(lambda one: one if isinstance(one, _Decoded) else decode(one), group)
                return list(self._judge(decoded, self._draw(decoded, settings), settings))

        def groups() -> Iterator[Future[list[Result | EdgeUQError]]]:
            first_round = settings.rule.checkpoints[0] if settings.rule else settings.samples
            together = self.sampler.images_at_once(settings.method, first_round)
            # Pixels are taken at once: the caller may fill the same array again, or close the PIL image.
            taken = (image if isinstance(image, str | bytes | os.PathLike) else decode(image) for image in images)
            while group := list(islice(taken, together)):
                with self._in_use():
                    future = self._workers.submit(answer, group)
                yield future

        with closing(ahead(groups(), self._workers.count + 1)) as futures:
            for found in (found for future in futures for found in future.result()):
                if isinstance(found, EdgeUQError) and not return_errors:
                    raise found
                yield found

    def _picture(self, image: ImageSource, channels: Channels) -> _Picture:
        square = working_square(image, self.bundle.manifest.size, channels)
        return _Picture(source_path(image), square, quality.measure(square))

    def _draw(self, images: list[_Decoded], settings: Settings) -> list[Drawn]:
        if not (readable := [image.square for image in images if isinstance(image, _Picture)]):
            return []
        if settings.rule:
            return self.sampler.settle(np.stack(readable), settings.method, settings.rule, settings.seed)
        return self.sampler.draw_many(np.stack(readable), [settings.method], range(settings.samples), settings.seed)

    def _judge(self, images: list[_Decoded], drawn: list[Drawn], settings: Settings) -> Iterator[Result | EdgeUQError]:
        method, waiting = settings.method, iter(drawn)
        for image in images:
            if isinstance(image, ImageError):
                yield image
                continue
            one = next(waiting)
            try:
                one.check_finite(self.backend)
            except BackendError as error:
                yield BackendError(f"{image.path or 'image'}: {error}")
                continue
            result = self.judge.result(
                method, one.samples[method], one.features, one.statistics, image.quality, bool(settings.rule)
            )
            yield replace(result, path=image.path)


def _load_ahead() -> None:
    """What the self-test and the first image would otherwise stop to import."""
    importlib.import_module("numpy.random")
    Image.preinit()
