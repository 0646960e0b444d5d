"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import cv2

from edge_uq.errors import check_integer

# Each worker holds one view's activations, so this also bounds the memory.
_MAX_BY_DEFAULT = 8
_LIMIT_VARIABLE = "EDGE_UQ_THREADS"
# PyTorch, each kind of BLAS and OpenCV read these as they load.
_LIBRARY_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


@contextmanager
def limit_cores(threads: int | None) -> Iterator[None]:
    """Hold the whole process to this many threads: the default `ThreadPool`, PyTorch, OpenCV and BLAS.

    The limit is kept in the environment, where child processes and libraries that load later find it.
    """
    if threads is None:
        yield
        return
    from threadpoolctl import threadpool_limits

    check_integer("threads", threads, 1, 1024)
    # The libraries' idle threads spin, so more of them than there are cores would slow everything.
    cores = min(threads, _visible_cores())
    limits = dict.fromkeys(_LIBRARY_VARIABLES, str(cores)) | {_LIMIT_VARIABLE: str(threads)}
    earlier = {name: os.environ[name] for name in limits if name in os.environ}
    opencv_threads = cv2.getNumThreads()
    os.environ.update(limits)
    cv2.setNumThreads(cores)
    try:
        with threadpool_limits(cores):
            yield
    finally:
        cv2.setNumThreads(opencv_threads)
        for name in limits:
            del os.environ[name]
        os.environ.update(earlier)


def usable_cores() -> int:
    """Return the default number of workers: that of `limit_cores`, or else within the CPU quota and at most 8."""
    if (limit := os.environ.get(_LIMIT_VARIABLE, "")).isdecimal():
        return max(1, int(limit))
    return max(1, math.ceil(min(_visible_cores(), cpu_quota(), _MAX_BY_DEFAULT)))


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota(root: Path = Path("/")) -> float:
    """Return the cores' worth of time that Linux's control groups allow, as `docker --cpus` sets it, or infinity.

    The tightest limit on the process's own group or any above it holds.
    """
    quotas, mount = [math.inf], root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Version 2 names no controller, and keeps both numbers in one file.
            base, names = (
                (mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else (mount, ["cpu.max"])
            )
            subfolder = PurePosixPath(group.lstrip("/"))
            for folder in (subfolder, *subfolder.parents):
                with suppress(OSError):
                    time, period = " ".join((base / folder / name).read_text("ascii") for name in names).split()
                    if time not in ("max", "-1"):
                        quotas.append(int(time) / int(period))
    return min(quotas)
