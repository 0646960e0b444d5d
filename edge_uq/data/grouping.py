"""A first look at a set's images: which can be read, and which show the same lesion."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from edge_uq.data.datasets import Example
from edge_uq.data.fingerprints import FingerprintIndex, fingerprint
from edge_uq.errors import DataError, ImageError
from edge_uq.progress import ProgressCallback, format_names, silent

log = logging.getLogger(__name__)

# Among HAM10000 images, resaved copies lay within 23 bits of each other and different lesions at least 38 apart.
# Copies chain into groups, so their limit is a tight one.
_COPY_BITS = 24


@dataclass(frozen=True)
class GroupedImage:
    example: Example
    fingerprint: bytes
    group: str
    """Shared by the images of one lesion and by copies of one picture: the first name among them."""


def group_images(examples: Sequence[Example], track: ProgressCallback = silent) -> list[GroupedImage]:
    """Fingerprint and group the images, leaving out and naming those that cannot be read."""
    readable, prints = [], []
    for example in track(examples, "Reading images"):
        try:
            prints.append(fingerprint(example.path))
            readable.append(example)
        except ImageError as error:
            log.warning("left out: %s", error)
    if not readable:
        raise DataError(f"none of the {len(examples)} images can be read")

    leader = list(range(len(readable)))

    def find(member: int) -> int:
        while leader[member] != member:
            leader[member] = leader[leader[member]]
            member = leader[member]
        return member

    index = FingerprintIndex(prints)
    first_of_lesion: dict[str, int] = {}
    conflicts = []
    for position, example in enumerate(readable):
        copies = [other for other in index.matches(prints[position], _COPY_BITS) if other < position]
        conflicts += [f"{readable[i].name} = {example.name}" for i in copies[:1] if readable[i].label != example.label]
        same_lesion = [first_of_lesion.setdefault(example.lesion, position)] if example.lesion else []
        for other in copies + same_lesion:
            low, high = sorted((find(position), find(other)))
            leader[high] = low
    if conflicts:
        log.warning("%d pictures appear under two labels: %s", len(conflicts), format_names(conflicts))
    return [GroupedImage(example, prints[i], readable[find(i)].name) for i, example in enumerate(readable)]
