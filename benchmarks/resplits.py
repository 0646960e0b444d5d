"""How often each promise is broken, over random splits of a model's held-out lesions into calibration and field.

The stopping, calibration and test lesions are pooled and sampled once. A split's limits are judged on the whole pool,
which the calibration is drawn from with replacement: the pool is then the population, and its rates are exact.
Each calibration is the default one, with adaptive sampling and the distances' thresholds fitted anew.
"""

import argparse
from pathlib import Path
from unittest import mock

import numpy as np
from held_back import by_split
from markdown_tables import table

from edge_uq import Method, Predictor
from edge_uq.bundle import locations
from edge_uq.calibration.evaluation.bootstrap import Bootstrap
from edge_uq.calibration.fitting import fit
from edge_uq.calibration.fitting.measurement import CalibrationOutputs
from edge_uq.calibration.fitting.screening import Screening
from edge_uq.calibration.outputs import run_dataset
from edge_uq.data.datasets import class_numbers
from edge_uq.decision import thresholds
from edge_uq.decision.verdict import AcceptRule
from edge_uq.names import Split
from edge_uq.progress import silent

T = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path, default=locations.shipped("bundle"))
    parser.add_argument("--splits", type=int, default=200)
    arguments = parser.parse_args()
    predictor = Predictor(arguments.model)
    classes, shipped = predictor.classes, predictor.decision_rule.calibration
    splits = by_split(arguments.data, predictor)
    images = splits[Split.STOPPING] + splits[Split.CALIBRATION] + splits[Split.TEST]
    examples = [image.example for image in images]
    outputs = run_dataset(predictor.sampler, examples, [Method.BOTH], T, silent, "")
    samples, labels = outputs.samples[Method.BOTH][:], class_numbers(examples, classes)
    scores = predictor.decision_rule.distances.scores(outputs.features, outputs.statistics)
    lesions = np.unique([image.group for image in images], return_inverse=True)[1]
    photographs = [np.flatnonzero(lesions == lesion) for lesion in range(lesions.max() + 1)]
    pool, means = CalibrationOutputs({}, labels, lesions, scores), samples.cumsum(axis=1) / np.arange(1, T + 1)[:, None]
    # Each lesion weighs the same, however many photographs it has.
    weights, rng, rows = 1 / np.bincount(lesions)[lesions], np.random.default_rng(0), []
    is_critical = shipped.policy.is_critical(classes)

    def outcome(max_error: float | None) -> tuple[float, float, float]:
        drawn = [photographs[lesion] for lesion in rng.integers(len(photographs), size=shipped.lesions)]
        chosen, own = np.concatenate(drawn), np.repeat(np.arange(len(drawn)), list(map(len, drawn)))
        own_scores = {name: values[chosen] for name, values in scores.items()}
        held = CalibrationOutputs({Method.BOTH: samples[chosen]}, labels[chosen], own, own_scores)
        calibration = fit.fit_calibration(held, classes, shipped.policy.model_copy(update={"max_error": max_error}))
        fitted, mean = (
            calibration.adaptive[Method.BOTH],
            means[range(len(labels)), calibration.stopping.counts(samples) - 1],
        )
        probabilities = thresholds.rescale(mean, fitted.slope, np.array(fitted.offsets))
        found = AcceptRule.of(calibration, fitted, classes).apply(
            probabilities, Screening.of(calibration).reasons(pool)
        )
        cleared = found.accepted & ~is_critical[found.labels]
        groups = [np.isin(labels, [classes.index(one) for one in group.classes]) for group in calibration.promised]
        error = weights[found.accepted & (found.labels != labels)].sum() / max(weights[found.accepted].sum(), 1)
        shares = [np.average(cleared[among], weights=weights[among]) for among in (*groups, ~is_critical[labels])]
        return error, max(shares[:-1]), shares[-1]

    # Only the adaptive calibration is judged, so no fixed T is fitted but the one that its rule starts from.
    only_last = {"nested_counts": lambda *_: [T], "at_last_checkpoint": lambda fitted, _: fitted[-1]}
    with mock.patch.multiple(fit, **only_last):
        for name, max_error in (("the default", None), ("`--max-error 0.05`", 0.05)):
            errors, missed, spared = np.transpose([outcome(max_error) for _ in range(arguments.splits)])
            boot, too_many = Bootstrap(range(arguments.splits)), missed > 1 - shipped.policy.sensitivity
            error_broken = boot.share(errors > max_error) if max_error else "-"
            rows.append(
                [name, boot.share(too_many), error_broken, f"{np.median(missed):.3f}", f"{np.median(spared):.3f}"]
            )
    print(f"{arguments.splits} calibrations of {shipped.lesions} lesions, from {len(photographs)}.\n")
    header = [
        "policy",
        "sensitivity broken",
        "error limit broken",
        "median worst class cleared",
        "median benign cleared",
    ]
    print(table(header, rows))


if __name__ == "__main__":
    main()
