"""The runtime's front door."""

import os
from dataclasses import replace
from pathlib import Path

from edge_uq import homes
from edge_uq.bundle import Bundle
from edge_uq.engines import open_sampler
from edge_uq.errors import BackendError, UsageError, check_whole
from edge_uq.images import Channels, ImageSource, source_path, working_square
from edge_uq.methods import DEFAULT_T, Method, check_samples
from edge_uq.result import Result
from edge_uq.verdict import Judge


class Predictor:
    """A bundle, checked and self-tested on a back end.

    >>> result = Predictor.reference().predict("lesion.jpg", T=100)
    >>> result.label, result.confidence, result.verdict
    """

    def __init__(self, bundle: str | os.PathLike[str], backend: str = "auto", threads: int | None = None) -> None:
        if threads is not None:
            check_whole("threads", threads, 1, 1024)
        self.bundle = Bundle.open(Path(bundle))
        self.name, self.classes = self.bundle.manifest.name, self.bundle.manifest.classes
        self.sampler = open_sampler(self.bundle, backend, threads)
        self.backend = self.sampler.backend
        self.judge = Judge(self.name, self.backend, self.classes, *self.bundle.calibration(self.backend))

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

        `T` is the number of samples, 100 by default; `single` and `bsm` always take one pass.
        `method` defaults to the one that the bundle was exported with.
        """
        chosen, samples = self.settings(T, method, seed)
        square = working_square(image, self.bundle.manifest.size, channels)
        path = source_path(image)
        try:
            drawn = self.sampler.draw(square, [chosen], samples, int(seed))
        except BackendError as error:
            raise BackendError(f"{path or 'image'}: {error}") from error
        result = self.judge.result(chosen, drawn.samples[chosen], drawn.features, drawn.statistics, float(square.max()))
        return replace(result, path=path)

    def settings(self, T: int | None = None, method: Method | str | None = None, seed: int = 0) -> tuple[Method, int]:
        """The method and the number of samples that `predict` would use, or a UsageError."""
        manifest = self.bundle.manifest
        if method is not None and method not in manifest.methods:
            raise UsageError(f"{self.name} does not serve method {method}; it serves {', '.join(manifest.methods)}")
        samples = DEFAULT_T if T is None else T
        check_samples(samples)
        check_whole("seed", seed, 0, 2**63 - 1)
        chosen = Method(method or manifest.methods[0])
        return chosen, int(samples) if chosen.is_sampled else len(manifest.networks)
