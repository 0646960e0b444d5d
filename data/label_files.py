"""What the columns of a label file are called."""

from pydantic import Field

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


class Columns(FrozenModel):
    """The names of a label file's columns, where they are not the usual ones."""

    image: str | None = None
    label: str | None = None
    lesion: str | None = None
    attributes: tuple[str, ...] = Field(default=(), exclude=True)
    """Further columns to read, such as the sex or the site, for figures by group."""

    def choices(self) -> list[tuple[str, ...]]:
        """For the image, the label and the lesion: the names that may hold it."""
        pairs = ((self.image, IMAGE_COLUMNS), (self.label, LABEL_COLUMNS), (self.lesion, LESION_COLUMNS))
        return [(given,) if given else usual for given, usual in pairs]


USUAL_COLUMNS = Columns()
