"""Networks from timm or torchvision checkpoints, and from timm models on the Hugging Face hub. No code in them runs."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
import torchvision
from torch import Tensor, nn

from edge_uq.errors import ExportError, UsageError, first_line
from edge_uq.export.importers.description import ModelDescription
from edge_uq.progress import format_names
from edge_uq.training.networks import timm_model

_HOLDERS = ("state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Loaded:
    module: nn.Module
    published: ModelDescription = field(default_factory=ModelDescription)
    """What its source says about it."""


def from_hub(name: str, dropout: float | None) -> Loaded:
    """`name` is hf-hub:OWNER/MODEL, or a folder that holds such a model's files."""
    source = f"local-dir:{name}" if Path(name).is_dir() else name
    try:
        module = timm.create_model(source, pretrained=True, drop_rate=dropout)
    except Exception as error:  # The hub's client has error types of its own.
        raise ExportError(f"{name}: cannot be loaded as a timm model: {first_line(error)}") from error
    config: dict[str, Any] = module.pretrained_cfg  # type: ignore[assignment]
    crop, classes = min(config.get("crop_pct") or 1, 1), config.get("label_names") or None
    return Loaded(module, replace(_published(config), crop=crop, classes=classes))


def from_checkpoint(
    path: Path, arch: str, classes: int, size: int | tuple[int, int] | None, dropout: float | None
) -> Loaded:
    """`arch` is timm's name or torchvision's; `timm:` or `torchvision:` before it says whose."""
    weights, faults = _weights(path), []
    for library, outputs, loaded in _candidates(arch, classes, size, dropout):
        wanted = loaded.module.state_dict()
        # Wrappers such as DataParallel put their own name before every key.
        prefixes = [key.removesuffix(next(iter(wanted))) for key in weights if key.endswith(next(iter(wanted)))]
        prefix = min(prefixes, key=len, default="")
        own = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        unlike = [
            f"{key} is {_shape(own.get(key))} in the file and {_shape(wanted.get(key))} in the network"
            for key in wanted | own
            if _shape(own.get(key)) != _shape(wanted.get(key)) and not key.endswith("num_batches_tracked")
        ]
        if not unlike:
            loaded.module.load_state_dict(wanted | own)
            return loaded
        if outputs == classes:
            faults.append(
                (
                    len(unlike),
                    f"{library}'s {arch.rpartition(':')[2]} with {classes} classes: {format_names(unlike, 2)}",
                )
            )
    if not faults:
        raise UsageError(f"neither timm nor torchvision has a classifier called {arch}")
    raise ExportError(f"{path}: does not fit {min(faults)[1]}; check --arch and --classes")


def _candidates(
    arch: str, classes: int, size: int | tuple[int, int] | None, dropout: float | None
) -> Iterator[tuple[str, int, Loaded]]:
    library, _, name = arch.rpartition(":")
    for outputs in (classes, 1) if classes == 2 else (classes,):
        try:
            if library in ("", "timm") and timm.is_model(name):
                module = timm_model(name, outputs, size, dropout)
                yield "timm", outputs, Loaded(module, _published(module.pretrained_cfg))  # type: ignore[arg-type]
            if library in ("", "torchvision") and name in torchvision.models.list_models(torchvision.models):
                rate = {} if dropout is None else {"dropout": dropout}
                yield "torchvision", outputs, Loaded(torchvision.models.get_model(name, num_classes=outputs, **rate))
        except (TypeError, ValueError, RuntimeError) as error:
            if library or not timm.is_model(name):
                raise UsageError(f"{arch} cannot be built as asked: {first_line(error)}") from error


def _published(config: dict[str, Any]) -> ModelDescription:
    return ModelDescription(size=tuple(config["input_size"][-2:]), mean=config["mean"], std=config["std"])


def _weights(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ExportError(
            f"{path}: holds more than weights, or is no checkpoint, and loading it could run code; "
            "save model.state_dict() alone"
        ) from error
    except Exception as error:  # Damaged archives raise nearly every built-in type.
        raise ExportError(f"{path}: not a checkpoint that can be read: {first_line(error)}") from error
    if isinstance(stored, Mapping):
        stored = next((stored[key] for key in _HOLDERS if isinstance(stored.get(key), Mapping)), stored)
        if weights := {str(key): value for key, value in stored.items() if isinstance(value, Tensor)}:
            return weights
    raise ExportError(f"{path}: holds no state dict, on its own or under {', '.join(_HOLDERS)}")


def _shape(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else str(tuple(tensor.shape))
