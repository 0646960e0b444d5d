import csv
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edge_uq.data.datasets import Example
from edge_uq.data.grouping import GroupedImage
from edge_uq.data.splits import make_split, select
from edge_uq.errors import DataError
from edge_uq.names import Split
from edge_uq.training.recipes import FINETUNE


def split(images, seed=0):
    return make_split(images, FINETUNE.split_shares, seed)


def images(label, count, given="", per_lesion=1):
    names = [f"{given}/{label}/{number}" for number in range(count)]
    return [
        GroupedImage(Example(Path(name), name, label, given_split=given), b"", names[number - number % per_lesion])
        for number, name in enumerate(names)
    ]


def counts(parts, label):
    return [sum(image.example.label == label for image in parts[part]) for part in Split]


def crossing(parts):
    return [group for group, n in Counter(g for p in Split for g in {i.group for i in parts[p]}).items() if n > 1]


def test_shares_are_64_6_10_20_with_calibration_topped_up():
    parts = split(images("nv", 1000) + images("mel", 100) + images("df", 50) + images("vasc", 4))
    assert [counts(parts, label) for label in ("nv", "mel", "df", "vasc")] == [
        [640, 60, 100, 200],
        [55, 6, 19, 20],
        [32, 3, 5, 10],
        [1, 1, 1, 1],
    ]


def test_the_split_depends_on_the_seed_and_not_on_order_or_other_classes():
    nevi = images("nv", 90, per_lesion=3)
    parts = split(nevi)
    with_others = split((nevi + images("mel", 30))[::-1])
    assert not crossing(parts)
    assert parts == {part: [i for i in members if i.example.label == "nv"] for part, members in with_others.items()}
    assert split(nevi, seed=1) != parts


def test_a_given_split_is_kept_and_its_leaks_are_reported_and_closed(caplog):
    test = images("nv", 20, "test")
    leak = GroupedImage(Example(Path("copy"), "train/nv/copy", "nv", given_split="train"), b"", test[0].group)
    parts = split([*images("nv", 40, "train"), *images("nv", 16, "val"), *test, leak])
    assert counts(parts, "nv") == [40, 6, 10, 20]
    assert set(parts[Split.TEST]) == set(test)
    assert "train/nv/copy (as test/nv/0)" in caplog.text


def test_a_class_too_small_to_split_is_named():
    with pytest.raises(DataError, match=r"df \(3 of 4\)"):
        split(images("nv", 50) + images("df", 6, per_lesion=2))


def test_no_real_lesion_crosses_the_split(real_data):
    rows = list(csv.reader((real_data / "label-files" / "HAM10000_metadata.csv").read_text().splitlines()))[1:]
    parts = split([GroupedImage(Example(Path(image), image, dx), b"", lesion) for lesion, image, dx, *_ in rows])
    assert not crossing(parts)
    assert [len(parts[part]) / len(rows) for part in Split] == pytest.approx([0.64, 0.06, 0.1, 0.2], abs=0.005)
    assert counts(parts, "df")[2] >= 19


def test_each_collection_is_split_by_itself_and_a_tiny_one_joins_the_largest():
    def collection(name, count):
        return [
            GroupedImage(replace(image.example, collection=name), b"", f"{name}{image.group}")
            for image in images("nv", count)
        ]

    parts = split(collection("a", 900) + collection("b", 100) + collection("c", 2))
    assert [sum(image.example.collection == "b" for image in parts[part]) for part in Split] == [64, 6, 10, 20]
    assert sum(map(len, parts.values())) == 1002


def picture(name, lesion=None):
    """Named `folder/met`: the folder that it lies in, and the split in which the model met it."""
    signs = np.random.default_rng(list(name.encode())).bytes(35)
    return GroupedImage(Example(Path(name), name, "nv", given_split=name.partition("/")[0]), signs, lesion or name)


@pytest.mark.parametrize(
    ("names", "train", "calibration", "test"),
    [
        ("/new", "", "/new", "/new"),
        ("train/new val/new", "train/new", "val/new", "val/new"),
        ("train/new test/new", "train/new", "", "test/new"),
        ("val/new test/new /new", "", "val/new /new", "test/new"),
        ("/train /stopping /calibration /test", "/train", "/calibration", "/test"),
        ("train/train train/calibration train/test", "train/train", "train/calibration", "train/test"),
        ("test/train test/new", "test/train", "", "test/new"),
        ("/test /new", "", "/test /new", "/test /new"),
    ],
)
def test_which_images_may_train_calibrate_and_test(names, train, calibration, test):
    offered = list(map(picture, names.split()))
    known = {part: [i.fingerprint.hex() for i in offered if i.example.name.endswith(f"/{part}")] for part in Split}
    found = [select(offered, purpose, known).images for purpose in (Split.TRAIN, Split.CALIBRATION, Split.TEST)]
    assert [" ".join(image.example.name for image in chosen) for chosen in found] == [train, calibration, test]


@pytest.mark.parametrize("folder", ["train", "test"])
def test_a_lesion_that_also_lies_under_train_or_test_does_not_calibrate(folder):
    chosen = select([picture(f"{folder}/a", "one"), picture("val/b", "one"), picture("val/c")], Split.CALIBRATION, {})
    assert [image.example.name for image in chosen.images] == ["val/c"]
    assert chosen.describe_left_out() == f"2 under {folder}/ (or of a lesion there)"
