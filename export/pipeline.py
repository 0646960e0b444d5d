"""From runs to a bundle."""

import logging
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import numpy as np
from scipy.stats import qmc

from edge_uq import golden, homes
from edge_uq.bundle import Bundle, check_replaceable, write_tensors
from edge_uq.calibration.fitting import fit_calibration
from edge_uq.calibration.policy import make_policy
from edge_uq.engines import BackendName, open_sampler, untested_sampler
from edge_uq.errors import ExportError, UsageError
from edge_uq.export import calibrating
from edge_uq.export.conversion import to_onnx
from edge_uq.export.graphs import write_graphs
from edge_uq.export.parity import check_parity
from edge_uq.export.tracing import MaskedNetwork
from edge_uq.manifest import GOLDEN_FILE, SOBOL_FILE, Manifest, Network
from edge_uq.methods import DEFAULT_T, MAX_T, Method, check_samples
from edge_uq.progress import Track, silent
from edge_uq.storage import staged_folder
from edge_uq.survey import Part, Seen
from edge_uq.thresholds import DEFAULT_MAX_ERROR
from edge_uq.training.runs import Run
from edge_uq.views import DIMENSIONS

log = logging.getLogger(__name__)

_EARLY_STAGES = 3


def export_runs(
    runs: Sequence[Run],
    out: Path,
    method: Method = Method.BOTH,
    *,
    critical: Sequence[str] | None = None,
    max_error: float = DEFAULT_MAX_ERROR,
    data: Path | None = None,
    T: int = DEFAULT_T,
    backend: str = "auto",
    track: Track = silent,
) -> Bundle:
    """Export one run, or several as an ensemble, and calibrate every T up to `T`.

    `out` is replaced only once the new bundle is whole.
    """
    first = runs[0].record
    check_samples(T)
    _check_runs(runs, method)
    policy = make_policy(first.classes, critical, max_error)
    check_replaceable(out)
    masked = [_masked(run, method) for run in runs]
    images = calibrating.find_images(runs[0], data, track)
    all_bsm = all(run.record.recipe.loss == "bsm" for run in runs)
    with staged_folder(out) as draft:
        manifest = Manifest(
            format_version=1,
            name=out.resolve().name,
            made_by=f"edge-uq {metadata.version('edge-uq')}",
            methods=tuple(dict.fromkeys([method, *method.contains, *[Method.BSM] * all_bsm])),
            classes=first.classes,
            size=first.recipe.size,
            views=first.recipe.views,
            networks=tuple(
                _write_network(*pair, number, draft) for number, pair in enumerate(zip(runs, masked, strict=True))
            ),
        )
        bundle = Bundle(draft, manifest)
        # Stored, so that a device needs no SciPy and no later SciPy can change the views under a calibration.
        points = qmc.Sobol(DIMENSIONS, bits=16, rng=np.random.default_rng(0)).random(MAX_T)
        write_tensors(draft / SOBOL_FILE, {"points": (points * 2**16).astype(np.uint16)})
        outputs = golden.record(untested_sampler(bundle, BackendName.CPU), golden.drawn_picture(manifest.size))
        write_tensors(draft / GOLDEN_FILE, outputs)

        sampler = open_sampler(bundle, backend)
        found = None
        if images:
            found = calibrating.measure(sampler, images, method.contains, T, outputs, track)
        elif len(runs) == 1:
            found = calibrating.inherit(sampler, runs[0], method.contains, T)
        if found:
            calibration = fit_calibration(found.held, first.classes, policy).model_copy(
                update={"inherited": not images}
            )
            bundle = bundle.with_calibration(sampler.backend, calibration, found.distances)
        else:
            log.warning(
                "no calibration images: this bundle refers every image; give --data, or run `edge-uq calibrate`"
            )
        bundle.seal(_seen(runs))
    if images and found and len(runs) == 1:
        calibrating.bequeath(runs[0], found)
    return Bundle.open(out)


def default_out(runs: Sequence[Run], method: Method) -> Path:
    return homes.MODELS / "-".join([runs[0].record.name, *["ensemble"] * (len(runs) > 1), method])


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


def _masked(run: Run, method: Method) -> MaskedNetwork:
    network = run.network()
    stages = [(stage.end, stage.channels) for stage in network.stages()[:_EARLY_STAGES]]
    masked = MaskedNetwork(network, stages, run.record.recipe.size)
    if method.varies_masks and not masked.masks:
        raise ExportError(
            f"{run.folder}: the network has no dropout, so --method {method} would show a spread that is not there; "
            "use --method tta, or train with --dropout 0.2"
        )
    return masked


def _write_network(run: Run, masked: MaskedNetwork, number: int, folder: Path) -> Network:
    record = run.record
    log.info("exporting %s (%s)", record.name, record.recipe.arch)
    network = Network(
        backbone=f"backbone-{number}.onnx",
        head=f"head-{number}.onnx",
        sampler=f"sampler-{number}.onnx",
        weights=f"weights-{number}.bin",
        masks=masked.masks,
        provenance={
            "run": record.name,
            "arch": record.recipe.arch,
            "recipe": record.recipe.name,
            "loss": record.recipe.loss,
            "weights_sha256": record.weights_sha256 or "",
        },
    )
    write_graphs(to_onnx(masked), network, folder)
    gap = check_parity(masked, network, record.recipe.views, folder)
    log.info("its logits match PyTorch's within %.1e", gap)
    return network


def _seen(runs: Sequence[Run]) -> Seen:
    return {part: list(dict.fromkeys(known for run in runs for known in run.record.seen[part])) for part in Part}
