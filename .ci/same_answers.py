"""Usage: same_answers.py EXPECTED.jsonl FOUND.jsonl. Fails unless two runs of `edge-uq infer` agree."""

import json
import sys
from pathlib import Path

# A difference in the last bit moves INT8 levels, and those move a probability by up to about 0.01.
TOLERANCE = 0.02
SAME = ("label", "verdict", "reasons", "ood", "samples", "calibration")

expected, found = ([json.loads(line) for line in Path(name).read_text().splitlines()] for name in sys.argv[1:])
if not expected or len(expected) != len(found):
    sys.exit(f"{len(found)} answers, against {len(expected)}")
largest = 0.0
for one, other in zip(expected, found, strict=True):
    gaps = [abs(value - other["probabilities"][name]) for name, value in one["probabilities"].items()]
    if any(one[field] != other[field] for field in SAME) or not all(gap <= TOLERANCE for gap in gaps):
        sys.exit(f"the answers differ:\n{one}\n{other}")
    largest = max(largest, *gaps)
print(f"{len(found)} answers agree; the largest gap in a probability is {largest:.1g}")
