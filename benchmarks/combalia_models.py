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

    def without_scc(self) -> Model:
        return self._model("dermoscopy", "without-scc", excluded_classes=["scc"])

    def without_df_and_vasc(self) -> list[Model]:
        choices = {"excluded_classes": ["df", "vasc"], "epochs": None if self.full else _FIVE_CLASS_EPOCHS}
        return [self._model("dermoscopy/ham10000", f"without-df-vasc-{s}", seed=s, **choices) for s in SEEDS]

    def other_diagnoses(self) -> Images:
        return Images.unknown("other-diagnoses", all_images(self.data / "other-diagnoses"))

    def _model(self, data: str, name: str, **choices: object) -> Model:
        recipe = COMBALIA if self.full else WHOLE_FRAME.changed(bfloat16=True)
        return Model(self.data / data, self.work / (name + "-full" * self.full), recipe.changed(**choices))
