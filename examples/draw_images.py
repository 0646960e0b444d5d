"""Draws the pictures in images/. They only resemble dermoscopy: they show no patient and have no diagnosis."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

HEIGHT, WIDTH = 450, 600
SKIN = np.array([218, 170, 160])

# Name, colour, radius, and how ragged the border and how blotchy the inside are.
SPOTS = [
    ("drawn-even-brown", (135, 82, 55), 105, 0.05, 0.08),
    ("drawn-ragged-dark", (62, 42, 45), 140, 0.2, 0.3),
    ("drawn-pale-tan", (182, 132, 95), 130, 0.12, 0.12),
    ("drawn-red", (165, 48, 78), 70, 0.08, 0.2),
]


def noise(rng: np.random.Generator, scale: float) -> np.ndarray:
    field = cv2.GaussianBlur(rng.normal(size=(HEIGHT, WIDTH)), (0, 0), scale)
    return field / field.std()


def draw(seed: int, colour: tuple[int, int, int], radius: float, ragged: float, blotchy: float) -> Image.Image:
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:HEIGHT, :WIDTH] - np.array([HEIGHT, WIDTH])[:, None, None] / 2
    reach = np.hypot(x / 1.15, y) / radius + ragged * (noise(rng, 28) + 0.4 * noise(rng, 7))
    pigment = (1 + blotchy * noise(rng, 14) + 0.07 * noise(rng, 2.5)) / (1 + np.exp(9 * (reach - 1)))
    pixels = SKIN + pigment[..., None] * (colour - SKIN) + (2.5 * noise(rng, 1.2) + 3 * noise(rng, 20))[..., None]
    vignette = 1 - 0.12 * (np.hypot(x, y) / np.hypot(WIDTH / 2, HEIGHT / 2)) ** 2
    return Image.fromarray(np.clip(pixels * vignette[..., None], 0, 255).astype(np.uint8))


if __name__ == "__main__":
    folder = Path(__file__).with_name("images")
    folder.mkdir(exist_ok=True)
    for number, (name, *look) in enumerate(SPOTS):
        draw(number, *look).save(folder / f"{name}.jpg", quality=88)
