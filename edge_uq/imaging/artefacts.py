"""Ordinary differences between cameras and clinics, drawn at random onto an input image.

Training learns to see past them, and the out-of-distribution distances learn to forgive them. Each function takes
and returns (height, width, 3) pixels.
"""

import io
from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image

from edge_uq.arrays import Pixels

_FILTERS = (Image.Resampling.BOX, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)

Artefact = Callable[[Pixels, np.random.Generator], Pixels]


def colour_cast(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Change each channel's gain by up to 15%, as another light or white balance does."""
    return np.asarray(cv2.transform(image, np.diag(rng.uniform(0.85, 1.15, 3))), np.uint8)


def round_field(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Show the middle of the picture in a black or white ring: a whole circle, or one that only cuts the corners."""
    height, width = image.shape[:2]
    radius = rng.uniform(1, 1.3) if rng.random() < 0.35 else 1
    if radius == 1:
        shown = rng.uniform(0.75, 1)
        left, top = round(width * (1 - 0.75 * shown) / 2), round(height * (1 - shown) / 2)
        image = _resized(image[top : height - top, left : width - left], width, height, Image.Resampling.BICUBIC)
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    inside = np.clip(0.5 + (radius - np.hypot(x, y)) / 10 ** rng.uniform(-2, -1), 0, 1).astype(np.float32)
    surround = np.full_like(image, 255 if rng.random() < 0.25 else rng.integers(0, 12))
    return np.asarray(cv2.blendLinear(image, surround, inside, 1 - inside), np.uint8)


def ruler(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Draw a scale near one edge: dark or light ticks, sometimes on a line or on a pale strip."""
    turns = int(rng.integers(4))
    drawn = np.rot90(image, turns).copy()
    height, width = drawn.shape[:2]
    row, length = height * rng.uniform(0.72, 0.97), height * rng.uniform(0.03, 0.09)
    start, stop = width * rng.uniform(0, 0.3), width * rng.uniform(0.6, 1)
    level = int(rng.integers(0, 60) if rng.random() < 0.8 else rng.integers(215, 256))
    if level < 60 and rng.random() < 0.25:
        drawn[round(max(row - 2 * length, 0.85 * height)) :] = rng.integers(200, 250)
        row = max(row, 0.95 * height)
    ticks = np.arange(start, stop, width * rng.uniform(0.015, 0.07))
    lines = [[(x, row), (x, row - length * (1.8 if number % 5 == 0 else 1))] for number, x in enumerate(ticks)]
    if rng.random() < 0.6:
        lines.append([(start, row), (stop, row)])
    inked = cv2.polylines(drawn.copy(), list(np.int32(16 * np.array(lines))), False, (level,) * 3, 1, cv2.LINE_AA, 4)  # type: ignore[call-overload]
    opacity = rng.uniform(0.5, 1)
    return np.rot90(cv2.addWeighted(inked, opacity, drawn, 1 - opacity, 0), -turns).astype(np.uint8, order="C")


def ink_marks(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Draw a few dots and strokes of a surgical pen, away from the middle."""
    height, width = image.shape[:2]
    inked, colour = image.copy(), (np.array([70, 45, 140]) + rng.uniform(-40, 40, 3)).tolist()
    for angle in rng.uniform(0, 2 * np.pi, rng.integers(1, 7)):
        arc = angle + np.linspace(0, rng.uniform(0, 0.6), 4)
        points = (0.5 + rng.uniform(0.38, 0.55) * np.c_[np.cos(arc), np.sin(arc)]) * (width, height)
        thickness = max(1, round(width * rng.uniform(0.015, 0.07)))
        cv2.polylines(inked, [points.astype(np.int32)], False, colour, thickness, cv2.LINE_AA)
    opacity = rng.uniform(0.4, 0.9)
    return np.asarray(cv2.addWeighted(inked, opacity, image, 1 - opacity, 0), np.uint8)


def darker_skin(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Absorb light as more melanin does: blue most, and red least."""
    gains = np.exp(-rng.uniform(0.1, 0.9) * np.array([1, rng.uniform(1, 1.5), rng.uniform(1, 1.9)]))
    return np.asarray(cv2.transform(image, np.diag(gains)), np.uint8)


def other_processing(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Change the tone curve, the saturation and the sharpness a little, as another maker's camera does."""
    curve = 255 * (np.arange(256) / 255) ** (1.25 ** rng.uniform(-1, 1))
    toned, saturation = cv2.LUT(image, np.rint(curve).astype(np.uint8)), 1.25 ** rng.uniform(-1, 1)
    toned = cv2.transform(toned, saturation * np.eye(3) + (1 - saturation) / 3)
    amount = rng.uniform(-0.4, 0.7)
    return np.asarray(cv2.addWeighted(toned, 1 + amount, cv2.GaussianBlur(toned, (0, 0), 1), -amount, 0), np.uint8)


def resaved(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Resize and compress the picture mildly, as happens between a camera and an archive."""
    return _through_jpeg(image, 2 ** rng.uniform(-0.7, 1.2), int(rng.integers(50, 96)), rng)


HARMLESS: dict[Artefact, float] = {ruler: 0.2, ink_marks: 0.08, round_field: 0.2, colour_cast: 0.6}
"""The artefacts that hide nothing of a lesion, in the order in which they are applied, each with its chance."""


def forgiven(trained_with_artefacts: bool, skin: bool) -> dict[Artefact, float]:
    """Return what the distances and the learnt check must let pass, with each one's chance."""
    chances: dict[Artefact, float] = {darker_skin: 0.3} if skin else {}
    return chances | HARMLESS if trained_with_artefacts else chances


def with_artefacts(image: Pixels, chances: dict[Artefact, float], rng: np.random.Generator) -> Pixels:
    """Return the image after each artefact that its chance picks."""
    for artefact, chance in chances.items():
        if rng.random() < chance:
            image = artefact(image, rng)
    return image


def _resized(image: Pixels, width: int, height: int, resampling: Image.Resampling) -> Pixels:
    return np.asarray(Image.fromarray(image).resize((width, height), resampling))


def _through_jpeg(image: Pixels, scale: float, quality: int, rng: np.random.Generator) -> Pixels:
    height, width = image.shape[:2]
    size, file = (round(width * scale), round(height * scale)), io.BytesIO()
    Image.fromarray(image).resize(size, _FILTERS[rng.integers(len(_FILTERS))]).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file).resize((width, height), Image.Resampling.LANCZOS))
