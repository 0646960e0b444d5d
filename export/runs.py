"""From runs to a bundle."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from edge_uq.bundle import locations
from edge_uq.bundle.manifest import Precision, read_manifest
from edge_uq.bundle.store import Bundle
from edge_uq.calibration.fitting.measurement import CalibrationImages
from edge_uq.data.datasets import class_numbers, read_collections
from edge_uq.data.grouping import group_images
from edge_uq.data.label_files import USUAL_COLUMNS
from edge_uq.data.splits import known_splits, select
from edge_uq.errors import DataError, ExportError, UsageError
from edge_uq.export.bundling.calibration_cache import load_caches, save_caches
from edge_uq.export.bundling.graph_files import ExportedNetwork, Model
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.bundling.writer import ChangedGraphError, write_bundle
from edge_uq.export.dropout.masked_network import MaskedNetwork
from edge_uq.export.dropout.probing import EARLY_STAGES
from edge_uq.export.graph.from_torch import to_onnx
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.names import Split, SplitFingerprints
from edge_uq.progress import ProgressCallback, silent
from edge_uq.sampling.methods import Method
from edge_uq.storage import only_writer
from edge_uq.training.runs import Run

log = logging.getLogger(__name__)


def export_runs(runs: Sequence[Run], options: ExportOptions, track: ProgressCallback = silent) -> Bundle:
    """Export one run, or several as an ensemble, and return the bundle, calibrated at every T up to the options'."""
    with only_writer(options.out):
        return _export(runs, options, track)


def _export(runs: Sequence[Run], options: ExportOptions, track: ProgressCallback) -> Bundle:
    first, method = runs[0].record, options.method
    _check_runs(runs, method)
    options.check(first.classes)
    masked = [masked_network(run, method) for run in runs]
    images = _find_images(runs[0], options, track)
    stored = load_caches(runs[0].folder, needed=not images) if len(runs) == 1 else {}
    # A run keeps the calibration of the CPU's INT8 graph only.
    needs_images = options.reject or (options.for_tensorrt and options.precision is Precision.INT8)
    if images or needs_images or options.precision not in stored:
        options.check_images(images, first.classes)
    normalisations = {one.input_spec.normalisation for one in masked}
    normalisation = normalisations.pop() if len(normalisations) == 1 else None
    served = [method, *method.contains]
    if all(run.record.recipe.loss == "bsm" for run in runs):
        served.append(Method.BSM)
    model = Model(
        members=list(map(_member, runs, masked)),
        classes=first.classes,
        input=first.recipe.input_spec.model_copy(update={"normalisation": normalisation}),
        views=first.recipe.views,
        methods=tuple(dict.fromkeys(served)),
        seen=_seen(runs),
        artefacts=all(run.record.recipe.artefacts for run in runs),
    )
    is_shipped = len(runs) == 1 and locations.is_shipped(runs[0].folder)
    if is_shipped and options.precision is None and not images and not options.for_tensorrt:
        fastest = read_manifest(locations.shipped("bundle")).precision
        try:
            write_bundle(model, replace(options, precision=fastest), None, stored, track)
            return Bundle.open(options.out)
        except ChangedGraphError:
            log.warning("these libraries do not give the shipped %s graph, so this bundle is FP32, and slower", fastest)
    measured = write_bundle(model, options, images, stored, track)
    if len(runs) == 1:
        save_caches(runs[0].folder, measured, stored)
    return Bundle.open(options.out)


def _find_images(run: Run, options: ExportOptions, track: ProgressCallback) -> CalibrationImages | None:
    """Return the run's own images, recognised by their fingerprints, in `options.data` or where it was trained."""
    record = run.record
    sets = [options.data] if options.data else list(map(Path, record.data))
    if not options.data and not (sets and all(path.exists() for path in sets)):
        return None
    columns = record.columns if options.columns == USUAL_COLUMNS else options.columns
    images, data = group_images(read_collections(sets, columns), track), ", ".join(map(str, sets))
    numbers = class_numbers([image.example for image in images], record.classes)
    recorded = known_splits(images, record.seen)
    of_run = [image for image, number, split in zip(images, numbers, recorded, strict=True) if number >= 0 and split]
    found = {}
    for split in (Split.TRAIN, Split.CALIBRATION):
        found[split], expected = select(of_run, split, record.seen).images, len(record.split[split])
        if not found[split]:
            raise DataError(f"{data}: holds none of the run's {expected} {split} images; point --data at them")
        if len(found[split]) < expected:
            log.warning("%s: holds only %d of the run's %d %s images", data, len(found[split]), expected, split)
    return CalibrationImages(found[Split.CALIBRATION], found[Split.TRAIN], darker_skin=record.recipe.robust)


def _check_runs(runs: Sequence[Run], method: Method) -> None:
    first, weights = runs[0].record, [run.record.weights_sha256 for run in runs]
    for position, run in enumerate(runs):
        record = run.record
        if method is Method.BSM and record.recipe.loss != "bsm":
            raise ExportError(
                f"{run.folder}: trained with loss {record.recipe.loss}, not BSM; "
                "use --method single, or train with --loss bsm"
            )
        alike = {
            "classes": record.classes == first.classes,
            "input": record.recipe.input_spec == first.recipe.input_spec,
            "views": record.recipe.views == first.recipe.views,
            "calibration images": record.split[Split.CALIBRATION] == first.split[Split.CALIBRATION],
        }
        if differing := [name for name, same in alike.items() if not same]:
            raise UsageError(
                f"{run.folder} and {runs[0].folder} differ in {' and '.join(differing)}; "
                "train an ensemble's members on the same data and recipe, each with its own --seed"
            )
        if record.weights_sha256 and record.weights_sha256 in weights[:position]:
            raise UsageError(f"{run.folder}: the same weights twice would look like agreement; use another --seed")


def masked_network(run: Run, method: Method) -> MaskedNetwork:
    network = run.network()
    # Early stages that were taught to ignore casts and rulers notice less of a stranger, so the later ones join them.
    watched = network.stages() if run.record.recipe.artefacts else network.stages()[:EARLY_STAGES]
    stages = [(stage.end, stage.channels) for stage in watched]
    side = run.record.recipe.network_size
    spec = InputSpec(height=side, width=side, normalisation=network.normalisation)
    masked = MaskedNetwork(network, stages, spec)
    if method.varies_masks and not masked.masks:
        raise ExportError(
            f"{run.folder}: the network has no dropout, so --method {method} would show a spread that is not there; "
            "use --method tta, or train with --dropout 0.2"
        )
    return masked


def _member(run: Run, masked: MaskedNetwork) -> ExportedNetwork:
    record = run.record
    log.info("exporting %s (%s)", record.name, record.recipe.arch)
    provenance: dict[str, str | int | float] = {
        "run": record.name,
        "arch": record.recipe.arch,
        "recipe": record.recipe.name,
        "loss": record.recipe.loss,
        "weights_sha256": record.weights_sha256 or "",
    }
    return ExportedNetwork(to_onnx(masked), masked.masks, provenance, masked.logits)


def _seen(runs: Sequence[Run]) -> SplitFingerprints:
    return {split: list(dict.fromkeys(known for run in runs for known in run.record.seen[split])) for split in Split}
