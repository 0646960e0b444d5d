"""Changes to a photograph, each at three strengths, after Hendrycks and Dietterich's ImageNet-C (2019).

They test a bundle's check of the picture, so they share no code with the spoilt copies that teach it. Every length is
a share of the frame's shorter side.
"""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

_GRAINS = 256
"""Along the shorter side. Finer noise would be averaged away when a large frame is shrunk for the network."""
_LEVELS = np.arange(256)


class Corruption(NamedTuple):
    meaning: str
    draw: Callable[[Image.Image, Any, Generator], Image.Image]
    """From an RGB frame, which it leaves as it is, and one of the `strengths`."""
    strengths: tuple[Any, Any, Any]
    """From mild to plainly spoilt."""


def _curves(frame: Image.Image, *curves: Any) -> Image.Image:
    """Map each channel through its (256,) curve, or all three through one."""
    return frame.point(np.broadcast_to(curves, (3, 256)).clip(0, 255).round().astype(int).ravel().tolist())


def _size(frame: Image.Image, shorter_side: float) -> tuple[int, int]:
    """Return the frame's shape with this shorter side, or its own size if that is smaller."""
    scale = min(shorter_side / min(frame.size), 1)
    return max(1, round(frame.width * scale)), max(1, round(frame.height * scale))


def shrunk(frame: Image.Image, shorter_side: int) -> Image.Image:
    return frame.resize(_size(frame, shorter_side), Image.Resampling.LANCZOS, reducing_gap=3)


def _desaturate(frame: Image.Image, saturation: float, _: Generator) -> Image.Image:
    return ImageEnhance.Color(frame).enhance(saturation)


def _swap(frame: Image.Image, order: str, _: Generator) -> Image.Image:
    return Image.merge("RGB", [frame.getchannel(channel) for channel in order])


def _cast(frame: Image.Image, warmth: float, rng: Generator) -> Image.Image:
    return _filter(frame, (1 + warmth, 1, 1 - warmth), rng)


def _filter(frame: Image.Image, gains: Sequence[float], _: Generator) -> Image.Image:
    return _curves(frame, *(gain * _LEVELS for gain in gains))


def _gamma(frame: Image.Image, gamma: float, _: Generator) -> Image.Image:
    return _curves(frame, 255 * (_LEVELS / 255) ** gamma)


def _haze(frame: Image.Image, density: float, _: Generator) -> Image.Image:
    return _curves(frame, (1 - density) * _LEVELS + density * 220)


def _noise(frame: Image.Image, deviation: float, rng: Generator) -> Image.Image:
    width, height = _size(frame, _GRAINS)
    grains = (deviation * rng.standard_normal((height, width, 3), np.float32)).round().astype(np.int16)
    rows, columns = np.arange(frame.height) * height // frame.height, np.arange(frame.width) * width // frame.width
    return Image.fromarray((np.asarray(frame) + grains[rows][:, columns]).clip(0, 255).astype(np.uint8))


def _defocus(frame: Image.Image, radius: float, rng: Generator) -> Image.Image:
    """The sensor's noise comes after the lens, so the picture keeps fine detail that is not the skin's."""
    return _noise(frame.filter(ImageFilter.GaussianBlur(radius * min(frame.size))), 5, rng)


def _shake(frame: Image.Image, length: float, rng: Generator) -> Image.Image:
    reach, angle = math.ceil(length * min(frame.size) / 2), rng.uniform(0, np.pi)
    padded = np.pad(np.asarray(frame), ((reach, reach), (reach, reach), (0, 0)), "edge")
    steps = np.linspace(-reach, reach, min(2 * reach + 1, 25))
    total = np.zeros((frame.height, frame.width, 3), np.uint16)
    for step in steps:
        top, left = reach + round(step * np.sin(angle)), reach + round(step * np.cos(angle))
        total += padded[top : top + frame.height, left : left + frame.width]
    return Image.fromarray(((total + len(steps) // 2) // len(steps)).astype(np.uint8))


def _sharpen(frame: Image.Image, percent: int, _: Generator) -> Image.Image:
    return frame.filter(ImageFilter.UnsharpMask(0.01 * min(frame.size), percent, threshold=0))


def _compress(frame: Image.Image, quality: int, _: Generator) -> Image.Image:
    frame.save(file := io.BytesIO(), "JPEG", quality=quality)
    # A new image of the pixels alone: the file's tables would give the change away.
    return Image.fromarray(np.asarray(Image.open(file)))


def _enlarge(frame: Image.Image, pixels: int, _: Generator) -> Image.Image:
    return frame.resize(_size(frame, pixels), Image.Resampling.BILINEAR).resize(frame.size, Image.Resampling.BICUBIC)


def _pixelate(frame: Image.Image, blocks: int, _: Generator) -> Image.Image:
    return frame.resize(_size(frame, blocks), Image.Resampling.BOX).resize(frame.size, Image.Resampling.NEAREST)


def _round_field(frame: Image.Image, diameter: float, _: Generator) -> Image.Image:
    field = Image.new("L", frame.size)
    ImageDraw.Draw(field).circle((frame.width / 2, frame.height / 2), diameter * min(frame.size) / 2, 255)
    field = field.filter(ImageFilter.BoxBlur(0.005 * min(frame.size)))
    return Image.composite(frame, Image.new("RGB", frame.size, (5, 5, 5)), field)


def _ruler(frame: Image.Image, tick: float, rng: Generator) -> Image.Image:
    side, marks = min(frame.size), Image.new("L", frame.size)
    draw, row, stroke = ImageDraw.Draw(marks), frame.height - 1.5 * tick * side, max(1, round(tick * side / 14))
    draw.line((0.1 * frame.width, row, 0.9 * frame.width, row), 255, stroke)
    for number, column in enumerate(np.linspace(0.1, 0.9, 21) * frame.width):
        draw.line((column, row, column, row - tick * side * (0.5 if number % 5 else 1)), 255, stroke)
    marks = marks.rotate(rng.choice([0, 180]) + rng.uniform(-8, 8), Image.Resampling.BILINEAR)
    return Image.composite(Image.new("RGB", frame.size, (25, 25, 30)), frame, marks)


def _far_away(frame: Image.Image, share: float, rng: Generator) -> Image.Image:
    """The picture fades into mottled skin of its own rim's colour, near the middle of a 16:9 frame."""
    height = min(frame.size)
    size, small = (height * 16 // 9, height), frame.resize(_size(frame, share * height), Image.Resampling.BILINEAR)
    pixels = np.asarray(small)
    rim = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    # The lighter half of the rim, since the lesion or a dark surround may reach it.
    colour = np.median(rim[np.argsort(rim.sum(axis=1))[len(rim) // 2 :]], axis=0)
    mottle = (colour * rng.normal(1, 0.015, (54, 96, 1))).clip(0, 255).astype(np.uint8)
    skin = Image.fromarray(mottle).resize(size, Image.Resampling.BILINEAR)
    inward = [np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5 for side in (small.height, small.width)]
    opacity = np.minimum(np.minimum.outer(*inward) / (0.1 * min(small.size)), 1)
    left, top = (round((whole - own) * rng.uniform(0.4, 0.6)) for whole, own in zip(size, small.size, strict=True))
    skin.paste(small, (left, top), Image.fromarray((255 * opacity).astype(np.uint8)))
    return skin


def _posterise(frame: Image.Image, levels: int, _: Generator) -> Image.Image:
    return _curves(frame, (_LEVELS * levels // 256 + 0.5) * 256 / levels)


def _solarise(frame: Image.Image, share: float, _: Generator) -> Image.Image:
    """Invert this share of the values, the lightest ones. A fixed level would leave a dark picture as it is."""
    darker = np.cumsum(np.reshape(frame.histogram(), (3, 256)).sum(axis=0))
    return ImageOps.solarize(frame, int(np.searchsorted(darker, (1 - share) * darker[-1])))


def _sepia(frame: Image.Image, share: float, _: Generator) -> Image.Image:
    return Image.blend(frame, ImageOps.colorize(frame.convert("L"), "#1e0f00", "#fff5dc", "#a07850"), share)


def _fringe(frame: Image.Image, spread: float, _: Generator) -> Image.Image:
    """Magnify blue more than green, and green more than red, as a poor lens does."""
    channels = []
    for step, channel in enumerate(frame.split()):
        x, y = (step * spread * side / 2 for side in frame.size)
        channels.append(
            channel.resize(frame.size, Image.Resampling.BILINEAR, (x, y, frame.width - x, frame.height - y))
        )
    return Image.merge("RGB", channels)


def _dither(frame: Image.Image, colours: int, _: Generator) -> Image.Image:
    return frame.quantize(palette=frame.quantize(colours, Image.Quantize.FASTOCTREE)).convert("RGB")


def _shade(frame: Image.Image, darkness: float, rng: Generator) -> Image.Image:
    ramp = Image.linear_gradient("L").rotate(90 * int(rng.integers(4))).resize(frame.size)
    shadow = ramp.point(np.rint(255 * darkness * np.clip((_LEVELS - 90) / 60, 0, 1)).astype(int).tolist())
    return Image.composite(Image.new("RGB", frame.size), frame, shadow)


def _bubbles(frame: Image.Image, count: int, rng: Generator) -> Image.Image:
    frame = frame.copy()
    pen, side = ImageDraw.Draw(frame, "RGBA"), min(frame.size)
    for x, y, size in rng.random((count, 3)) * (*frame.size, 0.1 * side) + (0, 0, 0.02 * side):
        box = (x - size / 2, y - size / 2, x + size / 2, y + size / 2)
        pen.ellipse(box, (255, 255, 255, 50), (235, 235, 235, 220), max(1, side // 200))
    return frame


def _double(frame: Image.Image, shift: float, _: Generator) -> Image.Image:
    step = shift * min(frame.size)
    one, other = (
        frame.resize(frame.size, Image.Resampling.BILINEAR, (at, at, frame.width - step + at, frame.height - step + at))
        for at in (0, step)
    )
    return Image.blend(one, other, 0.5)


def _warp(frame: Image.Image, swing: float, rng: Generator) -> Image.Image:
    """Slide each row sideways along a wave, as a rolling shutter does in a trembling hand."""
    rows = np.arange(frame.height)
    shifts = np.rint(swing * min(frame.size) * np.sin(2 * np.pi * (6 * rows / frame.height + rng.random())))
    columns = (np.arange(frame.width) + shifts.astype(int)[:, None]).clip(0, frame.width - 1)
    return Image.fromarray(np.asarray(frame)[rows[:, None], columns])


def _lose_blocks(frame: Image.Image, share: float, rng: Generator) -> Image.Image:
    lost = Image.fromarray(rng.random((12, 16)) < share).resize(frame.size, Image.Resampling.NEAREST)
    return Image.composite(Image.new("RGB", frame.size, (128, 128, 128)), frame, lost)


CORRUPTIONS = {
    "grey": Corruption("colours drained to grey", _desaturate, (0.6, 0.3, 0)),
    "swapped": Corruption("two colour channels swapped", _swap, ("RBG", "GRB", "BGR")),
    "warm": Corruption("a warm cast", _cast, (0.05, 0.1, 0.2)),
    "cool": Corruption("a cool cast", _cast, (-0.05, -0.1, -0.2)),
    "gamma-up": Corruption("darker mid-tones", _gamma, (1.3, 1.7, 2.5)),
    "gamma-down": Corruption("lighter mid-tones", _gamma, (0.8, 0.6, 0.4)),
    "defocus": Corruption("out of focus, with sensor noise", _defocus, (0.005, 0.012, 0.03)),
    "motion": Corruption("a shaken camera", _shake, (0.02, 0.05, 0.12)),
    "noise": Corruption("noise", _noise, (8, 20, 45)),
    "sharpened": Corruption("over-sharpening", _sharpen, (100, 250, 600)),
    "haze": Corruption("haze", _haze, (0.2, 0.4, 0.65)),
    "jpeg": Corruption("JPEG compression", _compress, (30, 12, 4)),
    "low-resolution": Corruption("few pixels, enlarged again", _enlarge, (96, 48, 24)),
    "round-field": Corruption("a round field of view", _round_field, (1.15, 0.95, 0.75)),
    "ruler": Corruption("a ruler", _ruler, (0.05, 0.09, 0.15)),
    "far-away": Corruption("the lesion far away in a wide frame", _far_away, (1 / 2, 1 / 3, 1 / 5)),
    # Melanin lets more red light through than blue.
    "darker-skin": Corruption(
        "skin tinted darker", _filter, ((0.85, 0.78, 0.72), (0.68, 0.57, 0.48), (0.5, 0.38, 0.3))
    ),
    "posterised": Corruption("few levels of colour", _posterise, (16, 8, 4)),
    "solarised": Corruption("light tones inverted", _solarise, (0.05, 0.25, 0.6)),
    "sepia": Corruption("sepia toning", _sepia, (0.4, 0.7, 1)),
    "pixelated": Corruption("square blocks", _pixelate, (80, 40, 20)),
    "dithered": Corruption("a small palette, dithered", _dither, (32, 12, 4)),
    "doubled": Corruption("a double image", _double, (0.015, 0.04, 0.1)),
    # Neither the learnt check nor the network is taught anything like these, so they show how far both carry over.
    "fringed": Corruption("coloured fringes", _fringe, (0.01, 0.025, 0.06)),
    "shadow": Corruption("a shadow over half of the frame", _shade, (0.2, 0.45, 0.7)),
    "bubbles": Corruption("bubbles in the contact fluid", _bubbles, (8, 30, 100)),
    "warped": Corruption("rows slid along a wave", _warp, (0.01, 0.03, 0.08)),
    "lost-blocks": Corruption("blocks lost in transmission", _lose_blocks, (0.03, 0.12, 0.4)),
}
