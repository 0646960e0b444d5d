"""How many cores this process may keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

# Each worker holds one view's activations, so this also bounds the memory.
_MAX_BY_DEFAULT = 8


def usable_cores() -> int:
    """Return the default number of workers: within the CPU affinity and a container's CPU quota, and at most 8."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, cpu_quota(), _MAX_BY_DEFAULT)))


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
            own = PurePosixPath(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError):
                    time, period = " ".join((base / folder / name).read_text("ascii") for name in names).split()
                    if time not in ("max", "-1"):
                        quotas.append(int(time) / int(period))
    return min(quotas)
