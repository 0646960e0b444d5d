"""From labelled images to a finished run."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from edge_uq.arrays import Integers
from edge_uq.datasets import Example, class_numbers, read_labelled
from edge_uq.errors import DataError, UsageError
from edge_uq.folders import visible_entries
from edge_uq.label_files import USUAL_COLUMNS, Columns
from edge_uq.parts import Part
from edge_uq.progress import Track, silent, some
from edge_uq.spreadsheet import csv_line
from edge_uq.storage import write_text
from edge_uq.survey import Surveyed, survey
from edge_uq.training import noise
from edge_uq.training.batches import Squares
from edge_uq.training.loop import Trainer
from edge_uq.training.networks import build
from edge_uq.training.recipes import FINETUNE, Recipe
from edge_uq.training.runs import CHECKPOINT_FILE, DOUBTS_FILE, RUN_FILE, RUN_VERSION, Run, RunRecord, write_weights
from edge_uq.training.splits import split

log = logging.getLogger(__name__)


def train(
    data: Path, out: Path, recipe: Recipe = FINETUNE, track: Track = silent, columns: Columns = USUAL_COLUMNS
) -> Run:
    """Train a network on `data` into the folder `out`. The same call resumes a run that was cut short."""
    earlier = _earlier_run(out, recipe)
    images = survey(_without(read_labelled(data, columns), recipe.excluded_classes), track)
    classes = tuple(sorted({image.example.label for image in images}))
    if len(classes) < 2:
        raise DataError(f"{data}: only one class ({classes[0]}); training needs at least two")
    if not any(image.example.lesion for image in images):
        log.info("no lesion ids: every picture counts as a lesion of its own")
    parts = split(images, recipe.split_seed)
    parts[Part.TRAIN] = _fraction(parts[Part.TRAIN], recipe)
    described = [(image.example.name, image.fingerprint, image.example.label, image.group) for image in images]
    record = RunRecord(
        format_version=RUN_VERSION,
        name=out.resolve().name,
        recipe=recipe,
        classes=classes,
        data=str(data.resolve()),
        columns=columns,
        data_sha256=hashlib.sha256(repr(described).encode()).hexdigest(),
        split={part: {image.example.name: image.fingerprint.hex() for image in parts[part]} for part in Part},
    )
    if earlier and earlier.record.data_sha256 != record.data_sha256:
        raise UsageError(f"{out}: holds a run on other images or labels; choose another --out, or delete it")
    if earlier and earlier.record.weights_sha256:
        log.info("%s: already trained with these images and settings", out)
        return earlier
    log.info("%d classes (%s); %s", len(classes), some(classes, 12), ", ".join(f"{len(parts[p])} {p}" for p in Part))

    torch.manual_seed(recipe.seed)
    network = build(recipe, len(classes), pretrained=recipe.pretrained and not (out / CHECKPOINT_FILE).exists())
    record.write(out)
    training, stopping = ([image.example for image in parts[part]] for part in (Part.TRAIN, Part.STOPPING))
    trainer = Trainer(
        network,
        recipe,
        len(classes),
        Squares.load(training, training_labels(training, classes, recipe), recipe.size, track),
        Squares.load(stopping, class_numbers(stopping, classes), recipe.size, track),
    )
    log.info("training %s at %d px on %s", recipe.arch, recipe.size, trainer.device)
    trainer.fit(out / CHECKPOINT_FILE, track)
    if recipe.loss in ("bootstrap", "bsm"):
        _write_doubts(trainer, training, classes, out / DOUBTS_FILE)
    if recipe.rebalance:
        trainer.rebalance()
    done = {"history": tuple(trainer.history), "kept_epoch": trainer.kept_epoch}
    record = record.model_copy(update=done | {"weights_sha256": write_weights(network, out)})
    record.write(out)
    (out / CHECKPOINT_FILE).unlink()
    return Run(out, record)


def training_labels(examples: Sequence[Example], classes: Sequence[str], recipe: Recipe) -> Integers:
    """The class numbers that a run learns from, after `label_noise`. Runs that share a split share the flips."""
    rng = np.random.default_rng([recipe.split_seed, 2])
    return noise.flip_labels(class_numbers(examples, classes), recipe.label_noise, len(classes), rng)


def _earlier_run(out: Path, recipe: Recipe) -> Run | None:
    if not (out / RUN_FILE).exists():
        if out.exists() and (out.is_file() or visible_entries(out)):
            raise UsageError(f"{out}: exists and is not a run; choose another --out")
        return None
    run = Run.open(out)
    if not run.record.weights_sha256 and not (out / CHECKPOINT_FILE).exists():
        return None  # It ended before its first epoch did, so there is nothing to lose.
    if differing := [name for name, value in recipe if getattr(run.record.recipe, name) != value]:
        raise UsageError(
            f"{out}: holds a run with other settings ({some(differing)}); choose another --out, or delete it"
        )
    return run


def _without(examples: list[Example], excluded: Sequence[str]) -> list[Example]:
    present = {example.label.lower() for example in examples}
    unwanted = {name.lower() for name in excluded}
    if unknown := sorted(unwanted - present):
        raise UsageError(f"--exclude-class {some(unknown)}: no such class; the data has {some(sorted(present), 20)}")
    if unwanted == present:
        raise UsageError("--exclude-class leaves no class to train on")
    return [example for example in examples if example.label.lower() not in unwanted]


def _fraction(images: list[Surveyed], recipe: Recipe) -> list[Surveyed]:
    """`train_fraction` of each class, at least one image. A smaller fraction is part of every larger one."""
    rng = np.random.default_rng([recipe.split_seed, 3])
    labels = np.array([image.example.label for image in images])
    shuffled = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    kept = np.concatenate([members[: max(1, round(recipe.train_fraction * len(members)))] for members in shuffled])
    return [images[position] for position in np.sort(kept)]


def _write_doubts(trainer: Trainer, examples: Sequence[Example], classes: Sequence[str], path: Path) -> None:
    losses, predicted = trainer.assess(trainer.train)
    labels = trainer.train.labels
    doubt = noise.doubt_weights(noise.noise_posterior(losses), losses, labels, len(classes))
    lines = [
        csv_line([examples[i].name, classes[labels[i]], classes[predicted[i]], f"{doubt[i]:.3f}", f"{losses[i]:.3f}"])
        for i in np.argsort(-losses)
        if doubt[i] > 0.5
    ]
    write_text(path, csv_line(["image", "label", "predicted", "doubt", "loss"]) + "".join(lines))
    log.info("%d of %d training labels are in doubt: %s", len(lines), len(examples), path)
