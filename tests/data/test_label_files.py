"""Label files with the headers that their makers publish."""

import logging

import numpy as np
import openpyxl
import pytest
from drawn import blob
from PIL import Image

from edge_uq.data.datasets import read_labelled
from edge_uq.data.label_files import Columns
from edge_uq.errors import DataError


@pytest.fixture
def read(tmp_path):
    """Writes the tables and empty images, and gives each image's `field` in order of name."""

    def written(tables, images="a.jpg b.jpg c.jpg", field="label", **columns):
        for name in images.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        for number, text in enumerate([tables] if isinstance(tables, str | bytes) else tables):
            (tmp_path / f"{number}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return [getattr(example, field) for example in read_labelled(tmp_path, Columns(**columns))]

    return written


PUBLISHED = {
    "ISIC 2017": (
        ["image_id,melanoma,seborrheic_keratosis\na,0.0,0.0\nb,1.0,0.0\nc,0.0,1.0", "image_id,sex,age\na,male,unknown"],
        "a.jpg a_superpixels.png b.jpg c.jpg",
        ["nevus", "melanoma", "seborrheic_keratosis"],
    ),
    "ISIC 2019": (
        "image,MEL,NV,UNK,score_weight,validation_weight\na,1.0,0.0,0.0,0.0,1.0\nb,0.0,1.0,0.0,1.0,1.0\nc,0,0,1,1,0",
        "a.jpg b.jpg c.jpg",
        ["mel", "nv", "unk"],
    ),
    "ISIC 2020": (
        "image_name,diagnosis,benign_malignant,target\na,unknown,benign,0\nb,melanoma,malignant,1\nc,nevus,benign,0",
        "jpeg/a.jpg jpeg/b.jpg jpeg/c.jpg dicom/a.dcm",
        ["benign", "malignant", "benign"],
    ),
    "MILK10k": (
        [
            "lesion_id,BCC,BEN_OTH,MEL\nIL_1,1.0,0.0,0.0\nIL_2,0.0,0.0,1.0",
            "lesion_id,image_type,isic_id\nIL_2,dermoscopic,a\nIL_1,clinical: close-up,b\nIL_1,dermoscopic,c",
            "isic_id,diagnosis_full,diagnosis_confirm_type\na,Malignant::Melanoma,histopathology",
        ],
        "a.jpg b.jpg c.jpg",
        ["mel", "bcc", "bcc"],
    ),
    "MILK10k by folder": (
        "lesion_id,BCC,MEL\nIL_1,1,0\nIL_2,0,1",
        "IL_1/a.jpg IL_1/b.jpg IL_2/c.jpg",
        ["bcc", "bcc", "mel"],
    ),
    "PAD-UFES-20": (
        "patient_id,lesion_id,smoke,diagnostic,itch,img_id\nPAT_1,8,True,NEV,UNK,a.png\nPAT_2,8,False,BCC,True,b.png",
        "imgs_part_1/a.png imgs_part_2/b.png",
        ["nev", "bcc"],
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_work_as_they_are(read, name):
    tables, images, labels = PUBLISHED[name]
    assert read(tables, images) == labels


def test_label_columns_that_disagree_are_offered(read):
    archive = "isic_id,diagnosis_1,diagnosis_3\na,Benign,Nevus\nb,Malignant,Melanoma\nc,Benign,Lentigo"
    with pytest.raises(
        DataError, match=r"--label-column from column diagnosis_1 \(benign, malignant\), column diagnosis_3"
    ):
        read(archive)
    assert read(archive, label="diagnosis_3") == ["nevus", "melanoma", "lentigo"]
    assert read("image,dx,label\na,mel,1\nb,nv,0\nc,nv,0") == ["mel", "nv", "nv"]
    with pytest.raises(DataError, match="disagree"):
        read("image,dx,label\na,mel,nv\nb,nv,mel")


def test_paths_win_over_row_numbers_and_other_image_columns_must_agree(read):
    images = "x/1.jpg x/2.jpg"
    assert read("id,photo,mask,label\n1,C:\\old\\x\\2.jpg,1.png,mel\n2,./x/1.jpg,2.png,nv", images) == ["nv", "mel"]
    with pytest.raises(DataError, match=r"line 2: columns clinic and derm .* --image-column"):
        read("clinic,derm,label\n1.jpg,2.jpg,mel", images)
    with pytest.raises(DataError, match="none of its images"):
        read("path,label\ny/1.jpg,mel", images)


def test_an_id_that_a_spreadsheet_made_a_number_still_finds_its_file(read):
    assert read("image,label\n7,mel\n8.0,nv", "007.jpg 008.jpg") == ["mel", "nv"]


@pytest.mark.parametrize(
    ("column", "cells", "splits"),
    [
        ("split", "Training,dev,TEST", ["train", "val", "test"]),
        ("usage", "train,,holdout", ["train", "", "test"]),
        ("is_valid", "False,True,False", ["train", "val", "train"]),
        ("dataset", "vidir_modern,rosendahl,vidir_modern", ["", "", ""]),
    ],
)
def test_a_split_column_is_obeyed_in_any_table(read, column, cells, splits):
    rows = "\n".join(map(",".join, zip("abc", cells.split(","), strict=True)))
    assert read(["image,dx\na,mel\nb,nv\nc,nv", f"image,{column}\n{rows}"], field="given_split") == splits


def test_a_split_that_is_not_understood_is_refused(read):
    with pytest.raises(DataError, match="line 3: column split holds fold2"):
        read("image,dx,split\na,mel,train\nb,nv,fold2")


def test_split_folders_are_known_by_their_usual_names(read):
    images = "Test_Set/mel/a.jpg dev/mel/a.jpg nv/train/a.jpg patch_test/a.jpg"
    assert read([], images, "given_split") == ["test", "val", "train", ""]
    assert read([], images) == ["mel", "mel", "nv", "patch_test"]


def test_a_patient_groups_lesions_and_a_placeholder_groups_nothing(read):
    rows = ["a,nv,1,P1", "b,nv,2,P1", "c,nv,2.0,", "d,nv,1,P2", "e,nv,NA,unknown", "f,nv,NA,-1", "g,mel,P1,"]
    groups = read("\n".join(["image,dx,lesion_id,patient_id", *rows]), ".jpg ".join("abcdefg") + ".jpg", "lesion")
    assert groups == ["patient p1"] * 3 + ["patient p2", "", "", "p1"]


@pytest.mark.parametrize("placeholder", ["N/A", "?", "unknown", "nan", "#N/A", "-", "None", "-1", "not known"])
def test_a_placeholder_is_no_class_and_a_whole_number_is_one(read, placeholder, caplog):
    assert read(f"image,label\na,1\nb,1.0\nc,{placeholder}\nd,0", "a.jpg b.jpg c.jpg d.jpg") == ["1", "1", "0"]
    assert "1 rows have no label and are left out: c" in caplog.text


def test_none_is_a_class_among_grades_and_minus_one_beside_one(read):
    assert read("image,label\na,none\nb,mild\nc,severe") == ["none", "mild", "severe"]
    assert read("image,label\na,-1\nb,1\nc,1") == ["-1", "1", "1"]


def test_rows_of_zeros_are_named_and_many_are_refused(read, caplog):
    with pytest.raises(DataError, match=r"2 rows are zero in every one-hot column \(lines 3, 4\)"):
        read("image,mel,bcc\na,1,0\nb,0,0\nc,0,0")
    assert read("image,mel,bcc\nb,0,0\nc,0,1\n" + "a,1,0\n" * 20) == ["mel", "bcc"]
    assert "1 rows are zero in every one-hot column (lines 2)" in caplog.text


def test_masks_and_overlays_are_left_out_and_named(read, tmp_path, caplog):
    drawn = "nv/a_mask.png nv/a_mask_1.png nv/a-overlay.jpg nv/masks/a.png mel/mask_b.png mel/b_Segmentation.png"
    (tmp_path / "mel").mkdir()
    Image.fromarray(np.eye(32, dtype=bool)).save(tmp_path / "mel/b_m.png")
    Image.fromarray(blob("mel", 1)).save(tmp_path / "mel/b_2.png")
    kept = ["mel/b.jpg", "mel/b_2.png", "mel/face_mask.jpg", "nv/a.jpg", "nv/b_lesion.jpg"]
    assert read([], f"{drawn} {' '.join(kept)}", "name") == kept
    assert "7 images are masks or overlays" in caplog.text


def test_a_mask_can_be_a_class(read):
    assert read([], "mask/1.jpg no_mask/1.jpg") == ["mask", "no_mask"]


def test_folders_that_only_store_images_are_no_classes_beside_a_table(read):
    with pytest.raises(DataError, match=r"--label-column .*finding"):
        read("image,lesion_id,finding\na,1,mel\nb,2,nv", "imgs_part_1/a.jpg imgs_part_2/b.jpg")


def test_a_workbook_is_read_from_the_sheet_that_holds_the_labels(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this export", "2024"])
    sheet = book.create_sheet("cases")
    for row in [["Clinic A"], [], ["Image ID", "Label"], [7, 1.0], [8, "1"], [9, 0], [10, None]]:
        sheet.append(row)
    book.save(tmp_path / "labels.xlsx")
    (tmp_path / "~$labels.xlsx").write_text("open in Excel")
    assert read([], "7.jpg 8.jpg 9.jpg 10.jpg") == ["1", "1", "0"]


def test_labels_in_a_legacy_code_page_are_not_guessed(read):
    with pytest.raises(DataError, match=r"legacy code page.*UTF-8"):
        read("image,label\na,mélanome\nb,nævus\nc,nævus\n".encode("cp1252"))
    assert read("image,label,note\na,mel,très foncé\nb,nv,\nc,nv,\n".encode("cp1252")) == ["mel", "nv", "nv"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("label", ["黑色素瘤", "👨\u200d💻 ✅", "меланома"])
def test_a_short_unicode_file_is_never_taken_for_a_code_page(read, label, encoding):
    assert read(f"image,label\na,{label}\nb,nv\nc,nv".encode(encoding)) == [label, "nv", "nv"]


def test_the_reader_says_what_it_understood(read, caplog):
    caplog.set_level(logging.INFO)
    read(["Image ID,dx,split\na,mel,train\nb,nv,train\nc,nv,test", "image,lesion_id\na,1"])
    assert caplog.messages[0].partition(": ")[2] == (
        "images from column Image ID, labels from column dx, lesions from column lesion_id of 1.csv, the split from "
        "column split; 3 images: mel 1, nv 2; split: train 2, test 1"
    )
