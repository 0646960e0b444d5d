"""From a network that was trained elsewhere to a bundle."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from edge_uq.bundle.manifest import Precision
from edge_uq.bundle.signatures import making_a_bundle
from edge_uq.bundle.store import Bundle
from edge_uq.calibration.fitting.advice import refuse_training_set
from edge_uq.calibration.fitting.measurement import CalibrationImages, of_known_classes, select_held_out
from edge_uq.data.datasets import read_labelled
from edge_uq.data.grouping import group_images
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.data.splits import select
from edge_uq.decision.thresholds import DEFAULT_SENSITIVITY
from edge_uq.errors import ExportError, UsageError
from edge_uq.export.bundling.graph_files import Model
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.bundling.writer import write_bundle
from edge_uq.export.importers.description import PREPROCESSING, USUAL, Loaded, ModelDescription
from edge_uq.export.importers.harmless_views import harmless_views
from edge_uq.export.importers.onnx_models import OnnxClassifier
from edge_uq.export.importers.stated_preprocessing import stated_by_first_operations
from edge_uq.export.importers.torch_models import TorchClassifier, from_module
from edge_uq.export.importers.transforms import Transform, check_transform, describe_transform
from edge_uq.names import Split, SplitFingerprints, class_key
from edge_uq.progress import ProgressCallback, format_names, silent
from edge_uq.runtime.registry import BackendName, Engine
from edge_uq.sampling.methods import DEFAULT_T, Method
from edge_uq.storage import only_writer
from edge_uq.views import ViewRanges

log = logging.getLogger(__name__)

# How many of the labelled images a transform is checked on.
_CHECKED_IMAGES = 16
_STATISTICS = {"mean", "std"}

_Path = str | os.PathLike[str]


def export(
    module: nn.Module | _Path,
    out: _Path,
    *,
    classes: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    transform: Transform | None = None,
    data: _Path | None = None,
    training_data: _Path | None = None,
    method: Method | str | None = None,
    size: int | tuple[int, int] | None = None,
    fit: str | None = None,
    interpolation: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    channels: str | None = None,
    crop: float | None = None,
    upright: bool = False,
    views: ViewRanges | None = None,
    features: str | None = None,
    stages: Sequence[str] = (),
    critical: Sequence[str] | None = None,
    max_error: float | None = None,
    sensitivity: float = DEFAULT_SENSITIVITY,
    prevalence: float | None = None,
    no_check: Sequence[str] = (),
    reject: Sequence[_Path] = (),
    T: int = DEFAULT_T,
    precision: str = "fp32",
    engine: str = "onnx",
    backend: str = "auto",
    columns: Columns = USUAL_COLUMNS,
    bundle_version: str | None = None,
    track: ProgressCallback = silent,
) -> Bundle:
    """Export a PyTorch classifier, or the ONNX file of one, and return the bundle `out`. The module is not changed.

    It takes (N, 3, height, width), as (level / 255 - mean) / std, and gives a score for each of `classes`, in that
    order. `transform` is its evaluation's own preprocessing, from a PIL image to a tensor, and takes the place of
    `size` to `crop`. `data` is labelled images that did not train it; without them the bundle refers every image.
    `method` is `both` by default, and `tta` for an ONNX file. docs/own-models.md describes the rest.
    """
    if not isinstance(module, nn.Module | str | os.PathLike):
        raise UsageError(f"export takes a torch.nn.Module or an ONNX file's path, not a {type(module).__name__}")
    described = ModelDescription(
        classes=classes,
        rename=rename,
        size=size,
        fit=fit,
        interpolation=interpolation,
        mean=mean,
        std=std,
        channels=channels,
        crop=crop,
        upright=upright,
        views=views,
        features=features,
        stages=stages,
        training_data=Path(training_data) if training_data else None,
    )
    options = ExportOptions(
        Path(out),
        Method.named(method or (Method.BOTH if isinstance(module, nn.Module) else Method.TTA)),
        data=Path(data) if data else None,
        columns=columns,
        critical=critical,
        max_error=max_error,
        sensitivity=sensitivity,
        prevalence=prevalence,
        no_check=tuple(no_check),
        reject=tuple(map(Path, reject)),
        T=T,
        precision=Precision.named(precision),
        engine=Engine.named(engine),
        backend=BackendName.named(backend),
        bundle_version=bundle_version,
    )
    published = describe_transform(transform) if transform else ModelDescription()
    if differing := described.departures(published):
        raise UsageError(
            f"the transform ({published.input_spec()}) disagrees with the given {format_names(differing)}; "
            "leave those out, since the transform says them"
        )
    loaded = from_module(module) if isinstance(module, nn.Module) else Loaded(Path(module))
    loaded = replace(loaded, published=published.over(loaded.published), transform=transform)
    return export_model(loaded, described, options, track)


def export_model(
    loaded: Loaded, asked: ModelDescription, options: ExportOptions, track: ProgressCallback = silent
) -> Bundle:
    """Do `export`'s work, from typed options."""
    with only_writer(options.out), making_a_bundle():
        source = OnnxClassifier(loaded.network) if isinstance(loaded.network, Path) else TorchClassifier(loaded.network)
        method = options.method
        if isinstance(source, OnnxClassifier):
            if method.varies_masks:
                raise ExportError(
                    f"an ONNX file has lost its dropout, so it cannot serve {method}; use method tta or single"
                )
            loaded = replace(loaded, published=loaded.published.over(source.published))
        if method is Method.BSM:
            raise ExportError("bsm is for runs that edge-uq trained so; use method single, which is the same one pass")
        described, departs = _settle_description(source, loaded, asked)
        classes, spec = described.class_names(), described.input_spec()
        options.check(classes)
        if described.training_data and not options.data:
            raise UsageError("training images cannot calibrate a network; give other labelled images as data too")
        images, seen = _images(options.data, described, options.columns, track) if options.data else (None, {})
        if images and loaded.transform and not departs:
            spread = images.held_out[:: len(images.held_out) // _CHECKED_IMAGES + 1]
            check_transform(loaded.transform, spec, [image.example.path for image in spread])
        options.check_images(images, classes)
        network = source.network(described) if isinstance(source, OnnxClassifier) else source.network(described, method)
        network = replace(network, provenance={**network.provenance, **loaded.provenance})
        model = Model([network], classes, spec, described.view_ranges(), method.contains, seen)
        if images and method.varies_views and not described.views:
            model = replace(model, views=harmless_views(model, images, track))
        write_bundle(model, options, images, None, track)
        return Bundle.open(options.out)


def _settle_description(
    source: OnnxClassifier | TorchClassifier, loaded: Loaded, asked: ModelDescription
) -> tuple[ModelDescription, bool]:
    """Return the description to export by, and whether its preprocessing departs from the model's own, and say so."""
    published = loaded.published
    stated = asked.over_published(published)
    if stated.classes is None:
        raise UsageError("the model does not name its classes, so it needs --classes, in the order of its outputs")
    if not loaded.transform and not asked.given() >= _STATISTICS:
        first_layer_input = partial(source.first_layer_input, stated.over(loaded.usual).input_spec())
        published = _reconciled(published, stated_by_first_operations(first_layer_input))
        stated = asked.over_published(published)
    if stated.doubt and not stated.given() >= _STATISTICS:
        raise UsageError(
            f"{stated.doubt}, so ImageNet's mean and std cannot be assumed; give --mean and --std as your evaluation "
            "has them, or its transform in Python. For levels of 0 to 1 they are 0 and 1; for 0 to 255, 0 and 0.0039216"
        )
    described = stated.over(loaded.usual)
    log.info("preprocessing: %s", described.input_spec())
    _report_assumptions(stated, described.over(USUAL))
    if departures := asked.departures(published):
        log.warning("the given %s takes the place of what the model's own files say", " and ".join(departures))
    return described, bool(departures)


def _reconciled(published: ModelDescription, by_network: ModelDescription) -> ModelDescription:
    """Metadata may record a normalisation that the network applies itself, and that must not be applied twice."""
    if published.departures(by_network):
        doubt = "the model's own files state a normalisation, but the network also normalises its input itself"
        return replace(published, mean=None, std=None, doubt=doubt)
    return published.over(by_network)


def _report_assumptions(stated: ModelDescription, used: ModelDescription) -> None:
    def option(name: str) -> str:
        value = getattr(used, name)
        if isinstance(value, tuple | list):
            value = ("x" if name == "size" else ",").join(f"{number:.4g}" for number in value)
        return f"--{name} {value}"

    if assumed := [option(name) for name in PREPROCESSING if name not in stated.given()]:
        log.warning(
            "assumed, since the model does not say: %s. Give any that differs in your own evaluation", " ".join(assumed)
        )


def _images(
    data: Path, described: ModelDescription, columns: Columns, track: ProgressCallback
) -> tuple[CalibrationImages, SplitFingerprints]:
    """Return the images that calibrate and that trained the network, and their fingerprints."""
    classes = described.class_names()
    offered = of_known_classes(group_images(read_labelled(data, columns), track), classes, data)
    train = select(offered, Split.TRAIN, {}).images
    if path := described.training_data:
        train += of_known_classes(group_images(read_labelled(path, columns), track), classes, path)
    lesions = {image.example.lesion for image in train} - {""}
    trained_on = [*train, *(image for image in offered if image.example.lesion in lesions)]
    seen = {Split.TRAIN: list(dict.fromkeys(image.fingerprint.hex() for image in trained_on))}
    refuse_training_set(data, offered, seen)
    held_out = select_held_out(offered, seen, data)
    trained_classes = {class_key(image.example.label) for image in train or held_out}
    if absent := sorted({class_key(image.example.label) for image in held_out} - trained_classes):
        log.warning("no training image is of class %s, whose images will look unfamiliar", format_names(absent))
    seen[Split.CALIBRATION] = [image.fingerprint.hex() for image in held_out]
    return CalibrationImages(held_out, train), seen
