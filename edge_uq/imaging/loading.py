"""From a file, bytes or pixels to the network's input image. Training and every back end come through here."""

import hashlib
import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Literal, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from edge_uq.arrays import Pixels
from edge_uq.errors import EdgeUQError, ImageError, TooManyPixelsError, UsageError
from edge_uq.imaging import colour, dicom, exif, heic
from edge_uq.imaging.field_of_view import field_box
from edge_uq.imaging.input_spec import Box, InputSpec, Size, Surround
from edge_uq.imaging.unpacking import MAX_PIXELS as MAX_PIXELS
from edge_uq.imaging.unpacking import load_whole, open_within

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8]
Channels: TypeAlias = Literal["rgb", "bgr"]

MAX_FILE_BYTES = 512_000_000
_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
# The subfile types of a plain picture and of a document's page. The others are reduced copies, masks and maps.
_TIFF_PICTURES = (0, 2)
# No pyramid has more levels.
_MAX_TIFF_PAGES = 32


@dataclass(frozen=True)
class InputImage:
    pixels: Pixels
    """(height, width, 3), upright and in sRGB."""
    path: str | None
    frame: Size
    """The size in the source of the frame that was fitted: the picture, its field of view, or a region."""
    magnification: float
    """Input pixels for each source pixel, along the side that has more. Above 1, the source was enlarged."""
    quantisation: float
    """The mean step of a JPEG file's luminance table, and 0 for any other source."""
    sha256: str | None = None
    """Of the file's bytes or, for an array or a PIL image, of its RGB pixels."""


def load_input_image(
    source: ImageSource | InputImage,
    spec: InputSpec,
    channels: Channels = "rgb",
    roi: Sequence[float] | None = None,
    *,
    identify: bool = True,
    max_pixels: int = MAX_PIXELS,
    exif_colours: bool = True,
) -> InputImage:
    """Return the image as `spec` frames it. Transparent pixels are laid over white, and an InputImage is kept.

    `channels` declares the order of an array's colours. `roi` is (left, top, right, bottom) in the upright image's
    pixels; that region then takes the place of the whole frame. Without `identify`, the source is not hashed.
    A file that declares more than `max_pixels` is refused before it is decoded. Without `exif_colours`, a colour
    space that only the EXIF states is not converted.
    """
    if isinstance(source, InputImage):
        return source
    if channels not in ("rgb", "bgr") or (channels == "bgr" and not isinstance(source, np.ndarray)):
        raise UsageError(f"channels={channels!r}: use 'rgb', or 'bgr' for an array from OpenCV")
    if not isinstance(source, str | os.PathLike | bytes | Image.Image | np.ndarray):
        raise UsageError(f"an image is a path, bytes, a PIL image or an array, not a {type(source).__name__}")
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    region = None if roi is None else _region(roi)
    content: bytes | memoryview
    try:
        if isinstance(source, np.ndarray):
            pixels = _in_rgb_order(source, channels)
            framed, content = _framed(_Decoded(Image.fromarray(pixels)), spec, region, path), pixels.data
        elif isinstance(source, Image.Image):
            decoded = _upright(source, 1, exif_colours)
            framed = _framed(decoded, spec, region, path)
            content = _opaque(_eight_bit(decoded.image)).tobytes() if identify else b""
        else:
            # Read once, so that the hash is of the very bytes that were decoded, even if the file is being replaced.
            content = _file_bytes(source)
            # Twice the input's size keeps the final filter in charge of sharpness.
            min_side = 2 * max(spec.height, spec.width) if spec.reduced_decoding and not region else None
            framed = _framed(decoded := _decode(content, min_side, max_pixels, exif_colours), spec, region, path)
            if decoded.reduction > 1 and framed.magnification * decoded.reduction > 1:
                # A small field of view needs every pixel.
                framed = _framed(_decode(content, None, max_pixels, exif_colours), spec, region, path)
        return replace(framed, sha256=hashlib.sha256(content).hexdigest()) if identify else framed
    except UsageError:
        raise
    except (EdgeUQError, MemoryError) as error:
        kind = TooManyPixelsError if isinstance(error, TooManyPixelsError) else ImageError
        raise kind(f"{path or 'image'}: {str(error) or 'too large for the free memory'}") from error
    except Exception as error:  # Decoders raise nearly every built-in type on damaged data.
        cause = getattr(error, "strerror", None) or f"the image is damaged or ends early ({error}); copy it again"
        raise ImageError(f"{path or 'image'}: {cause}") from error


def load_picture(path: Path) -> Image.Image:
    """Return a readable file's whole picture at its own size: upright, opaque and in RGB."""
    picture = _opaque(_eight_bit(_decode(_file_bytes(path), None, MAX_PIXELS).image)).convert("RGB")
    picture.info.clear()  # It may hold the orientation that was undone.
    return picture


@dataclass(frozen=True)
class _Decoded:
    image: Image.Image
    reduction: int = 1
    """How many times smaller than its file the image was decoded."""
    quantisation: float = 0
    adobe_rgb: bool = False


def _region(roi: Sequence[float]) -> Box:
    sides = list(roi) if isinstance(roi, Sequence | np.ndarray) else []
    if len(sides) != 4 or not all(isinstance(side, Real) and math.isfinite(side) for side in sides):
        raise UsageError(f"roi must be four numbers, (left, top, right, bottom) in pixels, not {roi!r}")
    left, top, right, bottom = (round(float(side)) for side in sides)
    if right <= left or bottom <= top:
        raise UsageError(f"roi {roi!r} is empty; it is (left, top, right, bottom) in pixels, not a corner and a size")
    return left, top, right, bottom


def _quantisation(image: Image.Image) -> float:
    tables = getattr(image, "quantization", None)
    return sum(tables[min(tables)]) / 64 if tables else 0


def _file_bytes(source: str | os.PathLike[str] | bytes) -> bytes:
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        if (size := file.seek(0, os.SEEK_END)) > MAX_FILE_BYTES:
            raise ImageError(f"the file is larger than {MAX_FILE_BYTES // 10**6} MB; shrink or compress it")
        file.seek(0)
        return file.read(size)


def _decode(content: bytes, min_side: int | None, max_pixels: int, exif_colours: bool = True) -> _Decoded:
    """Return the upright image. With `min_side`, a JPEG is decoded at the smallest scale that is still that large."""
    if not content:
        raise ImageError("the file is empty; copy it again")
    file, start = io.BytesIO(content), content[: dicom.MAGIC_END]
    if dicom.is_dicom(start):
        picture = dicom.decode(file, max_pixels)
        return _Decoded(picture, 1, _quantisation(picture))
    if heic.is_heic(start):
        return _Decoded(heic.decode(file, max_pixels))
    try:
        image = open_within(file, _PILLOW_FORMATS, max_pixels)
    except UnidentifiedImageError as error:
        raise ImageError("not a JPEG, PNG, TIFF, BMP, WebP, HEIC or DICOM image, or its header is damaged") from error
    if _holds_another_picture(image, content):
        raise ImageError(f"the {image.format} file holds several pages or frames; save the one to be judged")
    width = image.width
    if min_side:
        image.draft(None, (min_side, min_side))
    return _upright(image, round(width / image.width), exif_colours)


def _holds_another_picture(image: Image.Image, content: bytes) -> bool:
    """Thumbnails, a pyramid's levels, masks, depth and gain maps and the other eye of an MPO do not count."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.format != "MPO" and getattr(image, "is_animated", False)
    # Only the tags are read, since Pillow cannot turn to a page that holds a mask.
    file, offset = io.BytesIO(content), image.tag_v2.next
    header = content[: 16 if b"+" in content[2:4] else 8]  # A BigTIFF's is longer.
    for _ in range(_MAX_TIFF_PAGES):
        if not 0 < offset < len(content):
            return False
        page = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(offset)
        page.load(file)
        # Not every writer marks a reduced copy as one.
        is_reduced = 2 * page.get(Tag.ImageWidth, 0) <= image.tag_v2[Tag.ImageWidth] + 1
        if page.get(Tag.NewSubfileType, 0) in _TIFF_PICTURES and not is_reduced:
            return True
        offset = page.next
    return True


def _upright(image: Image.Image, reduction: int, exif_colours: bool) -> _Decoded:
    # A TIFF's tags are read from its file, which loading lets go of. A PNG's may follow its pixels.
    adobe_tiff = image.format == "TIFF" and exif.says_adobe_rgb(image)
    load_whole(image)
    adobe_rgb = adobe_tiff or ("exif" in image.info and exif.says_adobe_rgb(image))
    return _Decoded(exif.upright(image), reduction, _quantisation(image), adobe_rgb and exif_colours)


def check_array(pixels: NDArray[np.uint8]) -> None:
    if pixels.dtype != np.uint8 or not pixels.size or not (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))):
        raise ImageError(f"an array must be uint8 and (height, width, 3), not {pixels.dtype} {pixels.shape}")


def _in_rgb_order(pixels: NDArray[np.uint8], channels: Channels) -> Pixels:
    check_array(pixels)
    pixels = np.ascontiguousarray(pixels)
    if channels == "bgr" and pixels.ndim == 3:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA))
    return pixels


def _framed(decoded: _Decoded, spec: InputSpec, region: Box | None, path: str | None) -> InputImage:
    image = decoded.image
    profile, space = image.info.get("icc_profile"), colour.ADOBE_RGB if decoded.adobe_rgb else None
    if image.info.get("display_p3"):
        space = colour.DISPLAY_P3
    if region:
        if min(region[:2]) < 0 or region[2] > image.width or region[3] > image.height:
            raise UsageError(f"roi {region} reaches outside {path or 'the image'}, of {image.width} x {image.height}")
        image = image.crop(region)
    image = _opaque(_eight_bit(image))
    if spec.surround is Surround.CROP and (field := field_box(image)) != (0, 0, *image.size):
        image = image.crop(field)
    pixels = colour.to_srgb(spec.resize(image), profile, space)
    placement = spec.place(image.size)
    if pixels.shape != spec.shape:
        height, width = pixels.shape[:2]
        padded, row, column = np.full(spec.shape, spec.fill, np.uint8), spec.height - height, spec.width - width
        padded[row // 2 : row // 2 + height, column // 2 : column // 2 + width] = pixels
        pixels = padded
    frame = (image.width * decoded.reduction, image.height * decoded.reduction)
    return InputImage(pixels, path, frame, placement.magnification / decoded.reduction, decoded.quantisation)


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ImageError("floating-point pixels have no known range; save it with 8 or 16 bits")
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    if levels.min() < 0 or levels.max() > 65535:
        raise ImageError("signed or 32-bit pixels have no known range; save it with 8 or 16 bits")
    if 0 < levels.max() < 4096:
        raise ImageError("a 16-bit file that holds 12-bit or darker data; scale it to the full range")
    grey = Image.fromarray(((levels.astype(np.uint32) + 128) // 257).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _opaque(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == mode else image.convert(mode)
