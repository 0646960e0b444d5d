"""Combalia et al.'s tables and figures, ours beside theirs. Each runs `edge-uq`, and keeps what it measures."""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
import paired
from markdown_tables import table

from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation import charts
from edge_uq.calibration.evaluation.bootstrap import Bootstrap
from edge_uq.calibration.evaluation.figures import Evaluation
from edge_uq.decision import uncertainty
from edge_uq.decision.ood_scores import uncertainty_scores

ARCH = "tf_efficientnet_b0.ns_jft_in1k"
LARGE = ["--recipe", "finetune", "--arch", ARCH]
SMALL = [*LARGE, "--size", "128"]
FULL = ["--recipe", "combalia"]
MEASURES = ("entropy", "variance", "bhattacharyya")
PAPER_TABLE1 = {"single": 0.74, "dropout": 0.73, "tta": 0.76, "both": 0.76}
PAPER_TABLE3 = {"dropout": (0.71, 0.75, 0.68), "tta": (0.75, 0.78, 0.78), "both": (0.76, 0.80, 0.79)}


def edge_uq(*arguments: object) -> None:
    command = [Path(sys.executable).with_name("edge-uq"), *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


@dataclass(frozen=True)
class Study:
    data: Path
    work: Path
    full: bool
    figures: Path

    def table1(self) -> None:
        found, raw = self._seven_classes()
        boot, single = Bootstrap(raw["known/groups"]), raw["known/single"][:, 0]
        rows = [
            [
                method,
                found.by_method[method].metrics["balanced_accuracy"],
                paper,
                paired.difference(boot, "balanced accuracy", raw[f"known/{method}"].mean(axis=1), single, raw["labels"])
                if method != "single"
                else "",
            ]
            for method, paper in PAPER_TABLE1.items()
        ]
        print(table([f"Table 1, n={found.images}", "balanced accuracy", "paper", "against single"], rows))

    def figure2(self) -> None:
        found, raw = self._seven_classes()
        boot, labels = Bootstrap(raw["known/groups"]), raw["labels"]
        figure, all_axes = charts.panels(3)
        rows = []
        for axes, method in zip(all_axes, PAPER_TABLE3, strict=True):
            samples = raw[f"known/{method}"].astype(np.float64)
            right, scores = samples.mean(axis=1).argmax(axis=1) == labels, uncertainty_scores(samples)
            rows.append([method])
            for measure in MEASURES:
                points = found.by_method[method].referral[measure][:8]
                charts.band(axes, [p.referred for p in points], [p.balanced_accuracy for p in points], measure)

                def gain(i: np.ndarray, score: np.ndarray = scores[measure], right: np.ndarray = right) -> float:
                    curve = metrics.referral_by_share(score[i], right[i], labels[i], np.array([0, 0.2]))
                    return curve[1, 1] - curve[0, 1]

                rows[-1].append(paired.judged(boot.bounds(gain)))
            axes.set(title=method, xlabel="share referred", ylabel="balanced accuracy of the rest", ylim=(0.6, 1.01))
        all_axes[0].legend()
        figure.savefig(self.figures / "combalia-figure2.png", dpi=100)
        print(table([f"Figure 2, gain from referring 20%, n={found.images}", *MEASURES], rows))

    def table3(self) -> None:
        left_out = ["--exclude-class", "df", "--exclude-class", "vasc"]
        found, raw = (
            self._measured("five-full", FULL + left_out) if self.full else self._measured("five", SMALL + left_out)
        )
        groups = np.r_[raw["known/groups"], raw["outside/unknown/groups"]]
        boot, unknown = Bootstrap(groups), np.arange(len(groups)) >= found.images
        rows = [
            [method]
            + [
                f"{found.by_method[method].metrics[f'auroc.unknown.{measure}']} *{figure:.2f}*"
                for measure, figure in zip(MEASURES, paper, strict=True)
            ]
            for method, paper in PAPER_TABLE3.items()
        ]
        print(table([f"Table 3, AUROC, {found.images} known and {unknown.sum()} df or vasc", *MEASURES], rows))

        scores = {
            name: np.r_[raw[f"known/{name}"], raw[f"outside/unknown/{name}"]] for name in ("lesion", *PAPER_TABLE3)
        }
        scores |= {method: uncertainty.variance(scores[method]) for method in PAPER_TABLE3}

        def against(new: str, old: str) -> str:
            return paired.judged(
                boot.bounds(
                    lambda i: metrics.auroc(scores[new][i], unknown[i]) - metrics.auroc(scores[old][i], unknown[i])
                )
            )

        rows = [
            ["AUROC of the lesion distance", found.metrics["auroc.unknown.lesion"]],
            ["AUROC of the image distance", found.metrics["auroc.unknown.image"]],
            ["lesion distance against variance of both", against("lesion", "both")],
            ["variance of both against dropout", against("both", "dropout")],
            ["variance of both against tta", against("both", "tta")],
            ["df and vasc flagged `ood`", found.metrics["ood.unknown"]],
            ["df and vasc accepted", found.metrics["accepted.unknown"]],
            ["known classes flagged `ood`", found.metrics["ood"]],
            ["known classes accepted", found.metrics["accepted"]],
        ]
        print(table(["On the same images", "value"], rows))

    def _seven_classes(self) -> tuple[Evaluation, dict[str, np.ndarray]]:
        return self._measured("seven-full", FULL) if self.full else self._measured("seven", LARGE)

    def _measured(self, name: str, training: list[str]) -> tuple[Evaluation, dict[str, np.ndarray]]:
        """`edge-uq evaluate` on the test split of a model that is trained with these options."""
        run, bundle = self.work / name, self.work / f"{name}-both"
        figures, samples = run.with_suffix(".json"), run.with_suffix(".npz")
        if not figures.exists():
            edge_uq("train", self.data, "--out", run, *training)
            if not bundle.exists():
                edge_uq("export", run, "--out", bundle)
            outputs = ["--json", figures, "--save-samples", samples, "--report", run.with_suffix(".html")]
            edge_uq("evaluate", self.data, "--model", bundle, "--T", 100, *outputs)
        fields = json.loads(figures.read_text())
        del fields["gate"]
        return Evaluation.model_validate(fields), dict(np.load(samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="HAM10000, or a part of it")
    parser.add_argument("results", nargs="+", choices=["table1", "figure2", "table3"])
    parser.add_argument("--full", action="store_true", help="train by the paper's recipe, at 224 px")
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    parser.add_argument("--figures", type=Path, default=Path("docs/figures"))
    arguments = parser.parse_args()
    matplotlib.rcParams.update(charts.STYLE)
    arguments.figures.mkdir(parents=True, exist_ok=True)
    for result in arguments.results:
        getattr(Study(arguments.data, arguments.work, arguments.full, arguments.figures), result)()


if __name__ == "__main__":
    main()
