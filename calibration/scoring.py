"""Choosing the images to evaluate on, and running the model over them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edge_uq.arrays import Floats, Integers
from edge_uq.calibration.evidence import Evidence, gather
from edge_uq.calibration.metrics import nearest_similarity
from edge_uq.calibration.summaries import Summary, summarise
from edge_uq.datasets import class_numbers, read_labelled, read_unlabelled
from edge_uq.errors import DataError, UsageError
from edge_uq.label_files import USUAL_COLUMNS, Columns
from edge_uq.methods import Method
from edge_uq.parts import Part
from edge_uq.predictor import Predictor
from edge_uq.progress import Track, silent, some
from edge_uq.result import Result
from edge_uq.stopping import StoppingRule
from edge_uq.storage import staged_file
from edge_uq.survey import Surveyed, parts_seen, survey

log = logging.getLogger(__name__)

SPLITS = ("unseen", "all", *Part)
UNKNOWN_CLASSES = "unknown"
_SHAPING = (Part.TRAIN, Part.STOPPING, Part.CALIBRATION)


@dataclass(frozen=True)
class Answers:
    images: list[Surveyed]
    evidence: Evidence
    results: list[Result]

    def distances(self) -> dict[str, Floats]:
        """Empty for a bundle without calibration."""
        names = [name for name in ("lesion", "image") if name in self.results[0].ood_scores]
        return {name: np.array([result.ood_scores[name] for result in self.results]) for name in names}


@dataclass(frozen=True)
class Scored:
    """A model's raw answers on a labelled set and on sets that it should find unfamiliar."""

    predictor: Predictor
    method: Method
    rule: StoppingRule | None
    """Where sampling was adaptive. The evidence still holds the most samples that the rule takes."""
    data: str
    split: str
    known: Answers
    labels: Integers
    outside: dict[str, Answers]
    similarity: Floats | None
    overlap: dict[Part, int]
    """How many of the scored images the model met, by part."""
    notes: list[str]

    def summary(self, answers: Answers, method: Method) -> Summary:
        return summarise(answers.evidence.samples[method], self.rule if method.varies_views else None)

    def write_samples(self, path: Path) -> None:
        """An .npz file of `classes`, `labels`, and for `known` and each `outside/SET` its names, samples and scores."""
        arrays: dict[str, Any] = {"classes": self.predictor.classes, "labels": self.labels}
        for prefix, answers in ({"known": self.known} | {f"outside/{n}": a for n, a in self.outside.items()}).items():
            arrays[f"{prefix}/names"] = [image.example.name for image in answers.images]
            arrays[f"{prefix}/groups"] = [image.group for image in answers.images]
            arrays |= {f"{prefix}/{method}": samples for method, samples in answers.evidence.samples.items()}
            arrays |= {f"{prefix}/{name}": scores for name, scores in answers.distances().items()}
        with staged_file(path) as draft, draft.open("wb") as file:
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
    track: Track = silent,
) -> Scored:
    """Run the model on the chosen part of `data`. Classes that it does not have become the outside set `unknown`."""
    settings = predictor.settings(T, method, seed)
    chosen_method, samples = settings.method, settings.samples
    if unknown := sorted(set(split) - set(SPLITS)):
        raise UsageError(f"--split {some(unknown)}: choose from {', '.join(SPLITS)}")
    examples = read_labelled(data, columns)
    folders = {name: read_unlabelled(folder) for name, folder in outside_names(ood).items()}
    images = survey(examples, track)
    seen = predictor.bundle.seen()
    parts = dict(zip(images, parts_seen(images, seen), strict=True))
    numbers = dict(zip(images, class_numbers([image.example for image in images], predictor.classes), strict=True))
    strangers = [image for image in images if numbers[image] < 0]
    stranger_names = some(sorted({image.example.label for image in strangers}))
    if len(strangers) == len(images):
        raise DataError(f"{data}: its classes ({stranger_names}) are not the model's ({some(predictor.classes, 20)})")

    notes = [f"{len(examples) - len(images)} images cannot be read, and are left out."] * (len(images) < len(examples))
    known = _choose([image for image in images if numbers[image] >= 0], parts, split, notes)
    if not known:
        raise DataError(f"{data}: no image is in the model's {some(split)} part")
    overlap = Counter(part for image in known if (part := parts[image]) and part in _SHAPING)
    if overlap:
        notes.append(f"OVERLAP: the model has met {_counted(overlap)} images among these, so the figures flatter it.")
    outside = {name: survey(listed, track) for name, listed in folders.items()}
    if strangers:
        outside[UNKNOWN_CLASSES] = strangers
        notes.append(f"{len(strangers)} images of classes that the model lacks ({stranger_names}) count as unfamiliar.")
    for note in notes:
        log.warning("%s", note)

    # The other methods that this one contains need no further backbone passes.
    methods = [chosen_method, *(other for other in chosen_method.contains if other is not chosen_method.procedure)]

    def answer(images: list[Surveyed], description: str) -> Answers:
        evidence = gather(
            predictor.sampler, [i.example for i in images], methods, samples, track, description, seed=seed
        )
        return Answers(images, evidence, evidence.results(predictor.judge, chosen_method, settings.rule))

    answers = answer(known, "Scoring")
    if training_data:
        images = survey(read_unlabelled(training_data if training_data.is_dir() else training_data.parent), track)
        parts = dict(zip(images, parts_seen(images, seen), strict=True))
    similarity = None
    training = [image.example for image in images if parts[image] is Part.TRAIN]
    if with_similarity and len(training) >= 0.9 * len(seen.get(Part.TRAIN, ())) > 0:
        features = gather(predictor.sampler, training, [], 1, track, "Reading training features").features
        similarity = nearest_similarity(answers.evidence.features, features)
    elif training_data:
        notes.append(f"--training-data holds only {len(training)} of the training images; no similarity is given.")
    return Scored(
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
        notes,
    )


def _choose(
    images: list[Surveyed], parts: dict[Surveyed, Part | None], split: Sequence[str], notes: list[str]
) -> list[Surveyed]:
    if "all" in split:
        return images
    chosen = {image for image in images if parts[image] in split}
    if "unseen" in split:
        offered = [image for image in images if image.example.given_part == "test"] or images
        if len(offered) < len(images):
            notes.append(f"Only the {len(offered)} images under test/ are considered; --split all takes every image.")
        fresh = [image for image in offered if parts[image] not in _SHAPING]
        # With nothing fresh to score, figures that are marked as flattering beat no figures.
        chosen.update(fresh or offered)
        if met := Counter(part for image in offered if image not in chosen and (part := parts[image])):
            notes.append(f"The data overlaps the model's own: {_counted(met)} images are left out.")
    return [image for image in images if image in chosen]


def _counted(parts: Counter[Part]) -> str:
    return ", ".join(f"{parts[part]} {part}" for part in Part if parts[part])


def outside_names(folders: Sequence[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for folder in folders:
        name = folder.resolve().name
        while name in named or name == UNKNOWN_CLASSES:
            name += "_"
        named[name] = folder
    return named
