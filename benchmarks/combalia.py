"""Combalia et al.'s tables and figure, written to combalia-results.md. It trains what it lacks, and resumes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paired
from combalia_models import HOLDS, SEEDS, Models
from markdown_tables import table, write_results
from sampled_runs import Images, Model, study_arguments

from edge_uq.arrays import Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation import charts, figures
from edge_uq.calibration.fitting.parzen import parzen_threshold
from edge_uq.decision.ood_scores import MEASURES, uncertainty_scores
from edge_uq.names import Split

METHODS = ("dropout", "tta", "both")
PAPER_TABLE1 = {"single": 0.74, "dropout": 0.73, "tta": 0.76, "both": 0.76}
# In the order of MEASURES. Table 4 has the balanced accuracy and the AUROC for the unknown class.
PAPER_TABLE3 = {"dropout": (0.71, 0.75, 0.68), "tta": (0.75, 0.78, 0.78), "both": (0.76, 0.80, 0.79)}
PAPER_TABLE4 = {
    "dropout": ((0.476, 0.613), (0.508, 0.645), (0.525, 0.579)),
    "tta": ((0.411, 0.660), (0.390, 0.684), (0.377, 0.622)),
    "both": ((0.437, 0.670), (0.349, 0.692), (0.379, 0.622)),
}
PAPER_CONTROL = 0.550
_ACCURACY = "balanced accuracy"
_REFERRED = figures.REFERRED_SHARES[:8]


@dataclass(frozen=True)
class Study:
    models: Models
    out: Path

    @property
    def T(self) -> int:
        return 100 if self.models.full else 32

    def samples(self, model: Model, *sets: Images) -> dict[str, Floats]:
        """Return each method's (N, T, classes), for the sets one after another."""
        found = [{method: getattr(model, method)(one, self.T) for method in METHODS} for one in sets]
        return {method: np.concatenate([one[method] for one in found]) for method in METHODS}

    def means(self, model: Model, images: Images) -> dict[str, Floats]:
        return {"single": model.plain(images)} | {m: p.mean(axis=1) for m, p in self.samples(model, images).items()}

    def introduction(self) -> Iterator[str]:
        seven, five = self.models.without_scc()[0].recipe, self.models.without_df_and_vasc()[0].recipe
        yield f"""# Combalia et al.: results

`python benchmarks/combalia.py DATA` writes this page, where `DATA` is
[the folder of real images](../docs/development.md#real-images).
[The papers](../docs/papers.md) says what follows from it.

The models have the recipe `{seven.name}`, and take T={self.T} samples. Those of seven classes learn from `dermoscopy/`
without `scc`, for {seven.epochs} epochs. Those of five learn from its `ham10000/` without `df` and `vasc`, for
{five.epochs} epochs. Probabilities are raw, and the paper's figures are in *italics*.

A figure is the mean of {len(SEEDS)} seeds on one split, with its 95% t-interval, which does not cover the choice of
test images. A difference is paired by seed, and is "inconclusive" where its interval includes zero."""

    def table1(self) -> Iterator[str]:
        yield "## Table 1: balanced accuracy by method"
        for title, models in (("seven", self.models.without_scc()), ("five", self.models.without_df_and_vasc())):
            test, accuracy = models[0].part(Split.TEST), paired.METRICS[_ACCURACY]
            by_seed = [[accuracy(mean, test.labels) for mean in self.means(one, test).values()] for one in models]
            found = dict(zip(PAPER_TABLE1, np.transpose(by_seed), strict=True))
            rows = [
                [
                    method,
                    paired.beside(paired.over_seeds(own), PAPER_TABLE1[method] if title == "seven" else None),
                    paired.gain_over_seeds(own - found["single"]) if method != "single" else "",
                ]
                for method, own in found.items()
            ]
            yield table([f"{title} classes, n={len(test.labels)}", _ACCURACY, "against single"], rows)

    def figure2(self) -> Iterator[str]:
        yield "## Figure 2: referring uncertain images\n\nThese are for the seven classes."
        test = (models := self.models.without_scc())[0].part(Split.TEST)
        figure, all_axes = charts.panels(3)
        rows = []
        for axes, method in zip(all_axes, METHODS, strict=True):
            by_seed = np.array([_referral(self.samples(model, test)[method], test.labels) for model in models])
            by_measure = dict(zip(MEASURES, by_seed.transpose(1, 2, 0), strict=True))
            for measure, curve in by_measure.items():
                charts.band(axes, _REFERRED, list(map(paired.over_seeds, curve)), measure)
            rows.append([method, *(paired.gain_over_seeds(curve[2] - curve[0]) for curve in by_measure.values())])
            axes.set(title=method, xlabel="share referred", ylabel="balanced accuracy of the rest", ylim=(0.6, 1.01))
        all_axes[0].legend()
        figure.savefig(self.out / "combalia-figure2.png", dpi=100)
        yield "![Balanced accuracy against the share referred](combalia-figure2.png)"
        yield table([f"gain from referring {_REFERRED[2]:.0%}, n={len(test.labels)}", *MEASURES], rows)

    def table3(self) -> Iterator[str]:
        yield "## Table 3: unseen diagnoses\n\nThis is each measure's AUROC for `df` and `vasc` against the rest."
        by_seed = []
        for model in self.models.without_df_and_vasc():
            sets = model.part(Split.TEST), model.left_out("df"), model.left_out("vasc")
            unknown = np.concatenate([one.labels for one in sets]) < 0
            scores = map(uncertainty_scores, self.samples(model, *sets).values())
            by_seed.append([[metrics.auroc(own[measure], unknown) for measure in MEASURES] for own in scores])
        areas = dict(zip(METHODS, np.moveaxis(by_seed, 0, -1), strict=True))
        rows = [[m, *map(paired.beside, map(paired.over_seeds, areas[m]), PAPER_TABLE3[m])] for m in METHODS]
        rows += [[f"both against {m}", *map(paired.gain_over_seeds, areas["both"] - areas[m])] for m in METHODS[:2]]
        yield table([f"{(~unknown).sum()} known, {unknown.sum()} unknown", *MEASURES], rows)

    def table4(self) -> Iterator[str]:
        yield """## Table 4: an unknown class

`scc` and `other-diagnoses/` are the unknown class, in the place of ISIC 2019's. As in the paper, an image is called
unknown above the score at which the Parzen-window densities of the calibration images and of all the test images
cross; no test label is used for that. The balanced accuracy is over the seven classes and the unknown one. The
control calls nothing unknown."""
        models = self.models.without_scc()
        sets = models[0].part(Split.TEST), models[0].left_out("scc"), self.models.other_diagnoses()
        labels = np.concatenate([one.labels for one in sets])
        unknown, by_seed, controls = labels < 0, [], []
        for model in models:
            familiar, samples = self.samples(model, model.part(Split.CALIBRATION)), self.samples(model, *sets)
            by_seed.append([_with_unknown_class(familiar[method], samples[method], labels) for method in METHODS])
            controls.append(_accuracy_with_unknown(samples["both"].mean(axis=1).argmax(axis=1), labels))
        rows = [
            [method, measure, *map(paired.beside, map(paired.over_seeds, own), (*theirs, None))]
            for method, by_measure in zip(METHODS, np.moveaxis(by_seed, 0, -1), strict=True)
            for measure, own, theirs in zip(MEASURES, by_measure, PAPER_TABLE4[method], strict=True)
        ]
        rows.append(["control", "", paired.beside(paired.over_seeds(controls), PAPER_CONTROL), "", ""])
        title = f"{(~unknown).sum()} known, {unknown.sum()} unknown"
        yield table([title, "measure", _ACCURACY, "AUROC for the unknown class", "share called unknown"], rows)


def _referral(samples: Floats, labels: Integers) -> list[Floats]:
    """Return, for each measure, the balanced accuracy of the images that are left at each referred share."""
    right = samples.mean(axis=1).argmax(axis=1) == labels
    return [metrics.referral_by_share(s, right, labels, _REFERRED)[:, 1] for s in uncertainty_scores(samples).values()]


def _with_unknown_class(familiar: Floats, samples: Floats, labels: Integers) -> list[tuple[float, float, float]]:
    """Return, for each measure, the balanced accuracy, the AUROC and the share that is called unknown."""
    answers, usual, found = samples.mean(axis=1).argmax(axis=1), uncertainty_scores(familiar), []
    for measure, score in uncertainty_scores(samples).items():
        threshold = parzen_threshold(usual[measure], score)
        called = score > (np.inf if threshold is None else threshold)
        accuracy = _accuracy_with_unknown(np.where(called, -1, answers), labels)
        found.append((accuracy, metrics.auroc(score, labels < 0), called.mean()))
    return found


def _accuracy_with_unknown(answers: Integers, labels: Integers) -> float:
    return metrics.balanced_accuracy(answers == labels, labels + 1)


def main() -> None:
    arguments = study_arguments(__doc__, HOLDS, "the paper's recipe, at 224 px, with T=100")
    study = Study(Models(arguments.data, arguments.work, arguments.full), arguments.out)
    sections = [study.introduction, study.table1, study.figure2, study.table3, study.table4]
    write_results(arguments.out / "combalia-results.md", sections)


if __name__ == "__main__":
    main()
