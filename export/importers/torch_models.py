"""A user's `torch.nn.Module`, made ready for a bundle."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from edge_uq.arrays import Floats
from edge_uq.errors import ExportError, UsageError
from edge_uq.export.bundling.writer import ExportedNetwork
from edge_uq.export.dropout.interception import Interceptor
from edge_uq.export.dropout.masked_network import MaskedNetwork
from edge_uq.export.dropout.probing import is_feature_map, probe
from edge_uq.export.graph.from_torch import to_onnx
from edge_uq.export.importers.class_names import stored_class_names
from edge_uq.export.importers.description import ModelDescription
from edge_uq.export.importers.output_kind import MIN_PROBABILITY, OutputKind
from edge_uq.imaging.input_spec import Normalisation
from edge_uq.progress import format_names
from edge_uq.sampling.methods import Method


class _Adapter(nn.Module):
    """From views to logits."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, normalisation: Normalisation) -> None:
        super().__init__()
        self.body, self.bgr, self.kind = body, normalisation.channels == "bgr", OutputKind(False, False)
        for name, values in zip(("mean", "std"), normalisation.in_levels(), strict=True):
            self.register_buffer(name, torch.from_numpy(values))

    def forward(self, views: Tensor) -> Tensor:
        planes = views.permute(0, 3, 1, 2)
        planes = torch.cat(planes.split(1, dim=1)[::-1], dim=1) if self.bgr else planes
        output = _scores(self.body(((planes - self.mean) / self.std).contiguous()))
        # One score for each image may come without its axis, and a convolution's scores with two more.
        output = output if output.ndim == 2 else output.reshape(views.shape[0], -1)
        if self.kind.one_column:
            output = torch.cat([1 - output if self.kind.probabilities else 0 * output, output], dim=1)
        return output.clamp(min=MIN_PROBABILITY).log() if self.kind.probabilities else output


def _scores(output: Any) -> Tensor:
    output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        raise ExportError("the network must return one tensor of class scores, or something that holds it as `logits`")
    return output


def module_class_names(module: nn.Module) -> tuple[str, ...] | None:
    """Return the names in a transformers or timm model's config, unless its last layer has since been replaced."""
    labels = getattr(getattr(module, "config", None), "id2label", None)
    names = stored_class_names({"id2label": labels}, getattr(module, "pretrained_cfg", {}))
    widths = [layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear)]
    return names if names and widths[-1:] == [len(names)] else None


def import_module(module: nn.Module, described: ModelDescription, method: Method) -> ExportedNetwork:
    """Return a copy of the module as a graph from views and masks to logits, features and statistics."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) or module.module  # type: ignore[assignment]
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise ExportError(f"{name or 'the network'} is TorchScript, which hides its dropout; give the plain module")
    features, classes = described.features, len(described.class_names())
    body, spec, sampled = copy.deepcopy(module).cpu().float(), described.input_spec(), method.varies_masks
    network = _Adapter(body, described.normalisation()).eval()
    found = probe(network, spec, sampled)

    def run(views: Floats) -> Floats:
        with torch.no_grad(), Interceptor(sampled=False):
            # Two at a time, since a network may squeeze away a batch of one.
            return network(torch.from_numpy(views.repeat(2, 0))).numpy()[::2]

    network.kind = OutputKind.of(run, spec, classes)
    if sampled and not found.masks:
        raise ExportError(
            f"the network has no dropout, so method {method} would show a spread that is not there; use method tta, "
            "or build it with the dropout that it was trained with (for a checkpoint, --dropout RATE)"
        )

    def named(name: str) -> tuple[nn.Module, int]:
        usable = {
            n: layer for n, layer in body.named_modules() if [len(s) > 1 for s in found.shapes.get(layer, ())] == [True]
        }
        if name not in usable:
            raise UsageError(
                f"no layer called {name} runs once and gives a tensor; "
                f"the last that do are {format_names(reversed(usable), 8)}"
            )
        shape = found.shapes[usable[name]][0]
        return usable[name], shape[1] if is_feature_map(shape, spec) else shape[-1]

    watched = [named(name) for name in described.stages or ()] or found.stages
    masked = MaskedNetwork(network, watched, spec, named(features) if features else None, sampled)
    if sampled and not masked.varies():
        raise ExportError("the network's dropout has no effect on its output; use method tta")
    layers = {layer: name for name, layer in body.named_modules()}
    provenance: dict[str, str | int | float] = {
        "arch": type(body).__name__,
        "features": features or "the last layer's input",
        "stages": " ".join(layers[layer] for layer, _ in watched) or "the picture itself",
    }
    return ExportedNetwork(to_onnx(masked), masked.masks, provenance, masked.logits)
