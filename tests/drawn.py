"""Labelled pictures for tests: blobs whose colour tells their class."""

import cv2
import numpy as np
from PIL import Image

from edge_uq.imaging.input_spec import InputSpec
from edge_uq.imaging.loading import load_input_image

COLOURS = {"bkl": (190, 150, 60), "mel": (45, 35, 70), "nv": (160, 60, 50)}


def blob(label, seed, size=48, camera=(1, 1, 1)):
    rng = np.random.default_rng([seed, *label.encode()])
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    centre, radius = rng.uniform(-0.15, 0.15, 2), rng.uniform(0.5, 0.7, 2)
    inside = np.exp(-((((x - centre[0]) / radius[0]) ** 2 + ((y - centre[1]) / radius[1]) ** 2) ** 3))[..., None]
    colour = COLOURS.get(label, (40, 160, 90)) + rng.normal(0, 6, 3)
    mottle = cv2.resize(rng.normal(0, 8, (16, 16, 3)), (size, size), interpolation=cv2.INTER_CUBIC)
    pixels = (1 - inside) * np.array([215, 175, 160]) + inside * colour + mottle
    return np.clip(pixels * camera, 0, 255).astype(np.uint8)


def write_set(folder, counts, first_seed=0, **options):
    for label, count in counts.items():
        (folder / label).mkdir(parents=True, exist_ok=True)
        for seed in range(first_seed, first_seed + count):
            Image.fromarray(blob(label, seed, **options)).save(folder / label / f"{label}_{seed}.png")
    return folder


def input_spec(size):
    return InputSpec(height=size, width=size)


def centre_square(source, size, channels="rgb"):
    return load_input_image(source, input_spec(size), channels).pixels
