"""From a file, bytes or pixels to the working square. Training and every back end come through here."""

import io
import os
import threading
import warnings
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from edge_uq import dicom, heic
from edge_uq.arrays import Square
from edge_uq.errors import EdgeUQError, ImageError, UsageError, too_many_pixels

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8]
Channels: TypeAlias = Literal["rgb", "bgr"]

MAX_PIXELS = 128_000_000
MAX_FILE_BYTES = 512_000_000
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
# The filters of `warnings` belong to the whole process.
_WARNINGS_TURN = threading.Lock()


def working_square(source: ImageSource, size: int, channels: Channels = "rgb") -> Square:
    """The upright sRGB centre square of an image, shrunk to (size, size, 3).

    `channels` declares the order of an array's colours. Transparent pixels are laid over white.
    """
    if channels not in ("rgb", "bgr") or (channels == "bgr" and not isinstance(source, np.ndarray)):
        raise UsageError(f"channels={channels!r}: use 'rgb', or 'bgr' for an array from OpenCV")
    if not isinstance(source, str | os.PathLike | bytes | Image.Image | np.ndarray):
        raise UsageError(f"an image is a path, bytes, a PIL image or an array, not a {type(source).__name__}")
    name = source_path(source) or "image"
    try:
        if isinstance(source, np.ndarray):
            return _shrink(_from_array(source, channels), size)
        if isinstance(source, Image.Image):
            return _shrink(ImageOps.exif_transpose(source), size)
        # Pillow scrambles some rotated TIFFs when it opens them by path, so it always gets a file object.
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            return _shrink(_decode(file, size), size)
    except (EdgeUQError, MemoryError) as error:
        raise ImageError(f"{name}: {str(error) or 'too large for the free memory'}") from error
    except Exception as error:  # Decoders raise nearly every built-in type on damaged data.
        cause = getattr(error, "strerror", None) or f"the image is damaged or ends early ({error}); copy it again"
        raise ImageError(f"{name}: {cause}") from error


def source_path(source: ImageSource) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _decode(file: BinaryIO, size: int) -> Image.Image:
    if file.seek(0, os.SEEK_END) > MAX_FILE_BYTES:
        raise ImageError(f"the file is larger than {MAX_FILE_BYTES // 10**6} MB; shrink or compress it")
    file.seek(0)
    start = file.read(dicom.MAGIC_END)
    file.seek(0)
    if not start:
        raise ImageError("the file is empty; copy it again")
    if dicom.is_dicom(start):
        return dicom.decode(file, MAX_PIXELS)
    if heic.is_heic(start):
        return heic.decode(file, MAX_PIXELS)
    try:
        with _WARNINGS_TURN, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image: Image.Image = Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise too_many_pixels(MAX_PIXELS) from error
    except UnidentifiedImageError as error:
        raise ImageError("not a JPEG, PNG, TIFF, BMP, WebP, HEIC or DICOM image, or its header is damaged") from error
    if image.width * image.height > MAX_PIXELS:
        raise too_many_pixels(MAX_PIXELS)
    # A JPEG decodes at a fraction of its size; twice the target keeps the final filter in charge of sharpness.
    image.draft(None, (2 * size, 2 * size))
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _from_array(pixels: NDArray[np.uint8], channels: Channels) -> Image.Image:
    if pixels.dtype != np.uint8 or not pixels.size or not (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))):
        raise ImageError(f"an array must be uint8 and (height, width, 3), not {pixels.dtype} {pixels.shape}")
    if channels == "bgr" and pixels.ndim == 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return Image.fromarray(pixels)


def _shrink(image: Image.Image, size: int) -> Square:
    profile, display_p3 = image.info.get("icc_profile"), image.info.get("display_p3")
    image = _opaque(_eight_bit(image))
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    if image.size != (size, size):
        image = image.resize((size, size), Image.Resampling.LANCZOS, box=(left, top, left + side, top + side))
    square = np.asarray(_srgb(image, profile))
    return heic.p3_to_srgb(square) if display_p3 else square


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


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        from PIL import ImageCms

        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            # Editors leave an RGB profile on a picture that they turn grey.
            if source.profile.xcolor_space.strip() == "RGB":
                image = image.convert("RGB")
            image = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
        except (OSError, ImageCms.PyCMSError) as error:
            raise ImageError(f"its colour profile cannot be applied ({error}); save it as sRGB") from error
    return image if image.mode == "RGB" else image.convert("RGB")
