"""Two bundles on their stopping and calibration images, so that choosing between them leaves the test part unseen."""

import argparse
from pathlib import Path

import paired
from markdown_tables import table

from edge_uq import Method, Predictor
from edge_uq.calibration.intervals import Bootstrap
from edge_uq.calibration.scoring import score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "old", "new"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--T", type=int, default=16)
    arguments = parser.parse_args()
    old, new = (
        score(
            Predictor(bundle), arguments.data, T=arguments.T, split=["stopping", "calibration"], with_similarity=False
        )
        for bundle in (arguments.old, arguments.new)
    )
    if old.known.images != new.known.images:
        raise SystemExit("the two models were not trained on the same split")
    boot, labels = Bootstrap([image.group for image in old.known.images]), old.labels
    for method, title in ((Method.BOTH, f"both, T={arguments.T}"), (Method.SINGLE, "single")):
        first, second = (scored.known.evidence.samples[method].mean(axis=1) for scored in (old, new))
        rows = [
            [
                name,
                *(paired.figure(boot, name, p, labels) for p in (first, second)),
                paired.difference(boot, name, second, first, labels),
            ]
            for name in paired.METRICS
        ]
        print(table([f"{title}, n={len(labels)}", old.predictor.name, new.predictor.name, "difference"], rows))


if __name__ == "__main__":
    main()
