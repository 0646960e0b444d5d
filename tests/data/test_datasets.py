import os
import unicodedata
from collections import Counter

import pytest
from drawn import blob, write_set
from PIL import Image

from edge_uq.data.datasets import read_examples, read_labelled
from edge_uq.data.grouping import group_images
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.data.metadata import read_sheets
from edge_uq.data.splits import known_splits
from edge_uq.errors import DataError
from edge_uq.names import Split

CLEAN = "lesion_id,image_id,dx\nL1,007,mel\nL2,NA,nv\nL2,größe,nv\n"
EXPECTED = [("images/007.jpg", "mel", "l1"), ("images/NA.JPG", "nv", "l2"), ("images/größe.png", "nv", "l2")]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for name, _, _ in EXPECTED:
        (tmp_path / name).touch()
    return tmp_path


def read(folder, contents):
    (folder / "labels.csv").write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return [(example.name, example.label, example.lesion) for example in read_labelled(folder)]


SPELLINGS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "accents as two characters": unicodedata.normalize("NFD", CLEAN),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows code page": CLEAN.encode("cp1252"),
    "trailing commas": CLEAN.replace("mel\n", "mel,\n").replace("nv\n", "nv,,\n"),
    "title and empty rows": "Clinic export, 2024\n\n" + CLEAN.replace("\n", "\r\n,,\r\n"),
    "letter case and spaces": CLEAN.replace("image_id", "Image ID").replace("mel", " MEL ").replace("dx", "DX"),
    "extensions and folders": CLEAN.replace("007", "images\\007.jpg").replace("NA", "na.jpg"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_label_file_reads_the_same_however_it_was_saved(folder, spelling):
    assert read(folder, SPELLINGS[spelling]) == EXPECTED


def test_one_hot_labels_take_their_lesions_from_the_file_beside_them(folder):
    (folder / "metadata.csv").write_text("image,age,lesion_id\n007,50,L1\nNA,,L2\ngröße,5,L2\n", encoding="utf-8")
    assert read(folder, "image;MEL;NV;note\n007;1,0;0,0;seen\nNA;0E-01;1.0;\ngröße;FALSE;TRUE;new\n") == EXPECTED


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (CLEAN + "L1,007,nv\n", "line 5: 007 is both mel and nv"),
        ("image,MEL,NV\n007,1,1\n", "line 2: marked as mel and nv"),
        ("image,MEL,NV\n007,1,0\nNA,0,1\ngröße,0.7,0\n", "line 4: column mel holds '0.7'"),
        ("picture,kind\n007,mel\n", "no header row names an image column"),
        ("image,kind\n007,mel\n", "no labels"),
        ("image,dx,dx\n007,mel,nv\n", "two columns are named dx"),
        ("image,dx\n007,naevus, atypical\n", "line 2: more cells"),
        ("image,dx\n008,mel\n", "none of its images"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(folder, contents, cause):
    with pytest.raises(DataError, match=cause):
        read(folder, contents)


def test_other_tables_and_identical_copies_do_no_harm_but_a_namesake_is_refused(folder):
    (folder / "pixels.csv").write_text("a,b\n1,2\n")
    (folder / "more").mkdir()
    (folder / "more" / "007.jpg").touch()
    assert read(folder, CLEAN) == EXPECTED
    (folder / "more" / "007.jpg").write_text("another picture")
    with pytest.raises(DataError, match="007 could be"):
        read(folder, CLEAN)


def test_rows_that_are_left_out_are_counted_and_named(folder, caplog):
    assert read(folder, CLEAN + "L3,gone,nv\nL4,blank,\n") == EXPECTED
    assert "1 rows have no image and are left out: gone" in caplog.text
    assert "1 rows have no label and are left out: blank" in caplog.text


def test_folders_give_classes_and_parts(tmp_path):
    write_set(tmp_path / "Train", {"mel": 1, "nv": 1})
    write_set(tmp_path / "valid", {"MEL": 1})
    found = [(example.label, example.given_split) for example in read_labelled(tmp_path)]
    assert found == [("mel", "train"), ("nv", "train"), ("mel", "val")]
    assert [example.label for example in read_examples(tmp_path / "Train" / "nv")] == [""]
    with pytest.raises(DataError, match="no labels"):
        read_labelled(tmp_path / "Train" / "nv")


def test_a_resaved_copy_is_recognised_and_an_unreadable_file_named(tmp_path, caplog):
    write_set(tmp_path, {"nv": 20}, size=160)
    Image.fromarray(blob("nv", 3, 160)).resize((200, 200)).save(tmp_path / "nv" / "zcopy.jpg", quality=90)
    (tmp_path / "nv" / "broken.jpg").write_bytes(b"no")
    images = group_images(read_labelled(tmp_path))
    assert Counter(image.group for image in images).most_common(2) == [("nv/nv_3.png", 2), ("nv/nv_0.png", 1)]
    assert "broken.jpg" in caplog.text
    parts = known_splits(images, {Split.TRAIN: [images[-1].fingerprint.hex()]})
    assert [i.example.name for i, part in zip(images, parts, strict=True) if part] == ["nv/nv_3.png", "nv/zcopy.jpg"]


@pytest.mark.parametrize(
    ("name", "rows", "classes", "melanomas"),
    [
        ("HAM10000_metadata.csv", 10015, 7, 1113),
        ("ISIC_2019_Training_GroundTruth.csv", 25331, 8, 4522),
        ("ISIC2018_Task3_Validation_GroundTruth.csv", 193, 7, 21),
    ],
)
def test_real_label_files_give_their_published_counts(real_data, name, rows, classes, melanomas):
    sheets, _ = read_sheets(real_data / "label-files", USUAL_COLUMNS)
    counts = Counter(next(sheet for sheet in sheets if sheet.path.name == name).labels.read()[1])
    assert (counts.total(), len(counts), counts["mel"]) == (rows, classes, melanomas)


def test_columns_can_be_named_and_a_wrong_name_is_not_passed_over(folder):
    (folder / "labels.csv").write_text("Fall;Foto Nr;Befund;label\nL1;007;mel;a\nL2;NA;nv;b\nL2;größe;nv;c\n", "utf-8")
    columns = {"image": "foto nr", "label": "BEFUND", "lesion": "Fall"}
    assert [(one.name, one.label, one.lesion) for one in read_labelled(folder, Columns(**columns))] == EXPECTED
    for name in columns:
        with pytest.raises(DataError, match=f"--{name}-column"):
            read_labelled(folder, Columns(**columns | {name: "typo"}))


def test_every_conflict_and_every_image_without_a_row_is_counted_and_named(folder, caplog):
    with pytest.raises(DataError, match=r"2 rows conflict.*007 is both.*NA is both"):
        read(folder, CLEAN + "L1,007,nv\nL2,NA,mel\n")
    read(folder, "image,dx\n007,mel\nNA,nv\n")
    assert "1 images have no row and are left out: images/größe.png" in caplog.text


def test_a_huge_label_file_is_refused_unread(folder):
    (folder / "labels.csv").touch()
    os.truncate(folder / "labels.csv", 2**32)
    with pytest.raises(DataError, match="larger than 32 MB"):
        read_labelled(folder)
