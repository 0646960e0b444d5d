"""The models that lack a diagnosis, for `combalia.py` and `unseen_diagnoses.py`."""

from dataclasses import dataclass
from pathlib import Path

from sampled_runs import Images, Model, all_images

from edge_uq.training.recipes import COMBALIA, WHOLE_FRAME

SEEDS = range(3)
HOLDS = "dermoscopy/ and other-diagnoses/"
_FIVE_CLASS_EPOCHS = 12


@dataclass(frozen=True)
class Models:
    data: Path
    work: Path
    full: bool = False

    def without_scc(self) -> list[Model]:
        return self._models("dermoscopy", ["scc"])

    def without_df_and_vasc(self) -> list[Model]:
        return self._models("dermoscopy/ham10000", ["df", "vasc"], None if self.full else _FIVE_CLASS_EPOCHS)

    def other_diagnoses(self) -> Images:
        return Images.unknown("other-diagnoses", all_images(self.data / "other-diagnoses"))

    def _models(self, data: str, left_out: list[str], epochs: int | None = None) -> list[Model]:
        recipe = COMBALIA if self.full else WHOLE_FRAME.changed(bfloat16=True)
        recipe = recipe.changed(excluded_classes=left_out, epochs=epochs)
        name = "-".join(left_out) + "-full" * self.full
        return [Model(self.data / data, self.work / f"without-{name}-{s}", recipe.changed(seed=s)) for s in SEEDS]
