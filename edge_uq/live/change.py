"""Whether a camera frame still shows the same picture as an earlier one, allowing for a shaking hand and noise.

Each small cell of one frame is looked for near the same place in the other, and one cell that is not found is a
change. No figure is averaged over the frame, so a wide surround or plain skin cannot dilute a change of the lesion.
"""

from functools import lru_cache

import cv2
import numpy as np

from edge_uq.arrays import Flags, Floats, Pixels

MAX_SHIFT = 0.04
"""How far the picture may move, as a share of the field of view's side."""
MAX_GAIN = 1.05
"""How many times brighter or darker the whole picture may become."""
MAX_LEVELS = 8
"""How far a cell's colour may lie, in any channel, from those near it in the other frame."""
_CELLS = 96
# A row or column holds nothing but surround if its cells differ by no more levels than the first, and its
# channels by no more than the second. Skin can be as flat as that, but is seldom as grey.
_FLAT, _GREY = 12, 24
# Where a surround may begin, a cell may differ by this share of the contrast around it as well.
_RIM_SHARE = 0.25
_MAX_DETAIL = 12
_Part = tuple[slice, slice]


class Scene:
    """A frame, kept as thumbnails to which later frames are compared.

    The frame is uint8: grey, or with three or four channels in any order. `field` holds the rows and columns of
    its field of view.
    """

    def __init__(self, frame: Pixels) -> None:
        self._shape = frame.shape
        self._views = [whole := _View(frame, np.s_[:, :])]
        # A narrow field of view gets its own, finer thumbnail. The whole frame is still watched, less closely.
        self.field = _field(whole.cells, frame.shape)
        if frame[self.field].size < 0.8 * frame.size:
            whole.is_field = False
            self._views.append(_View(frame, self.field))

    def shows_in(self, frame: Pixels, closely: bool = False) -> bool:
        """Return whether this frame still shows the scene. With `closely`, all its cells must have moved alike."""
        return frame.shape == self._shape and all(view.matches(frame, closely) for view in self._views)


class _View:
    """One part of a scene, as a square thumbnail."""

    def __init__(self, frame: Pixels, part: _Part) -> None:
        self._part, self.cells = part, _thumbnail(frame[part])
        self.is_field = True
        # A hand shakes no less over a very narrow field, so that counts as half of the frame.
        shift = MAX_SHIFT * max(1, min(frame.shape[:2]) / min(frame[part].shape[:2]) / 2)
        self._reach = max(1, round(shift * len(self.cells)))

    def matches(self, frame: Pixels, closely: bool) -> bool:
        before, now = self.cells, _thumbnail(frame[self._part])
        middle = _middle(len(now)).view(np.uint8)
        gain = (sum(cv2.mean(now, middle)) + 1) / (sum(cv2.mean(before, middle)) + 1)
        gain = min(max(gain, 1 / MAX_GAIN), MAX_GAIN)
        # Both ways round: a lesion that has gone leaves skin, which the earlier frame had close by too.
        is_same = self._covers(before, now, gain) and self._covers(now, before, 1 / gain)
        if is_same and closely and self.is_field:
            path = self._path(now)
            return self._covers(before, now, gain, path) and self._covers(now, before, 1 / gain, np.flip(path).copy())
        return is_same

    def _path(self, now: Pixels) -> Pixels:
        """Return a kernel of the cells along the picture's shift. It begins at no shift, since dust stays put."""
        reach, margin = self._reach, len(now) // 4
        searched, sought = slice(margin - reach, reach - margin), slice(margin, -margin)
        fits = cv2.matchTemplate(
            _detail(self.cells)[searched, searched], _detail(now)[sought, sought], cv2.TM_CCOEFF_NORMED
        )
        fits[reach, reach] = -np.inf  # Whatever stays put would win there.
        line = cv2.line(np.zeros(fits.shape, np.uint8), (reach, reach), cv2.minMaxLoc(fits)[3], (1,))
        return np.asarray(cv2.dilate(line, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))))

    def _covers(self, one: Pixels, other: Pixels, gain: float, path: Pixels | None = None) -> bool:
        """Return whether each cell of `other` lies between the darkest and the brightest of those near it in `one`."""
        reach = self._reach
        near = np.ones((2 * reach + 1,) * 2, np.uint8) if path is None else path
        # The gain widens the range and does not move it, because a surround keeps its level.
        low = cv2.convertScaleAbs(cv2.erode(one, near), alpha=min(gain, 1))
        high = cv2.convertScaleAbs(cv2.dilate(one, near), alpha=max(gain, 1))
        excess = cv2.max(cv2.subtract(other, high), cv2.subtract(low, other))
        if path is not None:
            return cv2.norm(excess, cv2.NORM_INF, _middle(len(one)).view(np.uint8)) <= MAX_LEVELS
        # A shift uncovers new skin along the frame's edges, and beside the sharp edge of a round surround.
        allowed = cv2.convertScaleAbs(cv2.subtract(high, low), alpha=_RIM_SHARE)
        rim = (~_middle(len(one))).view(np.uint8) if self.is_field else None
        excess = cv2.subtract(excess, allowed, excess, rim)
        return cv2.norm(excess[reach:-reach, reach:-reach], cv2.NORM_INF) <= MAX_LEVELS


def _thumbnail(pixels: Pixels) -> Pixels:
    """Return (cells, cells, channels). Each cell averages enough pixels to quieten the sensor's noise."""
    cells = min(_CELLS, max(8, min(pixels.shape[:2]) // 2))
    # Reading 16 points of each cell, and not all its pixels, costs the same for a frame of any size.
    small = cv2.resize(pixels, (4 * cells,) * 2)
    for side in (2 * cells, cells):  # OpenCV is fastest at halving.
        small = cv2.resize(small, (side, side), interpolation=cv2.INTER_AREA)
    return np.atleast_3d(cv2.GaussianBlur(small, (3, 3), 0))


def _detail(cells: Pixels) -> Floats:
    """Return the fine pattern. A vignette has none, and a surround's edge counts no more than the skin's."""
    return np.asarray(np.clip(cv2.Laplacian(cells, cv2.CV_32F, ksize=3), -_MAX_DETAIL, _MAX_DETAIL), np.float32)


@lru_cache(4)
def _middle(cells: int) -> Flags:
    """Return (cells, cells), true in a disc that stays clear of a round surround."""
    y, x = np.ogrid[-1 : 1 : cells * 1j, -1 : 1 : cells * 1j]
    return np.hypot(x, y) < 0.8


def _field(cells: Pixels, shape: tuple[int, ...]) -> _Part:
    """Return the part of the frame that lies within any flat margins: black, white or grey."""
    spans = [slice(0, len(cells))] * 2
    # Rows once more at the end: bars at the sides may have hidden that they are flat.
    for axis in (0, 1, 0):
        lines = np.moveaxis(cells[spans[0], spans[1], :3], 1 - axis, 0).copy()
        low, high = lines.min(axis=0), lines.max(axis=0)
        is_skin = ((high - low).max(axis=1) > _FLAT) | (np.ptp(high, axis=1) > _GREY)
        if len(varied := np.flatnonzero(is_skin) + spans[axis].start):
            # No field of view is narrower than a fifth of the frame; that is a lesion on pale, plain skin.
            spare = max(0, len(cells) // 5 - int(np.ptp(varied))) // 2
            spans[axis] = slice(max(0, varied[0] - spare), min(len(cells), varied[-1] + 1 + spare))
    rows, columns = (
        slice(span.start * side // len(cells), -(-span.stop * side // len(cells)))
        for span, side in zip(spans, shape, strict=False)
    )
    return rows, columns
