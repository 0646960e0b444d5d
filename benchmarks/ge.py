"""Ge et al.'s tables and figures, written to ge-results.md. It trains what it lacks, and resumes when run again."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ge_paper as paper
import numpy as np
import paired
from ge_paper import BREAST, SKIN
from markdown_tables import table, write_results
from sampled_runs import Images, Model, study_arguments

from edge_uq.arrays import Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation import charts, figures
from edge_uq.decision.uncertainty import entropy
from edge_uq.names import Split
from edge_uq.training.pipeline import training_labels
from edge_uq.training.recipes import GE, Recipe
from edge_uq.training.runs import DOUBTS_FILE

NAMES = ("ROC-AUC", "ECE", "Brier", "NLL")
SEEDS = {SKIN: 5, BREAST: 3}
_FIGURE2_SEEDS = 3
VIEWS = 64
CE, TTA, MIXUP, PUBLISHED, DEFAULT = "CE", f"CE, TTA {VIEWS}", "mixup", "BSM, beta mixture", "BSM, linear probe"
# The paper's four come first, in its order.
METHODS = {
    CE: {},
    TTA: {},
    MIXUP: {"loss": "mixup"},
    PUBLISHED: {"loss": "bsm", "noise_model": "beta-mixture"},
    DEFAULT: {"loss": "bsm"},
}
NOISE = {SKIN: (0, 0.2, 0.4), BREAST: (0, 0.2)}


class Scale(NamedTuple):
    name: str
    recipe: Recipe
    epochs: dict[str, int]
    members: int
    """The largest ensemble."""


_FINE_TUNING = GE.changed(
    arch="mobilenetv4_conv_small.e2400_r224_in1k",
    pretrained=True,
    size=160,
    frozen_stride=8,
    optimiser="adamw",
    learning_rate=1e-3,
    weight_decay=0.05,
    schedule="one-cycle",
    bfloat16=True,
).model_copy(update={"patience": None})
SMALL = Scale("small", _FINE_TUNING, {SKIN: 6, BREAST: 12}, members=5)
FULL = Scale("full", GE, {SKIN: 100, BREAST: 100}, members=10)


class Scored(NamedTuple):
    """One model's answers for its test images."""

    probabilities: Floats
    labels: Integers

    def figure(self, name: str) -> float:
        return paired.METRICS[name](*self)

    def judged(self) -> tuple[Floats, Floats, Integers]:
        return entropy(self.probabilities), self.probabilities.argmax(axis=1) == self.labels, self.labels


@dataclass(frozen=True)
class Study:
    data: Path
    work: Path
    scale: Scale
    out: Path

    def model(
        self,
        name: str,
        seed: int,
        loss: str = "ce",
        noise_model: str = "linear-probe",
        noise: float = 0,
        probability: float = 0.5,
    ) -> Model:
        recipe = self.scale.recipe.changed(
            epochs=self.scale.epochs[name],
            loss=loss,
            noise_model=noise_model,
            label_noise=noise,
            seed=seed,
            # The split's seed chooses the labels to flip. Clean runs share one split, so that they make an ensemble.
            split_seed=seed if noise else 0,
            views=GE.views.model_copy(update={"probability": probability}),
        )
        folder = self.work / self.scale.name / f"{name}-{loss}-{noise_model}-{noise:g}-{probability}-{seed}"
        return Model(self.data / name, folder, recipe)

    def models(self, name: str, method: str = CE, **choices: float) -> list[Model]:
        return [self.model(name, seed, **METHODS[method], **choices) for seed in range(SEEDS[name])]

    def scored(self, name: str, method: str, noise: float = 0) -> list[Scored]:
        return [_scored(model, method) for model in self.models(name, method, noise=noise)]

    def introduction(self) -> Iterator[str]:
        recipe, epochs = self.scale.recipe, self.scale.epochs
        yield f"""# Ge et al.: results

`python benchmarks/ge.py DATA` writes this page, where `DATA` is
[the folder of real images](../docs/development.md#real-images). [The papers](../docs/papers.md) says what follows
from it.

Each model is `{recipe.arch}` at {recipe.size} px, trained with the paper's augmentation for {epochs[SKIN]} epochs
on skin images, or {epochs[BREAST]} on ultrasound. Probabilities are raw. The paper's figures are in *italics*, and
CE is cross-entropy.

Unless a section says otherwise, a figure is the mean of {SEEDS[SKIN]} seeds for skin, or {SEEDS[BREAST]} for
ultrasound, with its 95% t-interval. A seed sets the last layer's first weights, the batches and the views. Under label
noise it also sets the split and which training labels are flipped. A difference is paired by seed, and is
"inconclusive" where its interval includes zero. These intervals do not cover the choice of test images."""

    def table3(self) -> Iterator[str]:
        yield "## Table 3: calibration and label noise"
        pairs = [(method, CE) for method in list(METHODS)[1:]] + [(DEFAULT, MIXUP), (DEFAULT, PUBLISHED)]
        for name, levels in NOISE.items():
            for noise in levels:
                found = {method: self.scored(name, method, noise) for method in METHODS}
                theirs = dict(zip(METHODS, paper.METHODS.get((name, noise), ()), strict=False))
                yield _seeds_table(f"{name}, {noise:.0%} noise", found, theirs, pairs)

    def flipped_labels(self) -> Iterator[str]:
        yield f"## Finding flipped labels\n\nA label is listed when the BSM run names it in `{DOUBTS_FILE}`."
        rows = []
        for name, levels in NOISE.items():
            for noise in levels:
                for method in (PUBLISHED, DEFAULT):
                    shares = np.array([_listed_shares(model) for model in self.models(name, method, noise=noise)]).T
                    cells = [str(paired.over_seeds(one)) if np.isfinite(one).all() else "" for one in shares]
                    rows.append([name, f"{noise:.0%}", method, *cells])
        yield table(["data", "noise", "loss", "right labels listed", "flipped labels listed"], rows)

    def table1(self) -> Iterator[str]:
        yield """## Table 1: ensembles

M models are averaged. There is one ensemble of each size, so these intervals come from resampling the test images."""
        test, found = self._ensembles()
        rows = [
            [
                f"M={count}",
                *(
                    paired.beside(paired.figure(test.boot, name, mean, test.labels), theirs)
                    for name, theirs in zip(NAMES, paper.ENSEMBLES[count], strict=True)
                ),
            ]
            for count, mean in found.items()
        ]
        rows += [
            [f"M={count} against M=1", *(paired.difference(test.boot, n, mean, found[1], test.labels) for n in NAMES)]
            for count, mean in list(found.items())[1:]
        ]
        yield table([f"{SKIN}, n={len(test.labels)}", *NAMES], rows)

    def table2(self) -> Iterator[str]:
        yield "## Table 2: Monte Carlo dropout\n\nD masks are averaged."
        most = max(paper.DROPOUT)
        drawn = [(one.dropout(test := one.part(Split.TEST), most), test.labels) for one in self.models(SKIN)]
        found = {f"D={d}": [Scored(p[:, :d].mean(axis=1), labels) for p, labels in drawn] for d in paper.DROPOUT}
        yield _seeds_table(SKIN, found, dict(zip(found, paper.DROPOUT.values(), strict=True)), [(f"D={most}", "D=1")])

    def figure2(self) -> Iterator[str]:
        yield f"""## Figure 2: AUC against the number of views

T=0 is the plain image. The probability is the chance that an augmentation is applied, in training and in testing.
Each curve is the mean of {_FIGURE2_SEEDS} seeds."""
        figure, (axes,) = charts.panels(1)
        steps, areas = (0, 1, 4, 8, 16, 32, VIEWS), {}
        for probability in (0.5, 0.9):
            models = self.models(SKIN, probability=probability)[:_FIGURE2_SEEDS]
            by_step = [[_scored(one, TTA if t else CE, t).figure("ROC-AUC") for one in models] for t in steps]
            areas[probability] = np.array(by_step)
            charts.band(axes, range(len(steps)), list(map(paired.over_seeds, by_step)), f"probability {probability}")
        axes.set(xlabel="T", ylabel="ROC-AUC", xticks=range(len(steps)), xticklabels=steps)
        axes.legend(loc="lower right")
        figure.savefig(self.out / "ge-figure2.png", dpi=110)
        yield "![ROC-AUC against the number of views](ge-figure2.png)"
        gains = {f"T={VIEWS} against T=0, probability {p}": own[-1] - own[0] for p, own in areas.items()}
        gains[f"probability 0.9 against 0.5, T={VIEWS}"] = areas[0.9][-1] - areas[0.5][-1]
        yield table([SKIN, "ROC-AUC"], [[name, paired.gain_over_seeds(gain)] for name, gain in gains.items()])

    def figure3(self) -> Iterator[str]:
        yield """## Figure 3: referral

The images with the highest entropy are referred. The intervals come from resampling the test images, as in table 1."""
        test, ensembles = self._ensembles()
        judged = {f"M={count}": Scored(mean, test.labels).judged() for count, mean in ensembles.items()}
        judged[f"M=1, T={VIEWS}"] = _scored(self.model(SKIN, 0), TTA).judged()
        figure, (by_share, by_limit) = charts.panels(2)
        for name, given in judged.items():
            points = figures.referral_by_share(test.boot, *given)
            charts.band(by_share, [point.referred for point in points], [point.accuracy for point in points], name)
            points = figures.referral_by_limit(test.boot, *given, 2)
            charts.band(by_limit, [point.limit for point in points], [point.accuracy for point in points], name)
        by_share.set(xlabel="share referred", ylabel="accuracy of the rest")
        by_limit.set(xlabel="referred above this entropy")
        by_share.legend()
        figure.savefig(self.out / "ge-figure3.png", dpi=110)
        yield "![Accuracy under referral](ge-figure3.png)"

        def curve(name: str, rows: Integers) -> float:
            return metrics.referral_by_share(*(v[rows] for v in judged[name]), figures.REFERRED_SHARES)[:, 0].mean()

        base, *others = judged
        rows = [[n, paired.judged(test.boot.bounds(lambda i, n=n: curve(n, i) - curve(base, i)))] for n in others]
        yield table([f"{SKIN}, n={len(test.labels)}", f"mean accuracy over the shares, against {base}"], rows)

    def table4(self) -> Iterator[str]:
        yield """## Table 4: uncertainty against similarity

This is Spearman's correlation between an image's entropy and its similarity to the nearest training image. Lower is
better."""
        found = {
            method: np.array([metrics.spearman(*_against_training(one, method)) for one in self.models(BREAST, method)])
            for method in METHODS
        }
        theirs = dict(zip(METHODS, paper.SPEARMAN, strict=False))
        rows = [
            [
                method,
                paired.beside(paired.over_seeds(own, lowest=-1), theirs.get(method)),
                paired.gain_over_seeds(own - found[CE], True) if method != CE else "",
            ]
            for method, own in found.items()
        ]
        yield table([f"{BREAST}, n={len(self.scored(BREAST, CE)[0].labels)}", "Spearman", "against CE"], rows)

    def figure4(self) -> Iterator[str]:
        yield "## Figure 4: ultrasound models that are shown skin\n\nThe picture is of the first seed."
        every_fourth = self.model(SKIN, 0).part(Split.TEST).members[::4]
        sets = {"ultrasound": None, "skin": Images.unknown("skin", every_fourth)}
        figure, all_axes = charts.panels(len(METHODS), 2.4, across=len(METHODS))
        figure.set_figwidth(11)
        rows = []
        for axes, method in zip(all_axes, METHODS, strict=True):
            means = []
            for title, images in sets.items():
                found = [_against_training(model, method, images) for model in self.models(BREAST, method)]
                axes.scatter(1 - found[0][0], found[0][1], 6, label=title)
                means.append(np.array([uncertainty.mean() for _, uncertainty in found]))
            axes.set(title=method, xlabel="cosine distance", ylim=(-0.03, 0.73))
            rows.append([method, *map(paired.over_seeds, means), paired.gain_over_seeds(means[1] - means[0])])
        all_axes[0].set(ylabel="entropy")
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper left", ncols=2)
        figure.savefig(self.out / "ge-figure4.png", dpi=100)
        yield "![Entropy against the distance to the nearest training image](ge-figure4.png)"
        yield table(["mean entropy", "ultrasound", f"skin, n={len(every_fourth)}", "skin against ultrasound"], rows)

    def _ensembles(self) -> tuple[Images, dict[int, Floats]]:
        members = [self.model(SKIN, seed) for seed in range(self.scale.members)]
        test = members[0].part(Split.TEST)
        each = [model.plain(test) for model in members]
        return test, {count: np.mean(each[:count], axis=0) for count in paper.ENSEMBLES if count <= len(each)}


def _scored(model: Model, method: str, views: int = VIEWS, images: Images | None = None) -> Scored:
    images = images or model.part(Split.TEST)
    found = model.tta(images, VIEWS)[:, :views].mean(axis=1) if method == TTA else model.plain(images)
    return Scored(found, images.labels)


def _against_training(model: Model, method: str, images: Images | None = None) -> tuple[Floats, Floats]:
    """Return the images' similarity to the model's training images, and their entropy."""
    images = images or model.part(Split.TEST)
    similarity = metrics.nearest_similarity(model.features(images), model.features(model.part(Split.TRAIN)))
    return similarity, entropy(_scored(model, method, images=images).probabilities)


def _listed_shares(model: Model) -> tuple[float, float]:
    """Return the shares of the right and of the flipped training labels that the run doubts."""
    training = model.part(Split.TRAIN)
    examples = [image.example for image in training.members]
    flipped = training_labels(examples, model.run.record.classes, model.recipe) != training.labels
    with (model.folder / DOUBTS_FILE).open(newline="") as file:
        listed = np.isin([example.name for example in examples], [row["image"] for row in csv.DictReader(file)])
    return listed[~flipped].mean(), listed[flipped].mean() if flipped.any() else np.nan


def _seeds_table(
    title: str, found: dict[str, list[Scored]], theirs: dict[str, tuple[float, ...]], pairs: list[tuple[str, str]]
) -> str:
    values = {row: {n: np.array([one.figure(n) for one in seeds]) for n in NAMES} for row, seeds in found.items()}
    rows = [
        [
            row,
            *(
                paired.beside(paired.over_seeds(own[name], highest=np.inf if name == "NLL" else 1), figure)
                for name, figure in zip(NAMES, theirs.get(row, [None] * len(NAMES)), strict=True)
            ),
        ]
        for row, own in values.items()
    ]
    rows += [
        [
            f"{new} against {old}",
            *(paired.gain_over_seeds(values[new][n] - values[old][n], n in paired.LOWER_IS_BETTER) for n in NAMES),
        ]
        for new, old in pairs
    ]
    return table([f"{title}, n={len(next(iter(found.values()))[0].labels)}", *NAMES], rows)


def main() -> None:
    arguments = study_arguments(__doc__, f"{SKIN}/ and {BREAST}/", "the paper's recipe: ResNet-18 from scratch, 224 px")
    study = Study(arguments.data, arguments.work, FULL if arguments.full else SMALL, arguments.out)
    sections = [study.introduction, study.table3, study.flipped_labels, study.table1, study.table2]
    sections += [study.figure2, study.figure3, study.table4, study.figure4]
    write_results(arguments.out / "ge-results.md", sections)


if __name__ == "__main__":
    main()
