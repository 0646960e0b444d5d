"""Ordinary changes to a photograph. They are drawn on the source, and not by the code that training uses."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

Change = Callable[[Image.Image], Image.Image | bytes]


def cast(*gains: float) -> Change:
    return lambda frame: Image.fromarray((np.asarray(frame) * np.array(gains)).clip(0, 255).astype(np.uint8))


def round_field(surround: str) -> Change:
    def change(frame: Image.Image) -> Image.Image:
        x, y, radius, mask = frame.width / 2, frame.height / 2, 0.45 * min(frame.size), Image.new("L", frame.size)
        ImageDraw.Draw(mask).ellipse((x - radius, y - radius, x + radius, y + radius), 255)
        return Image.composite(frame, Image.new("RGB", frame.size, surround), mask)

    return change


def ruler(frame: Image.Image) -> Image.Image:
    frame, (width, height) = frame.copy(), frame.size
    draw, row = ImageDraw.Draw(frame), 0.9 * height
    draw.line((0.1 * width, row, 0.9 * width, row), "black", 2)
    for number, x in enumerate(np.linspace(0.1 * width, 0.9 * width, 21)):
        draw.line((x, row, x, row - height * (0.08 if number % 5 == 0 else 0.04)), "black", 2)
    return frame


def at_the_edge(frame: Image.Image) -> Image.Image:
    """A 16:9 frame whose left edge nearly meets the lesion. The rest is the frame's right margin, mirrored."""
    kept = np.asarray(frame)[:, frame.width // 5 :]
    margin = frame.width // 8
    rest = np.pad(kept[:, -margin:], ((0, 0), (0, max(0, frame.height * 16 // 9 - kept.shape[1])), (0, 0)), "symmetric")
    return Image.fromarray(np.concatenate([kept, rest[:, margin:]], axis=1))


def preview(frame: Image.Image) -> Image.Image:
    return frame.resize((frame.width * 96 // frame.height, 96), Image.Resampling.BILINEAR)


def jpeg(frame: Image.Image) -> bytes:
    frame.save(file := io.BytesIO(), "JPEG", quality=15)
    return file.getvalue()


CHANGES: dict[str, Change] = {
    "a warm cast (red +10%, blue -10%)": cast(1.1, 1, 0.9),
    "a cool cast (red -10%, blue +10%)": cast(0.9, 1, 1.1),
    "a round field, black around it": round_field("black"),
    "a round field, white around it": round_field("white"),
    "a ruler": ruler,
    "the lesion at the edge of a 16:9 frame": at_the_edge,
    "a preview, 96 px high": preview,
    "that preview, enlarged again": lambda frame: preview(frame).resize(frame.size, Image.Resampling.BICUBIC),
    "a JPEG of quality 15": jpeg,
    "that JPEG's pixels, without the file": lambda frame: Image.open(io.BytesIO(jpeg(frame))).convert("RGB"),
    "a Gaussian blur of 3 px": lambda frame: frame.filter(ImageFilter.GaussianBlur(3)),
}
