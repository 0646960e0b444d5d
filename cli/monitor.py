"""`edge-uq monitor`"""

import json
from collections import Counter
from itertools import chain, groupby
from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.bundle.store import Bundle
from edge_uq.cli import options
from edge_uq.cli.output import console
from edge_uq.errors import UsageError
from edge_uq.monitoring.drift import Comparison, DriftReport, compare
from edge_uq.monitoring.stored_results import StoredResult, read_results
from edge_uq.progress import format_names
from edge_uq.result import Reason

_FEW_RESULTS = 100
# Answers of a live stream or of several photographs, which the calibration's single images cannot have.
_NOT_OF_ONE_IMAGE = {Reason.PROVISIONAL, Reason.REFERRED_BEFORE, Reason.PHOTOGRAPHS_DISAGREE}


def monitor(
    files: Annotated[list[Path], typer.Argument(metavar="RESULTS", help="Stored results, as JSON lines or CSV.")],
    model: options.Model = None,
    last: Annotated[int | None, typer.Option(metavar="N", min=1, help="Judge only the last N images.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every comparison as JSON.")] = False,
) -> None:
    """Say whether stored results have drifted from the calibration. The exit status is 1 if they have.

    Example: edge-uq monitor results.jsonl --last 200
    """
    bundle = Bundle.open(model or locations.default_bundle())
    results = _usable(files)[-(last or 0) :]
    if others := sum(result.bundle_sha256 != bundle.sha256 for result in results):
        raise UsageError(
            f"{format_names(files)}: {others} of {len(results)} results came from another bundle than {bundle.folder}; "
            "name theirs with --model, or leave older ones out with --last"
        )
    report = compare(results, bundle)
    print(_json(report, len(results)) if as_json else _text(report, len(results)))
    if report.alarm:
        raise typer.Exit(1)
    if len(results) < _FEW_RESULTS:
        console.log.warning("with only %d images, only a gross change would show", len(results))


def _usable(files: list[Path]) -> list[StoredResult]:
    """Return the last result of each image. Counting an image twice would make chance look like drift."""
    latest: dict[object, StoredResult] = {}
    left_out: Counter[str] = Counter()
    for number, result in enumerate(chain.from_iterable(map(read_results, files))):
        if result is None:
            left_out["without an answer"] += 1
        elif _NOT_OF_ONE_IMAGE.intersection(result.reasons):
            left_out["that judge more than one picture"] += 1
        else:
            if latest.pop(image := result.image_sha256 or number, None):
                left_out["that repeat an image"] += 1
            latest[image] = result
    if left_out:
        console.log.warning("rows left out: %s", ", ".join(f"{count} {why}" for why, count in left_out.items()))
    if not latest:
        raise UsageError(f"{format_names(files)}: holds no result to judge")
    return list(latest.values())


def _text(report: DriftReport, images: int) -> str:
    rows, drifted = [["share of the images", "calibration", "field", ""]], []
    for name, own in groupby(report.comparisons, lambda comparison: comparison.name):
        # A score is compared at several values, and shown at the one where it differs most.
        shown = max(own, key=lambda comparison: (report.drifted(comparison), comparison.effect))
        label = name if shown.above is None else f"{name} above {shown.above:g}"
        drifted += [name] * report.drifted(shown)
        rows.append([label, f"{shown.calibration.value:.1%}", f"{shown.field.value:.1%}", "drift" * (name in drifted)])
    finding = (
        f"Drift in {images} images: {format_names(drifted)}." if drifted else f"No drift found in {images} images."
    )
    return f"{console.columns(rows)}\n\n{console.printable(finding)}"


def _json(report: DriftReport, images: int) -> str:
    def fields(one: Comparison) -> dict[str, object]:
        shares = {"calibration": one.calibration.value, "field": one.field.value}
        return {"name": one.name, "above": one.above, **shares, "p_value": one.p_value, "drift": report.drifted(one)}

    return json.dumps({"drift": report.alarm, "images": images, "comparisons": list(map(fields, report.comparisons))})
