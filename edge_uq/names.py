"""The names of classes and of splits, which a bundle shares with the labelled sets that it was made from."""

import unicodedata

from edge_uq.schema import StrEnum


class Split(StrEnum):
    """From the one that shapes the model most to the one that does not."""

    TRAIN = "train"
    STOPPING = "stopping"
    CALIBRATION = "calibration"
    TEST = "test"


SplitFingerprints = dict[Split, list[str]]
"""The hex fingerprints of a model's images in each split."""


def class_key(name: str) -> str:
    """Return what two names share when they mean the same class. Every comparison of class names goes through here.

    Letter case and outer spaces do not count. Nor does the Unicode form: macOS writes an accented letter as two
    characters, and spreadsheets as one.
    """
    if name.isascii():
        return name.strip().lower()
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())
