"""Latency at T=100, from a decoded image to a full result, against the peers on the same network and cores."""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from markdown_tables import table

from edge_uq import Predictor, homes
from edge_uq.backends.sessions import CPU, open_session
from edge_uq.golden import drawn_picture
from edge_uq.workers import usable_cores

T = 100
Timer = Callable[[int], float]

RATIOS = [
    ("dropout", "single", "≤ 1.3"),
    ("baal", "dropout", "≥ 40"),
    ("torch-uncertainty", "dropout", "≥ 300"),
    ("torch-uncertainty-loop", "dropout", ""),
    ("torchvision-views", "both", "≥ 7"),
    ("own-loop-eager", "both", "≥ 2.5"),
    ("own-loop-frozen", "both", "≥ 2.5"),
    ("both", "bare-backbone", "≤ 1.15"),
    ("single", "bare-pass", ""),
]


def timer(work: Callable[[int], object], repeats: int) -> Timer:
    def timed(round_number: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work(round_number)
        return (time.perf_counter() - start) / repeats

    return timed


def our_timers(predictor: Predictor, squares: np.ndarray, cores: int) -> dict[str, Timer]:
    graph = predictor.bundle.folder / predictor.bundle.manifest.networks[0].backbone
    narrow, wide, workers = open_session(graph, CPU), open_session(graph, CPU, cores), ThreadPoolExecutor(cores)
    feed = {"views": squares[:1].astype(np.float32)}
    return {
        "single": timer(lambda n: predictor.predict(squares[n], method="single"), 40),
        "dropout": timer(lambda n: predictor.predict(squares[n], T, "dropout"), 40),
        "bare-pass": timer(lambda _: wide.run(None, feed), 40),
        "both": timer(lambda n: predictor.predict(squares[n], T, "both"), 2),
        # The fastest way that we know to run 100 passes, with no views to draw and no head.
        "bare-backbone": timer(lambda _: list(workers.map(lambda _: narrow.run(None, feed), range(T))), 2),
    }


@contextmanager
def peer_timers(python: Path, squares: np.ndarray, cores: int) -> Iterator[dict[str, Timer]]:
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder) / "squares.npy", squares)
        command = [python, "-W", "ignore", Path(__file__).with_name("peers.py"), homes.shipped("run"), file, str(cores)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peers:

            def ask(name: str, round_number: int) -> float:
                print(name, round_number, file=peers.stdin, flush=True)
                return float(peers.stdout.readline())

            if not (names := peers.stdout.readline().split()):
                raise SystemExit("the peers did not start; install benchmarks/peers.txt in their environment")
            yield {name: partial(ask, name) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, nargs="?", help="the python of an environment with peers.txt installed")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    predictor, cores = Predictor.reference("cpu"), usable_cores()
    # Another image each round, or Baal's cache would answer from the round before.
    picture = drawn_picture(predictor.bundle.manifest.size)
    squares = np.stack([np.roll(picture, shift, axis=1) for shift in range(arguments.rounds + 1)])
    with peer_timers(arguments.peers, squares, cores) if arguments.peers else nullcontext({}) as peers:
        timers = our_timers(predictor, squares, cores) | peers
        # Round 0 warms up, and the rest take turns so that all see the same state of the machine.
        _, *rounds = [{name: timed(number) for name, timed in timers.items()} for number in range(len(squares))]
    times = {name: np.array([one[name] for one in rounds]) for name in timers}
    for kind in ("own-loop-eager", "own-loop-frozen"):
        if chunks := [times.pop(name) for name in list(times) if name.startswith(f"{kind}-")]:
            times[kind] = min(chunks, key=statistics.median)

    def summary(values: np.ndarray) -> str:
        return f"{np.median(values):.2f} ({values.min():.2f} to {values.max():.2f})"

    print(f"Median (least to most) of {len(rounds)} rounds on {cores} cores.\n")
    print(table(["work", "ms"], [[name, summary(1000 * values)] for name, values in times.items()]))
    print(
        table(
            ["ratio", "measured", "target"],
            [[f"{a} / {b}", summary(times[a] / times[b]), t] for a, b, t in RATIOS if a in times],
        )
    )


if __name__ == "__main__":
    main()
