"""`edge-uq monitor`"""

import json
from itertools import chain, groupby
from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.bundle.store import Bundle
from edge_uq.cli import options
from edge_uq.cli.output import console
from edge_uq.errors import EdgeUQError, UsageError
from edge_uq.monitoring.drift import Comparison, DriftReport, compare
from edge_uq.monitoring.frames import frames_of
from edge_uq.monitoring.stored_results import StoredResult, read_rows
from edge_uq.progress import format_names

_FEW_RESULTS = 100


def monitor(
    files: Annotated[list[Path], typer.Argument(metavar="RESULTS", help="Stored results, as JSON lines or CSV.")],
    model: options.Model = None,
    last: Annotated[int | None, typer.Option(metavar="N", min=1, help="Judge only the last N images.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every comparison as JSON.")] = False,
) -> None:
    """Say whether stored results have drifted from the calibration. The exit status is 1 if they have.

    Example: edge-uq monitor results.jsonl --last 200
    """
    try:
        report, images = _judge(files, Bundle.open(model or locations.default_bundle()), last)
        print(_json(report, images) if as_json else _text(report, images), flush=True)
    # In other commands these end with status 1, which here means drift.
    except EdgeUQError as error:
        raise UsageError(str(error)) from error
    except OSError as error:
        raise UsageError(f"{error.filename or format_names(files)}: {error.strerror}") from error
    except MemoryError as error:
        raise UsageError(f"{format_names(files)}: too large for this machine's memory; give fewer rows") from error
    if report.alarm:
        raise typer.Exit(1)
    if images < _FEW_RESULTS * max(comparison.design_effect for comparison in report.comparisons):
        console.log.warning("with only %d images, only a gross change would show", images)


def _judge(files: list[Path], bundle: Bundle, last: int | None) -> tuple[DriftReport, int]:
    """Return the report, and how many frames it rests on."""
    frames = frames_of(chain.from_iterable(read_rows(file, bundle) for file in files))[-(last or 0) :]
    if not frames:
        raise UsageError(f"{format_names(files)}: holds no result to judge")
    results = [frame for frame in frames if isinstance(frame, StoredResult)]
    if others := sum(result.bundle_sha256 != bundle.sha256 for result in results):
        raise UsageError(
            f"{format_names(files)}: {others} of {len(results)} results came from another bundle than {bundle.folder}; "
            "name theirs with --model, or leave older ones out with --last"
        )
    return compare(frames, bundle), len(frames)


def _text(report: DriftReport, images: int) -> str:
    rows, drifted = [["share of the images", "calibration", "field", ""]], []
    for name, at_values in groupby(report.comparisons, lambda comparison: comparison.name):
        # A score is compared at several values, and shown at the one where it differs most.
        shown = max(at_values, key=lambda comparison: (report.drifted(comparison), comparison.effect))
        label = name if shown.above is None else f"{name} above {shown.above:g}"
        if report.drifted(shown):
            drifted.append(name)
        mark = "drift" if name in drifted else ""
        rows.append([label, f"{shown.calibration.value:.1%}", f"{shown.field.value:.1%}", mark])
    finding = f"Drift in {images} images: {format_names(drifted)}" if drifted else f"No drift found in {images} images"
    return f"{console.columns(rows)}\n\n{console.printable(finding)}."


def _json(report: DriftReport, images: int) -> str:
    def fields(one: Comparison) -> dict[str, object]:
        shares = {"calibration": one.calibration.value, "field": one.field.value}
        return {"name": one.name, "above": one.above, **shares, "p_value": one.p_value, "drift": report.drifted(one)}

    return json.dumps({"drift": report.alarm, "images": images, "comparisons": list(map(fields, report.comparisons))})
