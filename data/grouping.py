"""A first look at a set's images: which can be read, and which show the same lesion."""

import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain

from edge_uq.data.datasets import Example
from edge_uq.data.fingerprints import FingerprintIndex, fingerprint
from edge_uq.errors import DataError, ImageError
from edge_uq.progress import ProgressCallback, format_names, silent

log = logging.getLogger(__name__)

# Among HAM10000 images, resaved copies lay within 23 bits of each other and different lesions at least 38 apart.
# Copies chain into groups, so their limit is a tight one.
_COPY_BITS = 24
_CHUNK = 8


@dataclass(frozen=True)
class GroupedImage:
    example: Example
    fingerprint: bytes
    group: str
    """Shared by the images of one lesion and by copies of one picture: the first name among them."""


def group_images(
    examples: Sequence[Example], track: ProgressCallback = silent, pool: Executor | None = None
) -> list[GroupedImage]:
    """Fingerprint and group the images, leaving out and naming those that cannot be read. A `pool` shares the work."""
    from scipy.cluster.hierarchy import DisjointSet

    readable, prints = [], []
    chunks = [examples[start : start + _CHUNK] for start in range(0, len(examples), _CHUNK)]
    finished = chain.from_iterable(pool.map(_fingerprints, chunks) if pool else map(_fingerprints, chunks))
    for example, found in zip(track(examples, "Reading images"), finished, strict=True):
        if isinstance(found, bytes):
            prints.append(found)
            readable.append(example)
        else:
            log.warning("left out: %s", found)
    if not readable:
        raise DataError(f"none of the {len(examples)} images can be read")

    index, groups = FingerprintIndex(prints), DisjointSet(range(len(readable)))
    first_of_lesion: dict[str, int] = {}
    conflicts = []
    for position, example in enumerate(readable):
        copies = [other for other in index.matches(prints[position], _COPY_BITS) if other < position]
        conflicts += [f"{readable[i].name} = {example.name}" for i in copies[:1] if readable[i].label != example.label]
        same_lesion = [first_of_lesion.setdefault(example.lesion, position)] if example.lesion else []
        for other in copies + same_lesion:
            groups.merge(position, other)
    if conflicts:
        log.warning("%d pictures appear under two labels: %s", len(conflicts), format_names(conflicts))
    names: dict[int, str] = {}
    return [GroupedImage(one, prints[i], names.setdefault(groups[i], one.name)) for i, one in enumerate(readable)]


def _fingerprints(examples: Sequence[Example]) -> list[bytes | str]:
    """Return each image's fingerprint, or the reason why it cannot be read."""
    found: list[bytes | str] = []
    for example in examples:
        try:
            found.append(fingerprint(example.path))
        except ImageError as error:
            found.append(str(error))
    return found
