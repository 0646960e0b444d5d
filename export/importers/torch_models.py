"""A user's `torch.nn.Module`, made ready for a bundle."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from edge_uq.arrays import Floats
from edge_uq.errors import ExportError, UsageError
from edge_uq.export.bundling.graph_files import ExportedNetwork
from edge_uq.export.dropout.copying import copy_network
from edge_uq.export.dropout.interception import Interceptor
from edge_uq.export.dropout.masked_network import MaskedNetwork
from edge_uq.export.dropout.probing import is_feature_map, probe
from edge_uq.export.graph.editing import as_function
from edge_uq.export.graph.from_torch import to_onnx
from edge_uq.export.importers.class_names import stored_class_names
from edge_uq.export.importers.description import Loaded, ModelDescription
from edge_uq.export.importers.model_files import quantised, refuse_quantised
from edge_uq.export.importers.output_kind import checked_width, with_logits
from edge_uq.export.importers.stated_preprocessing import stated_preprocessing
from edge_uq.imaging.input_spec import InputSpec, Normalisation
from edge_uq.progress import format_names
from edge_uq.runtime.self_test import synthetic_image
from edge_uq.sampling.methods import Method


class _Adapter(nn.Module):
    """From views to the network's own scores, (N, scores)."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, normalisation: Normalisation) -> None:
        super().__init__()
        self.body, self.bgr = body, normalisation.channels == "bgr"
        for name, values in zip(("mean", "std"), normalisation.in_levels(), strict=True):
            self.register_buffer(name, torch.from_numpy(values))

    def forward(self, views: Tensor) -> Tensor:
        planes = views.permute(0, 3, 1, 2)
        planes = torch.cat(planes.split(1, dim=1)[::-1], dim=1) if self.bgr else planes
        output = _scores(self.body(((planes - self.mean) / self.std).contiguous()))
        # One score for each image may come without its axis, and a convolution's scores with two more.
        return output if output.ndim == 2 else output.reshape(views.shape[0], -1)


class _NotingLayerInputs(Interceptor):
    """Keeps a copy of what the first layer with weights is given."""

    first: Tensor | None = None

    def note_layer_input(self, values: Tensor) -> None:
        if self.first is None:
            self.first = values.clone()


def _scores(output: Any) -> Tensor:
    output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        raise ExportError("the network must return one tensor of class scores, or something that holds it as `logits`")
    if not output.is_floating_point():
        raise ExportError(f"the network gives {output.dtype}, not class scores; export it so that it ends in logits")
    return output


def from_module(module: nn.Module) -> Loaded:
    """Return a module with what the config of a transformers or timm model says, also of one that it wraps."""
    module = _unwrapped(module)
    labels = getattr(getattr(module, "config", None), "id2label", None)
    timm_config = getattr(module, "pretrained_cfg", {})
    names = stored_class_names({"id2label": labels}, timm_config)
    widths = [layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear)]
    # The names no longer hold if the last layer has since been replaced.
    published = ModelDescription(classes=names if names and widths[-1:] == [len(names)] else None)
    configs = [getattr(layer, "pretrained_cfg", None) for layer in module.modules()]
    timms = stated_preprocessing(*(config for config in configs if isinstance(config, Mapping)))
    if any(hasattr(layer, "save_pretrained") and hasattr(layer, "base_model_prefix") for layer in module.modules()):
        published = replace(published, doubt="a transformers model leaves its preprocessing to its image processor")
    provenance = {"arch": timm_config.get("architecture") or type(module).__name__}
    return Loaded(module, published, ModelDescription(mean=timms.mean, std=timms.std), provenance=provenance)


def _unwrapped(module: nn.Module) -> nn.Module:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) or module.module  # type: ignore[assignment]
    return module


class TorchClassifier:
    """Works on a copy of the module."""

    def __init__(self, module: nn.Module) -> None:
        for name, layer in module.named_modules():
            if isinstance(layer, torch.jit.ScriptModule):
                raise ExportError(
                    f"{name or 'the network'} is TorchScript, which hides its dropout; give the plain module"
                )
            if hasattr(layer, "_packed_params") or any(getattr(layer, "fake_quant_enabled", ())):
                raise quantised("the network", f"layer {name} is a quantised {type(layer).__name__}")
        self._body = copy_network(module).cpu().float()
        self._body.eval()
        for layer in self._body.modules():
            # These hooks work out a weight before every call. Once is enough, and leaves a constant in the graph.
            for key, hook in list(layer._forward_pre_hooks.items()):
                if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                    with torch.no_grad():
                        hook(layer, ())
                    del layer._forward_pre_hooks[key]

    def first_layer_input(self, spec: InputSpec, level: float) -> Floats:
        """Return what reaches the first layer with weights from an input that is `level` throughout."""
        flat = torch.full((2, 3, spec.height, spec.width), level)
        # The probe meets any fault again, and names its layer.
        with _NotingLayerInputs(sampled=False) as seen, suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):
            self._body(flat.clone())
        return (flat if seen.first is None else seen.first).float().numpy()

    def network(self, described: ModelDescription, method: Method) -> ExportedNetwork:
        """Return the module as a graph from views and masks to logits, features and statistics."""
        body, features = self._body, described.features
        spec, sampled = described.input_spec(), method.varies_masks
        network = _Adapter(body, described.normalisation()).eval()
        found = probe(network, spec, sampled)
        with torch.no_grad(), Interceptor(sampled=False):
            # Two at a time, since a network may squeeze away a batch of one.
            output = network(torch.tensor(synthetic_image(spec), dtype=torch.float32).expand(2, -1, -1, -1))
        width = checked_width(output.numpy(), len(described.class_names()))
        if sampled and not found.masks:
            raise ExportError(
                f"the network has no dropout, so method {method} would show a spread that is not there; use method "
                "tta, or build it with the dropout that it was trained with (for a checkpoint, --dropout RATE)"
            )

        def named(name: str) -> tuple[nn.Module, int]:
            usable = {
                path: layer
                for path, layer in body.named_modules()
                if [len(shape) > 1 for shape in found.shapes.get(layer, ())] == [True]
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
        layers = {layer: name for name, layer in body.named_modules()}
        provenance: dict[str, str | int | float] = {
            "features": features or "the last layer's input",
            "stages": " ".join(layers[layer] for layer, _ in watched) or "the picture itself",
        }
        graph = to_onnx(masked)
        refuse_quantised("the network", graph.node)
        exported = with_logits(ExportedNetwork(graph, masked.masks, provenance, masked.logits), spec, width)
        if sampled and not _dropout_has_effect(exported, spec):
            raise ExportError("the network's dropout has no effect on its output; use method tta")
        return exported


def _dropout_has_effect(network: ExportedNetwork, spec: InputSpec) -> bool:
    """The graph is asked, since the original may give probabilities that are 0 and 1 under any mask."""
    run, views = as_function(network.graph, network.masks), synthetic_image(spec)[None].astype(np.float32)
    views = views.repeat(2, axis=0)  # A network may squeeze away a batch of one.
    all_dropped = {mask.name: np.zeros((2, *mask.shape), np.float32) for mask in network.masks}
    return not np.array_equal(run(views), run(views, **all_dropped))
