"""From runs to a bundle."""

import logging
from collections.abc import Sequence
from pathlib import Path

from edge_uq.bundle import Bundle
from edge_uq.errors import ExportError, UsageError
from edge_uq.export import calibrating
from edge_uq.export.bundling import Member, Model, write_bundle
from edge_uq.export.conversion import to_onnx
from edge_uq.export.probing import EARLY_STAGES
from edge_uq.export.targets import Target
from edge_uq.export.tracing import MaskedNetwork
from edge_uq.label_files import USUAL_COLUMNS, Columns
from edge_uq.methods import DEFAULT_T, Method
from edge_uq.parts import Part, Seen
from edge_uq.progress import Track, silent
from edge_uq.thresholds import DEFAULT_MAX_ERROR
from edge_uq.training.runs import Run

log = logging.getLogger(__name__)


def export_runs(
    runs: Sequence[Run],
    out: Path,
    method: Method = Method.BOTH,
    *,
    critical: Sequence[str] | None = None,
    max_error: float = DEFAULT_MAX_ERROR,
    data: Path | None = None,
    T: int = DEFAULT_T,
    precision: str = "fp32",
    engine: str = "onnx",
    backend: str = "auto",
    columns: Columns = USUAL_COLUMNS,
    track: Track = silent,
) -> Bundle:
    """Export one run, or several as an ensemble, and calibrate every T up to `T`.

    `out` is replaced only once the new bundle is whole.
    """
    first = runs[0].record
    _check_runs(runs, method)
    target = Target.checked(out, first.classes, critical, max_error, T, precision, engine, backend)
    masked = [masked_network(run, method) for run in runs]
    images = calibrating.find_images(runs[0], data, columns, track)
    target.check_images(images)
    stored = calibrating.stored_in(runs[0], needed=not images) if len(runs) == 1 else None
    all_bsm = all(run.record.recipe.loss == "bsm" for run in runs)
    model = Model(
        members=list(map(_member, runs, masked)),
        classes=first.classes,
        size=first.recipe.size,
        views=first.recipe.views,
        methods=tuple(dict.fromkeys([method, *method.contains, *[Method.BSM] * all_bsm])),
        seen=_seen(runs),
    )
    measured = write_bundle(model, target, images, stored, track)
    if measured and len(runs) == 1:
        calibrating.bequeath(runs[0], measured, stored)
    return Bundle.open(out)


def _check_runs(runs: Sequence[Run], method: Method) -> None:
    first = runs[0].record
    for position, run in enumerate(runs):
        record = run.record
        if method is Method.BSM and record.recipe.loss != "bsm":
            raise ExportError(
                f"{run.folder}: trained with loss {record.recipe.loss}, not BSM; "
                "use --method single, or train with --loss bsm"
            )
        alike = {
            "classes": record.classes == first.classes,
            "size": record.recipe.size == first.recipe.size,
            "views": record.recipe.views == first.recipe.views,
            "calibration images": record.split[Part.CALIBRATION] == first.split[Part.CALIBRATION],
        }
        if differing := [name for name, same in alike.items() if not same]:
            raise UsageError(
                f"{run.folder} and {runs[0].folder} differ in {' and '.join(differing)}; "
                "train an ensemble's members on the same data and recipe, each with its own --seed"
            )
        if record.weights_sha256 and any(
            other.record.weights_sha256 == record.weights_sha256 for other in runs[:position]
        ):
            raise UsageError(f"{run.folder}: the same weights twice would look like agreement; use another --seed")


def masked_network(run: Run, method: Method) -> MaskedNetwork:
    network = run.network()
    stages = [(stage.end, stage.channels) for stage in network.stages()[:EARLY_STAGES]]
    masked = MaskedNetwork(network, stages, run.record.recipe.size)
    if method.varies_masks and not masked.masks:
        raise ExportError(
            f"{run.folder}: the network has no dropout, so --method {method} would show a spread that is not there; "
            "use --method tta, or train with --dropout 0.2"
        )
    return masked


def _member(run: Run, masked: MaskedNetwork) -> Member:
    record = run.record
    log.info("exporting %s (%s)", record.name, record.recipe.arch)
    provenance: dict[str, str | int | float] = {
        "run": record.name,
        "arch": record.recipe.arch,
        "recipe": record.recipe.name,
        "loss": record.recipe.loss,
        "weights_sha256": record.weights_sha256 or "",
    }
    return Member(to_onnx(masked), masked.masks, provenance, masked.logits)


def _seen(runs: Sequence[Run]) -> Seen:
    return {part: list(dict.fromkeys(known for run in runs for known in run.record.seen[part])) for part in Part}
