"""A user's `torch.nn.Module`, made ready for a bundle."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from edge_uq.arrays import Floats
from edge_uq.errors import ExportError, UsageError
from edge_uq.export.bundling import Member
from edge_uq.export.conversion import to_onnx
from edge_uq.export.interception import Interceptor
from edge_uq.export.outputs import LEAST, OutputKind
from edge_uq.export.preprocessing import Preprocessing
from edge_uq.export.probing import probe
from edge_uq.export.tracing import MaskedNetwork
from edge_uq.methods import Method
from edge_uq.progress import some


class _Adapter(nn.Module):
    """From views to logits."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.body, self.bgr, self.kind = body, preprocessing.channels == "bgr", OutputKind(False, False)
        for name, values in zip(("mean", "std"), preprocessing.in_levels(), strict=True):
            self.register_buffer(name, torch.from_numpy(values))

    def forward(self, views: Tensor) -> Tensor:
        planes = views.permute(0, 3, 1, 2)
        planes = torch.cat(planes.split(1, dim=1)[::-1], dim=1) if self.bgr else planes
        output = _scores(self.body(((planes - self.mean) / self.std).contiguous()))
        if self.kind.one_column:
            output = torch.cat([1 - output if self.kind.probabilities else 0 * output, output], dim=1)
        return output.clamp(min=LEAST).log() if self.kind.probabilities else output


def _scores(output: Any) -> Tensor:
    output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        raise ExportError("the network must return one tensor of class scores, or something that holds it as `logits`")
    return output[:, None] if output.ndim == 1 else output


def torch_member(
    module: nn.Module,
    preprocessing: Preprocessing,
    classes: int,
    method: Method,
    features: str | None,
    stages: Sequence[str],
) -> Member:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) or module.module  # type: ignore[assignment]
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise ExportError(f"{name or 'the network'} is TorchScript, which hides its dropout; give the plain module")
    body, size, sampled = copy.deepcopy(module).cpu().float(), preprocessing.size, method.varies_masks
    network = _Adapter(body, preprocessing).eval()
    found = probe(network, size, sampled)

    def run(views: Floats) -> Floats:
        with torch.no_grad(), Interceptor(sampled=False):
            return network(torch.from_numpy(views)).numpy()

    network.kind = OutputKind.of(run, size, classes)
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
                f"no layer called {name} runs once and gives a tensor; the last that do are {some(reversed(usable), 8)}"
            )
        shape = found.shapes[usable[name]][0]
        return usable[name], shape[1] if len(shape) == 4 and shape[2] == shape[3] else shape[-1]

    watched = [named(name) for name in stages] or found.stages
    masked = MaskedNetwork(network, watched, size, named(features) if features else None, sampled)
    if sampled and not masked.varies():
        raise ExportError("the network's dropout has no effect on its output; use method tta")
    layers = {layer: name for name, layer in body.named_modules()}
    provenance: dict[str, str | int | float] = {
        "arch": type(body).__name__,
        "features": features or "the last layer's input",
        "stages": " ".join(layers[layer] for layer, _ in watched) or "the picture itself",
    }
    return Member(to_onnx(masked), masked.masks, provenance, masked.logits)
