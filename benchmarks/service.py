"""`edge-uq serve` against `predict` on the same bytes, `explain` against T=100, and the service under load. Linux."""

import argparse
import http.client
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from timers import Timer, in_rounds, report, timer

from edge_uq import Predictor
from edge_uq.backends.thread_pool import usable_cores
from edge_uq.bundle import locations
from edge_uq.folders import find_images

IMAGES, CLIENTS, SETTLING_SECONDS = 12, 32, 5
RATIOS = [
    ("service, adaptive", "predict, adaptive", "≤ 1.3"),
    ("service, T=100", "predict, T=100", "≤ 1.3"),
    ("service, single", "predict, single", "≤ 1.3"),
    ("explain, adaptive", "predict, T=100", "< 2"),
    ("explain, T=100", "predict, T=100", "< 2"),
    ("explain and draw, T=100", "predict, T=100", "< 2"),
]


@contextmanager
def service(bundle: Path) -> Iterator[tuple[int, int]]:
    """Yield the port and the process id of the real command."""
    command = [Path(sys.executable).with_name("edge-uq"), "serve", "--model", bundle, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("the service did not start")
            yield int(found[1]), process.pid
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)


def post(port: int, image: bytes, query: str = "") -> tuple[int, dict]:
    """On a new connection each time, which is the slower way."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", f"/predict?{query}", image)
        response = connection.getresponse()
        return response.status, json.load(response)


def path_timers(predictor: Predictor, port: int, images: list[bytes]) -> dict[str, Timer]:
    def each(work, count: int = IMAGES) -> Timer:
        timed = timer(lambda _: [work(image) for image in images[:count]])
        return lambda number: timed(number) / len(images[:count])

    def served(image: bytes, query: str = "") -> None:
        status, body = post(port, image, query)
        if status != 200:
            sys.exit(f"status {status}: {body}")

    return {
        "predict, adaptive": each(predictor.predict),
        "service, adaptive": each(served),
        "predict, single": each(lambda image: predictor.predict(image, method="single")),
        "service, single": each(lambda image: served(image, "method=single")),
        "service, T=100": each(lambda image: served(image, "T=100"), 3),
        "predict, T=100": each(lambda image: predictor.predict(image, 100), 3),
        "explain, T=100": each(lambda image: predictor.explain(image, 100), 3),
        "explain and draw, T=100": each(lambda image: predictor.explain(image, 100).picture(), 3),
        "explain, adaptive": each(predictor.explain, 3),
    }


def resident(process: int) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024 / 1e6


def load(predictor: Predictor, port: int, process: int, images: list[bytes], seconds: float) -> bool:
    """Return whether every request was right or clearly refused, and the memory held."""
    expected = [json.loads(json.dumps(predictor.predict(image).as_json_dict())) for image in images]
    end = time.monotonic() + SETTLING_SECONDS + seconds

    def client(number: int) -> list[tuple[str, float]]:
        outcomes = []
        while (start := time.monotonic()) < end:
            place = (number + len(outcomes)) % len(images)
            try:
                status, body = post(port, images[place])
                refused = status == 503 and "busy" in body["error"]
                outcome = "right" if (status, body) == (200, expected[place]) else "refused" if refused else "wrong"
            except (OSError, ValueError, http.client.HTTPException):
                outcome = "broken"
            outcomes.append((outcome, time.monotonic() - start))
            time.sleep(0.1 * (outcome != "right"))  # A tenth of what the refusal asks for.
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as clients:
        running = [clients.submit(client, number) for number in range(CLIENTS)]
        time.sleep(SETTLING_SECONDS)
        memory = [resident(process)]
        while time.monotonic() < end:
            time.sleep(0.5)
            memory.append(resident(process))
    outcomes = [one for future in running for one in future.result()]
    counts, growth = Counter(outcome for outcome, _ in outcomes), max(memory) / memory[0] - 1
    print(f"{CLIENTS} clients for {seconds:g} s, after {SETTLING_SECONDS} s of settling:")
    for name in ("right", "refused", "wrong", "broken"):
        times = [1000 * took for outcome, took in outcomes if outcome == name]
        print(f"- {counts[name]} {name}" + (f", in a median of {np.median(times):.0f} ms" if times else ""))
    print(f"- {memory[0]:.0f} MB at the start, {memory[-1]:.0f} MB at the end, and at most {growth:+.1%} (< 5%)")
    return counts["right"] > 0 and not counts["wrong"] and not counts["broken"] and growth < 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help=f"a folder, of which the first {IMAGES} images are used")
    parser.add_argument("--model", type=Path, default=locations.shipped("bundle"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=120, help="of the load test")
    arguments = parser.parse_args()
    images = [file.read_bytes() for file in list(find_images(arguments.images))[:IMAGES]]
    with Predictor(arguments.model) as predictor, service(arguments.model) as (port, process):
        print(f"{usable_cores()} cores, back end {predictor.backend}, for each image.", end=" ")
        report(in_rounds(path_timers(predictor, port, images), arguments.rounds), RATIOS)
        if not load(predictor, port, process, images, arguments.seconds):
            sys.exit("the load test failed")


if __name__ == "__main__":
    main()
