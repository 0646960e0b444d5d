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
from edge_uq.calibration.evaluation.bootstrap import Bootstrap
from edge_uq.calibration.fitting.parzen import parzen_threshold
from edge_uq.data.splits import Split
from edge_uq.decision.ood_scores import MEASURES, uncertainty_scores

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
        seven, five = self.models.without_scc(), self.models.without_df_and_vasc()[0]
        yield f"""# Combalia et al.: results

`python benchmarks/combalia.py DATA` writes this page, where `DATA` is
[the folder of real images](../docs/development.md#real-images). [The papers](../docs/papers.md) says what follows
from it. The models have the recipe `{seven.recipe.name}`, and take T={self.T} samples. Probabilities are raw, and
the paper's figures are in *italics*. A difference is paired, and is "inconclusive" where its interval includes
zero."""
        rows = [
            ["seven classes", "`dermoscopy/` without `scc`", seven.recipe.epochs, 1, "resampling the test lesions"],
            ["five classes", "its `ham10000/` without `df` and `vasc`", five.recipe.epochs, len(SEEDS), "the seeds"],
        ]
        yield table(["model", "data", "epochs", "seeds", "95% intervals come from"], rows)

    def table1(self) -> Iterator[str]:
        yield "## Table 1: balanced accuracy by method"
        test = (seven := self.models.without_scc()).part(Split.TEST)
        means, by_seed = self.means(seven, test), []
        for model in self.models.without_df_and_vasc():
            own = model.part(Split.TEST)
            by_seed.append([paired.METRICS[_ACCURACY](p, own.labels) for p in self.means(model, own).values()])
        five = dict(zip(means, np.transpose(by_seed), strict=True))
        rows = [
            [
                method,
                f"{paired.figure(test.boot, _ACCURACY, means[method], test.labels)} *{theirs:.2f}*",
                paired.difference(test.boot, _ACCURACY, means[method], means["single"], test.labels) * sampled,
                paired.over_seeds(five[method]),
                paired.gain_over_seeds(five[method] - five["single"]) * sampled,
            ]
            for method, theirs in PAPER_TABLE1.items()
            for sampled in [method != "single"]
        ]
        header = [f"seven classes, n={len(test.labels)}", "against single", f"five classes, n={len(own.labels)}"]
        yield table(["method", *header, "against single"], rows)

    def figure2(self) -> Iterator[str]:
        yield "## Figure 2: referring uncertain images\n\nThese are for the seven classes."
        test = (model := self.models.without_scc()).part(Split.TEST)
        figure, all_axes = charts.panels(3)
        rows = []
        for axes, (method, samples) in zip(all_axes, self.samples(model, test).items(), strict=True):
            right = samples.mean(axis=1).argmax(axis=1) == test.labels
            rows.append([method])
            for measure, score in uncertainty_scores(samples).items():
                points = figures.referral_by_share(test.boot, score, right, test.labels)[:8]
                charts.band(axes, [p.referred for p in points], [p.balanced_accuracy for p in points], measure)

                def gain(i: Integers, score: Floats = score, right: Floats = right) -> float:
                    curve = metrics.referral_by_share(score[i], right[i], test.labels[i], np.array([0, 0.2]))
                    return curve[1, 1] - curve[0, 1]

                rows[-1].append(paired.judged(test.boot.bounds(gain)))
            axes.set(title=method, xlabel="share referred", ylabel="balanced accuracy of the rest", ylim=(0.6, 1.01))
        all_axes[0].legend()
        figure.savefig(self.out / "combalia-figure2.png", dpi=100)
        yield "![Balanced accuracy against the share referred](combalia-figure2.png)"
        yield table([f"gain from referring 20%, n={len(test.labels)}", *MEASURES], rows)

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
        model = self.models.without_scc()
        sets = model.part(Split.TEST), model.left_out("scc"), self.models.other_diagnoses()
        extra = len(model.run.record.classes)
        labels = np.concatenate([one.labels for one in sets]) % (extra + 1)
        boot, unknown = Bootstrap([group for one in sets for group in one.groups]), labels == extra

        def accuracy(answers: Integers) -> object:
            return boot.estimate(lambda i: metrics.balanced_accuracy(answers[i] == labels[i], labels[i]))

        rows, familiar = [], self.samples(model, model.part(Split.CALIBRATION))
        for method, samples in self.samples(model, *sets).items():
            answers, usual = samples.mean(axis=1).argmax(axis=1), uncertainty_scores(familiar[method])
            for (measure, score), theirs in zip(uncertainty_scores(samples).items(), PAPER_TABLE4[method], strict=True):
                threshold = parzen_threshold(usual[measure], score)
                called = score > (np.inf if threshold is None else threshold)
                area = boot.estimate(lambda i, score=score: metrics.auroc(score[i], unknown[i]))
                ours = accuracy(np.where(called, extra, answers)), area
                rows.append([method, measure, *map(paired.beside, ours, theirs), f"{called.mean():.0%}"])
        rows.append(["control", "", paired.beside(accuracy(answers), PAPER_CONTROL), "", "0%"])
        title = f"{(~unknown).sum()} known, {unknown.sum()} unknown"
        yield table([title, "measure", _ACCURACY, "AUROC for the unknown class", "called unknown"], rows)


def main() -> None:
    arguments = study_arguments(__doc__, HOLDS, "the paper's recipe, at 224 px, with T=100")
    study = Study(Models(arguments.data, arguments.work, arguments.full), arguments.out)
    sections = [study.introduction, study.table1, study.figure2, study.table3, study.table4]
    write_results(arguments.out / "combalia-results.md", sections)


if __name__ == "__main__":
    main()
