"""Knowledge distillation: a student learns from a teacher's cached probabilities and features."""

import hashlib
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional

from edge_uq.arrays import Integers
from edge_uq.data.datasets import class_numbers
from edge_uq.data.grouping import GroupedImage
from edge_uq.data.splits import known_splits
from edge_uq.errors import UsageError
from edge_uq.names import Split, class_key
from edge_uq.progress import ProgressCallback, format_names
from edge_uq.storage import atomic_file
from edge_uq.training.batches import ImageSet
from edge_uq.training.losses import hedged, mix
from edge_uq.training.runs import Run
from edge_uq.views import Views, plain_view

log = logging.getLogger(__name__)

TEMPERATURE = 2
TEACHER_SHARE = 0.7
"""The weight of the teacher's probabilities in the loss. The labels get the rest."""
_BATCH = 16


@dataclass(frozen=True)
class TeacherOutputs:
    """For each training image, the mean over its plain view and that view turned over."""

    logits: Tensor
    """(N, classes), in the student's order of classes."""
    features: Tensor
    """(N, D): what the teacher's last layer was given."""


class Distillation(nn.Module):
    """The part of the loss that comes from the teacher. Its one layer is trained with the student, and then dropped."""

    probabilities: Tensor
    features: Tensor

    def __init__(self, teacher: TeacherOutputs, student_features: int) -> None:
        super().__init__()
        features = teacher.features.float()
        self.projection = nn.Linear(student_features, features.shape[1])
        self.register_buffer("probabilities", teacher.logits.softmax(1), persistent=False)
        # Centred, because what all images share would otherwise be most of the cosine.
        self.register_buffer("features", functional.normalize(features - features.mean(0)), persistent=False)

    def forward(
        self,
        label_loss: Tensor,
        logits: Tensor,
        features: Tensor,
        chosen: Integers,
        spoilt: Tensor,
        partners: Tensor,
        share: float,
    ) -> Tensor:
        """Return the whole loss for the images `chosen`, whose targets are mixed as the images were.

        The divergence is that of Hinton et al. 2015, and the feature term is one minus a cosine similarity.
        """
        softened = (hedged(self.probabilities[chosen], spoilt).log() / TEMPERATURE).softmax(1)
        probabilities, wanted = mix(softened, partners, share), mix(self.features[chosen], partners, share)
        divergence = functional.kl_div((logits / TEMPERATURE).log_softmax(1), probabilities, reduction="batchmean")
        # The features of a spoilt picture must be free to show that it is spoilt.
        sound = 1 - mix(spoilt, partners, share)
        apart = (sound * (1 - functional.cosine_similarity(self.projection(features), wanted))).mean()
        return (1 - TEACHER_SHARE) * label_loss + TEACHER_SHARE * TEMPERATURE**2 * divergence + apart


def check_teacher(teacher: Run, classes: Sequence[str], splits: dict[Split, list[GroupedImage]]) -> None:
    """Refuse a teacher of other classes, or one that has learnt from the student's held-out images."""
    if sorted(map(class_key, teacher.record.classes)) != sorted(map(class_key, classes)):
        raise UsageError(
            f"{teacher.folder}: the teacher's classes ({format_names(teacher.record.classes, 20)}) are not the data's "
            f"({format_names(classes, 20)}); train it on the same classes"
        )
    known = known_splits(splits[Split.CALIBRATION] + splits[Split.TEST], teacher.record.seen)
    if leaked := sum(split in (Split.TRAIN, Split.STOPPING) for split in known):
        raise UsageError(
            f"{teacher.folder}: the teacher learnt from {leaked} of the student's calibration and test images, which "
            "would flatter every threshold; train both on the same data, with the same split shares and --split-seed"
        )


def teacher_outputs(
    teacher: Run,
    images: Sequence[GroupedImage],
    classes: Sequence[str],
    spare: Path,
    bfloat16: bool,
    track: ProgressCallback,
) -> TeacherOutputs:
    """Return the outputs for these images, from a cache in the teacher's run or, if that is read-only, in `spare`.

    `bfloat16` is the student's choice. The teacher's own may have suited another machine, and be very slow on this one.
    """
    key = hashlib.sha256(repr([teacher.record.weights_sha256, *(i.fingerprint for i in images)]).encode()).hexdigest()
    path = (teacher.folder if os.access(teacher.folder, os.W_OK) else spare) / f"outputs-{key[:16]}.safetensors"
    try:
        cached = safetensors.torch.load(path.read_bytes())
        log.info("the teacher's outputs are cached in %s", path)
    except (FileNotFoundError, SafetensorError):
        cached = _run_teacher(teacher, images, bfloat16, track)
        with atomic_file(path) as draft:
            draft.write_bytes(safetensors.torch.save(cached))
    teacher_classes = list(map(class_key, teacher.record.classes))
    return TeacherOutputs(
        cached["logits"][:, [teacher_classes.index(class_key(name)) for name in classes]], cached["features"]
    )


def _run_teacher(
    teacher: Run, images: Sequence[GroupedImage], bfloat16: bool, track: ProgressCallback
) -> dict[str, Tensor]:
    recipe, examples = teacher.record.recipe, [image.example for image in images]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network = teacher.network().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    inputs = ImageSet.load(examples, class_numbers(examples, teacher.record.classes), recipe.input_spec, track)
    plain, ranges = plain_view(recipe.views), recipe.views
    flips = np.array([-1 if ranges.flip_horizontal else 1, -1 if ranges.flip_vertical else 1, 1], np.float32)
    outputs = []
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
        for chosen in track(
            np.array_split(np.arange(len(inputs)), math.ceil(len(inputs) / _BATCH)), "Running the teacher"
        ):
            views = (plain, Views(plain.affine * flips, plain.colour, plain.size))
            first, second = (network.with_features(inputs.draw(chosen, view).to(device)) for view in views)
            outputs.append([(one.float() + other.float()).cpu() / 2 for one, other in zip(first, second, strict=True)])
    logits, features = map(torch.cat, zip(*outputs, strict=True))
    return {"logits": logits - torch.tensor(teacher.record.class_offsets or 0.0), "features": features.half()}
