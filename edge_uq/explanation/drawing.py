"""An explanation as one picture, drawn with Pillow alone."""

import functools
import textwrap
import unicodedata
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edge_uq.arrays import Floats, Pixels
from edge_uq.explanation.occlusion import HeatMap
from edge_uq.explanation.reasons import PLAIN_WORDS, VERDICT_WORDS, headline
from edge_uq.explanation.scores import Score
from edge_uq.result import Result, Verdict

_MARGIN, _PANEL, _LINE = 24, 320, 22
_WIDTH = 3 * _PANEL + 4 * _MARGIN
_INK, _FAINT, _RULE, _DOT, _FAILED = "#1c2128", "#57606a", "#d0d7de", "#2f6fd050", "#b3261e"
_VERDICT_COLOURS = {Verdict.ACCEPT: "#1f5fa8", Verdict.REFER: _FAILED, Verdict.RETAKE: "#8a5a00"}
_RAISED, _LOWERED = (225, 25, 25), (20, 80, 230)
_MAX_CLASSES, _MAX_DOTS = 8, 200


def overlay(shown: Pixels, heat: HeatMap) -> Pixels:
    """Return the image in pale grey, so that its own reds are not taken for the map's. A flat map gets no colour."""
    grey = 70 + 0.7 * cv2.cvtColor(shown, cv2.COLOR_RGB2GRAY)[..., None]
    strength = (0 if heat.flat else 0.85) * np.abs(heat.values[..., None]) / heat.scale
    colour = np.where(heat.values[..., None] > 0, _RAISED, _LOWERED)
    return np.rint(grey + strength * (colour - grey)).astype(np.uint8)


def sheet(result: Result, shown: Pixels, heat: HeatMap, samples: Floats, scores: Sequence[Score]) -> Image.Image:
    lines = [PLAIN_WORDS[reason] for reason in result.reasons]
    panels = 2 * _MARGIN + 40 + (1 + len(lines)) * _LINE
    table = panels + _PANEL + 5 * _LINE + _MARGIN // 2
    rows = (len(scores) + 1) // 2
    page = Image.new("RGB", (_WIDTH, table + (rows + 3) * _LINE + _MARGIN), "white")

    _write(page, _MARGIN, _MARGIN, VERDICT_WORDS[result.verdict], _VERDICT_COLOURS[result.verdict], 26)
    for number, line in enumerate([headline(result), *lines]):
        _write(page, _MARGIN, _MARGIN + 40 + number * _LINE, line, size=16)

    left, middle, right = (_MARGIN + number * (_PANEL + _MARGIN) for number in range(3))
    size = f"The input image, {shown.shape[1]} x {shown.shape[0]} pixels. Nothing outside it was looked at."
    some = f" up to the {_MAX_DOTS}th" * (len(samples) > _MAX_DOTS)
    dots = f"A dot for each sample{some}, and a bar at the mean of all {len(samples)}. These are not calibrated."
    for x, title, panel, caption in (
        (left, "What the network was shown", _enlarged(shown), size),
        (middle, f"What drove the {heat.target}", _enlarged(overlay(shown, heat)), heat.caption()),
        (right, "The spread of the samples", _spread(list(result.probabilities), samples), dots),
    ):
        _write(page, x, panels, title, size=16, width=_PANEL)
        page.paste(panel, (x + (_PANEL - panel.width) // 2, panels + _LINE + 4 + (_PANEL - panel.height) // 2))
        for number, line in enumerate(textwrap.wrap(caption, 44, max_lines=4)):
            _write(page, x, panels + _PANEL + _LINE + 10 + number * 18, line, _FAINT, width=_PANEL)

    _write(page, _MARGIN, table, "Each score beside its threshold", size=16)
    for number, score in enumerate(scores):
        column, row = divmod(number, rows)
        _score(page, _MARGIN + column * (_WIDTH - _MARGIN) // 2, table + 6 + (row + 1) * _LINE, score)
    trace = f"bundle {(result.bundle_sha256 or '-')[:12]}, image {(result.image_sha256 or '-')[:12]}"
    ran = f"method {result.method}, seed {result.seed}, calibration {result.calibration}, model {result.model}"
    _write(page, _MARGIN, page.height - _MARGIN - 14, f"Not a medical device. From {trace}, {ran}", _FAINT)
    return page


def _enlarged(pixels: Pixels) -> Image.Image:
    size = [max(1, round(side * _PANEL / max(pixels.shape[:2]))) for side in pixels.shape[1::-1]]
    return Image.fromarray(pixels).resize((size[0], size[1]), Image.Resampling.BILINEAR)


def _spread(classes: list[str], samples: Floats) -> Image.Image:
    panel, means = Image.new("RGB", (_PANEL, _PANEL), "white"), samples.mean(axis=0)
    draw, start, length, bottom = ImageDraw.Draw(panel, "RGBA"), 100, _PANEL - 108, _PANEL - 20
    for tick in (0, 0.5, 1):
        draw.line([(start + tick * length, 0), (start + tick * length, bottom)], _RULE)
        _write(panel, round(start + tick * length) - 3 * len(str(tick)), bottom + 2, str(tick), _FAINT)
    likeliest = np.argsort(-means, kind="stable")[:_MAX_CLASSES]
    for row, place in enumerate(likeliest):
        y, values = round((row + 0.5) * bottom / len(likeliest)), samples[:_MAX_DOTS, place]
        _write(panel, 0, y - 9, classes[place], width=start - 8)
        # Steps of the golden ratio fill the band evenly, however many dots there are.
        heights = y + 20 * ((np.arange(len(values)) * 0.618 + 0.5) % 1 - 0.5)
        for x, height in zip((start + values * length).tolist(), heights.tolist(), strict=True):
            draw.ellipse((x - 2, height - 2, x + 2, height + 2), _DOT)
        x = start + float(means[place]) * length
        draw.line([(x, y - 14), (x, y + 14)], _INK, 2)
    return panel


def _score(page: Image.Image, x: int, y: int, score: Score) -> None:
    ImageDraw.Draw(page).line([(x, y - 2), (x + _WIDTH // 2 - 3 * _MARGIN // 2, y - 2)], _RULE)
    cells = (score.name, *score.texts(), "passes" if score.passed else "FAILS")
    for cell, start, end in zip(cells, (0, 170, 280, 430), (170, 280, 430, 500), strict=True):
        _write(page, x + start, y, cell, _INK if score.passed else _FAILED, width=end - start - 6)


def _write(
    page: Image.Image, x: int, y: int, text: str, colour: str = _INK, size: int = 14, width: int = _WIDTH - 2 * _MARGIN
) -> None:
    page.paste(colour, (x, y), _lettering(text, size, width))


@functools.lru_cache(512)
def _lettering(text: str, size: int, width: int) -> Image.Image:
    """Return one line as a mask, without its middle if it is too wide. Most lines recur, and FreeType is slow."""
    font, line = _font(size), _in_ascii(text)
    whole, kept = line, min(len(line) // 2, width // 6)
    while (length := font.getlength(line)) > width:
        kept -= 1
        line = f"{whole[:kept]}...{whole[len(whole) - kept :]}"
    mask = Image.new("L", (int(length) + 2, 3 * size // 2))
    ImageDraw.Draw(mask).text((0, 0), line, 255, font)
    return mask


def _in_ascii(text: str) -> str:
    """Pillow's own font has no other letters, and empty boxes would make two classes look the same."""
    bare = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return bare.encode("unicode_escape").decode()


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
