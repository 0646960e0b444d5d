"""Running a model over the images that it is evaluated on."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edge_uq.arrays import Floats, Integers
from edge_uq.calibration.evaluation.groups import Grouping, check_group, read_groups
from edge_uq.calibration.evaluation.selection import SPLITS, UNSEEN, History, choose, choose_for_both
from edge_uq.calibration.metrics import nearest_similarity
from edge_uq.calibration.outputs import DatasetOutputs, run_dataset
from edge_uq.calibration.samples import Samples, Summary, summarise
from edge_uq.data.datasets import class_numbers, read_labelled, read_unlabelled
from edge_uq.data.grouping import GroupedImage, group_images
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.decision.ood_scores import DISTANCES, MEASURES
from edge_uq.decision.thresholds import MethodCalibration
from edge_uq.decision.verdict import method_calibration
from edge_uq.errors import DataError, UsageError
from edge_uq.names import Split
from edge_uq.predictor import Predictor, Settings
from edge_uq.progress import ProgressCallback, format_names, silent
from edge_uq.result import CalibrationStatus, Result
from edge_uq.sampling.methods import Method
from edge_uq.storage import atomic_file

log = logging.getLogger(__name__)

UNKNOWN_CLASSES = "unknown"


@dataclass(frozen=True)
class SetResults:
    images: list[GroupedImage]
    results: list[Result]
    outputs: DatasetOutputs | None = None
    """Where the samples were kept. They are then the most that the stopping rule would take, for every image."""

    @property
    def samples(self) -> dict[Method, Samples]:
        """For each method whose samples were kept, (N, T, classes)."""
        return self.outputs.samples if self.outputs else {}

    def scores(self, names: Sequence[str]) -> dict[str, Floats]:
        """Return each of these OOD scores that the results have, as (N,)."""
        present = [name for name in names if all(name in result.ood_scores for result in self.results)]
        return {name: np.array([result.ood_scores[name] for result in self.results]) for name in present}

    def distances(self) -> dict[str, Floats]:
        """Return each distance as (N,); none for a bundle without calibration."""
        return self.scores(list(DISTANCES))


@dataclass(frozen=True)
class Rival:
    """Another bundle's answers, on the images that it is compared on."""

    predictor: Predictor
    answers: SetResults


@dataclass(frozen=True)
class ScoredSets:
    """A model's raw answers on a labelled set and on sets that it should find unfamiliar."""

    predictor: Predictor
    settings: Settings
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
    """They name no file or folder, since the report shows them."""
    groupings: dict[str, Grouping]
    rival: Rival | None

    @property
    def method(self) -> Method:
        return self.settings.method

    def labelled(self) -> dict[GroupedImage, Result]:
        """Return the result of every labelled image that was scored, whether the model has its class or not."""
        sets = [self.known, *(answers for name, answers in self.outside.items() if name == UNKNOWN_CLASSES)]
        return {image: result for one in sets for image, result in zip(one.images, one.results, strict=True)}

    def fitted(self) -> MethodCalibration | None:
        """Return the calibration that decided these results, if any did."""
        calibration, first = self.predictor.decision_rule.calibration, self.known.results[0]
        if calibration is None or first.calibration is CalibrationStatus.NONE:
            return None
        return method_calibration(calibration, self.method, None if self.settings.rule else first.samples)[0]

    def summary(self, answers: SetResults, method: Method) -> Summary:
        """Return the mean probabilities and uncertainty measures of the chosen method, or of one that was kept."""
        if method is self.method:
            mean = np.array([list(result.raw_probabilities.values()) for result in answers.results])
            return Summary(mean, answers.scores(list(MEASURES)))
        return summarise(answers.samples[method], self.settings.rule if method.varies_views else None)

    def write_samples(self, path: Path) -> None:
        """Write an .npz of `classes`, `labels`, and the names, samples and scores of `known` and each `outside/SET`."""
        arrays: dict[str, Any] = {"classes": self.predictor.classes, "labels": self.labels}
        for prefix, answers in ({"known": self.known} | {f"outside/{n}": a for n, a in self.outside.items()}).items():
            arrays[f"{prefix}/names"] = [image.example.name for image in answers.images]
            arrays[f"{prefix}/groups"] = [image.group for image in answers.images]
            arrays |= {f"{prefix}/{method}": samples[:] for method, samples in answers.samples.items()}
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
    split: Sequence[str] = (UNSEEN,),
    ood: Sequence[Path] = (),
    by: Sequence[str] = (),
    needed_groups: Sequence[tuple[str, str]] = (),
    against: Predictor | None = None,
    keep_samples: bool = False,
    training_data: Path | None = None,
    with_similarity: bool = True,
    columns: Columns = USUAL_COLUMNS,
    track: ProgressCallback = silent,
) -> ScoredSets:
    """Return the model's results on the chosen splits of `data`. Classes that it lacks form the set `unknown`.

    By default the images are sampled just as `infer` samples them. With `T`, `keep_samples` or `training_data`, the
    samples of every method are kept, and the similarity to the training images is measured if they are at hand.
    Each of the `needed_groups`, a column of `by` and a group's name, must exist; that is checked first.
    """
    settings, pool = predictor.settings(T, method, seed), predictor.sampler.pool
    keep_samples = keep_samples or T is not None or training_data is not None
    if against:
        try:
            against.settings(T, method, seed)
        except UsageError as error:
            raise UsageError(f"--against {against.bundle.folder}: {error}") from error
    if unknown := sorted(set(split) - set(SPLITS)):
        raise UsageError(f"--split {format_names(unknown)}: choose from {', '.join(SPLITS)}")
    examples = read_labelled(data, columns.model_copy(update={"attributes": tuple(by)}))
    groupings = read_groups(examples, by)
    for column, group in needed_groups:
        check_group(groupings[column], column, group)
    folders = {name: read_unlabelled(folder) for name, folder in outside_names(ood).items()}
    elsewhere = training_data and read_unlabelled(training_data.parent if training_data.is_file() else training_data)

    images = group_images(examples, track, pool)
    history, unreadable = History.of(predictor.bundle, images), len(examples) - len(images)
    unknown_images = [image for image in images if not history.has_class[image]]
    unknown_classes = sorted({image.example.label for image in unknown_images})
    unknown_names = format_names(unknown_classes)
    if len(unknown_images) == len(images):
        raise DataError(
            f"{data}: its classes ({unknown_names}) are not the model's ({format_names(predictor.classes, 20)})"
        )
    notes = [f"{unreadable} images cannot be read, and are left out."] * bool(unreadable)
    if not (known := choose(history, split, notes)):
        raise DataError(f"{data}: no image is in the model's {format_names(split)} split")
    compared = choose_for_both(history, History.of(against.bundle, images), known, split, notes) if against else []
    outside = {name: group_images(listed, track, pool) for name, listed in folders.items()}
    for note in notes:
        log.warning("%s", note)
    if unknown_images:
        outside[UNKNOWN_CLASSES] = unknown_images
        log.warning(
            "%d images of classes that the model lacks (%s) count as unfamiliar.", len(unknown_images), unknown_names
        )

    def answer(listed: list[GroupedImage], description: str) -> SetResults:
        if keep_samples:
            return _sample_fully(predictor, listed, settings, track, description)
        return _predict(predictor, listed, T, method, seed, track, description)

    answers, similarity = answer(known, "Scoring"), None
    if answers.outputs and with_similarity:
        source = History.of(predictor.bundle, group_images(elsewhere, track, pool)) if elsewhere else history
        training = [image.example for image, part in source.splits.items() if part is Split.TRAIN]
        if len(training) >= 0.9 * len(history.seen.get(Split.TRAIN, ())) > 0:
            features = run_dataset(predictor.sampler, training, [], 1, track, "Reading training features").features
            similarity = nearest_similarity(answers.outputs.features, features)
        elif training_data:
            notes.append(f"--training-data holds only {len(training)} of the training images; no similarity is given.")
    return ScoredSets(
        predictor=predictor,
        settings=settings,
        data=data.resolve().name,
        split="+".join(split),
        known=answers,
        labels=class_numbers([image.example for image in known], predictor.classes),
        outside={name: answer(listed, f"Scoring {name}") for name, listed in outside.items()},
        similarity=similarity,
        overlap=history.overlap(known),
        unknown_classes=unknown_classes,
        unreadable=unreadable,
        notes=notes,
        groupings=groupings,
        rival=Rival(against, _predict(against, compared, T, method, seed, track, "Comparing")) if against else None,
    )


def _predict(
    predictor: Predictor,
    images: list[GroupedImage],
    T: int | None,
    method: Method | None,
    seed: int,
    track: ProgressCallback,
    description: str,
) -> SetResults:
    with closing(predictor.predict_many([image.example.path for image in images], T, method, seed)) as results:
        return SetResults(images, [result for _, result in zip(track(images, description), results, strict=True)])


def _sample_fully(
    predictor: Predictor, images: list[GroupedImage], settings: Settings, track: ProgressCallback, description: str
) -> SetResults:
    # The other methods that this one contains need no further backbone passes.
    chosen, examples = settings.method, [image.example for image in images]
    methods = [chosen, *(other for other in chosen.contains if other is not chosen.calibration_key)]
    outputs = run_dataset(
        predictor.sampler, examples, methods, settings.samples, track, description, seed=settings.seed
    )
    return SetResults(images, outputs.results(predictor.decision_rule, chosen, settings.rule), outputs)


def outside_names(folders: Sequence[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for folder in folders:
        name = folder.resolve().name
        while name in named or name == UNKNOWN_CLASSES:
            name += "_"
        named[name] = folder
    return named
