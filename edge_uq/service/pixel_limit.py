"""Refusing a decompression bomb by its header, before any pixel is unpacked."""

import io

from fastapi import HTTPException
from PIL import Image

from edge_uq.errors import too_many_pixels
from edge_uq.imaging import dicom, heic
from edge_uq.imaging.loading import PILLOW_FORMATS

_DEFLATED_DICOM = b"1.2.840.10008.1.2.1.99"


def check_pixels(content: bytes, maximum: int) -> None:
    # pydicom inflates all of such a file before it reads the image's size, and deflate can shrink a thousandfold.
    if dicom.is_dicom(content) and _DEFLATED_DICOM in content:
        raise HTTPException(413, "a deflated DICOM file does not say how large it is; use another transfer syntax")
    try:
        too_large = _pixels(content) > maximum
    except Image.DecompressionBombError:
        too_large = True
    except Exception:  # The decoder stops at the same damage or missing library, and names it.
        return
    if too_large:
        raise HTTPException(413, f"image: {too_many_pixels(maximum)}, or raise --max-megapixels")


def _pixels(content: bytes) -> int:
    file = io.BytesIO(content)
    if dicom.is_dicom(content):
        import pydicom

        dataset = pydicom.dcmread(file, stop_before_pixels=True)
        return int(dataset.Rows * dataset.Columns)
    if heic.is_heic(content):
        import pillow_heif

        width, height = pillow_heif.open_heif(file).size
    else:
        width, height = Image.open(file, formats=PILLOW_FORMATS).size
    return int(width * height)
