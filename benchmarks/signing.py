"""What checking a signature adds to a start: each start is a new process, so cryptography's import counts."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from timers import Timer, in_rounds, report

from edge_uq.bundle import locations

# The imports that every start pays are left out: their noise would hide the difference.
START = """
import sys, time
from edge_uq import Predictor
from edge_uq.runtime.registry import candidates
bundle, backend, *keys = sys.argv[1:]
candidates(backend)
start = time.perf_counter()
Predictor(bundle, backend, trust=keys or None)
print(time.perf_counter() - start)
"""


def start(*arguments: object) -> Timer:
    return lambda _: float(subprocess.check_output([sys.executable, "-c", START, *map(str, arguments)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=locations.shipped("bundle"))
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle, private, public = (Path(scratch, name) for name in ("bundle", "key.pem", "key.pub"))
        shutil.copytree(arguments.model, bundle)
        subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", private], check=True)
        subprocess.run(["openssl", "pkey", "-in", private, "-pubout", "-out", public], check=True)
        subprocess.run(["edge-uq", "sign", bundle, "--key", private], check=True, stdout=subprocess.DEVNULL)
        starts = {"start": start(bundle, arguments.backend), "with trust": start(bundle, arguments.backend, public)}
        times = in_rounds(starts, arguments.rounds)
    times["added (target: at most 20)"] = times["with trust"] - times["start"]
    report(times, [("with trust", "start", "-")])


if __name__ == "__main__":
    main()
