"""Fitting the learnt check of the picture: usable images against spoilt copies of them, and a maker's own rejects."""

import logging
import operator
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from edge_uq.arrays import Floats, Integers, Pixels
from edge_uq.calibration import conformal
from edge_uq.calibration.fitting.by_collection import loosest
from edge_uq.class_titles import usual_title
from edge_uq.data.datasets import Example
from edge_uq.decision.picture_check import PictureCheck
from edge_uq.imaging import artefacts
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.imaging.loading import load_input_image
from edge_uq.imaging.spoiling import SPOILT, is_changed
from edge_uq.progress import ProgressCallback
from edge_uq.result import Reason
from edge_uq.runtime.sampler import Sampler

log = logging.getLogger(__name__)

_REASONS = [Reason(reason) for reason in SPOILT.values()]
_ONLY_FOR_SKIN = (Reason.SMALL_LESION, Reason.NO_LESION)
_SKIN_DIAGNOSIS = re.compile("melanom|na?ev(us|i)|kerato[st]|basal cell|dermatofib", re.IGNORECASE)

FALSE_ALARMS, _REJECT_FALSE_ALARMS = 0.04, 0.003
_MAX_IMAGES, _SPOILT_COPIES, _USABLE_COPIES, _REJECT_COPIES = 2000, 4, 2, 6
_INVERSE_PENALTY = 0.03
_FOLDS = 3
_USABLE = -1
# A site that the maker's check takes for spoilt this often has another kind of camera, and not a few bad pictures.
_ANOTHER_CAMERA = 0.15


class HeldOut(NamedTuple):
    """The N images that set the thresholds."""

    statistics: Floats
    collections: Integers
    lesions: Integers | None
    """Given where the check learns from these images too. Each is then scored by a check that never met its lesion."""

    def threshold(self, scores: Floats, false_alarms: float) -> float:
        return float(loosest(partial(conformal.robust_threshold, false_alarms=false_alarms), scores, self.collections))


@dataclass(frozen=True)
class Copies:
    """The statistics of M altered copies of some images."""

    statistics: Floats
    """(M, K)"""
    kinds: Integers
    """(M,): a place in SPOILT, or _USABLE."""
    images: Integers
    """(M,): which image each is a copy of."""


def picture_check(
    sampler: Sampler,
    sources: Sequence[Example],
    held_out: HeldOut,
    rejects: Sequence[Sequence[Example]],
    earlier: PictureCheck | None,
    skin: bool,
    track: ProgressCallback,
) -> tuple[PictureCheck, dict[str, Floats]]:
    """Return the check, and its scores for the held-out images. What suits them of an `earlier` check is kept."""
    kept = _rows_that_suit(earlier, held_out.statistics) if earlier else None
    parts = [(kept, kept.scores(held_out.statistics))] if kept and kept.reasons else []
    usable = held_out.statistics
    if not (kept and set(kept.reasons) - {Reason.UNSUITABLE}):
        check, scores, usable = _fit_to_spoilt_copies(sampler, sources, held_out, skin, track)
        parts.append((check, scores))
    for listed in rejects:
        row = _fit_to_rejects(sampler, listed, usable, held_out, track)
        parts.append((row, row.scores(held_out.statistics)))
    joined: dict[str, Floats] = {}
    for _, scores in parts:
        for name, values in scores.items():
            joined[name] = np.maximum(values, joined.get(name, -np.inf))
    return reduce(operator.add, (check for check, _ in parts)), joined


def _fit_to_spoilt_copies(
    sampler: Sampler, sources: Sequence[Example], held_out: HeldOut, skin: bool, track: ProgressCallback
) -> tuple[PictureCheck, dict[str, Floats], Floats]:
    """Return a check, its scores for the held-out images, and the statistics of the usable copies of `sources`."""
    held_statistics, _, held_lesions = held_out
    kinds = [number for number, reason in enumerate(_REASONS) if skin or reason not in _ONLY_FOR_SKIN]
    chosen = np.sort(np.random.default_rng(0).permutation(len(sources))[:_MAX_IMAGES])
    copies = _draw_copies(sampler, sources, chosen, kinds, _USABLE_COPIES, skin, track, "Spoiling copies")
    check = _layer(copies.statistics, copies.kinds, _REASONS)
    scores = check.scores(held_statistics)
    if held_lesions is not None:
        for fold in range(_FOLDS):
            learning, judged = held_lesions[copies.images] % _FOLDS != fold, held_lesions % _FOLDS == fold
            fold_check = _layer(copies.statistics[learning], copies.kinds[learning], _REASONS)
            found = fold_check.scores(held_statistics[judged])
            for name, values in scores.items():
                values[judged] = found.get(name, -np.inf)
    threshold = held_out.threshold(np.max(list(scores.values()), axis=0), FALSE_ALARMS)
    shifted = {name: values - threshold for name, values in scores.items()}
    return replace(check, biases=check.biases - threshold), shifted, copies.statistics[copies.kinds == _USABLE]


def _fit_to_rejects(
    sampler: Sampler, rejects: Sequence[Example], usable: Floats, held_out: HeldOut, track: ProgressCallback
) -> PictureCheck:
    """Return one row, which tells these pictures from `usable` ones and flags hardly any held-out image."""
    everyone = np.arange(len(rejects))
    copies = _draw_copies(sampler, rejects, everyone, [], _REJECT_COPIES, False, track, "Reading rejects")
    kinds = np.repeat([_USABLE, 0], [len(usable), len(copies.kinds)])
    row = _layer(np.concatenate([usable, copies.statistics]), kinds, [Reason.UNSUITABLE])
    (scores,) = row.scores(held_out.statistics).values()
    return replace(row, biases=row.biases - held_out.threshold(scores, _REJECT_FALSE_ALARMS))


def _rows_that_suit(earlier: PictureCheck, statistics: Floats) -> PictureCheck:
    """Return what of a maker's check still serves for a site's (N, K) images. Its rows for rejects go one by one."""
    flagged = statistics @ earlier.weights.T + earlier.biases > 0
    is_reject = earlier.is_reject
    shares = np.where(is_reject, flagged.mean(axis=0), flagged[:, ~is_reject].any(axis=1).mean())
    for kind, share in {True: shares[is_reject].max(initial=0), False: shares[~is_reject].max(initial=0)}.items():
        if share > _ANOTHER_CAMERA:
            outcome = "pictures that its maker rejects; they now pass" if kind else "spoilt; it is fitted to them anew"
            log.warning("the check of the picture takes %.0f%% of these images for %s", 100 * share, outcome)
    return earlier.rows(shares <= _ANOTHER_CAMERA)


def shows_skin_lesions(classes: Sequence[str], examples: Sequence[Example], spec: InputSpec) -> bool:
    """Return whether a class is a diagnosis of the skin, or most images have skin's colour around a darker middle."""
    if any(_SKIN_DIAGNOSIS.search(usual_title(name)) for name in classes):
        return True
    votes = []
    for example in examples[:: len(examples) // 60 + 1]:
        cells = cv2.resize(load_input_image(example.path, spec).pixels, (7, 7), interpolation=cv2.INTER_AREA)
        red, green, blue = np.median(cells[[1, 1, 5, 5], [1, 5, 1, 5]], axis=0)
        votes.append(red > 1.04 * min(green, blue) and red > 0.95 * blue and cells[2:5, 2:5, 1].mean() < green)
    return bool(np.mean(votes) > 0.6)


def _layer(statistics: Floats, kinds: Integers, reasons: Sequence[Reason]) -> PictureCheck:
    """Fit a logistic regression on the standardised statistics, and return each kind's log odds against usable."""
    mean, deviation = statistics.mean(axis=0), statistics.std(axis=0) + 1e-3
    model = LogisticRegression(C=_INVERSE_PENALTY, max_iter=150, tol=1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # The threshold is fitted to the layer as it comes out.
        model.fit((statistics - mean) / deviation, kinds)
    weights, biases = model.coef_, model.intercept_
    if len(model.classes_) > 2:
        weights, biases = weights[1:] - weights[0], biases[1:] - biases[0]
    weights = weights / deviation
    taught = tuple(reasons[kind] for kind in model.classes_[1:])
    return PictureCheck(weights.astype(np.float32), (biases - weights @ mean).astype(np.float32), taught)


def _draw_copies(
    sampler: Sampler,
    examples: Sequence[Example],
    chosen: Integers,
    kinds: Sequence[int],
    usable_copies: int,
    skin: bool,
    track: ProgressCallback,
    description: str,
) -> Copies:
    """Run the network on usable copies of the chosen images, and on copies that are spoilt in each kind in turn."""
    spec, ways = sampler.manifest.input, list(SPOILT)
    # Pictures are spoilt before they are shrunk to the input, which averages noise and compression away.
    height, width = sampler.manifest.views.shape(spec.height, spec.width)
    larger = spec.model_copy(update={"height": 2 * height, "width": 2 * width, "two_steps": None})
    harmless = artefacts.forgiven(sampler.manifest.artefacts, skin)

    def shrunk(image: Pixels) -> Pixels:
        return np.asarray(Image.fromarray(image).resize(spec.shape[1::-1], Image.Resampling[spec.interpolation.name]))

    def copies_of(place: int) -> Copies:
        rng, image = np.random.default_rng([1, place]), int(chosen[place])
        source = load_input_image(examples[image].path, larger, identify=False).pixels
        drawn = [(_USABLE, load_input_image(examples[image].path, spec, identify=False).pixels)]
        for _ in range(usable_copies - 1):
            turned = np.ascontiguousarray(source[:: rng.choice([1, -1]), :: rng.choice([1, -1])])
            altered = artefacts.with_artefacts(artefacts.other_processing(turned, rng), harmless, rng)
            drawn.append((_USABLE, artefacts.resaved(shrunk(altered), rng)))
        for turn in range(_SPOILT_COPIES if kinds else 0):
            kind = kinds[(place * _SPOILT_COPIES + turn) % len(kinds)]
            base = artefacts.with_artefacts(source, harmless, rng) if rng.random() < 0.25 else source
            spoilt = ways[kind](base, rng)
            if is_changed(base, spoilt):
                drawn.append((kind, shrunk(spoilt)))
        outputs = sampler.draw_many(np.stack([pixels for _, pixels in drawn]), [], range(1), 0)
        statistics = np.stack([one.statistics for one in outputs])
        return Copies(statistics, np.array([kind for kind, _ in drawn]), np.full(len(drawn), image))

    places = range(len(chosen))
    parts = [part for _, part in zip(track(places, description), sampler.pool.map(copies_of, places), strict=True)]
    statistics, found, images = (np.concatenate(each) for each in zip(*(vars(p).values() for p in parts), strict=True))
    finite = np.isfinite(statistics).all(axis=1)
    return Copies(statistics[finite], found[finite], images[finite])
