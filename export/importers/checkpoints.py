"""Networks from timm or torchvision checkpoints. Every tensor in the file is used, or is named."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from edge_uq.errors import ExportError, UsageError, first_line
from edge_uq.export.importers.checkpoint_files import Checkpoint, read_checkpoint
from edge_uq.export.importers.description import DEFAULT_SIZE, Loaded, ModelDescription
from edge_uq.export.importers.model_files import configs_beside, file_provenance, quantised
from edge_uq.export.importers.stated_preprocessing import STATISTICS, stated_preprocessing
from edge_uq.progress import format_names

log = logging.getLogger(__name__)

# What a training loop keeps for itself, and no network reads.
_TRAINING_RECORD = re.compile(
    r"(\w+_)?(optim(i[sz]ers?)?|sched(ulers?)?|loss(es)?|criterion|callbacks|loops|history|metrics?|rng|random|seed"
    r"|epochs?|steps?|iter(ation)?s?|lr|acc(uracy)?\d?|prec\d|auc|auroc|f1|n_averaged|num_updates|initted)"
    r"(_(states?|state_dict|dict|fn|func|function|weights?|history))?|best_score|(class|pos)_weights?"
)
# The options of timm's training script that change the network and not its tensors, and its constructors' names.
_TIMM_ARGUMENTS = {"gp": "global_pool", "bn_eps": "bn_eps", "drop": "drop_rate"}
_RESCALING = ("googlenet", "inception_v3")

_Weights = dict[str, Tensor]


def from_checkpoint(path: Path, asked: ModelDescription) -> Loaded:
    """Return the network. `asked.arch` is timm's name or torchvision's; `timm:` or `torchvision:` says whose."""
    checkpoint = read_checkpoint(path)
    for name, tensor in checkpoint.tensors.items():
        if tensor.is_quantized or (name.endswith("weight") and tensor.ndim > 1 and tensor.element_size() == 1):
            raise quantised(path, f"{name} is {tensor.dtype}")
    published = stated_preprocessing(*checkpoint.settings, *configs_beside(path))
    described = replace(asked.over_published(published), arch=_architecture(path, checkpoint, asked.arch))
    if missing := sorted({"arch", "classes"} - described.given()):
        raise UsageError(f"{path}: this checkpoint needs {' and '.join(f'--{name}' for name in missing)}")
    fitting = _fitting_networks(path, described, checkpoint)
    if "torchvision" in fitting and _name(described) in _RESCALING and asked.transform_input is None:
        raise UsageError(
            f"{path}: does not record the transform_input switch of torchvision's {_name(described)}, which rescales "
            "the input. Give --transform-input if it started from torchvision's pretrained weights, and "
            "--no-transform-input if it did not"
        )
    # The library whose network takes the most tensors comes first.
    library = max(fitting, key=lambda name: len(fitting[name][0].state_dict()))
    module, prefixes = fitting[library]
    wanted, stored = module.state_dict(), checkpoint.tensors
    sets = {prefix: {key: stored[prefix + key] for key in wanted if prefix + key in stored} for prefix in prefixes}
    module.load_state_dict(wanted | _chosen(path, sets, asked.weights))
    read = {name for field in ("mean", "std") if getattr(published, field) for name in STATISTICS[field]}
    taken = {prefix + key for prefix in prefixes for key in wanted} | read
    check_unused(path, [name for name in stored if name not in taken], asked.ignore_tensor or ())
    usual = _usual(module) if library == "timm" else ModelDescription()
    provenance = file_provenance(str(described.arch), [path]) | {"library": library}
    return Loaded(module, published, usual, provenance=provenance)


def _fitting_networks(
    path: Path, described: ModelDescription, checkpoint: Checkpoint
) -> dict[str, tuple[nn.Module, list[str]]]:
    """Return, by library, each network that the weights fit, with the prefixes under which they lie."""
    classes, fitting, faults = len(described.class_names()), {}, []
    for outputs in (classes, 1) if classes == 2 else (classes,):
        for library, module in _candidates(described, outputs, checkpoint):
            sets = _weight_sets(checkpoint.tensors, module.state_dict())
            if whole := [prefix for prefix, unlike in sets.items() if not unlike]:
                fitting[library] = module, whole
            elif outputs == classes:
                unlike = min(sets.values(), key=len)
                faults.append((len(unlike), library, format_names(unlike, 2)))
        if fitting:
            return fitting
    if not faults:
        raise UsageError(f"neither timm nor torchvision has a classifier called {described.arch}")
    _, library, mismatches = min(faults)
    raise ExportError(
        f"{path}: does not fit {library}'s {_name(described)} with {classes} classes: {mismatches}; check --arch and "
        "--classes, or export a network with layers of its own from Python"
    )


def check_unused(source: Path | str, names: Iterable[str], ignored: Sequence[str]) -> None:
    """Refuse tensors that the network did not take, unless they are a training loop's or the user has named them."""
    records: dict[str, None] = {}
    unexplained = []
    for name in names:
        parts = name.split(".")
        if name.endswith("num_batches_tracked") or any(fnmatchcase(f".{name}.", f"*.{one}.*") for one in ignored):
            continue
        if found := [n for n, part in enumerate(parts) if _TRAINING_RECORD.fullmatch(part)]:
            records[".".join(parts[: found[0] + 1])] = None
        else:
            unexplained.append(name)
    if unexplained:
        raise ExportError(
            f"{source}: the network has no place for {format_names(unexplained, 8)}, so its answers might not be "
            "yours. Export the whole module from Python, which keeps them. If they play no part in a prediction, or "
            "are a normalisation that you give as --mean and --std, name each with --ignore-tensor"
        )
    if records:
        log.info("%s: left out as records of its training: %s", source, format_names(records, 20))


def _name(described: ModelDescription) -> str:
    return (described.arch or "").rpartition(":")[2]


def _architecture(path: Path, checkpoint: Checkpoint, asked: str | None) -> str | None:
    """Return the architecture. Some differ in no tensor's shape, so the file's word on it is not passed over."""

    def is_known(name: object) -> bool:
        return isinstance(name, str) and (timm.is_model(name) or name in torchvision.models.list_models())

    keys = ("arch", "architecture", "model", "model_name")
    stored = next(filter(is_known, (record.get(key) for record in checkpoint.settings for key in keys)), None)
    if stored and asked and stored.partition(".")[0] != asked.rpartition(":")[2].partition(".")[0]:
        raise UsageError(f"{path}: was saved from {stored}, but --arch says {asked}; leave out --arch")
    return asked or stored


def _candidates(described: ModelDescription, outputs: int, checkpoint: Checkpoint) -> Iterator[tuple[str, nn.Module]]:
    library, _, name = (described.arch or "").rpartition(":")
    switched = described.transform_input is not None
    if switched and (name not in _RESCALING or library == "timm"):
        raise UsageError(f"--transform-input is a switch of torchvision's {' and '.join(_RESCALING)} alone")
    in_timm = library in ("", "timm") and timm.is_model(name) and not switched
    try:
        if in_timm:
            yield "timm", timm.create_model(name, num_classes=outputs, **_timm_options(described, checkpoint))
        if library in ("", "torchvision") and name in torchvision.models.list_models(torchvision.models):
            options: dict[str, Any] = {} if described.dropout is None else {"dropout": described.dropout}
            if name in _RESCALING:
                auxiliary = any(re.search(r"(^|\.)(aux1|AuxLogits)\.", key) for key in checkpoint.tensors)
                options |= {
                    "aux_logits": auxiliary,
                    "init_weights": False,
                    "transform_input": described.transform_input,
                }
            if name.startswith("vit_"):
                options["image_size"] = described.input_spec().height
            yield "torchvision", torchvision.models.get_model(name, num_classes=outputs, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        if library or not in_timm:
            raise UsageError(f"{described.arch} cannot be built as asked: {first_line(error)}") from error


def _timm_options(described: ModelDescription, checkpoint: Checkpoint) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for record in (record for record in checkpoint.settings if "gp" in record or "model_kwargs" in record):
        options |= {name: record[key] for key, name in _TIMM_ARGUMENTS.items() if record.get(key) is not None}
        # What the file says is data: it may shape the network, and may not name a file or a hub model to load.
        extra = record["model_kwargs"] if isinstance(record.get("model_kwargs"), Mapping) else {}
        options |= {key: one for key, one in extra.items() if not re.search("pretrained|checkpoint|cache|classes", key)}
    if described.dropout is not None:
        options["drop_rate"] = described.dropout
    defaults = timm.get_pretrained_cfg(_name(described).partition(".")[0])
    return options | ({"img_size": described.size} if described.size and defaults and defaults.fixed_input_size else {})


def _usual(module: nn.Module) -> ModelDescription:
    """Return the preprocessing that timm's training would have given this architecture."""
    config: dict[str, Any] = module.pretrained_cfg  # type: ignore[assignment]
    size = tuple(config.get("input_size", (DEFAULT_SIZE,) * 2)[-2:])
    return ModelDescription(size=size, mean=config["mean"], std=config["std"], interpolation=config["interpolation"])


def _weight_sets(tensors: _Weights, wanted: _Weights) -> dict[str, list[str]]:
    """Return each prefix under which the network's first tensor lies, with what does not fit there.

    A holder such as `state_dict` and a wrapper such as DataParallel put their own names before every key.
    """
    first = next(iter(wanted))
    prefixes = [key.removesuffix(first) for key in tensors if f".{key}".endswith(f".{first}")]
    return {
        prefix: [
            f"{key} is {_shape(tensors.get(prefix + key))} in the file and {_shape(tensor)} in the network"
            for key, tensor in wanted.items()
            if _shape(tensors.get(prefix + key)) != _shape(tensor) and not key.endswith("num_batches_tracked")
        ]
        for prefix in prefixes or [""]
    }


def _chosen(path: Path, sets: dict[str, _Weights], choice: str | None) -> _Weights:
    """Return the only set of weights, or the one that `choice` names by its whole key or a part of it."""
    named = {prefix.removesuffix(".") or "top": weights for prefix, weights in sets.items()}
    if choice in named:
        return named[choice]
    offered = [weights for name, weights in named.items() if choice is None or f".{choice}." in f".{name}."]
    if not offered:
        raise UsageError(f"{path}: holds no weights called {choice}; give --weights one of {format_names(named, 8)}")
    first, *others = offered
    if any(not torch.equal(first[key], other[key]) for other in others for key in first.keys() & other.keys()):
        raise UsageError(
            f"{path}: holds several sets of weights ({format_names(named, 8)}); choose the one that you evaluate "
            "with --weights"
        )
    return first


def _shape(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else str(tuple(tensor.shape))
