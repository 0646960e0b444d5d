"""From labelled images to a finished run."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from edge_uq.arrays import Integers
from edge_uq.data.datasets import Example, class_numbers, read_collections
from edge_uq.data.grouping import GroupedImage, group_images
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.data.splits import make_split
from edge_uq.errors import DataError, UsageError
from edge_uq.folders import visible_entries
from edge_uq.names import Split, class_key
from edge_uq.progress import ProgressCallback, format_names, silent
from edge_uq.safe_csv import csv_line
from edge_uq.storage import check_writable, only_writer, write_text
from edge_uq.training import distillation, label_noise
from edge_uq.training.batches import ImageSet
from edge_uq.training.initial_run import average_with_initial, continued_split, load_initial_weights
from edge_uq.training.networks import build
from edge_uq.training.recipes import WHOLE_FRAME, Recipe
from edge_uq.training.runs import (
    CHECKPOINT_FILE,
    DOUBTS_FILE,
    RUN_FILE,
    RUN_VERSION,
    EarlierRun,
    Run,
    RunRecord,
    write_weights,
)
from edge_uq.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    data: Path | Sequence[Path],
    out: Path,
    recipe: Recipe = WHOLE_FRAME,
    track: ProgressCallback = silent,
    columns: Columns = USUAL_COLUMNS,
    teacher: Run | None = None,
    initial: Run | None = None,
) -> Run:
    """Train a network on one or several labelled sets, into the folder `out`. The same call resumes a run.

    With a `teacher`, the network also learns from that run's outputs. With an `initial` run, it starts from
    that run's weights and keeps its splits.
    """
    with only_writer(out):
        return _train([data] if isinstance(data, Path) else data, out, recipe, track, columns, teacher, initial)


def _train(
    sets: Sequence[Path],
    out: Path,
    recipe: Recipe,
    track: ProgressCallback,
    columns: Columns,
    teacher: Run | None,
    initial: Run | None,
) -> Run:
    if recipe.keep_initial and not initial:
        raise UsageError("--keep-initial averages with another run's weights; name that run with --init")
    earlier = _run_to_resume(out, recipe, teacher, initial)
    if earlier:
        check_writable(out / RUN_FILE)
    images = group_images(_without(read_collections(sets, columns), recipe.excluded_classes), track)
    classes = tuple(sorted({image.example.label for image in images}))
    if len(classes) < 2:
        raise DataError(f"{format_names(sets)}: only one class ({classes[0]}); training needs at least two")
    if not any(image.example.lesion for image in images):
        log.info("no lesion ids: every picture counts as a lesion of its own")
    if initial:
        splits = continued_split(images, initial, recipe)
    else:
        splits = make_split(images, recipe.split_shares, recipe.split_seed)
    splits[Split.TRAIN] = _fraction(splits[Split.TRAIN], recipe)
    if teacher:
        distillation.check_teacher(teacher, classes, splits)
    described = [(image.example.name, image.fingerprint, image.example.label, image.group) for image in images]
    record = RunRecord(
        format_version=RUN_VERSION,
        name=out.resolve().name,
        recipe=recipe,
        classes=classes,
        data=tuple(str(one.resolve()) for one in sets),
        teacher=_describe(teacher, splits),
        initial=_describe(initial, splits),
        columns=columns,
        data_sha256=hashlib.sha256(repr(described).encode()).hexdigest(),
        split={split: {image.example.name: image.fingerprint.hex() for image in splits[split]} for split in Split},
    )
    if earlier and earlier.record.data_sha256 != record.data_sha256:
        raise UsageError(f"{out}: holds a run on other images or labels; choose another --out, or delete it")
    if earlier and earlier.record.weights_sha256:
        log.info("%s: already trained with these images and settings", out)
        return earlier
    log.info(
        "%d classes (%s); %s",
        len(classes),
        format_names(classes, 12),
        ", ".join(f"{len(splits[p])} {p}" for p in Split),
    )

    torch.manual_seed(recipe.seed)
    has_weights = initial is not None or (out / CHECKPOINT_FILE).exists()
    network = build(recipe, len(classes), pretrained=recipe.pretrained and not has_weights)
    if initial:
        load_initial_weights(network, classes, initial)
    record.write(out)
    taught = None
    if teacher:
        with torch.random.fork_rng([]):  # Building the teacher draws random numbers, and reading its cache does not.
            taught = distillation.teacher_outputs(teacher, splits[Split.TRAIN], classes, out, recipe.bfloat16, track)
    training, stopping = ([image.example for image in splits[split]] for split in (Split.TRAIN, Split.STOPPING))
    trainer = Trainer(
        network,
        recipe,
        len(classes),
        ImageSet.load(training, training_labels(training, classes, recipe), recipe.input_spec, track),
        ImageSet.load(stopping, class_numbers(stopping, classes), recipe.input_spec, track),
        taught,
    )
    log.info("training %s at %d px on %s", recipe.arch, recipe.size, trainer.device)
    trainer.fit(out / CHECKPOINT_FILE, track)
    if initial and recipe.keep_initial:
        average_with_initial(network, classes, initial, recipe.keep_initial)
    if recipe.bootstraps:
        _write_doubted_labels(trainer, training, classes, out / DOUBTS_FILE)
    offsets = trainer.rebalance() if recipe.rebalance else ()
    done = {"history": tuple(trainer.history), "kept_epoch": trainer.kept_epoch, "class_offsets": offsets}
    record = record.model_copy(update=done | {"weights_sha256": write_weights(network, out)})
    record.write(out)
    (out / CHECKPOINT_FILE).unlink()
    return Run(out, record)


def training_labels(examples: Sequence[Example], classes: Sequence[str], recipe: Recipe) -> Integers:
    """Return the (N,) class numbers that a run learns, after `label_noise`. Runs of one split share the flips."""
    rng = np.random.default_rng([recipe.split_seed, 2])
    return label_noise.flip_labels(class_numbers(examples, classes), recipe.label_noise, len(classes), rng)


def _describe(run: Run | None, splits: dict[Split, list[GroupedImage]]) -> EarlierRun | None:
    if run is None:
        return None
    if not run.record.weights_sha256:
        raise UsageError(f"{run.folder}: the run has not finished; run its `edge-uq train` again to resume it")
    learnt = {image.fingerprint.hex() for image in splits[Split.TRAIN] + splits[Split.STOPPING]}
    seen = run.record.seen
    others = tuple(known for known in seen[Split.TRAIN] + seen[Split.STOPPING] if known not in learnt)
    return EarlierRun(arch=run.record.recipe.arch, weights_sha256=run.record.weights_sha256, other_images=others)


def _run_to_resume(out: Path, recipe: Recipe, teacher: Run | None, initial: Run | None) -> Run | None:
    if not (out / RUN_FILE).exists():
        if out.exists() and (out.is_file() or visible_entries(out)):
            raise UsageError(f"{out}: exists and is not a run; choose another --out")
        return None
    run = Run.open(out)
    if not run.record.weights_sha256 and not (out / CHECKPOINT_FILE).exists():
        return None  # It ended before its first epoch did, so there is nothing to lose.
    unused = () if recipe.bootstraps else ("noise_model",)
    differing = [name for name, value in recipe if getattr(run.record.recipe, name) != value and name not in unused]
    for name, given, recorded in [("teacher", teacher, run.record.teacher), ("init", initial, run.record.initial)]:
        if (given.record.weights_sha256 if given else None) != (recorded.weights_sha256 if recorded else None):
            differing.append(name)
    if differing:
        raise UsageError(
            f"{out}: holds a run with other settings ({format_names(differing)}); choose another --out, or delete it"
        )
    return run


def _without(examples: list[Example], excluded: Sequence[str]) -> list[Example]:
    present = {class_key(example.label) for example in examples}
    unwanted = {class_key(name) for name in excluded}
    if unknown := sorted(unwanted - present):
        raise UsageError(
            f"--exclude-class {format_names(unknown)}: no such class; the data has {format_names(sorted(present), 20)}"
        )
    if unwanted == present:
        raise UsageError("--exclude-class leaves no class to train on")
    return [example for example in examples if class_key(example.label) not in unwanted]


def _fraction(images: list[GroupedImage], recipe: Recipe) -> list[GroupedImage]:
    """Return `train_fraction` of each class, at least one image. A smaller fraction is part of every larger one."""
    rng = np.random.default_rng([recipe.split_seed, 3])
    labels = np.array([image.example.label for image in images])
    shuffled = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    kept = np.concatenate([members[: max(1, round(recipe.train_fraction * len(members)))] for members in shuffled])
    return [images[position] for position in np.sort(kept)]


def _write_doubted_labels(trainer: Trainer, examples: Sequence[Example], classes: Sequence[str], path: Path) -> None:
    losses, predicted = trainer.assess(trainer.train)
    trainer.judge_labels(losses)
    labels, noise_weight = trainer.train.labels, trainer.noise.doubts
    lines = [
        csv_line(
            [examples[i].name, classes[labels[i]], classes[predicted[i]], f"{noise_weight[i]:.3f}", f"{losses[i]:.3f}"]
        )
        for i in np.argsort(-losses)
        if noise_weight[i] > 0.5
    ]
    write_text(path, csv_line(["image", "label", "predicted", "doubt", "loss"]) + "".join(lines))
    log.info("%d of %d training labels are in doubt: %s", len(lines), len(examples), path)
