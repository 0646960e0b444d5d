"""Choosing the images to evaluate on, and running the model over them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edge_uq.arrays import Floats, Integers
from edge_uq.calibration.metrics import nearest_similarity
from edge_uq.calibration.outputs import DatasetOutputs, run_dataset
from edge_uq.calibration.samples import Summary, summarise
from edge_uq.data.datasets import class_numbers, read_labelled, read_unlabelled
from edge_uq.data.grouping import GroupedImage, group_images
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.data.splits import Split, SplitFingerprints, known_splits, select
from edge_uq.decision.ood_scores import DISTANCES
from edge_uq.errors import DataError, UsageError
from edge_uq.predictor import Predictor
from edge_uq.progress import ProgressCallback, format_names, silent
from edge_uq.result import Result
from edge_uq.sampling.methods import Method
from edge_uq.sampling.stopping import StoppingRule
from edge_uq.storage import atomic_file

log = logging.getLogger(__name__)

SPLITS = ("unseen", "all", *Split)
UNKNOWN_CLASSES = "unknown"
_SHAPING = (Split.TRAIN, Split.STOPPING, Split.CALIBRATION)


@dataclass(frozen=True)
class SetResults:
    images: list[GroupedImage]
    outputs: DatasetOutputs
    results: list[Result]

    def distances(self) -> dict[str, Floats]:
        """Return each distance as (N,); none for a bundle without calibration."""
        names = [name for name in DISTANCES if name in self.results[0].ood_scores]
        return {name: np.array([result.ood_scores[name] for result in self.results]) for name in names}


@dataclass(frozen=True)
class ScoredSets:
    """A model's raw answers on a labelled set and on sets that it should find unfamiliar."""

    predictor: Predictor
    method: Method
    rule: StoppingRule | None
    """Where sampling was adaptive. The outputs still hold the most samples that the rule takes."""
    data: str
    split: str
    known: SetResults
    labels: Integers
    outside: dict[str, SetResults]
    similarity: Floats | None
    overlap: dict[Split, int]
    """How many of the scored images the model met, by split."""
    unknown_classes: list[str]
    """The data's classes that the model lacks. Their images are in no figure of `known`."""
    unreadable: int
    notes: list[str]

    def summary(self, answers: SetResults, method: Method) -> Summary:
        return summarise(answers.outputs.samples[method], self.rule if method.varies_views else None)

    def write_samples(self, path: Path) -> None:
        """Write an .npz of `classes`, `labels`, and the names, samples and scores of `known` and each `outside/SET`."""
        arrays: dict[str, Any] = {"classes": self.predictor.classes, "labels": self.labels}
        for prefix, answers in ({"known": self.known} | {f"outside/{n}": a for n, a in self.outside.items()}).items():
            arrays[f"{prefix}/names"] = [image.example.name for image in answers.images]
            arrays[f"{prefix}/groups"] = [image.group for image in answers.images]
            arrays |= {f"{prefix}/{method}": samples[:] for method, samples in answers.outputs.samples.items()}
            arrays |= {f"{prefix}/{name}": scores for name, scores in answers.distances().items()}
        with atomic_file(path) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)


def score(
    predictor: Predictor,
    data: Path,
    *,
    T: int | None = None,
    method: Method | None = None,
    seed: int = 0,
    split: Sequence[str] = ("unseen",),
    ood: Sequence[Path] = (),
    training_data: Path | None = None,
    with_similarity: bool = True,
    columns: Columns = USUAL_COLUMNS,
    track: ProgressCallback = silent,
) -> ScoredSets:
    """Return the model's results on the chosen splits of `data`. Classes that it lacks form the set `unknown`."""
    settings = predictor.settings(T, method, seed)
    chosen_method, samples = settings.method, settings.samples
    if unknown := sorted(set(split) - set(SPLITS)):
        raise UsageError(f"--split {format_names(unknown)}: choose from {', '.join(SPLITS)}")
    examples = read_labelled(data, columns)
    folders = {name: read_unlabelled(folder) for name, folder in outside_names(ood).items()}
    images = group_images(examples, track)
    seen = predictor.bundle.seen()
    parts = dict(zip(images, known_splits(images, seen), strict=True))
    numbers = dict(zip(images, class_numbers([image.example for image in images], predictor.classes), strict=True))
    unknown_images = [image for image in images if numbers[image] < 0]
    unknown_classes = sorted({image.example.label for image in unknown_images})
    unknown_names, unreadable = format_names(unknown_classes), len(examples) - len(images)
    if len(unknown_images) == len(images):
        raise DataError(
            f"{data}: its classes ({unknown_names}) are not the model's ({format_names(predictor.classes, 20)})"
        )

    notes = [f"{unreadable} images cannot be read, and are left out."] * bool(unreadable)
    known = _choose([image for image in images if numbers[image] >= 0], parts, seen, split, notes)
    if not known:
        raise DataError(f"{data}: no image is in the model's {format_names(split)} split")
    overlap = Counter(part for image in known if (part := parts[image]) and part in _SHAPING)
    if overlap:
        notes.append(f"OVERLAP: the model has met {_counted(overlap)} images among these, so the figures flatter it.")
    outside = {name: group_images(listed, track) for name, listed in folders.items()}
    if unknown_images:
        outside[UNKNOWN_CLASSES] = unknown_images
        notes.append(
            f"{len(unknown_images)} images of classes that the model lacks ({unknown_names}) count as unfamiliar."
        )
    for note in notes:
        log.warning("%s", note)

    # The other methods that this one contains need no further backbone passes.
    methods = [
        chosen_method,
        *(other for other in chosen_method.contains if other is not chosen_method.calibration_key),
    ]

    def answer(images: list[GroupedImage], description: str) -> SetResults:
        outputs = run_dataset(
            predictor.sampler, [i.example for i in images], methods, samples, track, description, seed=seed
        )
        return SetResults(images, outputs, outputs.results(predictor.decision_rule, chosen_method, settings.rule))

    answers = answer(known, "Scoring")
    if training_data:
        images = group_images(read_unlabelled(training_data if training_data.is_dir() else training_data.parent), track)
        parts = dict(zip(images, known_splits(images, seen), strict=True))
    similarity = None
    training = [image.example for image in images if parts[image] is Split.TRAIN]
    if with_similarity and len(training) >= 0.9 * len(seen.get(Split.TRAIN, ())) > 0:
        features = run_dataset(predictor.sampler, training, [], 1, track, "Reading training features").features
        similarity = nearest_similarity(answers.outputs.features, features)
    elif training_data:
        notes.append(f"--training-data holds only {len(training)} of the training images; no similarity is given.")
    return ScoredSets(
        predictor,
        chosen_method,
        settings.rule,
        data.resolve().name,
        "+".join(split),
        answers,
        class_numbers([image.example for image in known], predictor.classes),
        {name: answer(listed, f"Scoring {name}") for name, listed in outside.items()},
        similarity,
        dict(overlap),
        unknown_classes,
        unreadable,
        notes,
    )


def _choose(
    images: list[GroupedImage],
    parts: dict[GroupedImage, Split | None],
    seen: SplitFingerprints,
    split: Sequence[str],
    notes: list[str],
) -> list[GroupedImage]:
    if "all" in split:
        return images
    chosen = {image for image in images if parts[image] in split}
    if "unseen" in split:
        fresh = select(images, Split.TEST, seen)
        # With nothing fresh to score, figures that are marked as flattering beat no figures.
        chosen.update(fresh.images or [image for image in images if parts[image]])
        if not chosen:
            raise DataError(f"no image may test the model: {fresh.describe_left_out()}; --split all takes every image")
        if fresh.images and fresh.left_out:
            notes.append(f"Images that may not test the model: {fresh.describe_left_out()}. --split all takes them.")
    return [image for image in images if image in chosen]


def _counted(parts: Counter[Split]) -> str:
    return ", ".join(f"{parts[part]} {part}" for part in Split if parts[part])


def outside_names(folders: Sequence[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for folder in folders:
        name = folder.resolve().name
        while name in named or name == UNKNOWN_CLASSES:
            name += "_"
        named[name] = folder
    return named
