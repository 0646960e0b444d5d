"""Ways in which a picture gets spoilt, drawn at random. They teach the learnt check of the picture, and the network.

Each function takes and returns (height, width, 3) pixels, at about twice the network's input size. Lengths are shares
of the side, and every strength is one that a person would notice.
"""

import cv2
import numpy as np

from edge_uq.arrays import Floats, Pixels
from edge_uq.imaging.artefacts import Artefact

Generator = np.random.Generator
_MIN_CHANGE = 0.5  # In levels.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def faded(image: Pixels, rng: Generator) -> Pixels:
    """Take most or all of the colour out."""
    return _saturated(image, max(0, rng.uniform(-0.3, 0.5)))


def tinted(image: Pixels, rng: Generator) -> Pixels:
    """Show the brightness alone, in shades of one colour."""
    tint = rng.uniform([1, 0.85, 0.6], [1.3, 1.1, 0.95]) if rng.random() < 0.6 else rng.uniform(0.6, 1.3, 3)
    grey = cv2.transform(image.astype(np.float32), np.outer(np.ones(3), _LUMA))
    # The tint is a gain, or it is strongest in the mid-tones and leaves white as it is.
    return _levels(grey * tint if rng.random() < 0.5 else 255 * (grey / 255) ** (tint ** -rng.uniform(1, 2)))


def swapped_channels(image: Pixels, rng: Generator) -> Pixels:
    orders = [(2, 1, 0), (2, 1, 0), (1, 0, 2), (0, 2, 1), (1, 2, 0), (2, 0, 1)]
    return np.ascontiguousarray(image[..., orders[rng.integers(len(orders))]])


def shifted_hue(image: Pixels, rng: Generator) -> Pixels:
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += np.uint8(round(rng.choice([-1, 1]) * 20 * 6 ** rng.random()) % 256)
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL), np.uint8)


def strong_cast(image: Pixels, rng: Generator) -> Pixels:
    """Set the channels' gains far apart, beyond any white balance."""
    gains = rng.permutation([0, rng.random(), 1]) * rng.uniform(0.55, 1.1)
    return _levels(image * np.exp(gains - rng.uniform(0.5, 1) * gains.max()).astype(np.float32))


def inverted(image: Pixels, rng: Generator) -> Pixels:
    """Invert all the levels, or only the high ones."""
    return np.where(image >= max(0, rng.uniform(-100, 0.85 * image.max())), ~image, image)


def oversaturated(image: Pixels, rng: Generator) -> Pixels:
    return _saturated(image, rng.uniform(1.9, 3.5))


def defocused(image: Pixels, rng: Generator) -> Pixels:
    """Blur the picture. The sensor's noise comes after the lens, and would pass for detail in a simple check."""
    return _with_noise(cv2.GaussianBlur(image, (0, 0), len(image) * 0.006 * 5 ** rng.random()), rng.uniform(-3, 9), rng)


def shaken(image: Pixels, rng: Generator) -> Pixels:
    reach, angle = len(image) * 0.012 * 4 ** rng.random(), rng.uniform(0, np.pi)
    middle = int(reach) + 1
    kernel = np.zeros((2 * middle + 1,) * 2, np.float32)
    steps = np.linspace(-reach, reach, 8 * middle)
    np.add.at(kernel, tuple(np.rint(middle + steps * f(angle)).astype(int) for f in (np.sin, np.cos)), 1 / len(steps))
    return _with_noise(cv2.filter2D(image, -1, kernel), rng.uniform(-4, 6), rng)


def ghosted(image: Pixels, rng: Generator) -> Pixels:
    """Lay a shifted copy over the picture, as a jolt or a reflection in the plate does."""
    reach, angle = len(image) * 0.02 * 7 ** rng.random(), rng.uniform(0, 2 * np.pi)
    shift = np.array([[1, 0, reach * np.cos(angle)], [0, 1, reach * np.sin(angle)]])
    ghost = cv2.warpAffine(image, shift, image.shape[1::-1], borderMode=cv2.BORDER_REFLECT)
    share = rng.uniform(0.35, 0.5)
    return np.asarray(cv2.addWeighted(image, 1 - share, ghost, share, 0), np.uint8)


def smoothed(image: Pixels, rng: Generator) -> Pixels:
    """Wipe out the texture and keep the edges, as strong noise reduction does."""
    return np.asarray(cv2.medianBlur(image, 3 + 2 * int(len(image) * rng.uniform(0.008, 0.025))), np.uint8)


def noisy(image: Pixels, rng: Generator) -> Pixels:
    if rng.random() < 0.75:
        return _with_noise(image, 10 * 4 ** rng.random(), rng)
    hit = rng.random((*image.shape[:2], 1), np.float32) < 0.004 * 20 ** rng.random()
    return np.where(hit, 255 * rng.integers(0, 2, hit.shape, np.uint8), image)


def banded(image: Pixels, rng: Generator) -> Pixels:
    """Lay stripes over the picture, as flickering light, interlacing or a photographed screen does."""
    along = np.arange(len(image))[:, None] + rng.choice([0, rng.uniform(-1, 1)]) * np.arange(image.shape[1])
    wave = np.sin(2 * np.pi * along / (len(image) * 0.015 * 12 ** rng.random())).astype(np.float32)
    striped = _levels(image * (1 + rng.uniform(0.06, 0.3) * wave[..., None]).astype(np.float32))
    return striped if rng.random() < 0.7 else _levels(image + 25 * np.sign(wave[..., None]))


def oversharpened(image: Pixels, rng: Generator) -> Pixels:
    soft, amount = cv2.GaussianBlur(image, (0, 0), len(image) * 0.004 * 5 ** rng.random()), 1.8 * 3.5 ** rng.random()
    return np.asarray(cv2.addWeighted(image, 1 + amount, soft, -amount, 0), np.uint8)


def harsh_contrast(image: Pixels, rng: Generator) -> Pixels:
    """Stretch the contrast, equalise the histograms, or equalise them piece by piece."""
    way = rng.integers(3)
    if way == 0:
        return _levels((image - np.float32(image.mean())) * np.float32(rng.uniform(2, 3.5)) + np.float32(image.mean()))
    equalise = cv2.equalizeHist if way == 1 else cv2.createCLAHE(rng.uniform(3, 8), (6, 6)).apply
    return np.asarray(cv2.merge([equalise(channel) for channel in cv2.split(image)]), np.uint8)


def posterised(image: Pixels, rng: Generator) -> Pixels:
    step = 14 * 5 ** rng.random()
    return _through(image, (np.arange(256) // step + rng.choice([0, 0.5])) * step)


def few_colours(image: Pixels, rng: Generator) -> Pixels:
    """Redraw the picture in a few of its own colours, with noise first to hide the steps."""
    palette = rng.choice(cv2.resize(image, (6, 6), interpolation=cv2.INTER_AREA).reshape(-1, 3), rng.integers(3, 12))
    colours = palette.astype(np.float32)
    nearness = _with_noise(image, rng.uniform(-5, 20), rng) @ colours.T - np.square(colours).sum(axis=1) / 2
    return palette[nearness.argmax(axis=-1)]


def hazy(image: Pixels, rng: Generator) -> Pixels:
    """Veil the picture, as a fogged or smeared plate does."""
    veil = rng.uniform(170, 255) + rng.uniform(-10, 10, 3) if rng.random() < 0.7 else image.mean(axis=(0, 1))
    share = rng.uniform(0.35, 0.8)
    return _levels(image * np.float32(1 - share) + (share * veil).astype(np.float32))


def washed_out(image: Pixels, rng: Generator) -> Pixels:
    levels = np.arange(256) / 255
    return _through(
        image, 255 * (levels ** rng.uniform(0.25, 0.55) if rng.random() < 0.6 else levels * rng.uniform(1.45, 2.2))
    )


def murky(image: Pixels, rng: Generator) -> Pixels:
    levels = np.arange(256) / 255
    return _through(
        image, 255 * (levels ** rng.uniform(2.2, 4) if rng.random() < 0.6 else levels * rng.uniform(0.1, 0.28))
    )


def compressed(image: Pixels, rng: Generator) -> Pixels:
    small = _resized(image, rng.uniform(0.6, 1.5))
    _, file = cv2.imencode(".jpg", small[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(3 * 7 ** rng.random())])
    return np.asarray(cv2.resize(cv2.imdecode(file, cv2.IMREAD_COLOR)[..., ::-1], image.shape[1::-1]), np.uint8)  # type: ignore[index]


def enlarged(image: Pixels, rng: Generator) -> Pixels:
    """Enlarge a thumbnail, into blocks or smoothly."""
    way = (cv2.INTER_NEAREST, cv2.INTER_CUBIC)[rng.integers(2)]
    return np.asarray(
        cv2.resize(_resized(image, 0.07 * 3.5 ** rng.random()), image.shape[1::-1], None, 0, 0, way), np.uint8
    )


def far_away(image: Pixels, rng: Generator) -> Pixels:
    """Shrink the picture, and put it somewhere on skin like that at its edge."""
    height, width = image.shape[:2]
    scale = 0.12 * 4.8 ** rng.random()
    size = max(2, round(width * scale * rng.uniform(0.7, 1.05))), max(2, round(height * scale))
    small = cv2.resize(image, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    room = np.array([height - size[1], width - size[0]])
    top, left = np.rint(room * rng.choice([0.5, rng.uniform(0.1, 0.9)], 2)).astype(int)
    margins = ((top, room[0] - top), (left, room[1] - left), (0, 0))
    around = np.pad(small, margins, "edge")
    way = rng.integers(4)
    if way == 0:
        return _levels(around)
    edge = np.median(np.concatenate([small[0], small[-1], small[:, 0], small[:, -1]]), axis=0)
    skin = bare_skin(image, rng) if way == 1 else _with_noise(np.full_like(image, edge), rng.uniform(-3, 5), rng)
    inside = np.pad(np.ones(size[::-1], np.float32), margins[:2])
    if rng.random() < 0.6:
        inside = np.maximum(2 * cv2.GaussianBlur(inside, (0, 0), 0.08 * size[1]) - 1, 0)
    return _levels(cv2.blendLinear(around, skin.astype(np.float32), inside, 1 - inside))


def bare_skin(image: Pixels, rng: Generator) -> Pixels:
    """Fill the frame with the plainest bright patch from beside the lesion, enlarged or mirrored."""
    height, width = image.shape[:2]
    rows, columns = max(2, height // 5), max(2, width // 5)
    corners = [(y, x) for y in (0, 2 * rows, height - rows) for x in (0, width - columns)]
    patches = [image[y : y + rows, x : x + columns] for y, x in corners]
    patch = max(patches, key=lambda one: min(one[..., 1].mean(), 200) - 4 * one[..., 1].std())
    patch = _resized(patch, rng.uniform(1, 4.9))
    return np.pad(patch, ((0, height), (0, width), (0, 0)), "symmetric")[:height, :width].copy()


SPOILT: dict[Artefact, str] = {
    faded: "wrong-colours",
    tinted: "wrong-colours",
    swapped_channels: "wrong-colours",
    shifted_hue: "wrong-colours",
    strong_cast: "wrong-colours",
    inverted: "wrong-colours",
    defocused: "blurred",
    shaken: "blurred",
    ghosted: "blurred",
    enlarged: "blurred",  # In the pixels, an enlarged thumbnail and a defocus look alike.
    noisy: "noisy",
    banded: "noisy",
    oversaturated: "over-processed",
    smoothed: "blurred",  # A defocus without noise looks the same, and is far more common.
    oversharpened: "over-processed",
    harsh_contrast: "over-processed",
    posterised: "over-processed",
    few_colours: "over-processed",
    hazy: "hazy",
    washed_out: "too-bright",
    murky: "too-dark",
    compressed: "heavily-compressed",
    far_away: "small-lesion",
    bare_skin: "no-lesion",
}
"""Each way of spoiling a picture, with the `Reason` that a result then gives."""
# These make a melanoma look like a naevus while the picture still looks sound, so the network needs more of them.
_TRAINING_DRAWS = [*SPOILT, *3 * [ghosted, tinted, far_away]]


def is_changed(image: Pixels, copy: Pixels) -> bool:
    """Return whether the copy is spoilt at all. A grey scan, for instance, is not spoilt by losing its colour."""
    return cv2.norm(copy, image, cv2.NORM_L1) / image.size >= _MIN_CHANGE


def partly_spoilt(image: Pixels, rng: Generator) -> tuple[Pixels, float]:
    """Return the image spoilt in any one way, and how much of that shows: all, a faint copy, or only in places."""
    spoilt, extent = _TRAINING_DRAWS[rng.integers(len(_TRAINING_DRAWS))](image, rng), rng.random()
    if not is_changed(image, spoilt):
        return image, 0
    if extent < 0.55:
        return spoilt, 1
    coarse = np.full((1, 1), rng.uniform(0.3, 1)) if extent < 0.85 else rng.uniform(-0.5, 2, (4, 4))
    shown = cv2.resize(coarse.astype(np.float32), image.shape[1::-1]).clip(0, 1)
    return np.asarray(cv2.blendLinear(spoilt, image, shown, 1 - shown), np.uint8), float(shown.mean())


def _levels(values: np.ndarray) -> Pixels:
    return (values + np.float32(0.5)).clip(0, 255).astype(np.uint8)


def _through(image: Pixels, curve: Floats) -> Pixels:
    return np.asarray(cv2.LUT(image, _levels(curve)), np.uint8)


def _saturated(image: Pixels, factor: float) -> Pixels:
    return np.asarray(cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA), np.uint8)


def _resized(image: np.ndarray, scale: float) -> Pixels:
    size = [max(2, round(side * scale)) for side in image.shape[1::-1]]
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC), np.uint8)


def _with_noise(image: np.ndarray, deviation: float, rng: Generator) -> Pixels:
    """Add grey or coloured noise, unless the deviation is negative."""
    if deviation <= 0:
        return image
    noise = rng.standard_normal((*image.shape[:2], rng.choice([1, 3])), np.float32)
    return _levels(image + np.float32(deviation) * noise)
