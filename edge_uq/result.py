"""What a prediction says."""

from dataclasses import dataclass, field
from typing import Any

from edge_uq.sampling.methods import Method
from edge_uq.schema import StrEnum


class Verdict(StrEnum):
    ACCEPT = "accept"
    REFER = "refer"
    RETAKE = "retake"


class Reason(StrEnum):
    """Why an answer was not accepted."""

    TOO_DARK = "too-dark"
    TOO_BRIGHT = "too-bright"
    GLARE = "glare"
    BLURRED = "blurred"
    LOW_RESOLUTION = "low-resolution"
    COMPRESSED = "heavily-compressed"
    WRONG_COLOURS = "wrong-colours"
    NOISY = "noisy"
    OVERPROCESSED = "over-processed"
    HAZY = "hazy"
    NO_LESION = "no-lesion"
    UNSUITABLE = "unsuitable-picture"
    SMALL_LESION = "small-lesion"
    UNFAMILIAR_SHAPE = "unfamiliar-shape"
    UNCALIBRATED = "uncalibrated"
    NEW_CAMERA = "new-camera"
    UNFAMILIAR_IMAGE = "unfamiliar-image"
    UNFAMILIAR_LESION = "unfamiliar-lesion"
    UNFAMILIAR_SPREAD = "unfamiliar-spread"
    UNCERTAIN = "uncertain"
    CRITICAL_POSSIBLE = "critical-class-possible"
    CRITICAL_LIKELY = "critical-class-likely"
    PHOTOGRAPHS_DISAGREE = "photographs-disagree"
    PROVISIONAL = "provisional"
    REFERRED_BEFORE = "referred-before"


PLAIN_WORDS: dict[Reason, str] = {
    Reason.TOO_DARK: "The picture is too dark. Take it again with more light.",
    Reason.TOO_BRIGHT: "The picture is overexposed. Take it again with less light.",
    Reason.GLARE: "Glare hides part of the picture. Take it again without the reflection.",
    Reason.BLURRED: "The picture is out of focus, shaken, smoothed or enlarged. Take it again.",
    Reason.LOW_RESOLUTION: "The picture has too few pixels. Use the original, or a higher resolution.",
    Reason.COMPRESSED: "The file is too heavily compressed. Use the original, or a higher JPEG quality.",
    Reason.WRONG_COLOURS: "The colours are wrong or missing. Check the white balance and the channels' order.",
    Reason.NOISY: "The picture is grainy or striped. Take it again with more, and steady, light.",
    Reason.OVERPROCESSED: "The picture has been sharpened or enhanced. Use the original, with filters off.",
    Reason.HAZY: "The picture is hazy. Clean the lens and the plate, and take it again.",
    Reason.NO_LESION: "No lesion can be seen. Put it in the middle, come closer, and take the picture again.",
    Reason.UNSUITABLE: "The model must not judge this kind of picture. Use the instrument that it was made for.",
    Reason.SMALL_LESION: "The lesion is too small in the picture. Come closer.",
    Reason.UNFAMILIAR_SHAPE: "The frame's shape is unlike those that the model was checked on.",
    Reason.UNCALIBRATED: "The model has no calibration for this method, so nobody knows how often it is right.",
    Reason.NEW_CAMERA: "The model's answers have not been checked against diagnoses from this camera.",
    Reason.UNFAMILIAR_IMAGE: "The picture is unlike those that the model knows: another camera, or not a lesion.",
    Reason.UNFAMILIAR_LESION: "The lesion is unlike every kind that the model knows.",
    Reason.UNFAMILIAR_SPREAD: "The model's answers vary more than they do for familiar pictures.",
    Reason.UNCERTAIN: "The model is not sure enough of its answer.",
    Reason.CRITICAL_POSSIBLE: "A kind of lesion that must not be missed cannot be ruled out.",
    Reason.CRITICAL_LIKELY: "A kind of lesion that must not be missed is likely.",
    Reason.PHOTOGRAPHS_DISAGREE: "The photographs of this lesion got different answers.",
    Reason.PROVISIONAL: "This is only a quick first answer. Hold the camera still for the full one.",
    Reason.REFERRED_BEFORE: "This lesion was referred a moment ago, and a second look does not undo that.",
}
"""Each reason as a sentence for the person who holds the camera."""


class CalibrationStatus(StrEnum):
    MEASURED = "measured"
    INHERITED = "inherited"
    OTHER_T = "other-T"
    NONE = "none"


@dataclass(frozen=True)
class Result:
    path: str | None
    label: str
    confidence: float
    """The chance that `label` is right: its entry in `probabilities`."""
    probabilities: dict[str, float]
    """Calibrated. `label`, `confidence`, `risk` and `prediction_set` all follow from them."""
    entropy: float
    variance: float | None
    bhattacharyya: float | None
    mutual_information: float | None
    ood: bool
    ood_scores: dict[str, float]
    prediction_set: tuple[str, ...]
    verdict: Verdict
    reasons: tuple[Reason, ...]
    samples: int
    method: Method
    model: str
    backend: str
    calibration: CalibrationStatus
    risk: float | None = None
    """The sum of the critical classes' `probabilities`; None without a calibration."""
    seed: int = 0
    """It chose the views and the dropout masks."""
    bundle_sha256: str | None = None
    """Of the bundle's weights, calibration and policy."""
    image_sha256: str | None = field(default=None, compare=False)
    """Of the image file's bytes or, for an array or a PIL image, of its RGB pixels. `==` leaves it out."""

    raw_probabilities: dict[str, float] = field(default_factory=dict)
    """The plain mean of the samples."""
    photographs_sha256: tuple[str | None, ...] = field(default=(), compare=False)
    """From `predict_lesion`, the `image_sha256` of every photograph, in the order given. `==` leaves it out."""

    def as_json_dict(self) -> dict[str, Any]:
        """Return the fields as `infer --format jsonl` and the service give them."""
        return dict(vars(self))
