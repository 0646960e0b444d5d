"""Single-frame DICOM images, through pydicom."""

import io
import zlib
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import Image

from edge_uq.errors import ImageError, MissingExtraError, too_many_pixels

if TYPE_CHECKING:
    from pydicom import Dataset

MAGIC_END = 132
# Each gives a pixel's height and then its width. The first that is present counts.
_PIXEL_SHAPES = ("PixelAspectRatio", "PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing")
_MAX_ASPECT = 10
_INFLATED_BYTES_PER_PIXEL = 4


def is_dicom(start: bytes) -> bool:
    return start[128:MAGIC_END] == b"DICM"


def decode(file: BinaryIO, max_pixels: int) -> Image.Image:
    """Return the picture with square pixels. Its `info` holds its colour profile, or says that it is Display P3."""
    try:
        import pydicom
    except ModuleNotFoundError as error:
        raise MissingExtraError("pydicom", "dicom") from error

    _check_inflated_size(file, max_pixels)
    dataset = pydicom.dcmread(file)
    if "PixelData" not in dataset:
        raise ImageError("the DICOM file holds no image")
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise ImageError(f"the DICOM file holds {dataset.NumberOfFrames} frames; save the one to be judged")
    if dataset.Rows * dataset.Columns > max_pixels:
        raise too_many_pixels(max_pixels)
    if dataset.PixelRepresentation:
        raise ImageError("signed pixels have no known range; save it as an ordinary picture")
    image = _with_square_pixels(_self_describing_jpeg(dataset) or _from_pixel_array(dataset), dataset)
    described = [dataset, *dataset.get("OpticalPathSequence", ())]
    profile = next(filter(None, (one.get("ICCProfile") for one in described)), image.info.get("icc_profile"))
    space = next(filter(None, (one.get("ColorSpace") for one in described)), "SRGB")
    if not profile and space not in ("SRGB", "DISPLAYP3"):
        raise ImageError(f"its colour space is {space}, and it holds no profile of that; save it as sRGB")
    image.info |= {"icc_profile": profile, "display_p3": not profile and space == "DISPLAYP3"}
    return image


def _check_inflated_size(file: BinaryIO, max_pixels: int) -> None:
    """pydicom inflates all of a deflated file before it reads the size, and deflate can shrink a thousandfold."""
    from pydicom import filereader, uid

    file.seek(MAGIC_END)
    header = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if header.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while piece := file.read(4096):
            if (size := size + len(inflater.decompress(piece))) > _INFLATED_BYTES_PER_PIXEL * max_pixels:
                raise too_many_pixels(max_pixels)
    file.seek(0)


def _self_describing_jpeg(dataset: "Dataset") -> Image.Image | None:
    """Return an ordinary colour JPEG as its own markers describe it, which cameras get right more often than the tag.

    A JPEG with no such marker is taken for YCbCr by its decoder. Where the tag says RGB, it is left to pydicom.
    """
    from pydicom import encaps, uid

    lossy = dataset.file_meta.TransferSyntaxUID in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
    if not (lossy and dataset.SamplesPerPixel == 3 and dataset.BitsStored == 8):
        return None
    frame = next(encaps.generate_frames(dataset.PixelData, number_of_frames=1))
    jpeg = Image.open(io.BytesIO(frame), formats=["JPEG"])
    if jpeg.size != (dataset.Columns, dataset.Rows):
        raise ImageError(f"its JPEG is {jpeg.width} x {jpeg.height}, unlike its Columns and Rows; export it again")
    components = bytes(layer[0] for layer in getattr(jpeg, "layer", ()))
    marked = "jfif" in jpeg.info or "adobe_transform" in jpeg.info or components == b"RGB"
    return jpeg if marked or dataset.PhotometricInterpretation != "RGB" else None


def _from_pixel_array(dataset: "Dataset") -> Image.Image:
    from pydicom import uid
    from pydicom.pixels.processing import apply_color_lut

    # GDCM is for the lossless JPEGs. Ordinary ones go through the decoder that all others do.
    if dataset.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit:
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
    return Image.fromarray(255 - pixels if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels)


def _with_square_pixels(image: Image.Image, dataset: "Dataset") -> Image.Image:
    """Shrink the side that is sampled more finely, so that the picture claims no detail that it lacks."""
    groups = dataset.get("SharedFunctionalGroupsSequence", ())
    described = [dataset, *(measures for group in groups for measures in group.get("PixelMeasuresSequence", ()))]
    shapes = (one[tag].value for tag in _PIXEL_SHAPES for one in described if tag in one and one[tag].VM == 2)
    # Some writers put zeros for "not known".
    aspect = next((float(height) / float(width) for height, width in shapes if height and width), 1)
    if not 1 / _MAX_ASPECT <= aspect <= _MAX_ASPECT:
        raise ImageError(f"its pixel aspect ratio of {aspect:g} cannot be right; save it with square pixels")
    size = max(1, round(image.width / max(aspect, 1))), max(1, round(image.height * min(aspect, 1)))
    return image if size == image.size else image.resize(size, Image.Resampling.LANCZOS)
