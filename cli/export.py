"""`edge-uq export`"""

import re
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.bundle.manifest import Precision
from edge_uq.bundle.signatures import making_a_bundle
from edge_uq.bundle.store import Bundle
from edge_uq.cli import options
from edge_uq.cli.inspect import summary
from edge_uq.cli.options import option
from edge_uq.cli.output import console
from edge_uq.cli.sources import Kind, Source
from edge_uq.errors import UsageError
from edge_uq.imaging.input_spec import Fit, Interpolation
from edge_uq.runtime.registry import BackendName, Engine
from edge_uq.sampling.methods import DEFAULT_T, Method


def export(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE",
            help="A run, or several for an ensemble; a checkpoint, a Hugging Face model or an ONNX file; or with "
            "--standalone, a bundle. Default: your one run under ./models, or the shipped one.",
        ),
    ] = None,
    method: Annotated[
        Method | None,
        option("NAME", f"{options.METHODS} Default: both, which serves the others too, or tta without dropout."),
    ] = None,
    out: Annotated[Path | None, option("BUNDLE", "Default: models/NAME-METHOD.")] = None,
    bundle_version: options.BundleVersion = None,
    engine: Annotated[Engine, option(None, "tensorrt needs the GPU here.")] = Engine.ONNX,
    precision: Annotated[
        Precision | None, option(None, "Lower ones must pass a gate. Default: fp32; int8 for the shipped run.")
    ] = None,
    standalone: Annotated[
        bool, option(None, "Write one ONNX file that gives the verdict, at a fixed T (16).", "--standalone")
    ] = False,
    frame: Annotated[
        str | None, option("HxW", "With --standalone: fixed shapes for frames of this size, as NPUs need.")
    ] = None,
    critical: options.Critical = None,
    max_error: options.MaxError = None,
    sensitivity: options.Sensitivity = None,
    prevalence: options.Prevalence = None,
    no_check: options.NoCheck = None,
    reject: options.Reject = None,
    data: Annotated[
        Path | None, option("DATA", "A run's images, if they have moved; else labelled images that did not train it.")
    ] = None,
    samples: Annotated[int | None, option("N", "Calibrate every T up to this one. Default: 100.", "--T", "-T")] = None,
    backend: options.Backend = BackendName.AUTO,
    threads: options.Threads = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    lesion_column: options.LesionColumn = None,
    arch: Annotated[str | None, option("NAME", "A checkpoint's timm or torchvision architecture.")] = None,
    classes: Annotated[list[str] | None, option("A,B,...", "In the order of its outputs, if it does not say.")] = None,
    rename: Annotated[list[str] | None, option("OLD=NEW", "Another name for a class that its files name.")] = None,
    weights: Annotated[str | None, option("KEY", "Which of a checkpoint's sets of weights to take.")] = None,
    ignore_tensor: Annotated[list[str] | None, option("NAME", "A stored tensor that no prediction needs.")] = None,
    transform_input: Annotated[bool | None, option(None, "As torchvision's GoogLeNet or Inception was built.")] = None,
    dropout: Annotated[float | None, option("RATE", "The rate that it was trained with.")] = None,
    size: Annotated[str | None, option("N|HxW", "The side of its input, or the height and width.")] = None,
    fit: Annotated[
        Fit | None,
        option("NAME", "How it was given frames of another shape: crop, squash or pad. Default: its own, or crop."),
    ] = None,
    interpolation: Annotated[
        Interpolation | None, option("NAME", "nearest, bilinear, bicubic or lanczos. Default: its own, or bilinear.")
    ] = None,
    mean: Annotated[str | None, option("R,G,B", "For levels of 0 to 1. Default: its own, or ImageNet's.")] = None,
    std: Annotated[str | None, option("R,G,B", "The deviation that goes with --mean.")] = None,
    channels: Annotated[str | None, option("rgb|bgr", "The order that it takes.")] = None,
    crop: Annotated[float | None, option("SHARE", "How much of the resized side is kept, as timm's crop_pct.")] = None,
    upright: Annotated[bool, option(None, "Its subjects have a way up: turn views little.", "--upright")] = False,
    features: Annotated[str | None, option("LAYER", "For the lesion distance. Default: found.")] = None,
    stage: Annotated[list[str] | None, option("LAYER", "For the image distance. Default: found.")] = None,
    training_data: Annotated[Path | None, option("DATA", "Labelled images that trained it.")] = None,
) -> None:
    """Export a run or a model of your own to a calibrated bundle, with its dropout intact.

    Example: edge-uq export --method both
    """
    from edge_uq.export.bundling.options import ExportOptions
    from edge_uq.export.importers.description import ModelDescription
    from edge_uq.export.standalone.writer import DEFAULT_SAMPLES, check_frame, check_target, write_standalone

    if frame is not None and not standalone:
        raise UsageError("--frame fixes the input of a standalone file; give --standalone too")
    if bundle_version is not None and standalone:
        raise UsageError("a standalone file has no --bundle-version; export a bundle with it, and the file from that")
    frame_size = None if frame is None else _frame(frame)
    check_frame(frame_size)
    source = Source.of(sources or [str(locations.default_run())])
    method = method or source.default_method
    T = samples if samples is not None else DEFAULT_SAMPLES if standalone else DEFAULT_T
    described = ModelDescription(
        classes=[name for listed in classes for name in listed.split(",")] if classes else None,
        rename=dict(map(_renaming, rename)) if rename else None,
        arch=arch,
        weights=weights,
        ignore_tensor=[name for listed in ignore_tensor for name in listed.split(",")] if ignore_tensor else None,
        transform_input=transform_input,
        dropout=dropout,
        size=_size(size) if size else None,
        fit=fit,
        interpolation=interpolation,
        mean=_three("mean", mean) if mean else None,
        std=_three("std", std) if std else None,
        channels=channels,
        crop=crop,
        upright=upright or None,
        features=features,
        stages=stage or None,
        training_data=training_data,
    )
    out = out or locations.MODELS / "-".join(
        [source.name, method, *([] if precision in (None, Precision.FP32) else [str(precision)])]
    )
    asked = ExportOptions(
        out,
        method,
        data=data,
        columns=options.columns(image_column, label_column, lesion_column),
        critical=critical or None,
        max_error=options.error_limit(max_error),
        sensitivity=sensitivity,
        prevalence=prevalence,
        no_check=tuple(no_check or ()),
        reject=tuple(reject or ()),
        T=T,
        precision=precision,
        engine=engine,
        backend=backend,
        bundle_version=bundle_version,
    )
    source.check_options(described, asked, standalone)

    def write(folder: Path) -> Bundle:
        bundle = source.export(described, replace(asked, out=folder), console.track)
        console.log.info("%s", summary(bundle))
        return bundle

    with nullcontext() if source.kind is Kind.BUNDLE else making_a_bundle():
        if standalone:
            out = out if out.suffix.lower() == ".onnx" else out.with_name(f"{out.name}.onnx")
            check_target(out)
            with tempfile.TemporaryDirectory() as scratch:
                folder = source.paths[0] if source.kind is Kind.BUNDLE else write(Path(scratch) / out.stem).folder
                write_standalone(Path(folder), out, method, T, precision, frame=frame_size)
        else:
            write(out)
    print(console.printable(str(out)))


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = text.rpartition("=")
    if not (old.strip() and new.strip()):
        raise UsageError(f"--rename takes a class's name and its new one, as in melanoma=mel, not {text}")
    return old, new


def _size(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"(\d+)(?:x(\d+))?", text.strip(), re.IGNORECASE)):
        raise UsageError(f"--size takes a side or a height and width, as in 224 or 192x256, not {text}")
    return int(sides[1]), int(sides[2] or sides[1])


def _frame(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"([1-9]\d*)\s*x\s*([1-9]\d*)", text.strip(), re.IGNORECASE)):
        raise UsageError(f"--frame takes the height and then the width in pixels, as in 1080x1920, not {text}")
    return int(sides[1]), int(sides[2])


def _three(name: str, text: str) -> list[float]:
    try:
        numbers = [float(number) for number in text.replace(",", " ").split()]
    except ValueError as error:
        raise UsageError(f"--{name} takes numbers, as in 0.5,0.5,0.5, not {text}") from error
    return numbers * 3 if len(numbers) == 1 else numbers
