"""Which images may train, calibrate or test a model. No lesion, and no copy of a picture, serves in two roles."""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edge_uq.data.fingerprints import FingerprintIndex
from edge_uq.data.grouping import GroupedImage
from edge_uq.errors import DataError
from edge_uq.names import Split, SplitFingerprints
from edge_uq.progress import format_names

log = logging.getLogger(__name__)

_Lesion = list[GroupedImage]

# Fewer than 19 images cannot give a 95% conformal quantile.
_LARGE_CLASS, _MIN_CALIBRATION = 100, 19
# Wider than for copies within a set: missing an image that a model has met is the worse slip.
_SEEN_BITS = 36


@dataclass(frozen=True)
class Selection:
    images: list[GroupedImage]
    left_out: Counter[str]
    """How many other images there were, by what they are."""

    def describe_left_out(self) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in self.left_out.items())


def select(images: Sequence[GroupedImage], purpose: Split, known: SplitFingerprints) -> Selection:
    """Return the images that may serve `purpose` for a model whose own images are `known`.

    The split in which the model met a lesion decides. For any other lesion its folder does: `train/` only trains,
    `test/` only tests, and the rest may calibrate or, where there is no `test/`, test.
    """
    recorded = known_splits(images, known)
    folders: dict[str, set[str]] = defaultdict(set)
    for image in images:
        folders[image.group].add(image.example.given_split)
    has_test_folder = any("test" in given for given in folders.values())
    # Test images that are handed over on their own are meant to calibrate, and become calibration images.
    is_own_data = Split.TRAIN in recorded or Split.STOPPING in recorded

    def obstacle(image: GroupedImage, split: Split | None) -> str | None:
        if split is Split.TEST and purpose is Split.CALIBRATION and not is_own_data:
            split = None
        if split is not None:
            return None if split is purpose else f"of the model's {split} split"
        for folder in (Split.TRAIN, Split.TEST):
            if folder in folders[image.group]:
                return None if folder is purpose else f"under {folder}/ (or of a lesion there)"
        if purpose is Split.CALIBRATION or (purpose is Split.TEST and not has_test_folder):
            return None
        return f"outside {purpose}/"

    obstacles = list(map(obstacle, images, recorded))
    usable = [image for image, found in zip(images, obstacles, strict=True) if not found]
    return Selection(usable, Counter(filter(None, obstacles)))


def known_splits(images: Sequence[GroupedImage], known: SplitFingerprints) -> list[Split | None]:
    """Return the split in which a model met each image, or another image of its lesion; the earliest, if several.

    An image belongs with the nearest fingerprint, but to the test split only if it matches no other split's. A test
    image that has since calibrated at another size is on record twice, and is nearer to its own old fingerprint.
    """
    splits = [split for split in Split for _ in known.get(split, ())]
    index = FingerprintIndex([bytes.fromhex(text) for split in Split for text in known.get(split, ())])
    earliest: dict[str, int] = {}
    for image in images:
        if matches := index.matches(image.fingerprint, _SEEN_BITS):
            nearest = min(matches, key=lambda match: splits[match] is Split.TEST)
            earliest[image.group] = min(nearest, earliest.get(image.group, nearest))
    return [splits[earliest[image.group]] if image.group in earliest else None for image in images]


def make_split(
    images: Sequence[GroupedImage], shares: Mapping[Split, float], seed: int = 0
) -> dict[Split, list[GroupedImage]]:
    """Divide a set for a new model, by lesion, within each class of each collection.

    A given `test/` stays the test split, and a given `val/` becomes stopping and calibration. A class's split depends
    on the seed and its own images alone, so leaving out one class moves no other.
    """
    lesions = _lesions(images)
    has_test_folder = any(lesion[0].example.given_split == "test" for lesion in lesions)
    by_class: dict[str, list[_Lesion]] = defaultdict(list)
    lesions.sort(key=lambda lesion: hashlib.sha256(f"{seed}/{lesion[0].group}".encode(errors="replace")).digest())
    for lesion in lesions:
        by_class[Counter(image.example.label for image in lesion).most_common(1)[0][0]].append(lesion)

    splits: dict[Split, list[GroupedImage]] = {split: [] for split in Split}
    too_small = []
    for label in sorted({image.example.label for image in images}):
        pools: dict[str, list[_Lesion]] = {"test": [], "val": [], "rest": []}
        for lesion in by_class[label]:
            pools.get(lesion[0].example.given_split, pools["rest"]).append(lesion)
        held_out = [Split.CALIBRATION, Split.STOPPING]
        rest = [*([] if has_test_folder else [Split.TEST]), *([] if pools["val"] else held_out), Split.TRAIN]
        if len(pools["rest"]) < len(rest):
            too_small.append(f"{label} ({len(pools['rest'])} of {len(rest)})")
            continue
        min_calibration = _MIN_CALIBRATION if sum(map(len, by_class[label])) >= _LARGE_CLASS else 1
        for pool, wanted in [(pools["test"], [Split.TEST]), (pools["val"], held_out), (pools["rest"], rest)]:
            for stratum in _by_collection(pool, len(wanted)):
                floor = math.ceil(min_calibration * len(stratum) / len(pool))
                _deal(stratum, {split: shares[split] for split in wanted}, floor, label, splits)
    if too_small:
        raise DataError(
            f"too few separate lesions to split: {format_names(too_small, 20)}; add images, or use --exclude-class"
        )
    if not splits[Split.STOPPING]:
        raise DataError("val/ has too few images to divide into stopping and calibration; give each class at least 2")
    return {split: sorted(members, key=lambda image: image.example.name) for split, members in splits.items()}


def _lesions(images: Sequence[GroupedImage]) -> list[_Lesion]:
    """Return the images by lesion. Where a given split divides one, only its most held-out side is kept."""
    by_name: dict[str, _Lesion] = defaultdict(list)
    for image in images:
        by_name[image.group].append(image)
    lesions, leaks = [], []
    rank = defaultdict(int, test=2, val=1)
    for lesion in by_name.values():
        highest = max(rank[image.example.given_split] for image in lesion)
        kept = [image for image in lesion if rank[image.example.given_split] == highest]
        dropped = [image for image in lesion if rank[image.example.given_split] < highest]
        lesions.append(kept)
        leaks += [f"{image.example.name} (as {kept[0].example.name})" for image in dropped]
    if leaks:
        names = format_names(leaks)
        log.warning("%d images duplicate a picture or lesion across the given split; left out: %s", len(leaks), names)
    return lesions


def _by_collection(pool: list[_Lesion], min_lesions: int) -> list[list[_Lesion]]:
    """Return each collection's lesions. A collection with too few to divide joins the largest."""
    collections: dict[str, list[_Lesion]] = defaultdict(list)
    for lesion in pool:
        collections[lesion[0].example.collection].append(lesion)
    strata: list[list[_Lesion]] = []
    for lesions in sorted(collections.values(), key=len, reverse=True):
        if strata and len(lesions) < min_lesions:
            strata[0] += lesions
        else:
            strata.append(lesions)
    return strata


def _deal(
    pool: list[_Lesion],
    shares: dict[Split, float],
    min_calibration: int,
    label: str,
    splits: dict[Split, list[GroupedImage]],
) -> None:
    """Fill each split to its share, leaving a lesion for every later one. The last takes the rest."""
    total = sum(map(len, pool)) / sum(shares.values())
    left = pool[::-1]
    for position, (split, share) in enumerate(shares.items()):
        later = len(shares) - position - 1
        need = max(round(share * total), min_calibration if split is Split.CALIBRATION else 1)
        while len(left) > later and (need > 0 or not later):
            lesion = left.pop()
            splits[split] += lesion
            need -= sum(image.example.label == label for image in lesion)
