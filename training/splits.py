"""The 64/6/10/20 split: stratified by class, and never through a lesion or between copies of a picture."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from edge_uq.errors import DataError
from edge_uq.parts import Part
from edge_uq.progress import some
from edge_uq.survey import Surveyed

log = logging.getLogger(__name__)

Split = dict[Part, list[Surveyed]]
Group = list[Surveyed]

SHARES = {Part.TEST: 0.20, Part.CALIBRATION: 0.10, Part.STOPPING: 0.06, Part.TRAIN: 0.64}
# Fewer than 19 images cannot give a 95% conformal quantile.
_LARGE_CLASS, _LEAST_CALIBRATION = 100, 19


def split(images: Sequence[Surveyed], seed: int = 0) -> Split:
    """Divide the images. A given `test/` stays the test part; a given `val/` becomes stopping and calibration.

    A class's split depends on the seed and its own images alone, so leaving out one class moves no other.
    """
    groups = _groups(images)
    given = {group[0].example.given_part for group in groups}
    by_class: dict[str, list[Group]] = defaultdict(list)
    for group in sorted(
        groups, key=lambda group: hashlib.sha256(f"{seed}/{group[0].group}".encode(errors="replace")).digest()
    ):
        by_class[Counter(image.example.label for image in group).most_common(1)[0][0]].append(group)

    parts: Split = {part: [] for part in Part}
    too_small = []
    for label in sorted({image.example.label for image in images}):
        pools: dict[str, list[Group]] = {"test": [], "val": [], "rest": []}
        for group in by_class[label]:
            pools.get(group[0].example.given_part, pools["rest"]).append(group)
        held_out = [Part.CALIBRATION, Part.STOPPING]
        own_test = [] if "test" in given else [Part.TEST]
        plans = [(pools["test"], [Part.TEST]), (pools["val"], held_out)]
        rest = [*own_test, *([] if pools["val"] else held_out), Part.TRAIN]
        if len(pools["rest"]) < len(rest):
            too_small.append(f"{label} ({len(pools['rest'])} of {len(rest)})")
            continue
        large = sum(map(len, by_class[label])) >= _LARGE_CLASS
        for pool, wanted in [*plans, (pools["rest"], rest)]:
            _deal(pool, wanted, _LEAST_CALIBRATION if large else 1, label, parts)
    if too_small:
        raise DataError(f"too few separate lesions to split: {some(too_small, 20)}; add images, or use --exclude-class")
    if not parts[Part.STOPPING]:
        raise DataError("val/ has too few images to divide into stopping and calibration; give each class at least 2")
    return {part: sorted(members, key=lambda image: image.example.name) for part, members in parts.items()}


def _groups(images: Sequence[Surveyed]) -> list[Group]:
    """The images by lesion. Where a given split divides one, only its most held-out side is kept."""
    by_name: dict[str, Group] = defaultdict(list)
    for image in images:
        by_name[image.group].append(image)
    groups, leaks = [], []
    rank = defaultdict(int, test=2, val=1)
    for group in by_name.values():
        highest = max(rank[image.example.given_part] for image in group)
        groups.append([image for image in group if rank[image.example.given_part] == highest])
        leaks += [
            f"{image.example.name} (as {groups[-1][0].example.name})"
            for image in group
            if rank[image.example.given_part] < highest
        ]
    if leaks:
        log.warning(
            "%d images duplicate a picture or lesion across the given split; left out: %s", len(leaks), some(leaks)
        )
    return groups


def _deal(pool: list[Group], wanted: list[Part], least_calibration: int, label: str, parts: Split) -> None:
    """Fill each wanted part to its share, leaving a group for every later one. The last takes the rest."""
    total = sum(map(len, pool)) / sum(SHARES[part] for part in wanted)
    left = pool[::-1]
    for position, part in enumerate(wanted):
        later = len(wanted) - position - 1
        need = max(round(SHARES[part] * total), least_calibration if part is Part.CALIBRATION else 1)
        while len(left) > later and (need > 0 or not later):
            group = left.pop()
            parts[part] += group
            need -= sum(image.example.label == label for image in group)
