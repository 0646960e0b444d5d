"""The parts of a split."""

from edge_uq.records import Word


class Part(Word):
    """The parts of a split, from the one that shapes the model most to the one that does not."""

    TRAIN = "train"
    STOPPING = "stopping"
    CALIBRATION = "calibration"
    TEST = "test"


Seen = dict[Part, list[str]]
"""The hex fingerprints of a model's images in each part."""
