"""The errors that edge-uq raises. Each message names the file, the cause and what to do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral


class EdgeUQError(Exception):
    """Base of all errors that are the input's fault, or the machine's."""


class UsageError(EdgeUQError, ValueError):
    """The call itself is wrong: an argument is out of range, or names something that is not there."""


class ImageError(EdgeUQError):
    """An image cannot be read."""


class TooManyPixelsError(ImageError):
    """An image is refused by its header, before any pixel is unpacked."""


class DataError(EdgeUQError):
    """A labelled set cannot be read, or is too small for the job."""


class BundleError(EdgeUQError):
    """A bundle or run is damaged, or comes from a newer release."""


class BackendError(EdgeUQError):
    """A back end is not available, fails its self-test, or gives numbers that are not finite."""


class DeviceMemoryError(BackendError):
    """The GPU has too little free memory for a batch."""


class TrainingError(EdgeUQError):
    """A network cannot be built or trained."""


class ExportError(EdgeUQError):
    """A network cannot be exported as asked."""


class MissingExtraError(EdgeUQError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, module: str, extra: str) -> None:
        super().__init__(f"{module} is not installed; in the edge-uq folder, run: pip install '.[{extra}]'")


@contextmanager
def importing_backend(title: str, module: str, extra: str) -> Iterator[None]:
    """Tell a back end's library that is missing from one that is broken."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(module, extra) from error
    except (ImportError, OSError) as error:
        raise BackendError(f"{title} is installed but does not load: {error}") from error


def check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise UsageError(f"{name} must be a whole number from {minimum} to {maximum}, not {value!r}")


def check_same_process(pid: int, what: str) -> None:
    """Refuse to use, in a forked child, something whose threads stayed behind in the process `pid`."""
    if os.getpid() != pid:
        raise UsageError(f"{what} was opened before this process was forked; open one in each process, after the fork")


def too_many_pixels(maximum: int) -> TooManyPixelsError:
    return TooManyPixelsError(f"larger than {maximum // 10**6} megapixels; shrink it")


def first_line(error: BaseException) -> str:
    """Return the first line of a library's long message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
