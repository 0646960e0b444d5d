"""Trial runs that find a network's dropout and early stages, and whatever would keep it from being exported."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from edge_uq.errors import ExportError
from edge_uq.export.dropout.copying import copy_network
from edge_uq.export.dropout.interception import Interceptor
from edge_uq.export.dropout.layer_trace import LayerTrace, trace_layers
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.sampling.masks import MaskSpec

EARLY_STAGES = 3
# A size that no other axis is likely to have.
_BATCH = 5
_RANDOM = {"rand", "randn", "randint", "bernoulli", "normal", "uniform", "multinomial", "randperm", "poisson"}


class _Probe(Interceptor):
    def __init__(self, trace: LayerTrace, sampled: bool, strict: bool) -> None:
        super().__init__(sampled=sampled)
        self._trace, self._strict = trace, strict
        self.owners: list[list[nn.Module]] = []
        """For each dropout call, the layers that were running."""
        self.calls_before_dropout: int | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._strict and func.__name__.removesuffix("_").removesuffix("_like") in _RANDOM:
            raise ExportError(f"it draws random numbers of its own ({func.__name__}), which no seed controls")
        return super().__torch_function__(func, types, args, kwargs)

    def dropout(self, values: Tensor, rate: float, channelwise: bool) -> Tensor:
        if self._strict and len(values) != _BATCH:
            raise ExportError("its dropout acts on a tensor whose first axis is not the batch; set its rate to 0")
        if not self.owners:
            self.calls_before_dropout = len(self._trace.finished)
        self.owners.append(list(self._trace.running))
        return super().dropout(values, rate, channelwise)


@dataclass(frozen=True)
class ProbeResult:
    masks: tuple[MaskSpec, ...]
    stages: list[tuple[nn.Module, int]]
    """The last layer at each of the first resolutions, with its channels; before any dropout, if there are such."""
    shapes: dict[nn.Module, list[tuple[int, ...]]]
    """What each layer gave, call by call."""


def probe(network: nn.Module, spec: InputSpec, sampled: bool) -> ProbeResult:
    """Probe a network in evaluation mode. A layer that hides its dropout there is put in training mode, alone."""
    views = 255 * torch.rand(_BATCH, *spec.shape, generator=torch.Generator().manual_seed(0))
    logits, seen, trace = _run(network, views, sampled)
    if sampled:
        _refuse_built_in_dropout(trace)
        for layer in _hiding_dropout(network, views, seen, trace):
            layer.training = True
            awake, seen, trace = _run(network, views, sampled)
            if not torch.allclose(awake, logits, rtol=1e-3, atol=1e-4):
                raise ExportError(
                    f"{trace.describe(layer)}: its dropout runs only in training mode, which changes more than that; "
                    "call the dropout in either mode"
                )
    shapes: dict[nn.Module, list[tuple[int, ...]]] = {}
    for layer, shape in trace.finished:
        shapes.setdefault(layer, []).append(shape)
    once = [(layer, shape) for layer, shape in trace.finished if len(shapes[layer]) == 1]
    early = {layer for layer, _ in trace.finished[: seen.calls_before_dropout]}
    stages = _stages([call for call in once if call[0] in early], spec) or _stages(once, spec)
    return ProbeResult(tuple(seen.specs), stages, shapes)


def _run(network: nn.Module, views: Tensor, sampled: bool, strict: bool = True) -> tuple[Tensor, _Probe, LayerTrace]:
    with torch.no_grad(), torch.random.fork_rng([]), trace_layers(network) as trace:
        try:
            with _Probe(trace, sampled, strict) as seen:
                return network(views), seen, trace
        except ExportError as error:
            raise ExportError(f"{trace.here}: {error}") from error
        except Exception as error:  # This runs the network's own code, which may raise anything.
            raise ExportError(
                f"{trace.here} fails on images of {views.shape[1]}x{views.shape[2]} px: {error}"
            ) from error


def _refuse_built_in_dropout(trace: LayerTrace) -> None:
    for layer, _ in trace.finished:
        if isinstance(layer, nn.MultiheadAttention | nn.RNNBase) and layer.dropout:
            raise ExportError(
                f"{trace.describe(layer)}: its dropout is inside PyTorch's own operator, where no mask can reach; "
                "set its `dropout` to 0, and the network's other dropout is sampled"
            )


def _hiding_dropout(network: nn.Module, views: Tensor, asleep: _Probe, trace: LayerTrace) -> list[nn.Module]:
    """The layers that call dropout more often in training mode. A branch that runs only then does not count."""
    try:
        _, awake, training = _run(copy_network(network).train(), views, sampled=True, strict=False)
    except ExportError:
        return []  # Its training mode needs more than images, such as their labels.

    def callers(seen: _Probe, names: dict[nn.Module, str]) -> Counter[str]:
        plain = nn.modules.dropout._DropoutNd
        return Counter(
            names[[layer for layer in running if not isinstance(layer, plain)][-1]] for running in seen.owners
        )

    called = {trace.names[layer]: layer for layer, _ in trace.finished}
    return [called[name] for name in callers(awake, training.names) - callers(asleep, trace.names) if name in called]


def is_feature_map(shape: Sequence[int], spec: InputSpec) -> bool:
    """Return whether a shape is (N, channels, height, width): its last two axes have the input's proportions."""
    return len(shape) == 4 and abs(shape[2] * spec.width - shape[3] * spec.height) < max(spec.height, spec.width)


def _stages(calls: list[tuple[nn.Module, tuple[int, ...]]], spec: InputSpec) -> list[tuple[nn.Module, int]]:
    maps = [(layer, shape) for layer, shape in calls if len(shape) == 4 and shape[0] == _BATCH]
    by_side = {
        shape[2]: (layer, shape[1])
        for layer, shape in maps
        if is_feature_map(shape, spec) and 1 < shape[2] <= spec.height
    }
    return list(by_side.values())[:EARLY_STAGES]
