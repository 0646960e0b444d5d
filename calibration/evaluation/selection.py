"""Choosing the images to evaluate a bundle on, and those to compare two bundles on."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from edge_uq.bundle.store import Bundle
from edge_uq.data.grouping import GroupedImage
from edge_uq.data.splits import known_splits, select
from edge_uq.errors import DataError
from edge_uq.names import Split, class_key
from edge_uq.schema import FrozenModel

UNSEEN, ALL = "unseen", "all"
SPLITS = (UNSEEN, ALL, *Split)
_SHAPING = (Split.TRAIN, Split.STOPPING, Split.CALIBRATION)


class Scope(FrozenModel):
    """Which images the figures are of, and which they leave out."""

    data: str
    split: str
    overlap: dict[Split, int]
    """How many of the scored images the model has met, by split."""
    unknown_classes: tuple[str, ...]
    """The data's classes that the model lacks."""
    unreadable: int
    notes: tuple[str, ...]
    """They name no file or folder, since the report shows them."""


class History:
    """What one bundle knows of a set's images."""

    def __init__(self, bundle: Bundle, images: Sequence[GroupedImage]) -> None:
        self.seen = bundle.seen()
        self.splits = dict(zip(images, known_splits(images, self.seen), strict=True))
        """For every image of the set: the split in which the bundle met its lesion."""
        classes = set(map(class_key, bundle.manifest.classes))
        self.has_class = {image: class_key(image.example.label) in classes for image in images}

    def has_met(self, image: GroupedImage) -> bool:
        """Return whether the image's lesion trained, stopped or calibrated the bundle."""
        return self.splits[image] in _SHAPING

    def overlap(self, images: Iterable[GroupedImage]) -> dict[Split, int]:
        """Return how many of the images it has met, by split."""
        counts = Counter(self.splits[image] for image in images)
        return {split: counts[split] for split in _SHAPING if counts[split]}


def choose(history: History, split: Collection[str], notes: list[str]) -> list[GroupedImage]:
    """Return the images of the bundle's own classes that `--split` asks for. Warnings are added to `notes`."""
    images = [image for image, known in history.has_class.items() if known]
    chosen = {image for image in images if ALL in split or history.splits[image] in split}
    if UNSEEN in split and ALL not in split:
        fresh = select(images, Split.TEST, history.seen)
        # With nothing fresh to score, figures that are marked as flattering beat no figures.
        chosen.update(fresh.images or [image for image in images if history.splits[image]])
        if not chosen:
            raise DataError(f"no image may test the model: {fresh.describe_left_out()}; --split all takes every image")
        if fresh.images and fresh.left_out:
            notes.append(f"Images that may not test the model: {fresh.describe_left_out()}. --split all takes them.")
    if overlap := history.overlap(chosen):
        notes.append(f"OVERLAP: the model has met {_counted(overlap)} images among these, so the figures flatter it.")
    return [image for image in images if image in chosen]


def choose_for_both(
    ours: History, theirs: History, scored: Collection[GroupedImage], split: Collection[str], notes: list[str]
) -> list[GroupedImage]:
    """Return the images to compare on: the scored ones, and those of classes that only the other bundle has.

    Lesions that either bundle has met are left out, unless `--split` asks for such images.
    """
    images, wanted = list(ours.splits), set(scored)
    if only_theirs := {image for image in images if theirs.has_class[image] and not ours.has_class[image]}:
        if ALL in split:
            wanted |= only_theirs
        elif UNSEEN in split:
            wanted |= only_theirs.intersection(select(images, Split.TEST, ours.seen).images)
    if {ALL, *_SHAPING}.intersection(split):
        if overlap := theirs.overlap(wanted):
            notes.append(f"OVERLAP: the other bundle has met {_counted(overlap)} images of the comparison.")
        return [image for image in images if image in wanted]
    fresh = [image for image in images if image in wanted and not (ours.has_met(image) or theirs.has_met(image))]
    if not fresh:
        raise DataError(
            "--against: one bundle or the other has met every one of these lesions; "
            "give new images, or compare on these anyway with --split all"
        )
    if len(fresh) < len(wanted):
        notes.append(f"The comparison leaves out {len(wanted) - len(fresh)} images that one of the bundles has met.")
    return fresh


def _counted(overlap: dict[Split, int]) -> str:
    return ", ".join(f"{count} {split}" for split, count in overlap.items())
