"""Scores for a diagnosis that the model has never seen, compared in unseen_diagnoses-results.md."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import paired
from combalia_models import HOLDS, Models
from markdown_tables import table, write_results
from sampled_runs import Images, Model, study_arguments
from scipy import special

from edge_uq.arrays import Floats
from edge_uq.calibration import metrics
from edge_uq.calibration.fitting.ood import fit_mahalanobis
from edge_uq.decision.mahalanobis import unit_length
from edge_uq.names import Split

BASELINE, SQUARED = "Mahalanobis", "Mahalanobis, squared features"
_NEIGHBOUR = 20

Score = Callable[[Images], Floats]


@cache
def scores(model: Model) -> dict[str, Score]:
    """Return the candidates, fitted on the model's training images. Each rises as an image gets less like those."""
    training = model.part(Split.TRAIN)

    def points(images: Images, power: int = 1) -> Floats:
        return unit_length(model.features(images) ** power)

    plain, squared = (fit_mahalanobis(points(training, power), training.labels) for power in (1, 2))

    def relative(images: Images) -> Floats:
        # The background's covariance is that within the classes, which whitening makes I, plus that between them.
        between = np.cov(plain.centres.T, fweights=np.bincount(training.labels))
        whitened = plain.whiten(points(images) - plain.origin)
        background = np.vecdot(whitened, np.linalg.solve(np.eye(len(between)) + between, whitened.T).T)
        return plain(points(images)) ** 2 - background

    return {
        BASELINE: lambda images: plain(points(images)),
        SQUARED: lambda images: squared(points(images, 2)),
        "relative Mahalanobis": relative,
        "nearest neighbour": lambda images: -np.sort(points(images) @ points(training).T)[:, -_NEIGHBOUR],
        "energy": lambda images: -special.logsumexp(model.logits(model.features(images)), axis=1),
    }


def compared(models: list[Model], known: Images, unknown: Images) -> str:
    flags = np.r_[known.labels, unknown.labels] < 0
    by_seed = [[metrics.auroc(np.r_[one(known), one(unknown)], flags) for one in scores(m).values()] for m in models]
    areas = dict(zip(scores(models[0]), np.transpose(by_seed), strict=True))
    rows = [
        [name, paired.over_seeds(own), paired.gain_over_seeds(own - areas[BASELINE]) if name != BASELINE else ""]
        for name, own in areas.items()
    ]
    return table([f"{flags.sum()} `{unknown.name}`, {(~flags).sum()} known", "AUROC", f"against {BASELINE}"], rows)


def page(models: Models) -> Iterator[str]:
    five, seven = models.without_df_and_vasc(), models.without_scc()
    yield """# Scores for unseen diagnoses

`python benchmarks/unseen_diagnoses.py DATA` writes this page, from the models of
[Combalia et al.'s tables](combalia-results.md) and with the same intervals over seeds. Each score comes from one
plain pass. The distances are fitted on the training images' features at the last layer, scaled to length 1."""
    yield table(
        ["score", "is"],
        [
            [BASELINE, "the distance to the nearest class"],
            [SQUARED, "the same with each feature squared first, which is a bundle's lesion distance"],
            ["relative Mahalanobis", "the squared distance to the nearest class, less that to all the training images"],
            ["nearest neighbour", f"the cosine distance to the {_NEIGHBOUR}th nearest training image"],
            ["energy", "the negated log-sum-exp of the logits"],
        ],
    )
    yield "## Choosing\n\nThe known images are the five-class models' calibration images."
    yield compared(five, five[0].part(Split.CALIBRATION), five[0].left_out("df"))
    yield "## Confirming\n\nThe known images are test images: of the five classes for `vasc`, and else of the seven."
    yield compared(five, five[0].part(Split.TEST), five[0].left_out("vasc"))
    test, outside = seven[0].part(Split.TEST), [seven[0].left_out("scc"), models.other_diagnoses()]
    yield from (compared(seven, test, unknown) for unknown in outside)
    yield """Those two sets come from MILK10k alone, so a score can also gain by telling its cameras from the others.
Against MILK10k's own test images, it cannot."""
    own = np.flatnonzero([image.example.name.startswith("milk10k/") for image in test.members])
    milk10k = Images("milk10k-test", [test.members[row] for row in own], test.labels[own])
    yield from (compared(seven, milk10k, unknown) for unknown in outside)


def main() -> None:
    arguments = study_arguments(__doc__, HOLDS)
    write_results(arguments.out / "unseen_diagnoses-results.md", [lambda: page(Models(arguments.data, arguments.work))])


if __name__ == "__main__":
    main()
