import io
import json
from pathlib import Path

import numpy as np
import pytest
from drawn import blob, write_set
from PIL import Image

from edge_uq.data.datasets import read_labelled
from edge_uq.data.fingerprints import FingerprintIndex, fingerprint
from edge_uq.data.grouping import group_images
from edge_uq.data.splits import known_splits
from edge_uq.names import Split

FRAME = Image.fromarray(blob("nv", 1, 300)).crop((0, 37, 300, 262))


def encoded(image):
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()


@pytest.mark.parametrize("turn", list(Image.Transpose))
def test_a_mirrored_or_turned_copy_matches_and_no_other_lesion_does(turn):
    others = [fingerprint(encoded(Image.fromarray(blob("nv", seed, 300)))) for seed in range(2, 30)]
    index = FingerprintIndex([*others, fingerprint(encoded(FRAME))])
    assert index.matches(fingerprint(encoded(FRAME.transpose(turn))), 24) == [len(others)]


def test_a_turned_copy_stays_with_its_original(tmp_path):
    write_set(tmp_path, {"nv": 3})
    Image.fromarray(np.rot90(blob("nv", 1))).save(tmp_path / "nv" / "turned.png")
    groups = [image.group for image in group_images(read_labelled(tmp_path))]
    assert groups == ["nv/nv_0.png", "nv/nv_1.png", "nv/nv_2.png", "nv/nv_1.png"]


@pytest.mark.parametrize("split", [Split.TRAIN, Split.CALIBRATION])
def test_a_test_image_that_was_met_at_another_size_is_no_longer_a_test_image(tmp_path, split):
    images = group_images(read_labelled(write_set(tmp_path, {"nv": 2})))
    larger = fingerprint(encoded(Image.open(images[0].example.path).resize((400, 400))))
    assert larger[:32] != images[0].fingerprint[:32]
    known = {split: [larger.hex()], Split.TEST: [image.fingerprint.hex() for image in images]}
    assert known_splits(images, known) == [split, Split.TEST]


def test_a_colour_space_in_the_exif_leaves_the_fingerprint_as_it_was_stored():
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    FRAME.save(marked := io.BytesIO(), "JPEG", quality=80, exif=exif)
    assert fingerprint(marked.getvalue()) == fingerprint(encoded(FRAME))


@pytest.mark.parametrize("version", [1, 2])
def test_fingerprints_that_a_release_stored_are_still_made(tmp_path, version):
    run = json.loads((Path(__file__).parents[1] / "released" / f"format-{version}" / "run" / "run.json").read_text())
    stored = {name: known for images in run["split"].values() for name, known in images.items()}
    for path in write_set(tmp_path, {"mel": 5}).glob("*/*"):
        assert fingerprint(path).hex() == stored[f"mel/{path.name}"]
