"""Each run's cancer AUROC on its stopping and calibration images, against the first run's. It reads no test image.

python benchmarks/compare_runs.py DATA RUN...
"""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy import special
from sklearn.metrics import roc_auc_score

from edge_uq.calibration.fitting.scaling import fit_scaling
from edge_uq.data.datasets import class_numbers, read_labelled
from edge_uq.decision.thresholds import rescale
from edge_uq.imaging.loading import load_input_image
from edge_uq.names import Split
from edge_uq.training.runs import Run
from edge_uq.views import DIMENSIONS, make_views, plain_view, render, with_symmetries_in_turn

CANCERS, T = ("akiec", "bcc", "mel", "scc"), 4


def risks(run, examples):
    """Return the (N,) calibrated risks from the plain view alone, and from the mean of T views."""
    recipe, network = run.record.recipe, run.network().to(memory_format=torch.channels_last)
    uniform = with_symmetries_in_turn(recipe.views, np.random.default_rng(0).random((T, DIMENSIONS)), np.arange(T))
    samples = []
    for example in examples:
        image = load_input_image(example.path, recipe.input_spec).pixels
        views = [render(image, one) for one in (plain_view(recipe.views), make_views(recipe.views, uniform[1:]))]
        with torch.no_grad():
            samples.append(special.softmax(network(torch.from_numpy(np.concatenate(views))).numpy(), axis=1))
    labels, critical = class_numbers(examples, run.record.classes), np.isin(run.record.classes, CANCERS)
    means = {count: np.mean(np.array(samples)[:, :count], axis=1, dtype=float) for count in (1, T)}
    return {count: rescale(mean, *fit_scaling(mean, labels))[:, critical].sum(axis=1) for count, mean in means.items()}


def compare(data, *folders):
    runs = [Run.open(folder) for folder in folders]
    names = {Path(name).name for split in (Split.STOPPING, Split.CALIBRATION) for name in runs[0].record.split[split]}
    examples = [example for example in read_labelled(data) if example.path.name in names]
    cancer = np.array([example.label in CANCERS for example in examples])
    _, lesion = np.unique([example.lesion or example.name for example in examples], return_inverse=True)
    count = lesion.max() + 1
    resamples = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), 300)[:, lesion]
    print(f"n={len(examples)}; 95% intervals of the difference from {folders[0].name}, from resampling lesions")
    first = {}
    for run in runs:
        for views, risk in risks(run, examples).items():
            resampled = np.array([roc_auc_score(cancer, risk, sample_weight=weights) for weights in resamples])
            low, high = np.quantile(resampled - first.setdefault(views, resampled), [0.025, 0.975])
            print(f"{run.folder.name}, T={views}: {roc_auc_score(cancer, risk):.4f} [{low:+.4f}, {high:+.4f}]")


if __name__ == "__main__":
    compare(*map(Path, sys.argv[1:]))
