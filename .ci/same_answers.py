"""Usage: same_answers.py EXPECTED.jsonl FOUND.jsonl. Fails unless two runs of `edge-uq infer` agree."""

import json
import sys
from pathlib import Path
from typing import Any

# A difference in the last bit moves INT8 levels, and those move a probability by up to about 0.01.
TOLERANCE = 0.02
SAME = ("label", "verdict", "reasons", "ood", "samples", "calibration")


def read_answers(json_lines: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in json_lines.splitlines()]


def check_same(expected: list[dict[str, Any]], found: list[dict[str, Any]]) -> None:
    if not expected or len(expected) != len(found):
        sys.exit(f"{len(found)} answers, against {len(expected)}")
    largest = 0.0
    for one, other in zip(expected, found, strict=True):
        gaps = [abs(value - other["probabilities"][name]) for name, value in one["probabilities"].items()]
        if any(one[field] != other[field] for field in SAME) or not all(gap <= TOLERANCE for gap in gaps):
            sys.exit(f"the answers differ:\n{one}\n{other}")
        largest = max(largest, *gaps)
    print(f"{len(found)} answers agree; the largest gap in a probability is {largest:.1g}")


if __name__ == "__main__":
    check_same(*(read_answers(Path(name).read_text(encoding="utf-8")) for name in sys.argv[1:]))
