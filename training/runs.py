"""A run: the folder that training writes and export reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal

import safetensors.torch
import torch
from pydantic import model_validator

from edge_uq.bundle.versions import upgraded_run
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.errors import BundleError, UsageError
from edge_uq.names import Split, SplitFingerprints
from edge_uq.schema import FrozenModel, read_versioned
from edge_uq.storage import atomic_file, sha256, write_text
from edge_uq.training.networks import Classifier, build
from edge_uq.training.recipes import Recipe

RUN_VERSION: Final = 4
RUN_FILE = "run.json"
WEIGHTS_FILE = "weights.safetensors"
CHECKPOINT_FILE = "checkpoint.pt"
DOUBTS_FILE = "doubted-labels.csv"


class Epoch(FrozenModel):
    loss: float
    stopping_loss: float
    stopping_score: float
    doubted: int = 0


class EarlierRun(FrozenModel):
    """A run that this one learnt from: its teacher, or the one whose weights it started with."""

    arch: str
    weights_sha256: str
    other_images: tuple[str, ...]
    """The hex fingerprints of images that the earlier run learnt from and this one did not."""


class RunRecord(FrozenModel):
    format_version: Literal[1, 2, 3, 4]
    name: str
    recipe: Recipe
    classes: tuple[str, ...]
    data: tuple[str, ...]
    """Where the images were; empty in a run that is passed on without them."""
    columns: Columns = USUAL_COLUMNS
    data_sha256: str
    """Of the images' names, fingerprints and labels."""
    teacher: EarlierRun | None = None
    initial: EarlierRun | None = None
    history: tuple[Epoch, ...] = ()
    kept_epoch: int = 0
    class_offsets: tuple[float, ...] = ()
    """What rebalancing added to the last layer's bias. A student learns from its teacher without them."""
    weights_sha256: str | None = None
    """None until training has finished."""
    split: dict[Split, dict[str, str]]
    """For each split, its images' names and hex fingerprints."""

    _as_today = model_validator(mode="before")(upgraded_run)

    @property
    def seen(self) -> SplitFingerprints:
        seen = {split: list(images.values()) for split, images in self.split.items()}
        for earlier in filter(None, (self.teacher, self.initial)):
            seen[Split.TRAIN] += earlier.other_images
        return seen

    def write(self, folder: Path) -> None:
        write_text(folder / RUN_FILE, self.model_dump_json(indent=1) + "\n")


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if not (folder / RUN_FILE).is_file():
            raise UsageError(f"{folder}: not a run (it has no {RUN_FILE}); `edge-uq train` makes one")
        return cls(folder, read_versioned(RunRecord, folder / RUN_FILE, RUN_VERSION))

    def network(self) -> Classifier:
        """Return the trained network, in evaluation mode."""
        weights = self.folder / WEIGHTS_FILE
        if self.record.weights_sha256 is None:
            raise BundleError(f"{self.folder}: training has not finished; run the same `edge-uq train` to resume it")
        if not weights.is_file() or sha256(weights) != self.record.weights_sha256:
            raise BundleError(f"{weights}: missing or damaged; copy the run again")
        network = build(self.record.recipe, len(self.record.classes), pretrained=False)
        network.load_state_dict(safetensors.torch.load(weights.read_bytes()))
        return network.eval()


def write_weights(network: Classifier, folder: Path) -> str:
    """Store the weights, matrices and kernels as float16, and return the file's SHA-256.

    Biases and batch statistics are small, and can lie outside float16's range; they stay as they are.
    """
    tensors = {
        name: (value.to(torch.float16) if value.is_floating_point() and value.ndim > 1 else value).cpu().contiguous()
        for name, value in network.state_dict().items()
    }
    with atomic_file(folder / WEIGHTS_FILE) as draft:
        draft.write_bytes(safetensors.torch.save({name: value.clone() for name, value in tensors.items()}))
    return sha256(folder / WEIGHTS_FILE)
