"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from edge_uq.errors import UsageError
from edge_uq.runtime.registry import BackendName
from edge_uq.sampling.methods import Method

if TYPE_CHECKING:
    from edge_uq.data.label_files import Columns

METHODS = (
    "dropout (Monte Carlo dropout), tta (test-time augmentation), both, single (one pass), "
    "or bsm (one pass of a network trained with bootstrapping and mixup)."
)


def option(metavar: str | None, description: str, *names: str, **limits: Any) -> Any:
    """Declare an option. Its choices, if it has any, may be given in any letter case."""
    return typer.Option(*names, metavar=metavar, help=description, case_sensitive=False, **limits)


Data = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="A folder per class, or a label file beside its images.", show_default=False),
]
Model = Annotated[Path | None, option("BUNDLE", "Default: your one bundle under ./models, or else the shipped one.")]
Samples = Annotated[
    int | None, option("N", "Samples for each image. Default: as many as it takes to settle the answer.", "--T", "-T")
]
LargestT = Annotated[int, option("N", "Calibrate every T up to this one.", "--T", "-T")]
RunMethod = Annotated[Method | None, option("NAME", f"{METHODS} Default: the bundle's own.")]
Seed = Annotated[int, option("N", "Chooses the views and masks.")]
Backend = Annotated[BackendName, option("NAME", "cpu, webgpu, cuda or tensorrt. auto takes the fastest that works.")]
Threads = Annotated[int | None, option("N", "The most cores to use. Default: all, and up to 8 for sampling.")]
Trust = Annotated[
    list[str] | None, option("PUBLIC.pem", "Open only a bundle that such a key signed. Default: EDGE_UQ_TRUST.")
]
BundleVersion = Annotated[str | None, option("TEXT", "A version of your own, for the new bundle.")]
Critical = Annotated[
    list[str] | None, option("CLASS", "A class that must not be missed, or none. Needed unless every name is known.")
]
MaxError = Annotated[
    str | None,
    option(
        "RATE|none", "Accept any class, with at most this share wrong. Default: none, or 0.05 if no class is critical."
    ),
]
Prevalence = Annotated[
    float | None, option("RATE", "The critical share of your lesions. Default: that of the calibration images.")
]
NoCheck = Annotated[list[str] | None, option("NAME", "Turn off the check of the picture that gives this reason.")]
Reject = Annotated[list[Path] | None, option("DIR", "Pictures of one kind that must never be judged, to learn from.")]
Sensitivity = Annotated[
    float | None, option("RATE", "The share of each critical class's lesions that is never cleared. Default: 0.95.")
]
ImageColumn = Annotated[str | None, option("NAME", "The column of the file names.")]
LabelColumn = Annotated[str | None, option("NAME", "The column of the classes.")]
LesionColumn = Annotated[str | None, option("NAME", "The column of the lesion ids.")]


def error_limit(text: str | None) -> float | Literal["none"] | None:
    if text is None:
        return None
    try:
        return "none" if text.lower() == "none" else float(text)
    except ValueError as error:
        raise UsageError(f"--max-error takes a rate or none, not {text}; 5% is 0.05") from error


def columns(image: str | None, label: str | None, lesion: str | None) -> "Columns":
    from edge_uq.data.label_files import Columns

    return Columns(image=image, label=label, lesion=lesion)
