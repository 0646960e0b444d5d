"""Whether a picture is fit to be judged: its exposure, sharpness, resolution and framing, inside the field of view."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import cv2
import numpy as np

from edge_uq.arrays import Floats, Pixels
from edge_uq.imaging.field_of_view import field_mask
from edge_uq.imaging.input_spec import InputSpec, Surround
from edge_uq.imaging.loading import InputImage
from edge_uq.result import Reason

CLIPPED, WHITE = 250, 245


@dataclass(frozen=True)
class Check:
    """One measured check, and how calibration sets its threshold.

    Scores and thresholds are stored times `sign`, so that higher is always worse. The fields below count likewise.
    """

    reason: Reason
    title: str
    must_be: Literal["at least", "at most"]
    measure: Callable[["Picture"], Any]
    """A standalone file's graph is built from it too, so it may use only operators and what `Picture` offers."""
    retake: bool = True
    """Whether failing it makes the verdict `retake`. Otherwise the image is referred."""
    false_alarms: float = 0.005
    """The threshold starts from the score that this share of usable pictures passes."""
    margin: float = 0.1
    """It is then moved out by this share of itself."""
    floor: float = -math.inf
    """It is never stricter than this."""
    never_outlier: float = -math.inf
    """Up to this score, a picture counts towards the threshold however rare such pictures are."""
    only_for_skin: bool = False
    """It assumes a dark lesion on lighter skin."""
    replaced: bool = False
    """The learnt check does its work. Only a calibration without one has a threshold for it."""

    @property
    def sign(self) -> int:
        return -1 if self.must_be == "at least" else 1


# Calibrations store their thresholds under these names, and caches in this order. Add new checks at the end.
CHECKS: dict[str, Check] = {
    # The margin must stay narrow: a network clears melanomas in pictures far darker than those it was trained on.
    "too-dark": Check(Reason.TOO_DARK, "mean level", "at least", lambda picture: picture.mean(picture.levels)),
    # In a set without any clipping or glare, the first white pixel would otherwise be a fault.
    "too-bright": Check(
        Reason.TOO_BRIGHT,
        "share clipped",
        "at most",
        lambda picture: picture.mean(picture.levels >= CLIPPED),
        floor=0.02,
        never_outlier=0.3,
    ),
    "glare": Check(
        Reason.GLARE,
        "share of glare",
        "at most",
        lambda picture: picture.mean(picture.darkest >= WHITE),
        floor=0.01,
        never_outlier=0.06,
    ),
    # It catches a gross blur even where a small network gives the learnt check little to go on.
    "blurred": Check(Reason.BLURRED, "sharpness", "at least", lambda picture: picture.fine_detail.min(), margin=0.6),
    "small-lesion": Check(
        Reason.SMALL_LESION,
        "lesion's span, px",
        "at least",
        lambda picture: picture.lesion_span(),
        retake=False,
        only_for_skin=True,
    ),
    # Enlarged pictures pass only where the calibration's own were regularly enlarged.
    "low-resolution": Check(
        Reason.LOW_RESOLUTION,
        "enlargement",
        "at most",
        lambda picture: picture.magnification,
        false_alarms=0.05,
        margin=0,
        floor=1,
        never_outlier=1,
    ),
    # The floor is a JPEG of quality 75 at the input's own size.
    "heavily-compressed": Check(
        Reason.COMPRESSED,
        "JPEG step",
        "at most",
        lambda picture: picture.jpeg_step,
        false_alarms=0.02,
        margin=1.5,
        floor=30,
    ),
    "too-elongated": Check(
        Reason.UNFAMILIAR_SHAPE,
        "aspect ratio",
        "at most",
        lambda picture: picture.aspect,
        retake=False,
        false_alarms=0,
        margin=0.05,
        never_outlier=2,
    ),
    "too-square": Check(
        Reason.UNFAMILIAR_SHAPE,
        "aspect ratio",
        "at least",
        lambda picture: picture.aspect,
        retake=False,
        false_alarms=0,
        margin=0.05,
        never_outlier=-1,
    ),
    # "blurred" must let the smoothest skin pass. This one compares a picture's fine detail with its own coarse detail.
    "soft": Check(
        Reason.BLURRED,
        "fine over coarse detail",
        "at least",
        lambda picture: (picture.fine_detail / (picture.detail(4) + FLAT)).min(),
        replaced=True,
    ),
}
ONLY_LEARNT = (
    Reason.WRONG_COLOURS,
    Reason.NOISY,
    Reason.OVERPROCESSED,
    Reason.HAZY,
    Reason.NO_LESION,
    Reason.UNSUITABLE,
)
PICTURE_REASONS = tuple(dict.fromkeys([*(check.reason for check in CHECKS.values()), *ONLY_LEARNT]))
"""All that a check of the picture, made by hand or learnt, can say."""
RETAKE_REASONS = frozenset(PICTURE_REASONS) - {check.reason for check in CHECKS.values() if not check.retake}
# Twelve-bit data in a 16-bit file stays below level 16; resizing overshoots that a little.
DARKEST_USABLE = 24
HIGHEST = "highest level"
FLAT = 1e-3
"""Added to the coarse detail, so that a picture without any counts as soft."""
MAX_LESION_CONTRAST = 40
"""What is this many levels darker than the field's mean is lesion, however dark the darkest spot."""
# Half size: sensor noise and JPEG blocks would pass for detail at full size.
FINE_CELL = 2


def lesion_cell(spec: InputSpec) -> int:
    """Return the side of the cells in which a lesion's area is counted. Averaging over them removes hairs."""
    return max(1, min(spec.height, spec.width) // 40)


class Picture:
    """What the checks can ask of an input image. `quality_graph.Picture` offers the same in a standalone file."""

    levels: Pixels
    darkest: np.ndarray
    fine_detail: Floats
    aspect: float
    magnification: float
    jpeg_step: float

    def __init__(self, image: InputImage, spec: InputSpec) -> None:
        self._field = None if spec.surround is Surround.IGNORE else field_mask(image.pixels)
        self._green, self._spec = cv2.extractChannel(image.pixels, 1).astype(np.float32), spec
        inside = image.pixels
        if self._field is not None:
            inside = np.compress(self._field.ravel(), inside.reshape(1, -1, 3), axis=1)
        # These three hold whole levels, to be compared or given to `mean`. Arithmetic on them would wrap around.
        self.levels, self.channels = inside.reshape(len(inside), -1), cv2.split(inside)
        self.darkest = reduce(np.minimum, self.channels)
        self.fine_detail = self.detail(FINE_CELL)
        self.aspect, self.magnification = max(image.frame) / min(image.frame), image.magnification
        # Shrinking a picture averages its compression errors away.
        self.jpeg_step = image.quantisation * min(image.magnification, 1)

    def mean(self, values: np.ndarray) -> float:
        """Return the mean of levels over the field of view, or the share of it in which a comparison holds."""
        total = np.count_nonzero(values) if values.dtype == bool else cv2.norm(values, cv2.NORM_L1)
        return float(total / values.size)

    def detail(self, cell: int) -> Floats:
        """Return the cells' mean second difference in each of four directions. Motion blurs only one of them."""
        cells, inside = self._cells(cell)
        middle, inside = 2 * cells[1:-1, 1:-1], None if inside is None else inside[1:-1, 1:-1]
        if not middle.size:
            return np.zeros(4)
        pairs = (
            (cells[1:-1, :-2], cells[1:-1, 2:]),
            (cells[:-2, 1:-1], cells[2:, 1:-1]),
            (cells[:-2, :-2], cells[2:, 2:]),
            (cells[:-2, 2:], cells[2:, :-2]),
        )
        count = middle.size if inside is None else max(1, cv2.countNonZero(inside))
        return np.array([cv2.norm(cv2.add(*pair), middle, cv2.NORM_L1, inside) / count for pair in pairs])

    def lesion_span(self) -> float:
        """Return the diameter, in input pixels, of a disc as large as all that is clearly darker than the field."""
        cell = lesion_cell(self._spec)
        cells, inside = self._cells(cell)
        cells = cells if inside is None else cells[inside > 0]
        if not cells.size:
            return 0
        mean = float(cells.mean())
        contrast = min((mean - float(cells.min())) / 2, MAX_LESION_CONTRAST)
        return 2 * cell * math.sqrt(np.count_nonzero(cells < mean - contrast) / math.pi)

    def _cells(self, cell: int) -> tuple[Floats, Pixels | None]:
        """Return each cell's mean green, and 1 for each that lies wholly inside the field, as OpenCV takes a mask."""
        height, width = self._spec.height // cell, self._spec.width // cell

        def pooled(plane: Floats) -> Floats:
            whole_cells = plane[: cell * height, : cell * width]
            return np.asarray(cv2.resize(whole_cells, (width, height), interpolation=cv2.INTER_AREA))

        if self._field is None:
            return pooled(self._green), None
        return pooled(self._green), (pooled(self._field.astype(np.float32)) > 0.999).astype(np.uint8)


def measure(image: InputImage, spec: InputSpec, wanted: Collection[str] = CHECKS) -> Floats:
    """Return the scores as they are stored: one for each of CHECKS, NaN unless `wanted`, and then the highest level."""
    picture = Picture(image, spec)
    scores = [check.sign * check.measure(picture) if name in wanted else math.nan for name, check in CHECKS.items()]
    return np.array([*scores, picture.levels.max()], float)


def by_name(stored: Floats) -> dict[str, Floats]:
    """Return each check's own values, from `measure`'s (scores,) or (N, scores). Older ones lack the later checks."""
    *scores, highest = stored.T
    named = {name: check.sign * score for (name, check), score in zip(CHECKS.items(), scores, strict=False)}
    return named | {HIGHEST: highest}
