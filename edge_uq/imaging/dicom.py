"""Single-frame DICOM images, through pydicom."""

from typing import BinaryIO

import numpy as np
from PIL import Image

from edge_uq.errors import ImageError, MissingExtraError, too_many_pixels

MAGIC_END = 132


def is_dicom(start: bytes) -> bool:
    return start[128:MAGIC_END] == b"DICM"


def decode(file: BinaryIO, max_pixels: int) -> Image.Image:
    try:
        import pydicom
        from pydicom.pixels.processing import apply_color_lut
    except ModuleNotFoundError as error:
        raise MissingExtraError("pydicom", "dicom") from error

    dataset = pydicom.dcmread(file)
    if "PixelData" not in dataset:
        raise ImageError("the DICOM file holds no image")
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise ImageError(f"the DICOM file holds {dataset.NumberOfFrames} frames; save the one to be judged")
    if dataset.Rows * dataset.Columns > max_pixels:
        raise too_many_pixels(max_pixels)
    if dataset.PixelRepresentation:
        raise ImageError("signed pixels have no known range; save it as an ordinary picture")
    # GDCM is for the lossless JPEGs. Ordinary ones go through the decoder that all others do.
    if dataset.file_meta.TransferSyntaxUID == pydicom.uid.JPEGBaseline8Bit:
        dataset.pixel_array_options(decoding_plugin="pillow")
    try:
        # pydicom has already turned YBR into RGB here, though the tag still says YBR.
        pixels, bits = dataset.pixel_array, dataset.BitsStored
    except RuntimeError as error:
        raise ImageError(f"cannot be decompressed: {' '.join(str(error).split())}") from error
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)
        bits = 8 * pixels.itemsize
    if bits != 8 or pixels.dtype != np.uint8:
        pixels = np.rint(pixels * np.float32(255 / (2**bits - 1))).astype(np.uint8)
    image = Image.fromarray(255 - pixels if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels)
    image.info["icc_profile"] = dataset.get("ICCProfile")
    return image
