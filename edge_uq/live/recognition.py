"""Whether two frames show the same lesion, however each is lit and framed. No network takes part.

Matching keypoints (SIFT, Lowe 2004) propose how one picture lies on the other, and the fine pattern of the skin then
has to agree all over. Colours alone cannot tell: the light changes them, and one patient's lesions share them.
"""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from edge_uq.arrays import Flags, Floats, Pixels

# Both limits were chosen on the shipped model's stopping split; `benchmarks/live_memory.py` measures what they give.
MIN_CORRELATION = 0.3
"""Of two pictures' patterns, once one is laid on the other."""
MAX_TINT_GAP = 0.12
"""How far their colours may then differ beyond a cast of the whole picture, as a root mean square of logarithms."""
MAX_ZOOM = 3
# The small picture's pixels, the keypoints found in it, the best matches among them, and RANSAC's draws from those.
_AREA, _KEYPOINTS, _MATCHES, _DRAWS = 144**2, 300, 80, 1000
# An overlap of fewer pixels can correlate by chance.
_MIN_OVERLAP = _AREA // 16
# Each band lies between two blurs, in pixels. Keypoints need a wide one to outlast a zoom. The pattern is compared in a
# narrow one, where different lesions have nothing in common.
_KEYPOINT_BAND, _PATTERN_BAND = (1, 6), (1, 3)
# Detail of less contrast than this is not magnified.
_FAINTEST = 0.004
# Levels that are added before a logarithm, which would otherwise magnify the noise of black.
_DARK = 10


class Appearance:
    """What a lesion is recognised by. Its size does not grow with the frame's.

    `field` is the frame's field of view, in uint8: grey, or with three or four channels in any order.
    """

    def __init__(self, field: Pixels) -> None:
        rows, columns = (slice(side // 4, side - side // 4) for side in field.shape[:2])
        self._middle: Pixels | Appearance = _small(field[rows, columns])
        small = _small(field).astype(np.float32) + _DARK
        # In logarithms a gain or a colour cast is a constant, and uneven light is a slope. Neither is detail.
        levels = np.log(small.mean(axis=2))
        self._tints = np.log(np.atleast_3d(cv2.blur(small, (5, 5))))
        self._tints -= self._tints.mean(axis=2, keepdims=True)
        height, width = levels.shape
        y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
        # The edge of a round surround is the same for every lesion.
        inside = np.hypot(x, y) < 0.9
        self._inside = inside.astype(np.uint8)
        detail = _band(levels, inside, *_PATTERN_BAND)
        # A vignette leaves a broad swell in it, which is the same for every lesion too.
        detail -= _blurred(detail, inside, _PATTERN_BAND[1])
        self._pattern = _evened(detail, inside, _PATTERN_BAND[1])
        evened = _evened(_band(levels, inside, *_KEYPOINT_BAND), inside, _KEYPOINT_BAND[1])
        picture = np.clip(128 + 50 * evened, 0, 255).astype(np.uint8)
        detector = cv2.SIFT.create(_KEYPOINTS, contrastThreshold=0.01)
        keypoints, descriptors = detector.detectAndCompute(picture, self._inside)
        self._points = np.array([keypoint.pt for keypoint in keypoints], np.float32)
        self._descriptors = np.array(descriptors if keypoints else [], np.float32)

    def resembles(self, other: "Appearance") -> bool:
        """Return whether both show one lesion. A close-up of it shares detail only with a wide view's middle."""
        return self._matches(other) or self._close_up()._matches(other) or self._matches(other._close_up())

    def _close_up(self) -> "Appearance":
        """Return the middle at twice the magnification. It is worked out only once a comparison needs it."""
        if not isinstance(self._middle, Appearance):
            self._middle = Appearance(self._middle)
        return self._middle

    def _matches(self, other: "Appearance") -> bool:
        return any(self._fits(other, placement) for placement in self._placements(other))

    def _placements(self, other: "Appearance") -> Iterator[Floats]:
        """Yield the (2, 3) matrices that may lay this picture on the other: as it is, moved, and mirrored."""
        yield np.eye(2, 3)
        if not (len(self._points) and len(other._points)):
            return
        for descriptors, flip in (self._descriptors, (1, 1)), (_mirrored(self._descriptors), (-1, 1)):
            # All descriptors have one length, so the nearest is the one with the largest product.
            products = descriptors @ other._descriptors.T
            nearest = products.argmax(axis=1)
            is_mutual = products.argmax(axis=0)[nearest] == np.arange(len(nearest))
            # Dust or a scale on the glass stays where it is, and would outvote the skin that has moved.
            has_moved = np.linalg.norm(self._points - other._points[nearest], axis=1) > 1
            matches = np.flatnonzero(is_mutual & has_moved)
            best = matches[np.argsort(-products[matches, nearest[matches]])[:_MATCHES]]
            if len(best) < 3:
                continue
            moved, _ = cv2.estimateAffinePartial2D(
                self._points[best] * flip, other._points[nearest[best]], maxIters=_DRAWS
            )
            if moved is not None and 1 / MAX_ZOOM < math.hypot(*moved[:, 0]) < MAX_ZOOM:
                yield np.asarray(moved) * (*flip, 1)

    def _fits(self, other: "Appearance", placement: Floats) -> bool:
        size = other._pattern.shape[::-1]
        overlap = np.logical_and(cv2.warpAffine(self._inside, placement, size, flags=cv2.INTER_NEAREST), other._inside)
        laid, under = cv2.warpAffine(self._pattern, placement, size)[overlap], other._pattern[overlap]
        if len(laid) < _MIN_OVERLAP or laid @ under <= MIN_CORRELATION * np.linalg.norm(laid) * np.linalg.norm(under):
            return False
        # Two smooth, round lesions have little pattern but their outline.
        gaps = (np.atleast_3d(cv2.warpAffine(self._tints, placement, size)) - other._tints)[overlap]
        return bool(np.sqrt(gaps.var(axis=0).mean()) <= MAX_TINT_GAP)


def _small(field: Pixels) -> Pixels:
    """Return (height, width, channels), of about `_AREA` pixels."""
    height, width = field.shape[:2]
    scale = math.sqrt(_AREA / (height * width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    small = cv2.resize(field, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    return np.atleast_3d(np.asarray(small, np.uint8))[..., :3]


def _blurred(values: Floats, inside: Flags, sigma: float) -> Floats:
    """Return a blur that takes nothing from where it is not `inside`, and is 0 there."""
    weights = inside.astype(np.float32)
    total, weight = (cv2.GaussianBlur(one, (0, 0), sigma) for one in (values * weights, weights))
    return np.asarray(total * weights / np.maximum(weight, 1e-3))


def _band(values: Floats, inside: Flags, fine: float, coarse: float) -> Floats:
    return _blurred(values, inside, fine) - _blurred(values, inside, coarse)


def _evened(detail: Floats, inside: Flags, sigma: float) -> Floats:
    """Return the detail at about the same contrast everywhere. Otherwise a lesion's outline would outweigh all else."""
    return np.asarray(detail / np.sqrt(_blurred(detail**2, inside, sigma) + _FAINTEST**2))


def _mirrored(descriptors: Floats) -> Floats:
    """Return the mirror image's descriptors. Each is 4 rows by 4 columns of 8 directions, along its keypoint's own."""
    return descriptors.reshape(-1, 4, 4, 8)[:, ::-1, :, -np.arange(8)].reshape(-1, 128)
