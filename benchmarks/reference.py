"""The model card's figures: by collection, and on pictures from elsewhere. `evaluate --corruptions` gives the rest."""

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from held_back import by_split
from markdown_tables import table

from edge_uq import Predictor, Result, Verdict
from edge_uq.bundle import locations
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import Bootstrap, Estimate
from edge_uq.calibration.fitting.recalibrate import calibrate
from edge_uq.data.datasets import read_labelled
from edge_uq.data.grouping import GroupedImage, group_images
from edge_uq.folders import find_images
from edge_uq.names import Split
from edge_uq.safe_csv import csv_line

CANCERS = ("akiec", "bcc", "mel", "scc")
PARTS = ("collections", "elsewhere", "left-out")


class Answers:
    def __init__(self, predictor: Predictor, images: Sequence[GroupedImage], results: Sequence[Result]) -> None:
        balanced = [predictor.decision_rule.balanced_probabilities(result).argmax() for result in results]
        self.balanced_label = np.array(predictor.classes)[balanced]
        self.boot = Bootstrap([image.group for image in images])
        self.truth = np.array([image.example.label for image in images])
        self.label, self.confidence, self.risk, self.ood = (
            np.array([getattr(result, name) for result in results]) for name in ("label", "confidence", "risk", "ood")
        )
        self.accepted, self.retake = (
            np.array([result.verdict is verdict for result in results]) for verdict in (Verdict.ACCEPT, Verdict.RETAKE)
        )
        self.cancer, self.right = np.isin(self.truth, CANCERS), self.label == self.truth
        self.cleared = self.accepted & ~np.isin(self.label, CANCERS)

    @classmethod
    def of(cls, predictor: Predictor, images: Sequence[GroupedImage]) -> "Answers":
        return cls(predictor, images, list(predictor.predict_many(image.example.path for image in images)))

    def figures(self) -> dict[str, Estimate]:
        boot = self.boot
        truth, label = (np.where(names == "scc", "akiec", names) for names in (self.truth, self.balanced_label))
        numbers = np.unique(truth, return_inverse=True)[1]
        return {
            "cancer AUROC": boot.estimate(lambda i: metrics.auroc(self.risk[i], self.cancer[i])),
            "accuracy": boot.share(self.right),
            "balanced accuracy, `scc` as `akiec`": boot.estimate(
                lambda i: metrics.balanced_accuracy((truth == label)[i], numbers[i])
            ),
            "ECE of `confidence`": boot.estimate(lambda i: metrics.ece(self.confidence[i], self.right[i])),
            "ECE of `risk`": boot.estimate(lambda i: metrics.ece(self.risk[i], self.cancer[i])),
            "accepted": boot.share(self.accepted),
            "label right, of those accepted": boot.share(self.right, self.accepted),
            "benign lesions cleared": boot.share(self.cleared, ~self.cancer),
            "cancers cleared": boot.share(self.cleared, self.cancer),
            "melanomas cleared": boot.share(self.cleared, self.truth == "mel"),
            "flagged `ood` or `retake`": boot.share(self.ood | self.retake),
        }

    def safety(self) -> list[str]:
        shares = [(self.ood | self.retake, None), (self.cleared, self.cancer), (self.cleared, ~self.cancer)]
        return [cell(self.boot.share(*share)) for share in shares]


def cell(figure: Estimate) -> str:
    return f"{figure}, n={figure.n}" if figure.n else "-"


def collections(predictor: Predictor, images: list[GroupedImage]) -> None:
    results = dict(zip(images, predictor.predict_many(image.example.path for image in images), strict=True))
    names = sorted({image.example.collection for image in images})
    groups = {"all": images} | {name: [i for i in images if i.example.collection == name] for name in names}
    columns = [Answers(predictor, own, [results[image] for image in own]).figures() for own in groups.values()]
    print(table(["figure", *groups], [[name, *(cell(one[name]) for one in columns)] for name in columns[0]]))


def elsewhere(predictor: Predictor, data: Path) -> None:
    rows = [
        [name, *Answers.of(predictor, group_images(read_labelled(data / name))).safety()]
        for name in ("isic2018-validation", "new-clinics/uda", "new-clinics/msk", "phone-photos")
    ]
    for name in ("other-diagnoses", "photos", "breast-ultrasound"):
        results = list(predictor.predict_many(find_images(data / name), method="single"))
        flagged = np.array([result.ood or result.verdict is Verdict.RETAKE for result in results])
        rows.append([name, cell(Bootstrap(range(len(results))).share(flagged)), "-", "-"])
    print(table(["pictures", "flagged `ood` or `retake`", "cancers cleared", "benign lesions cleared"], rows))


def left_out(predictor: Predictor, calibration: list[GroupedImage], images: list[GroupedImage]) -> None:
    """The distances and thresholds are fitted again without one collection. The weights have still met it."""
    rows = []
    for name in sorted({image.example.collection for image in images}):
        with tempfile.TemporaryDirectory() as scratch:
            others = [image for image in calibration if image.example.collection != name]
            lines = [csv_line([one.example.path.name, one.example.label, one.example.lesion]) for one in others]
            for one in others:
                shutil.copy(one.example.path, scratch)
            Path(scratch, "labels.csv").write_text("".join(["image,dx,lesion_id\n", *lines]))
            # The classes that one collection alone holds would otherwise stop all clearing, and hide the answer.
            present = [label for label in CANCERS if any(one.example.label == label for one in others)]
            bundle = calibrate(Path(scratch), predictor.bundle.folder, Path(scratch, "out"), T=8, critical=present)
            with Predictor(bundle.folder) as refitted:
                own = [image for image in images if image.example.collection == name]
                rows.append([name, *Answers.of(refitted, own).safety()])
    print(table(["left out", "flagged `ood` or `retake`", "cancers cleared", "benign lesions cleared"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real images")
    parser.add_argument("--model", type=Path, default=locations.shipped("bundle"))
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all; `collections` is the main table")
    parser.add_argument("--split", action="append", type=Split, help="default: test; choose nothing on that one")
    arguments = parser.parse_args()
    predictor, parts = Predictor(arguments.model), arguments.part or PARTS
    splits = by_split(arguments.data / "dermoscopy", predictor)
    images = [image for split in arguments.split or [Split.TEST] for image in splits[split]]
    if "collections" in parts:
        collections(predictor, images)
    if "elsewhere" in parts:
        elsewhere(predictor, arguments.data)
    if "left-out" in parts:
        left_out(predictor, splits[Split.CALIBRATION], images)


if __name__ == "__main__":
    main()
