"""Networks in the layout of the Hugging Face hub, from timm or from transformers. No code in them runs."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from torch import nn

from edge_uq.errors import EdgeUQError, ExportError, MissingExtraError, UsageError, first_line
from edge_uq.export.importers.checkpoints import check_unused
from edge_uq.export.importers.class_names import stored_class_names
from edge_uq.export.importers.description import Loaded, ModelDescription
from edge_uq.export.importers.model_files import file_provenance, quantised, refuse_other_tasks
from edge_uq.export.importers.transforms import Transform, describe_transform
from edge_uq.progress import format_names

_FULL_DESCRIPTION = ("size", "fit", "interpolation", "mean", "std")


def from_hub(name: str, asked: ModelDescription) -> Loaded:
    """Return the network with its class names and preprocessing. `name` is a folder or [hf-hub:]OWNER/MODEL."""
    config = _config(name)
    refuse_other_tasks(name, config)
    if config.get("quantization_config"):
        raise quantised(name, "its config has a quantization_config")
    module, transform = (_from_timm if _is_timm(config) else _from_transformers)(name, asked)
    classes = stored_class_names(config, config.get("pretrained_cfg") or {})
    provenance = file_provenance(config.get("architecture") or type(module).__name__, _weight_files(name))
    if not Path(name).is_dir():
        provenance["source"] = f"hf-hub:{_location(name)}"
    loaded = Loaded(module, ModelDescription(classes=classes), provenance=provenance)
    if asked.given() >= {*_FULL_DESCRIPTION, "crop"}:
        return loaded
    if transform is None:
        if missing := [f"--{option}" for option in _FULL_DESCRIPTION if option not in asked.given()]:
            raise UsageError(
                f"{name}: has no preprocessor_config.json that can be loaded; save its image processor beside it, "
                f"or give {format_names(missing)}"
            )
        return loaded
    try:
        published = describe_transform(transform)
    except ExportError as error:
        raise ExportError(f"{name}: {error}") from error
    crop = getattr(module, "pretrained_cfg", {}).get("crop_pct") or published.crop
    return replace(loaded, published=replace(published, classes=classes, crop=crop), transform=transform)


def records_no_dropout(name: str) -> bool:
    """Return whether the model's config says that it has no dropout. A timm config never says."""
    config = _config(name)
    rates = [rate for key, rate in config.items() if "dropout" in key and isinstance(rate, float)]
    return not (_is_timm(config) or any(rates))


def _location(name: str) -> str:
    return name if Path(name).is_dir() else re.sub("^hf[-_]hub:", "", name)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except EdgeUQError:
        raise
    except Exception as error:  # The hub's client has error types of its own.
        absent = "not a run, and no such file; it " if _location(name) == name and not Path(name).is_dir() else ""
        raise ExportError(f"{name}: {absent}cannot be loaded as a Hugging Face model: {first_line(error)}") from error


@cache
def _hub_config(location: str) -> Path:
    repository, _, revision = location.partition("@")
    return Path(huggingface_hub.hf_hub_download(repository, "config.json", revision=revision or None))


def _folder(name: str) -> Path:
    return Path(name) if Path(name).is_dir() else _hub_config(_location(name)).parent


def _config(name: str) -> dict[str, Any]:
    with _loading(name):
        return dict(json.loads((_folder(name) / "config.json").read_bytes()))


def _weight_files(name: str) -> list[Path]:
    """Return the file that the model was loaded from, or its shards. Both libraries prefer safetensors."""
    patterns = ("model.safetensors", "model-*.safetensors", "pytorch_model*.bin", "*.safetensors", "*.pth")
    return next((files for pattern in patterns if (files := sorted(_folder(name).glob(pattern)))), [])


def _is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config


def _from_timm(name: str, asked: ModelDescription) -> tuple[nn.Module, Transform | None]:
    if asked.ignore_tensor:
        raise UsageError(f"{name}: timm loads all of a model's tensors; export its weights file with --arch instead")
    source = f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{_location(name)}"
    with _loading(name):
        module = timm.create_model(source, pretrained=True, drop_rate=asked.dropout)
        return module, create_transform(**resolve_data_config(model=module))


def _from_transformers(name: str, asked: ModelDescription) -> tuple[nn.Module, Transform | None]:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise MissingExtraError("transformers", "transformers") from error

    if asked.dropout is not None:
        raise UsageError(f"{name}: a transformers model has the dropout that its config records; leave out --dropout")
    location, _, revision = (name, "", "") if Path(name).is_dir() else _location(name).partition("@")
    options = {"revision": revision or "main", "trust_remote_code": False}
    with _loading(name):
        module, report = transformers.AutoModelForImageClassification.from_pretrained(
            location, dtype=torch.float32, output_loading_info=True, **options
        )
        if missing := sorted(report["missing_keys"]):
            raise ExportError(
                f"{name}: holds no weights for {format_names(missing)}, which would be random; "
                "give a model that was trained to classify images"
            )
        check_unused(name, sorted(report["unexpected_keys"]), asked.ignore_tensor or ())
        try:
            return module, transformers.AutoImageProcessor.from_pretrained(location, **options)
        except OSError:
            return module, None
