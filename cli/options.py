"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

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

Data = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="A folder per class, or a label file beside its images.", show_default=False),
]
Model = Annotated[
    Path | None,
    typer.Option(metavar="BUNDLE", help="Default: your one bundle under ./models, or else the shipped one."),
]
Samples = Annotated[
    int | None,
    typer.Option(
        "--T", "-T", metavar="N", help="Samples for each image. Default: as many as it takes to settle the answer."
    ),
]
LargestT = Annotated[int, typer.Option("--T", "-T", metavar="N", help="Calibrate every T up to this one.")]
RunMethod = Annotated[
    Method | None, typer.Option(case_sensitive=False, metavar="NAME", help=f"{METHODS} Default: the bundle's own.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="Chooses the views and masks.")]
Backend = Annotated[
    BackendName,
    typer.Option(
        case_sensitive=False, metavar="NAME", help="cpu, webgpu, cuda or tensorrt. auto takes the fastest that works."
    ),
]
Threads = Annotated[
    int | None, typer.Option(metavar="N", help="The most cores to use. Default: all, and up to 8 for sampling.")
]
Trust = Annotated[
    list[str] | None,
    typer.Option(metavar="PUBLIC.pem", help="Open only a bundle that such a key signed. Default: EDGE_UQ_TRUST."),
]
BundleVersion = Annotated[str | None, typer.Option(metavar="TEXT", help="A version of your own, for the new bundle.")]
Critical = Annotated[
    list[str] | None,
    typer.Option(metavar="CLASS", help="A class that must not be missed, or none. Needed unless every name is known."),
]
MaxError = Annotated[
    str | None,
    typer.Option(
        metavar="RATE|none",
        help="Accept any class, with at most this share wrong. Default: none, or 0.05 if no class is critical.",
    ),
]
Prevalence = Annotated[
    float | None,
    typer.Option(metavar="RATE", help="The critical share of your lesions. Default: that of the calibration images."),
]
NoCheck = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Turn off the check of the picture that gives this reason.")
]
Reject = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", help="Pictures of one kind that must never be judged, to learn from."),
]
Sensitivity = Annotated[
    float | None,
    typer.Option(
        metavar="RATE", help="The share of each critical class's lesions that is never cleared. Default: 0.95."
    ),
]

_LABELS = "A label file with other column names"
ImageColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column of the file names.", rich_help_panel=_LABELS)
]
LabelColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column of the classes.", rich_help_panel=_LABELS)
]
LesionColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column of the lesion ids.", rich_help_panel=_LABELS)
]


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
