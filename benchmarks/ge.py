"""Ge et al.'s tables and figures, ours beside theirs. A command trains what it lacks, and resumes when run again."""

import argparse
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import matplotlib
import numpy as np
import paired
from ge_models import BREAST, FULL, SKIN, SMALL, Images, Model, Scale, images
from markdown_tables import table

from edge_uq.arrays import Floats
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation import charts, figures
from edge_uq.data.splits import Split
from edge_uq.decision.uncertainty import entropy
from edge_uq.training.label_noise import noise_posterior, noise_weights

NAMES = ("ROC-AUC", "ECE", "Brier", "NLL")
# The paper's figures, in the order of NAMES.
PAPER_ENSEMBLES = {1: (0.9645, 0.0418, 0.0742, 0.3952), 3: (0.9616, 0.0340, 0.0720, 0.4055)}
PAPER_ENSEMBLES |= {5: (0.9624, 0.0410, 0.0743, 0.3961), 10: (0.9586, 0.0406, 0.0781, 0.4149)}
PAPER_DROPOUT = {
    1: (0.9660, 0.0420, 0.0775, 0.3807),
    4: (0.9659, 0.0381, 0.0766, 0.3739),
    8: (0.9665, 0.0440, 0.0765, 0.3694),
    16: (0.9668, 0.0534, 0.0773, 0.3699),
    32: (0.9668, 0.0500, 0.0767, 0.3682),
    64: (0.9669, 0.0500, 0.0763, 0.3660),
    128: (0.9671, 0.0523, 0.0764, 0.3657),
}
METHODS = ("CE", "CE, TTA 64", "mixup", "BSM")
PAPER_METHODS = {
    (SKIN, 0): [
        (0.9645, 0.0418, 0.0742, 0.3952),
        (0.9597, 0.0173, 0.0770, 0.3734),
        (0.9532, 0.0085, 0.0760, 0.3850),
        (0.9591, 0.0090, 0.0667, 0.3528),
    ],
    (SKIN, 0.2): [
        (0.9653, 0.0392, 0.0696, 0.3864),
        (0.9661, 0.0156, 0.0684, 0.3442),
        (0.9576, 0.0079, 0.0725, 0.3700),
        (0.9615, 0.0128, 0.0690, 0.3517),
    ],
    (BREAST, 0): [
        (0.9924, 0.0205, 0.0249, 0.1637),
        (0.9934, 0.0145, 0.0223, 0.1342),
        (0.9852, 0.0078, 0.0242, 0.1507),
        (0.9935, 0.0122, 0.0233, 0.1331),
    ],
    (BREAST, 0.2): [
        (0.9947, 0.0222, 0.0268, 0.1788),
        (0.9832, 0.0230, 0.0353, 0.2103),
        (0.9922, 0.0251, 0.0249, 0.1474),
        (0.9922, 0.0251, 0.0249, 0.1474),
    ],
}
PAPER_SPEARMAN = (-0.1590, -0.1667, -0.2631, -0.4428)


@dataclass(frozen=True)
class Study:
    data: Path
    work: Path
    scale: Scale
    figures: Path

    def model(self, name: str, **choices: object) -> Model:
        return replace(Model(self.work, self.scale, self.data / name), **choices)

    def test(self, name: str, every: int = 1) -> Images:
        return images(self.data / name, Split.TEST, every)

    def ensembles(self, probability: float) -> dict[int, list[Model]]:
        members = [self.model(SKIN, probability=probability, seed=s) for s in range(self.scale.members[probability])]
        return {count: members[:count] for count in PAPER_ENSEMBLES if count <= len(members)}

    def samples(self, model: Model, of: Images) -> Floats:
        return model.tta(of, self.scale.ensemble_views if model.seed else self.scale.views)

    def methods(self, name: str, noise: float, of: Images) -> dict[str, tuple[Model, Floats]]:
        ce, mixup, bsm = (self.model(name, loss=loss, noise=noise) for loss in ("ce", "mixup", "bsm"))
        found = [(ce, ce.plain(of)), (ce, self.samples(ce, of)[:, :64].mean(axis=1))]
        return dict(zip(METHODS, [*found, (mixup, mixup.plain(of)), (bsm, bsm.plain(of))], strict=True))

    def table1(self) -> None:
        test = self.test(SKIN)
        found = {m: np.mean([one.plain(test) for one in models], axis=0) for m, models in self.ensembles(0.5).items()}
        rows = {f"M={m}": (p, PAPER_ENSEMBLES[m]) for m, p in found.items()}
        _print_table("Table 1, skin", test, rows, [(f"M={m}", "M=1") for m in list(found)[1:]])

    def table2(self) -> None:
        test = self.test(SKIN)
        samples = self.model(SKIN).dropout(test, max(PAPER_DROPOUT))
        rows = {f"D={count}": (samples[:, :count].mean(axis=1), paper) for count, paper in PAPER_DROPOUT.items()}
        _print_table("Table 2, skin", test, rows, [("D=128", "D=1")])

    def table3(self) -> None:
        for (name, noise), paper in PAPER_METHODS.items():
            found = self.methods(name, noise, self.test(name))
            rows = {method: (found[method][1], figures) for method, figures in zip(METHODS, paper, strict=True)}
            pairs = [(method, "CE") for method in METHODS[1:]] + [("BSM", "mixup")]
            _print_table(f"Table 3, {name}, {noise:.0%} noise", self.test(name), rows, pairs)

    def table4(self) -> None:
        test = self.test(BREAST)
        found = dict(self._against_training(test))

        def correlation(method: str, rows: np.ndarray) -> float:
            similarity, probabilities = found[method]
            return metrics.spearman(similarity[rows], entropy(probabilities[rows]))

        rows = [
            [
                method,
                test.boot.estimate(lambda i, m=method: correlation(m, i)),
                f"{paper:.3f}",
                paired.judged(test.boot.bounds(lambda i, m=method: correlation(m, i) - correlation("CE", i)), True)
                if method != "CE"
                else "",
            ]
            for method, paper in zip(METHODS, PAPER_SPEARMAN, strict=True)
        ]
        print(table([f"Table 4, {BREAST}, n={len(test.labels)}", "Spearman", "paper", "against CE"], rows))

    def noise(self) -> None:
        rows = []
        for name in (SKIN, BREAST):
            model, training = self.model(name, loss="bsm", noise=0.2), images(self.data / name, Split.TRAIN)
            given, flipped = model.noisy_labels()
            losses = -np.log(model.plain(training)[np.arange(len(given)), given])
            posterior = noise_posterior(losses)
            listed = noise_weights(posterior, losses, given, 2) > 0.5
            found = training.boot.estimate(lambda i, p=posterior, f=flipped: metrics.auroc(p[i], f[i]))
            shares = training.boot.share(flipped, listed), training.boot.share(listed, flipped)
            rows.append([name, f"{flipped.sum()} of {len(given)}", found, listed.sum(), *shares])
        print(table(["data", "flipped", "AUROC", "listed", "of those, flipped", "of the flipped, listed"], rows))

    def figure2(self) -> None:
        test = self.test(SKIN)
        figure, all_axes = charts.panels(2)
        ends = {}
        for axes, probability in zip(all_axes, self.scale.members, strict=True):
            for count, models in self.ensembles(probability).items():
                most = self.scale.views if count == 1 else self.scale.ensemble_views
                steps = [step for step in (1, 4, 8, 16, 32, 64, 128) if step <= most]
                means = [np.mean([model.plain(test) for model in models], axis=0)]
                means += [np.mean([self.samples(m, test)[:, :t].mean(axis=1) for m in models], axis=0) for t in steps]
                areas = [test.boot.estimate(lambda i, p=p: metrics.roc_auc(p[i], test.labels[i])) for p in means]
                charts.band(axes, range(len(means)), areas, f"M={count}")
                if count == 1:
                    axes.set_xticks(range(len(means)), [0, *steps])
                    ends[probability] = means[0], means[-1]
            axes.set(title=f"augmentation probability {probability}", xlabel="T", ylabel="ROC-AUC")
            axes.legend(loc="lower right")
        all_axes[1].sharey(all_axes[0])
        all_axes[1].autoscale()
        figure.savefig(self.figures / "ge-figure2.png", dpi=110)
        pairs = {f"T={self.scale.views} against T=0, probability {p}": (tta, plain) for p, (plain, tta) in ends.items()}
        pairs["probability 0.9 against 0.5, T=0"] = ends[0.9][0], ends[0.5][0]
        rows = [[name, paired.difference(test.boot, "ROC-AUC", *pair, test.labels)] for name, pair in pairs.items()]
        print(table([f"Figure 2, M=1, n={len(test.labels)}", "ROC-AUC"], rows))

    def figure3(self) -> None:
        test, ensembles = self.test(SKIN), self.ensembles(0.5)
        found = {f"M={m}, T=0": np.mean([one.plain(test) for one in ensembles[m]], axis=0) for m in ensembles}
        found["M=1, T=64"] = self.samples(ensembles[1][0], test)[:, :64].mean(axis=1)
        figure, (by_share, by_limit) = charts.panels(2)
        judged = {name: (entropy(p), p.argmax(axis=1) == test.labels, test.labels) for name, p in found.items()}
        for name, given in judged.items():
            points = figures.referral_by_share(test.boot, *given)
            charts.band(by_share, [point.referred for point in points], [point.accuracy for point in points], name)
            points = figures.referral_by_limit(test.boot, *given, 2)
            charts.band(by_limit, [point.limit for point in points], [point.accuracy for point in points], name)
        by_share.set(xlabel="share referred", ylabel="accuracy of the rest")
        by_limit.set(xlabel="referred above this entropy")
        by_share.legend()
        figure.savefig(self.figures / "ge-figure3.png", dpi=110)

        def curve(name: str, rows: np.ndarray) -> float:
            return metrics.referral_by_share(*(v[rows] for v in judged[name]), figures.REFERRED_SHARES)[:, 0].mean()

        base, *others = judged
        rows = [[n, paired.judged(test.boot.bounds(lambda i, n=n: curve(n, i) - curve(base, i)))] for n in others]
        print(table([f"Figure 3, n={len(test.labels)}", f"mean accuracy over the shares, against {base}"], rows))

    def figure4(self) -> None:
        figure, all_axes = charts.panels(8, 2.4, across=4)
        figure.set_figwidth(10.5)
        sets = {"ultrasound": self.test(BREAST), "skin": self.test(SKIN, every=4)}
        means = {method: [] for method in METHODS}
        for row, (title, test) in enumerate(sets.items()):
            for column, (method, (similarity, probabilities)) in enumerate(self._against_training(test)):
                right, uncertainty = probabilities.argmax(axis=1) == test.labels, entropy(probabilities)
                axes = all_axes[4 * row + column]
                for chosen, marker, label in ((right, ".", "right"), (~right, "x", "wrong")):
                    axes.scatter(1 - similarity[chosen], uncertainty[chosen], 12, marker=marker, label=label)
                axes.set(title=f"{method}: {title}", xlabel="cosine distance", ylabel="entropy", ylim=(-0.03, 0.73))
                means[method].append(test.boot.mean(uncertainty, np.ones(len(right), bool)))
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper left", ncols=2)
        figure.savefig(self.figures / "ge-figure4.png", dpi=100)
        header = ["Figure 4, mean entropy", *(f"{title}, n={len(test.labels)}" for title, test in sets.items())]
        print(table(header, [[method, *found] for method, found in means.items()]))

    def _against_training(self, test: Images) -> Iterator[tuple[str, tuple[Floats, Floats]]]:
        """For each ultrasound model: the images' similarity to its training images, and its probabilities."""
        training = images(self.data / BREAST, Split.TRAIN)
        for method, (model, probabilities) in self.methods(BREAST, 0, test).items():
            yield method, (metrics.nearest_similarity(model.features(test), model.features(training)), probabilities)


def _print_table(
    title: str, test: Images, found: dict[str, tuple[Floats, tuple[float, ...]]], pairs: list[tuple[str, str]]
) -> None:
    rows = [
        [row, *(f"{paired.figure(test.boot, n, p, test.labels)} *{v:.3f}*" for n, v in zip(NAMES, paper, strict=True))]
        for row, (p, paper) in found.items()
    ]
    rows += [
        [
            f"{new} against {old}",
            *(paired.difference(test.boot, n, found[new][0], found[old][0], test.labels) for n in NAMES),
        ]
        for new, old in pairs
    ]
    print(table([f"{title}, n={len(test.labels)}", *NAMES], rows), flush=True)


def main() -> None:
    results = [name for name in vars(Study) if name.startswith(("table", "noise", "figure"))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder that holds {SKIN}/ and {BREAST}/")
    parser.add_argument("results", nargs="+", choices=results)
    parser.add_argument("--full", action="store_true", help="the paper's size: 224 px, up to 100 epochs, M=10, T=128")
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    parser.add_argument("--figures", type=Path, default=Path("docs/figures"))
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    matplotlib.rcParams.update(charts.STYLE)
    arguments.figures.mkdir(parents=True, exist_ok=True)
    study = Study(arguments.data, arguments.work, FULL if arguments.full else SMALL, arguments.figures)
    for result in arguments.results:
        getattr(study, result)()


if __name__ == "__main__":
    main()
