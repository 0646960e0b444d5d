"""An explanation as one picture, drawn with Pillow alone."""

import functools
import textwrap
import unicodedata
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edge_uq.arrays import Floats, Pixels
from edge_uq.decision.limits import LIKELY
from edge_uq.explanation.advice import Action, percent
from edge_uq.explanation.occlusion import HeatMap
from edge_uq.explanation.scores import Score

if TYPE_CHECKING:
    from edge_uq.explanation.explanation import Explanation

_MARGIN, _PANEL, _LINE = 24, 320, 22
_WIDTH = 3 * _PANEL + 4 * _MARGIN
_BANNER, _CAPTION_LINES = 68, 5
_FIGURE = _PANEL + (_CAPTION_LINES + 2) * _LINE
"""The height of a panel with its title and caption."""
_INK, _FAINT, _RULE, _DOT, _FAILED = "#1c2128", "#57606a", "#d0d7de", "#2f6fd050", "#b3261e"
_BAR, _CRITICAL_BAR = "#7aa7e8", "#e0736b"
_BANNERS = {
    Action.PRIORITY: (_FAILED, "white"),
    Action.REFER: ("#ffd98a", _INK),
    Action.RETAKE: ("#4b535d", "white"),
    Action.MONITOR: ("#e3eefb", "#174a85"),
    Action.USE: ("#eaeef2", _INK),
}
"""The colours of the headline's ground and of its letters."""
_NEARLY_LIKELY = "#ff9470"
"""A referral's ground reddens towards this with its risk."""
_RAISED, _LOWERED = (225, 25, 25), (20, 80, 230)
_MAX_CLASSES, _MAX_DOTS = 8, 200


def overlay(shown: Pixels, heat: HeatMap) -> Pixels:
    """Return the image in pale grey, so that its own reds are not taken for the map's. A flat map gets no colour."""
    grey = 70 + 0.7 * cv2.cvtColor(shown, cv2.COLOR_RGB2GRAY)[..., None]
    strength = (0 if heat.flat else 0.85) * np.abs(heat.values[..., None]) / heat.scale
    colour = np.where(heat.values[..., None] > 0, _RAISED, _LOWERED)
    return np.rint(grey + strength * (colour - grey)).astype(np.uint8)


def sheet(explanation: "Explanation") -> Image.Image:
    """Return the advice, then the figures three to a row, and the scores beside the last of them."""
    result, advice, shown, heat = explanation.result, explanation.advice, explanation.shown, explanation.heat_map
    samples, titles = explanation.samples, explanation.titles
    size = f"The input image, {shown.shape[1]} x {shown.shape[0]} pixels. Nothing outside it was looked at."
    figures = [("What the network was shown", _enlarged(shown), size)]
    if advice.judged:
        chances = "These are not calibrated." if result.risk is None else "These are calibrated."
        dots = f"A dot for each of {min(len(samples), _MAX_DOTS)} samples, and a bar at the mean of all {len(samples)}."
        classes = [titles[name] for name in result.probabilities]
        figures += [
            (f"What drove the {heat.subject}", _enlarged(overlay(shown, heat)), heat.caption()),
            ("Probabilities", _probabilities(result.probabilities, titles, explanation.critical), chances),
            ("The samples, before calibration", _spread(classes, samples), dots),
        ]
    scores = [score for score in explanation.scores if advice.may_show(score.reason)]
    lines = [line for text in (advice.answer, *advice.reasons) for line in textwrap.wrap(text, 130)]
    top = _BANNER + _MARGIN + len(lines) * _LINE
    last_row = top + (len(figures) - 1) // 3 * _FIGURE
    bottom = last_row + max(_PANEL + 4 * _LINE, (len(scores) + 2) * _LINE)
    page = Image.new("RGB", (_WIDTH, bottom + 2 * _MARGIN), "white")

    ground, letters = _BANNERS[advice.action]
    banner = Image.new("RGB", (_WIDTH, _BANNER), ground)
    if advice.action is Action.REFER and advice.judged and result.risk:
        banner = Image.blend(banner, Image.new("RGB", banner.size, _NEARLY_LIKELY), result.risk / LIKELY)
    page.paste(banner)
    _write(page, _MARGIN, 18, advice.headline, letters, 26)
    for number, line in enumerate(lines):
        _write(page, _MARGIN, _BANNER + _MARGIN // 2 + number * _LINE, line, size=16)

    for place, (title, panel, caption) in enumerate(figures):
        x, y = _MARGIN + place % 3 * (_PANEL + _MARGIN), top + place // 3 * _FIGURE
        _write(page, x, y, title, size=16, width=_PANEL)
        page.paste(panel, (x + (_PANEL - panel.width) // 2, y + _LINE + 4 + (_PANEL - panel.height) // 2))
        for number, line in enumerate(textwrap.wrap(caption, 46, max_lines=_CAPTION_LINES)):
            _write(page, x, y + _PANEL + _LINE + 10 + number * 18, line, _FAINT, width=_PANEL)

    table = 2 * _MARGIN + _PANEL
    _write(page, table, last_row, "Each score beside its threshold", size=16)
    for number, score in enumerate(scores, 1):
        _score(page, table, last_row + 6 + number * _LINE, score)
    trace = f"bundle {(result.bundle_sha256 or '-')[:12]}, image {(result.image_sha256 or '-')[:12]}"
    ran = f"method {result.method}, seed {result.seed}, calibration {result.calibration}, model {result.model}"
    _write(page, _MARGIN, bottom + _MARGIN // 2, f"Not a medical device. From {trace}, {ran}", _FAINT)
    return page


def _enlarged(pixels: Pixels) -> Image.Image:
    size = [max(1, round(side * _PANEL / max(pixels.shape[:2]))) for side in pixels.shape[1::-1]]
    return Image.fromarray(pixels).resize((size[0], size[1]), Image.Resampling.BILINEAR)


def _probabilities(chances: Mapping[str, float], titles: Mapping[str, str], critical: Collection[str]) -> Image.Image:
    panel = Image.new("RGB", (_PANEL, _PANEL), "white")
    for row, name in enumerate(sorted(chances, key=lambda name: -chances[name])[:_MAX_CLASSES]):
        y = row * _PANEL // _MAX_CLASSES
        title, colour = (f"{titles[name]} (critical)", _CRITICAL_BAR) if name in critical else (titles[name], _BAR)
        _write(panel, 0, y, title, width=_PANEL)
        panel.paste(_RULE, (0, y + 22, _PANEL - 86, y + 32))
        panel.paste(colour, (0, y + 22, round(chances[name] * (_PANEL - 86)), y + 32))
        _write(panel, _PANEL - 78, y + 18, percent(chances[name]))
    return panel


def _spread(classes: list[str], samples: Floats) -> Image.Image:
    panel, means = Image.new("RGB", (_PANEL, _PANEL), "white"), samples.mean(axis=0)
    draw, start, length, bottom = ImageDraw.Draw(panel, "RGBA"), 180, _PANEL - 188, _PANEL - 20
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
    ImageDraw.Draw(page).line([(x, y - 2), (_WIDTH - _MARGIN, y - 2)], _RULE)
    cells = (score.title or score.name, *score.texts(), "passes" if score.passed else "FAILS")
    for cell, start, end in zip(cells, (0, 350, 450, 600), (350, 450, 600, 670), strict=True):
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
