"""Bundles of one network in several precisions, timed against the first on the CPU."""

import argparse
from pathlib import Path

from timers import in_rounds, report, timer

from edge_uq import Predictor
from edge_uq.runtime.self_test import synthetic_image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    predictors = [Predictor(bundle, "cpu") for bundle in arguments.bundles]
    picture = synthetic_image(predictors[0].bundle.manifest.input)
    timers, ratios = {}, []
    for method, T, repeats in (("single", 1, 30), ("both", 48, 1)):
        names = [f"{predictor.name}, {method}" for predictor in predictors]
        for name, predictor in zip(names, predictors, strict=True):
            timers[name] = timer(lambda _, p=predictor, T=T, method=method: p.predict(picture, T, method), repeats)
        ratios += [(names[0], name, "") for name in names[1:]]
    report(in_rounds(timers, arguments.rounds), ratios)


if __name__ == "__main__":
    main()
