"""Running a model over the images that it is evaluated on."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edge_uq.arrays import Floats, Integers
from edge_uq.calibration.evaluation.clinical import Answers
from edge_uq.calibration.evaluation.groups import Grouping, read_groups
from edge_uq.calibration.evaluation.selection import SPLITS, UNSEEN, History, Scope, choose, choose_for_both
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
class Options:
    """What `edge-uq evaluate` was asked to score."""

    T: int | None = None
    method: Method | None = None
    seed: int = 0
    split: Sequence[str] = (UNSEEN,)
    ood: Sequence[Path] = ()
    by: Sequence[str] = ()
    needed_groups: Sequence[tuple[str, str]] = ()
    """Each is a column of `by` and a group's name. That they exist is checked before any image is read."""
    against: Predictor | None = None
    keep_samples: bool = False
    """`T` and `training_data` keep every method's samples too. Otherwise images are sampled just as `infer` does."""
    training_data: Path | None = None
    columns: Columns = USUAL_COLUMNS


@dataclass(frozen=True)
class SetResults:
    predictor: Predictor
    images: list[GroupedImage]
    results: list[Result]
    outputs: DatasetOutputs | None = None
    """Where the samples were kept. They are then the most that the stopping rule would take, for every image."""

    @cached_property
    def answers(self) -> Answers:
        return Answers.of(self.predictor, self.images, self.results)

    @property
    def samples(self) -> dict[Method, Samples]:
        """For each method whose samples were kept, (N, T, classes)."""
        return self.outputs.samples if self.outputs else {}

    def scores(self, names: Iterable[str]) -> dict[str, Floats]:
        """Return each of these OOD scores that the results have, as (N,)."""
        present = [name for name in names if all(name in result.ood_scores for result in self.results)]
        return {name: np.array([result.ood_scores[name] for result in self.results]) for name in present}


@dataclass(frozen=True)
class ScoredSets:
    """A model's raw answers on a labelled set and on sets that it should find unfamiliar."""

    predictor: Predictor
    settings: Settings
    scope: Scope
    known: SetResults
    labels: Integers
    outside: dict[str, SetResults]
    similarity: Floats | None
    groupings: dict[str, Grouping]
    rival: SetResults | None
    """Another bundle's, on the images that it is compared on."""

    def labelled(self) -> dict[GroupedImage, Result]:
        """Return the result of every labelled image that was scored, whether the model has its class or not."""
        sets = filter(None, (self.known, self.outside.get(UNKNOWN_CLASSES)))
        return {image: result for one in sets for image, result in zip(one.images, one.results, strict=True)}

    def fitted(self) -> MethodCalibration | None:
        """Return the calibration that decided these results, if any did."""
        calibration, first = self.predictor.decision_rule.calibration, self.known.results[0]
        if calibration is None or first.calibration is CalibrationStatus.NONE:
            return None
        return method_calibration(calibration, self.settings.method, None if self.settings.rule else first.samples)[0]

    def summary(self, scored: SetResults, method: Method) -> Summary:
        """Return the mean probabilities and uncertainty measures of the chosen method, or of one that was kept."""
        if method is self.settings.method:
            mean = np.array([list(result.raw_probabilities.values()) for result in scored.results])
            return Summary(mean, scored.scores(MEASURES))
        return summarise(scored.samples[method], self.settings.rule if method.varies_views else None)

    def write_samples(self, path: Path) -> None:
        """Write an .npz of `classes`, `labels`, and the names, samples and scores of `known` and each `outside/SET`."""
        arrays: dict[str, Any] = {"classes": self.predictor.classes, "labels": self.labels}
        sets = {"known": self.known} | {f"outside/{name}": scored for name, scored in self.outside.items()}
        for prefix, scored in sets.items():
            arrays[f"{prefix}/names"] = [image.example.name for image in scored.images]
            arrays[f"{prefix}/groups"] = scored.answers.lesion
            arrays |= {f"{prefix}/{method}": samples[:] for method, samples in scored.samples.items()}
            arrays |= {f"{prefix}/{name}": scores for name, scores in scored.scores(DISTANCES).items()}
        with atomic_file(path) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)


def score(predictor: Predictor, data: Path, options: Options, track: ProgressCallback = silent) -> ScoredSets:
    """Return the model's results on the chosen splits of `data`. Classes that it lacks form the set `unknown`.

    Where the samples are kept, the similarity to the training images is measured too, if those are at hand.
    """
    settings, pool = predictor.settings(options.T, options.method, options.seed), predictor.sampler.pool
    split, against, training_data = options.split, options.against, options.training_data
    if against:
        try:
            against.settings(options.T, options.method, options.seed)
        except UsageError as error:
            raise UsageError(f"--against {against.bundle.folder}: {error}") from error
    if unknown := sorted(set(split) - set(SPLITS)):
        raise UsageError(f"--split {format_names(unknown)}: choose from {', '.join(SPLITS)}")
    examples = read_labelled(data, options.columns.model_copy(update={"attributes": tuple(options.by)}))
    groupings = read_groups(examples, options.by, options.needed_groups)
    folders = {name: read_unlabelled(folder) for name, folder in outside_names(options.ood).items()}
    elsewhere = []
    if training_data:
        elsewhere = read_unlabelled(training_data.parent if training_data.is_file() else training_data)

    images = group_images(examples, track, pool)
    history, unreadable = History(predictor.bundle, images), len(examples) - len(images)
    unknown_images = [image for image in images if not history.has_class[image]]
    unknown_classes = tuple(sorted({image.example.label for image in unknown_images}))
    lacked = format_names(unknown_classes)
    if len(unknown_images) == len(images):
        raise DataError(f"{data}: its classes ({lacked}) are not the model's ({format_names(predictor.classes, 20)})")
    notes = [f"{unreadable} images cannot be read, and are left out."] if unreadable else []
    if not (chosen := choose(history, split, notes)):
        raise DataError(f"{data}: no image is in the model's {format_names(split)} split")
    compared = choose_for_both(history, History(against.bundle, images), chosen, split, notes) if against else []
    outside = {name: group_images(listed, track, pool) for name, listed in folders.items()}
    for note in notes:
        log.warning("%s", note)
    if unknown_images:
        outside[UNKNOWN_CLASSES] = unknown_images
        log.warning("%d images of classes that the model lacks (%s) count as unfamiliar.", len(unknown_images), lacked)

    run = _sample_fully if options.keep_samples or options.T is not None or training_data else _predict
    known, similarity = run(predictor, chosen, options, track, "Scoring"), None
    if known.outputs:
        source = History(predictor.bundle, group_images(elsewhere, track, pool)) if elsewhere else history
        training = [image.example for image, part in source.splits.items() if part is Split.TRAIN]
        if len(training) >= 0.9 * len(history.seen.get(Split.TRAIN, ())) > 0:
            features = run_dataset(predictor.sampler, training, [], 1, track, "Reading training features").features
            similarity = nearest_similarity(known.outputs.features, features)
        elif training_data:
            notes.append(f"--training-data holds only {len(training)} of the training images; no similarity is given.")
    scope = Scope(
        data=data.resolve().name,
        split="+".join(split),
        overlap=history.overlap(chosen),
        unknown_classes=unknown_classes,
        unreadable=unreadable,
        notes=tuple(notes),
    )
    labels = class_numbers([image.example for image in chosen], predictor.classes)
    unfamiliar = {name: run(predictor, listed, options, track, f"Scoring {name}") for name, listed in outside.items()}
    rival = _predict(against, compared, options, track, "Comparing") if against else None
    return ScoredSets(predictor, settings, scope, known, labels, unfamiliar, similarity, groupings, rival)


def _predict(
    predictor: Predictor, images: list[GroupedImage], options: Options, track: ProgressCallback, description: str
) -> SetResults:
    paths = [image.example.path for image in images]
    with closing(predictor.predict_many(paths, options.T, options.method, options.seed)) as results:
        return SetResults(predictor, images, [one for _, one in zip(track(paths, description), results, strict=True)])


def _sample_fully(
    predictor: Predictor, images: list[GroupedImage], options: Options, track: ProgressCallback, description: str
) -> SetResults:
    settings = predictor.settings(options.T, options.method, options.seed)
    chosen, examples = settings.method, [image.example for image in images]
    # The other methods that this one contains need no further backbone passes.
    methods = [chosen, *chosen.contains[1:]]
    outputs = run_dataset(predictor.sampler, examples, methods, settings.samples, track, description, seed=options.seed)
    return SetResults(predictor, images, outputs.results(predictor.decision_rule, chosen, settings.rule), outputs)


def outside_names(folders: Sequence[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for folder in folders:
        name = folder.resolve().name
        while name in named or name == UNKNOWN_CLASSES:
            name += "_"
        named[name] = folder
    return named
