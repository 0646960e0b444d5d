"""What calibrating on a site's labels gives, with and without the correction, over random splits of its lesions.

Each image is sampled once. A split calibrates on some lesions, and is judged on a third that is held back. The
checks of the picture and the distances are fitted once, on all of the site's images.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from markdown_tables import table
from paired import gain_over_seeds, over_seeds

from edge_uq import Method, Predictor
from edge_uq.bundle import locations
from edge_uq.calibration import metrics
from edge_uq.calibration.fitting import fit
from edge_uq.calibration.fitting.adaptation import adapted
from edge_uq.calibration.fitting.measurement import CalibrationImages, Measurement
from edge_uq.calibration.fitting.sample_cache import measure_once
from edge_uq.calibration.outputs import replay
from edge_uq.data.datasets import read_labelled
from edge_uq.data.grouping import group_images
from edge_uq.decision.correction import CORRECTION
from edge_uq.decision.verdict import DecisionRule
from edge_uq.progress import silent

T = 32


def part(whole: Measurement, rows: np.ndarray) -> Measurement:
    outputs = whole.outputs
    own = {name: getattr(outputs, name)[rows] for name in ("labels", "lesions", "quality", "collections")}
    own |= {
        name: {key: value[rows] for key, value in getattr(outputs, name).items()} for name in ("samples", "distances")
    }
    return Measurement(replace(outputs, **own), whole.distances, whole.features[rows])


def outcome(predictor: Predictor, whole: Measurement, learning: np.ndarray, judged: np.ndarray, adapt: bool) -> list:
    """Return the AUROC, the harmless and the critical share cleared, and whether the promise breaks on the pool."""
    classes, earlier = predictor.classes, predictor.decision_rule.calibration
    site = part(whole, learning)
    site = adapted(site, classes, earlier.policy, report=False) if adapt else site
    calibration = fit.fit_calibration(site.outputs, classes, earlier.policy, None, earlier)
    rule, outputs = DecisionRule("", "", classes, calibration, site.distances), whole.outputs
    scores = outputs.distances | ({CORRECTION: rule.corrections(whole.features)} if site.distances.correction else {})
    results = replay(rule, Method.BOTH, calibration.stopping, outputs.samples[Method.BOTH], scores, outputs.quality)
    risk, cleared = np.array([one.risk for one in results]), np.array([one.verdict == "accept" for one in results])
    critical = earlier.policy.is_critical(classes)[outputs.labels]
    groups = [
        np.isin(outputs.labels, [classes.index(name) for name in one.classes])
        for one in calibration.promised
        if not one.of_maker
    ]
    broken = any(cleared[group].mean() > 1 - earlier.policy.sensitivity for group in groups if group.any())
    return [
        metrics.auroc(risk[judged], critical[judged]),
        *(cleared[judged & one].mean() for one in (~critical, critical)),
        broken,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path, default=locations.shipped("bundle"))
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--labels", type=int, nargs="*", default=[30, 100])
    arguments = parser.parse_args()
    predictor = Predictor(arguments.model, "cpu")
    images = CalibrationImages(group_images(read_labelled(arguments.data)))
    whole = measure_once(predictor.sampler, images, [Method.BOTH], T, silent, predictor.decision_rule.distances)
    lesions, rows = whole.outputs.lesions, []
    count = lesions.max() + 1
    # Only the adaptive calibration is judged, so no fixed T is fitted but the one that its rule starts from.
    with mock.patch.multiple(fit, nested_counts=lambda *_: [T], at_last_checkpoint=lambda fitted, _: fitted[-1]):
        for labelled in (*arguments.labels, 2 * count // 3):
            found = []
            for seed in range(arguments.splits):
                place = np.random.default_rng(seed).permutation(count)[lesions]
                found.append(
                    [
                        outcome(predictor, whole, place < labelled, place >= 2 * count // 3, adapt)
                        for adapt in (False, True)
                    ]
                )
            plain, corrected = np.array(found, float).transpose(1, 2, 0)
            broken = f"{int(corrected[3].sum())} of {arguments.splits}"
            rows.append(
                [
                    labelled,
                    over_seeds(corrected[0]),
                    gain_over_seeds(corrected[0] - plain[0]),
                    *map(over_seeds, corrected[1:3]),
                    broken,
                ]
            )
    print(f"{len(lesions)} images of {count} lesions. Means over the splits, with 95% t-intervals.\n")
    print(
        table(
            [
                "lesions labelled",
                "AUROC",
                "against `--no-adapt`",
                "harmless cleared",
                "critical cleared",
                "promise broken",
            ],
            rows,
        )
    )


if __name__ == "__main__":
    main()
