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


@pytest.mark.parametrize("version", [1, 2])
def test_fingerprints_that_a_release_stored_are_still_made(tmp_path, version):
    run = json.loads((Path(__file__).parents[1] / "released" / f"format-{version}" / "run" / "run.json").read_text())
    stored = {name: known for images in run["split"].values() for name, known in images.items()}
    for path in write_set(tmp_path, {"mel": 5}).glob("*/*"):
        assert fingerprint(path).hex() == stored[f"mel/{path.name}"]
