"""Which layer of a network is running, so that an error can name it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

WRAPPED = "body"
"""The attribute under which our wrappers hold a network. Its layers go by the names that they have within it."""


@dataclass
class LayerTrace:
    names: dict[nn.Module, str]
    running: list[nn.Module] = field(default_factory=list)
    """Outermost first. After an exception, it ends with the layer that raised it."""
    finished: list[tuple[nn.Module, tuple[int, ...]]] = field(default_factory=list)
    """Each call that has ended, with the shape of the tensor that it gave, if it gave one."""

    @property
    def here(self) -> str:
        return self.describe(self.running[-1]) if self.running else "the network"

    def describe(self, layer: nn.Module) -> str:
        name = self.names[layer].removeprefix(WRAPPED).removeprefix(".")
        return f"layer {name} ({type(layer).__name__})" if name else f"{type(layer).__name__}.forward"


@contextmanager
def trace_layers(network: nn.Module) -> Iterator[LayerTrace]:
    trace = LayerTrace({layer: name for name, layer in network.named_modules()})

    def enter(layer: nn.Module, _called: nn.Module, _inputs: Any) -> None:
        trace.running.append(layer)

    def leave(layer: nn.Module, _called: nn.Module, _inputs: Any, output: Any) -> None:
        trace.running.pop()
        trace.finished.append((layer, tuple(output.shape) if isinstance(output, Tensor) else ()))

    # Each hook is given its layer: under torch.export, what is called is a stand-in.
    with ExitStack() as hooks:
        for layer in trace.names:
            hooks.enter_context(layer.register_forward_pre_hook(partial(enter, layer)))
            hooks.enter_context(layer.register_forward_hook(partial(leave, layer)))
        yield trace
