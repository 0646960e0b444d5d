"""A first look at a set's images: which can be read, which belong together, and which a model has met."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from edge_uq.datasets import Example
from edge_uq.errors import DataError, ImageError
from edge_uq.fingerprints import FingerprintIndex, fingerprint
from edge_uq.images import working_square
from edge_uq.parts import Part, Seen
from edge_uq.progress import Track, silent, some

log = logging.getLogger(__name__)

_FINGERPRINT_SIZE = 128
# Among HAM10000 images, resaved copies lay within 23 bits of each other and different lesions at least 38 apart.
# Copies chain into groups, so their limit is the tight one; missing an image that a model has met is the worse slip.
_COPY_BITS, _SEEN_BITS = 24, 36


@dataclass(frozen=True)
class Surveyed:
    example: Example
    fingerprint: bytes
    group: str
    """Shared by the images of one lesion and by copies of one picture: the first name among them."""


def survey(examples: Sequence[Example], track: Track = silent) -> list[Surveyed]:
    """Fingerprint and group the images, leaving out and naming those that cannot be read."""
    readable, prints = [], []
    for example in track(examples, "Reading images"):
        try:
            prints.append(fingerprint(working_square(example.path, _FINGERPRINT_SIZE)))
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
        log.warning("%d pictures appear under two labels: %s", len(conflicts), some(conflicts))
    return [Surveyed(example, prints[i], readable[find(i)].name) for i, example in enumerate(readable)]


def parts_seen(images: Sequence[Surveyed], seen: Seen) -> list[Part | None]:
    """The part in which a model met each image, or another image of its lesion; the earliest, if several."""
    parts = [part for part in Part for _ in seen.get(part, ())]
    index = FingerprintIndex([bytes.fromhex(known) for part in Part for known in seen.get(part, ())])
    earliest: dict[str, int] = {}
    for image in images:
        for nearest in index.matches(image.fingerprint, _SEEN_BITS)[:1]:
            earliest[image.group] = min(nearest, earliest.get(image.group, nearest))
    return [parts[earliest[image.group]] if image.group in earliest else None for image in images]
