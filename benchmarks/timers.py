"""Timing in rounds, so that every ratio is taken on one state of the machine."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from markdown_tables import table

Timer = Callable[[int], float]


def timer(work: Callable[[int], object], repeats: int = 1) -> Timer:
    def timed(round_number: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work(round_number)
        return (time.perf_counter() - start) / repeats

    return timed


def in_rounds(timers: dict[str, Timer], rounds: int) -> dict[str, np.ndarray]:
    """Round 0 warms up, and is dropped."""
    _, *kept = [{name: timed(number) for name, timed in timers.items()} for number in range(rounds + 1)]
    return {name: np.array([one[name] for one in kept]) for name in timers}


def report(times: dict[str, np.ndarray], ratios: Sequence[tuple[str, str, str]]) -> None:
    """`ratios` are (numerator, denominator, target); those that were not timed are passed over."""

    def summary(values: np.ndarray) -> str:
        return f"{np.median(values):.2f} ({values.min():.2f} to {values.max():.2f})"

    print(f"Median (least to most) of {len(next(iter(times.values())))} rounds.\n")
    print(table(["work", "ms"], [[name, summary(1000 * values)] for name, values in times.items()]))
    rows = [[f"{a} / {b}", summary(times[a] / times[b]), target] for a, b, target in ratios if {a, b} <= set(times)]
    print(table(["ratio", "measured", "target"], rows))
