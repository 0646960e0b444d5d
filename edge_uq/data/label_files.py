"""Which files beside a set's images may hold its labels, and what their columns are called."""

from pathlib import Path

from pydantic import Field

from edge_uq.folders import visible_entries
from edge_uq.schema import FrozenModel

# Where several of these agree, the earliest counts.
IMAGE_COLUMNS = (
    *("image_id", "image", "isic_id", "image_name", "img_id", "img", "img_name", "filename", "file", "image_file"),
    *("image_path", "img_path", "file_path", "path", "id"),
)
LABEL_COLUMNS = (
    *("dx", "label", "class", "diagnosis", "diagnostic", "labels", "class_name", "label_name", "benign_malignant"),
    *("target", "diagnosis_1", "diagnosis_2", "diagnosis_3"),
)
LESION_COLUMNS = ("lesion_id", "lesion")
PATIENT_COLUMNS = ("patient_id", "patient", "subject_id", "participant_id", "patient_number", "patient_no", "pat_id")

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods")


class Columns(FrozenModel):
    """The names of a label file's columns, where they are not the usual ones."""

    image: str | None = None
    label: str | None = None
    lesion: str | None = None
    attributes: tuple[str, ...] = Field(default=(), exclude=True)
    """Further columns to read, such as the sex or the site, for figures by group."""

    def choices(self) -> list[tuple[str, ...]]:
        """For the image, the label and the lesion: the names that may hold it."""
        usual = (IMAGE_COLUMNS, LABEL_COLUMNS, LESION_COLUMNS)
        return [(name,) if name else names for (_, name), names in zip(self, usual, strict=False)]


USUAL_COLUMNS = Columns()


def table_files(folder: Path) -> list[Path]:
    """Return the tables that lie in the folder itself, without the lock file of a workbook that is open."""
    return [path for path in visible_entries(folder, _TABLE_SUFFIXES) if path.is_file() and path.name[:2] != "~$"]
