"""How often each limit is broken, over random splits of a model's held-out lesions into calibration and field.

The stopping, calibration and test lesions are pooled and sampled once. A split's limits are judged on the whole pool,
which the calibration is drawn from with replacement: the pool is then the population, and its rates are exact.
"""

import argparse
from pathlib import Path

import numpy as np
from held_back import by_split
from markdown_tables import table

from edge_uq import Method, Predictor
from edge_uq.bundle import locations
from edge_uq.calibration.evaluation.bootstrap import Bootstrap
from edge_uq.calibration.fitting.method_fit import MethodFitter
from edge_uq.calibration.outputs import run_dataset
from edge_uq.data.datasets import class_numbers
from edge_uq.data.splits import Split
from edge_uq.decision import thresholds
from edge_uq.decision.verdict import apply_accept_rule
from edge_uq.progress import silent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path, default=locations.shipped("bundle"))
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--T", type=int, default=8)
    arguments = parser.parse_args()
    predictor = Predictor(arguments.model)
    classes, calibration = predictor.classes, predictor.decision_rule.calibration
    splits = by_split(arguments.data, predictor)
    images = splits[Split.STOPPING] + splits[Split.CALIBRATION] + splits[Split.TEST]
    examples, policy = [image.example for image in images], calibration.policy
    outputs = run_dataset(predictor.sampler, examples, [Method.BOTH], arguments.T, silent, "")
    mean, labels = outputs.samples[Method.BOTH][:].mean(axis=1).astype(float), class_numbers(examples, classes)
    lesions = np.unique([image.group for image in images], return_inverse=True)[1]
    photographs = [np.flatnonzero(lesions == lesion) for lesion in range(lesions.max() + 1)]
    is_critical, predicted = policy.is_critical(classes), mean.argmax(axis=1)
    # Each lesion weighs the same, however many photographs it has.
    weights, rng, rows = 1 / np.bincount(lesions)[lesions], np.random.default_rng(0), []

    for name, most in (("one photograph of each lesion", 1), ("all photographs", None)):
        errors, misses, spared = [], [], []
        for _ in range(arguments.splits):
            drawn = [
                rng.permutation(photographs[i])[:most] for i in rng.integers(len(photographs), size=calibration.lesions)
            ]
            chosen, own = np.concatenate(drawn), np.repeat(np.arange(len(drawn)), list(map(len, drawn)))
            fitter = MethodFitter(labels[chosen], own, classes, policy)
            fitted = fitter.fit(mean[chosen], {}, {})
            rescaled = thresholds.rescale(mean, fitted.slope, np.array(fitted.offsets))
            limits = np.array(fitted.conformal_thresholds), fitted.accept_threshold, fitted.risk_threshold
            accepted = apply_accept_rule(rescaled, predicted, {}, is_critical, *limits).accepted
            cleared = accepted & ~is_critical[predicted]
            errors.append(weights[accepted & (predicted != labels)].sum() / max(weights[accepted].sum(), 1))
            groups = [np.isin(labels, [classes.index(one) for one in group.classes]) for group in fitter.promised]
            misses.append(max(np.average(cleared[group], weights=weights[group]) for group in groups))
            spared.append(np.average(cleared[~is_critical[labels]], weights=weights[~is_critical[labels]]))
        boot = Bootstrap(range(arguments.splits))
        broken = np.array(errors) > policy.max_error, np.array(misses) > 1 - policy.sensitivity
        rows.append(
            [name, *map(boot.share, broken), *(f"{np.median(values):.3f}" for values in (errors, misses, spared))]
        )
    print(
        f"{arguments.splits} calibrations of {calibration.lesions} lesions, from {len(photographs)}; T={arguments.T}.\n"
    )
    header = [
        "error limit broken",
        "sensitivity broken",
        "median error",
        "median worst class cleared",
        "median benign cleared",
    ]
    print(table(["calibrated on", *header], rows))


if __name__ == "__main__":
    main()
