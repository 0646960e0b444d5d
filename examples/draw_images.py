"""Draws the pictures in images/. They only resemble dermoscopy: they show no patient and have no diagnosis."""

import argparse
from collections.abc import Sequence
from functools import partial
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


def noise(rng: np.random.Generator, scale: float, shrink: int) -> np.ndarray:
    field = cv2.GaussianBlur(rng.normal(size=(HEIGHT // shrink, WIDTH // shrink)), (0, 0), scale / shrink)
    return field / field.std()


def draw(
    seed: int | list[int], colour: Sequence[float], radius: float, ragged: float, blotchy: float, shrink: int = 1
) -> Image.Image:
    field = partial(noise, np.random.default_rng(seed), shrink=shrink)
    y, x = shrink * np.mgrid[: HEIGHT // shrink, : WIDTH // shrink] - np.array([HEIGHT, WIDTH])[:, None, None] / 2
    reach = np.hypot(x / 1.15, y) / radius + ragged * (field(28) + 0.4 * field(7))
    pigment = (1 + blotchy * field(14) + 0.07 * field(2.5)) / (1 + np.exp(9 * (reach - 1)))
    pixels = SKIN + pigment[..., None] * (colour - SKIN) + (2.5 * field(1.2) + 3 * field(20))[..., None]
    vignette = 1 - 0.12 * (np.hypot(x, y) / np.hypot(WIDTH / 2, HEIGHT / 2)) ** 2
    return Image.fromarray(np.clip(pixels * vignette[..., None], 0, 255).astype(np.uint8))


def draw_labelled(folder: Path, count: int, seed: int) -> None:
    """Write small variations of the first two spots, in a folder for each, for the tutorial."""
    rng = np.random.default_rng(seed)
    for kind, (label, (_, colour, _, *texture)) in enumerate(zip(("nv", "mel"), SPOTS, strict=False)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture = draw([seed, kind, number], rng.normal(colour, 12), rng.uniform(90, 160), *texture, shrink=5)
            picture.save(folder / label / f"{number}.jpg", quality=92)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labelled", type=Path, metavar="DIR", help="draw a labelled set there instead")
    parser.add_argument("--count", type=int, default=400, help="of each class in the labelled set")
    parser.add_argument("--seed", type=int, default=0, help="of the labelled set")
    arguments = parser.parse_args()
    if arguments.labelled:
        draw_labelled(arguments.labelled, arguments.count, arguments.seed)
    else:
        for number, (name, *look) in enumerate(SPOTS):
            draw(number, *look).save(Path(__file__).with_name("images") / f"{name}.jpg", quality=88)
