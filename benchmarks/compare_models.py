"""Two bundles on their stopping and calibration images, so that choosing between them leaves the test part unseen."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paired
from markdown_tables import table

from edge_uq import Method, Predictor, Verdict
from edge_uq.arrays import Integers
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import Bootstrap
from edge_uq.calibration.evaluation.scoring import Options, ScoredSets, score

LOWER_IS_BETTER = ("ECE", "raw ECE", "raw NLL", "melanomas accepted under another label")


def statistics(scored: ScoredSets) -> dict[str, Callable[[Integers], float]]:
    labels, results = scored.labels, scored.known.results
    mean, single = (scored.known.samples[method].mean(axis=1) for method in (Method.BOTH, Method.SINGLE))
    right, melanoma = mean.argmax(axis=1) == labels, labels == scored.predictor.classes.index("mel")
    # The confidence and the verdict are about the label, which calibration may have moved off the raw mean's class.
    label_right = np.array([result.label for result in results]) == np.array(scored.predictor.classes)[labels]
    confidence, entropy = np.array([(result.confidence, result.entropy) for result in results]).T
    risk = np.array([result.risk for result in results])
    cancer = scored.predictor.decision_rule.calibration.policy.is_critical(scored.predictor.classes)[labels]
    accepted = np.array([result.verdict is Verdict.ACCEPT for result in results])
    return {
        "cancer AUROC": lambda i: metrics.auroc(risk[i], cancer[i]),
        "balanced accuracy": lambda i: metrics.balanced_accuracy(right[i], labels[i]),
        "balanced accuracy, single pass": lambda i: paired.METRICS["balanced accuracy"](single[i], labels[i]),
        "accuracy": lambda i: metrics.mean(right[i]),
        "ROC-AUC": lambda i: metrics.roc_auc(mean[i], labels[i]),
        "ECE": lambda i: metrics.ece(confidence[i], label_right[i]),
        "accepted": lambda i: metrics.mean(accepted[i]),
        "right among accepted": lambda i: metrics.mean(label_right[i][accepted[i]]),
        "melanomas accepted under another label": lambda i: metrics.mean((accepted & ~label_right)[i][melanoma[i]]),
        "raw ECE": lambda i: metrics.ece(mean[i].max(axis=1), right[i]),
        "raw NLL": lambda i: metrics.nll(mean[i], labels[i]),
        "AUROC of entropy for errors": lambda i: metrics.auroc(entropy[i], ~right[i]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "old", "new"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--T", type=int, default=16)
    arguments = parser.parse_args()
    old, new = (
        score(Predictor(path), arguments.data, Options(T=arguments.T, split=["stopping", "calibration"]))
        for path in (arguments.old, arguments.new)
    )
    if old.known.images != new.known.images:
        raise SystemExit("the two models were not trained on the same split")
    boot = Bootstrap([image.group for image in old.known.images])
    rows = []
    for (name, before), after in zip(statistics(old).items(), statistics(new).values(), strict=True):
        change = boot.bounds(lambda i, before=before, after=after: after(i) - before(i))
        rows.append([name, boot.estimate(before), boot.estimate(after), paired.judged(change, name in LOWER_IS_BETTER)])
    title = f"both, T={arguments.T}, n={len(old.labels)}"
    print(table([title, old.predictor.name, new.predictor.name, "difference"], rows))


if __name__ == "__main__":
    main()
