"""HEIC photographs, through pillow-heif."""

from typing import BinaryIO

import numpy as np
from PIL import Image

from edge_uq.arrays import Pixels
from edge_uq.errors import ImageError, MissingExtraError, too_many_pixels

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# The codes of ITU-T H.273.
_LIKE_SRGB, _DISPLAY_P3, _HDR_CURVES = (1, 2, 5, 6), 12, (16, 18)
_P3_TO_SRGB = np.array([[1.22494, -0.22494, 0], [-0.04206, 1.04206, 0], [-0.01964, -0.07864, 1.09828]])


def is_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _BRANDS


def decode(file: BinaryIO, max_pixels: int) -> Image.Image:
    """The primary picture, upright. Its `info` says if its colours are Display P3 without a profile to say so."""
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise MissingExtraError("pillow-heif", "heic") from error

    picture = pillow_heif.open_heif(file)
    if picture.size[0] * picture.size[1] > max_pixels:
        raise too_many_pixels(max_pixels)
    image, colours = picture.to_pillow(), picture.info.get("nclx_profile")
    if colours and not picture.info.get("icc_profile"):
        primaries = colours["color_primaries"]
        if primaries not in (*_LIKE_SRGB, _DISPLAY_P3) or colours["transfer_characteristics"] in _HDR_CURVES:
            raise ImageError("its colours are HDR or BT.2020, which have no one sRGB picture; save it as sRGB")
        image.info["display_p3"] = primaries == _DISPLAY_P3
    return image


def p3_to_srgb(pixels: Pixels) -> Pixels:
    coded = pixels / 255
    light = (np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4) @ _P3_TO_SRGB.T).clip(0, 1)
    return np.rint(255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)).astype(
        np.uint8
    )
