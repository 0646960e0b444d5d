from collections import Counter
from pathlib import Path

import pytest

from edge_uq.datasets import Example
from edge_uq.errors import DataError
from edge_uq.label_files import read_rows
from edge_uq.parts import Part
from edge_uq.survey import Surveyed
from edge_uq.training.splits import split


def images(label, count, given="", per_lesion=1):
    names = [f"{given}/{label}/{number}" for number in range(count)]
    return [
        Surveyed(Example(Path(name), name, label, given_part=given), b"", names[number - number % per_lesion])
        for number, name in enumerate(names)
    ]


def counts(parts, label):
    return [sum(image.example.label == label for image in parts[part]) for part in Part]


def crossing(parts):
    return [group for group, n in Counter(g for p in Part for g in {i.group for i in parts[p]}).items() if n > 1]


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
    leak = Surveyed(Example(Path("copy"), "train/nv/copy", "nv", given_part="train"), b"", test[0].group)
    parts = split([*images("nv", 40, "train"), *images("nv", 16, "val"), *test, leak])
    assert counts(parts, "nv") == [40, 6, 10, 20]
    assert set(parts[Part.TEST]) == set(test)
    assert "train/nv/copy (as test/nv/0)" in caplog.text


def test_a_class_too_small_to_split_is_named():
    with pytest.raises(DataError, match=r"df \(3 of 4\)"):
        split(images("nv", 50) + images("df", 6, per_lesion=2))


def test_no_real_lesion_crosses_the_split(real_data):
    rows = read_rows(real_data / "label-files" / "HAM10000_metadata.csv")
    parts = split([Surveyed(Example(Path(row.image), row.image, row.label), b"", row.lesion) for row in rows])
    assert not crossing(parts)
    assert [len(parts[part]) / len(rows) for part in Part] == pytest.approx([0.64, 0.06, 0.1, 0.2], abs=0.005)
    assert counts(parts, "df")[2] >= 19
