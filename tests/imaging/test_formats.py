"""Files as cameras and clinics write them."""

import io
import os
import sys

import cv2
import numpy as np
import pillow_heif
import pydicom
import pytest
from drawn import blob, centre_square
from PIL import Image, ImageCms, TiffImagePlugin
from pydicom.data import get_testdata_file

from edge_uq import ImageError, UsageError
from edge_uq.folders import find_images
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.imaging.loading import MAX_FILE_BYTES, load_input_image, load_picture

PIXELS = np.concatenate([blob("nv", 1, 64)[:32], blob("mel", 1, 64)[32:]])


def heic(pixels, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(file, quality=95, chroma=444, **options)
    return file.getvalue()


def gap(source, expected):
    return np.abs(centre_square(source, len(expected)).astype(int) - expected).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "MPO"])
def test_ordinary_files_are_read_whatever_their_name(tmp_path, kind):
    picture = Image.fromarray(PIXELS)
    further = {"save_all": True, "append_images": [picture.rotate(180)]} if kind == "MPO" else {}
    picture.save(tmp_path / "a picture.JPG", kind, **({} if kind == "TIFF" else {"quality": 95}), **further)
    assert gap(tmp_path / "a picture.JPG", PIXELS) < 4


def with_further_frames(kind, *further, **options):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), kind, save_all=True, append_images=further, **options)
    return file.getvalue()


def tiff_with_pages(*pages, **options):
    """Each further page is its side in pixels, and its tags."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for number, (side, tags) in enumerate([(len(PIXELS), {}), *pages]):
            picture = Image.fromarray(PIXELS[::-1] if number else PIXELS).resize((side, side))
            picture.save(writer, "TIFF", tiffinfo=tags, **options)
            writer.newFrame()
        return file.getvalue()


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "WEBP"])
def test_a_file_with_several_pictures_is_refused(tmp_path, kind):
    (tmp_path / "two").write_bytes(with_further_frames(kind, Image.fromarray(PIXELS[::-1])))
    with pytest.raises(ImageError, match=r"two: .*several pages or frames; save the one"):
        centre_square(tmp_path / "two", 32)


@pytest.mark.parametrize("pages", [[(64, {254: 2})], [(48, {})], [(200, {})], [(16, {254: 1}), (64, {})]])
def test_a_second_page_is_found_whatever_its_size_and_place(pages):
    with pytest.raises(ImageError, match="several pages"):
        centre_square(tiff_with_pages(*pages), 32)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
@pytest.mark.parametrize(
    "pages",
    [[(48, {254: 1})], [(32, {}), (16, {})], [(64, {254: 4})], [(64, {254: 8})]],
    ids=["thumbnail", "unmarked pyramid", "mask", "depth map"],
)
def test_a_tiffs_thumbnails_and_maps_are_passed_over(pages, options):
    assert gap(tiff_with_pages(*pages, **options), PIXELS) == 0


def test_heic_is_read_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert gap(heic(PIXELS), PIXELS) < 2
    assert gap(heic(np.rot90(PIXELS).copy(), exif=exif.tobytes()), PIXELS) < 2
    with pytest.raises(ImageError, match="damaged or ends early"):
        centre_square(heic(PIXELS)[:-300], 32)


def test_heic_in_display_p3_is_converted_and_hdr_refused():
    # sRGB's pure red is (234, 51, 35) in Display P3.
    red, colours = np.full((64, 64, 3), (234, 51, 35), np.uint8), {"matrix_coefficients": 0, "full_range_flag": 1}
    assert (
        gap(heic(red, color_primaries=12, transfer_characteristics=13, **colours), np.full_like(red, (255, 0, 0))) < 4
    )
    with pytest.raises(ImageError, match="HDR"):
        centre_square(heic(red, color_primaries=9, transfer_characteristics=16, **colours), 32)


def test_without_its_extra_a_format_names_the_extra(monkeypatch):
    contents = heic(PIXELS)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"pip install '\.\[heic\]'"):
        centre_square(contents, 32)


@pytest.mark.parametrize("name", ["SC_rgb_jpeg_gdcm.dcm", "SC_rgb_gdcm_KY.dcm", "SC_rgb_dcmtk_+eb+cy+np.dcm"])
def test_compressed_dicom_is_read(name):
    expected = pydicom.dcmread(get_testdata_file("SC_rgb_rle.dcm", download=False)).pixel_array
    assert gap(get_testdata_file(name, download=False), expected) < 8


def dicom(pixels, photometric="RGB", jpeg=None, **tags):
    dataset, file = pydicom.Dataset(), io.BytesIO()
    dataset.SOPClassUID, dataset.SOPInstanceUID = pydicom.uid.VLPhotographicImageStorage, pydicom.uid.generate_uid()
    dataset.set_pixel_data(pixels, "RGB", 8)
    if jpeg:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        dataset.PixelData = pydicom.encaps.encapsulate([jpeg])
        dataset["PixelData"].is_undefined_length = True
    dataset.update({"PhotometricInterpretation": photometric, **tags})
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def saved(kind, **options):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def marked_jpeg(markers):
    """Pillow starts a YCbCr file with 18 bytes of JFIF, and an RGB one with 16 of Adobe's marker."""
    jpeg = saved("JPEG", quality=95, subsampling=0, keep_rgb="RGB" in markers)
    adobe = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x01"
    changed = {"Adobe YCbCr": jpeg[:2] + adobe + jpeg[20:], "letters RGB": jpeg[:2] + jpeg[18:]}
    return changed.get(markers, jpeg)


@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL_422"])
@pytest.mark.parametrize("markers", ["JFIF", "Adobe YCbCr", "Adobe RGB", "letters RGB"])
def test_a_jpegs_own_markers_give_its_colours_whatever_the_dicom_tag_says(markers, photometric):
    assert gap(dicom(PIXELS, photometric, marked_jpeg(markers)), PIXELS) < 3


@pytest.mark.parametrize(
    ("tags", "size"),
    [
        ({"PixelAspectRatio": [2, 1]}, (32, 64)),
        ({"PixelAspectRatio": [3, 4]}, (64, 48)),
        ({"PixelSpacing": [0.01, 0.02]}, (64, 32)),
        ({"PixelSpacing": [0, 0]}, (64, 64)),
        ({"SharedFunctionalGroupsSequence": [item(PixelMeasuresSequence=[item(PixelSpacing=[2, 1])])]}, (32, 64)),
    ],
)
def test_oblong_dicom_pixels_are_made_square(tags, size, tmp_path):
    (tmp_path / "a.dcm").write_bytes(dicom(PIXELS, **tags))
    assert load_picture(tmp_path / "a.dcm").size == size


def test_a_profile_in_the_optical_path_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    assert gap(dicom(PIXELS, OpticalPathSequence=[item(ICCProfile=swapped)]), PIXELS[..., ::-1]) < 1
    with pytest.raises(ImageError, match="colour space is ADOBERGB"):
        centre_square(dicom(PIXELS, ColorSpace="ADOBERGB"), 32)


def test_images_that_a_walk_passes_over_are_counted_and_named(tmp_path, caplog):
    for name in ("a.mpo", "b.jpg_large", "c", ".d.jpg", "._a.jpg", "e.CR2"):
        (tmp_path / name).write_bytes(saved("JPEG"))
    (tmp_path / "model.pt").write_text("no image")
    assert [path.name for path in find_images(tmp_path)] == ["a.mpo"]
    assert "4 images" in caplog.text
    assert caplog.text.rstrip().endswith("left out: .d.jpg, b.jpg_large, c, e.CR2")


def test_a_walk_finds_dicom_without_an_extension_and_never_waits_on_a_pipe(tmp_path):
    for name in ("IM000001", "1.2.840.7", "DICOMDIR"):
        (tmp_path / name).write_bytes(bytes(128) + b"DICM")
    (tmp_path / "README").write_text("notes")
    (tmp_path / "gone.jpg").symlink_to(tmp_path / "nowhere")
    (tmp_path / "loop.jpg").symlink_to(tmp_path / "loop.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    assert [path.name for path in find_images(tmp_path)] == ["1.2.840.7", "IM000001", "gone.jpg", "loop.jpg"]


def test_a_huge_or_empty_file_and_a_wrong_type_are_refused(tmp_path):
    (path := tmp_path / "a.tif").touch()
    with pytest.raises(ImageError, match="empty"):
        centre_square(path, 32)
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(ImageError, match="larger than 512 MB"):
        centre_square(path, 32)
    with pytest.raises(UsageError, match="not a NoneType"):
        centre_square(None, 32)


def decoded_otherwise(path):
    """By OpenCV or by pydicom alone, as 8-bit RGB over white."""
    if path.suffix == ".dcm":
        return pydicom.dcmread(path).pixel_array
    if path.suffix == ".jpg":
        return cv2.imread(path, cv2.IMREAD_COLOR_RGB)
    levels = np.atleast_3d(cv2.imread(path, cv2.IMREAD_UNCHANGED))
    levels = levels / np.iinfo(levels.dtype).max
    colour, alpha = levels[..., 2::-1], levels[..., 3:] if levels.shape[2] == 4 else 1
    return np.rint(255 * np.broadcast_to(alpha * colour + 1 - alpha, (*levels.shape[:2], 3))).astype(np.uint8)


def test_every_real_sample_gives_its_picture_or_a_cause(real_data):
    refused, unlike = {}, []
    paths = list(find_images(real_data / "formats"))
    for path in paths:
        try:
            centre_square(path, 32)
        except ImageError as error:
            refused[path.name] = str(error)
            continue
        if gap(path, centre_square(decoded_otherwise(path), 32)) > (
            5 if "cmyk" in path.name else 3
        ):  # CMYK without a profile has no one picture.
            unlike.append(path.name)
    assert (len(paths) > 180, unlike) == (True, [])
    assert sorted(refused) == ["16bit.MM.cropped.tif", "16bit.cropped.tif", "examples_ybr_color.dcm"]
    assert all("12-bit" in cause or "30 frames" in cause for cause in refused.values())


def test_a_deflated_dicom_file_is_read_unless_it_inflates_beyond_the_limit():
    dataset = pydicom.dcmread(get_testdata_file("SC_rgb_small_odd.dcm", download=False))
    spec, files = InputSpec(height=16, width=16), [io.BytesIO() for _ in range(3)]
    dataset.save_as(files[0])
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(files[1])
    dataset.EncapsulatedDocument = bytes(5 * 10**6)
    dataset.save_as(files[2])
    plain, deflated, bomb = (file.getvalue() for file in files)
    assert np.array_equal(*(load_input_image(one, spec, max_pixels=10**6).pixels for one in (plain, deflated)))
    assert len(bomb) < 10**4
    with pytest.raises(ImageError, match="larger than 1 megapixels"):
        load_input_image(bomb, spec, max_pixels=10**6)
