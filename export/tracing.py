"""A network in evaluation mode whose dropout is a multiplication by mask inputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from edge_uq.arrays import Floats
from edge_uq.errors import ExportError
from edge_uq.masks import MaskSpec

_ELEMENTWISE = (functional.dropout, torch.dropout)
_CHANNELWISE = (functional.dropout1d, functional.dropout2d, functional.dropout3d, torch.feature_dropout)
_UNSUPPORTED = (functional.alpha_dropout, functional.feature_alpha_dropout)
# Keeps the logarithm of a flat channel finite, and above float32's noise.
_VARIANCE_FLOOR = 1e-3


class _Interceptor(TorchFunctionMode):
    """Sees every call, so it also finds dropout that is no module, as in timm's EfficientNet."""

    def __init__(self, masks: Sequence[Tensor], view_of: Tensor | None = None) -> None:
        super().__init__()
        self._masks, self._view_of = masks, view_of
        self.specs: list[MaskSpec] = []
        self.features: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _UNSUPPORTED:
            raise ExportError(f"{func.__name__} is not a plain multiplication, and cannot be exported as a mask")
        if func in _ELEMENTWISE or func in _CHANNELWISE:
            return self._dropout(args[0], args[1] if len(args) > 1 else kwargs["p"], func in _CHANNELWISE)
        if func is functional.linear:
            self.features = args[0]
        elif func is functional.conv2d:
            self.features = args[0].movedim(1, -1)
        return func(*args, **kwargs)

    def _dropout(self, values: Tensor, rate: float, channelwise: bool) -> Tensor:
        if rate == 0:
            return values
        shape = (values.shape[1], *[1] * (values.ndim - 2)) if channelwise else tuple(values.shape[1:])
        layer = len(self.specs)
        self.specs.append(MaskSpec(name=f"mask_{layer}", shape=tuple(map(int, shape)), rate=rate))
        if layer == 0 and self._view_of is not None:
            values = values[self._view_of]
        return values * self._masks[layer] if self._masks else values


class MaskedNetwork(nn.Module):
    """(views, *masks) to (logits, the last layer's input, early-stage statistics). No masks means no dropout."""

    def __init__(self, network: nn.Module, stages: Sequence[tuple[nn.Module, int]], size: int) -> None:
        """`stages` are the early modules, each with its number of channels."""
        super().__init__()
        self.network = network
        self.eval()
        self._stages = list(stages)
        self.size = size
        with torch.no_grad(), _Interceptor(()) as seen:
            network(torch.zeros(2, size, size, 3))
        self.masks = tuple(seen.specs)

    def forward(self, views: Tensor, *masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.by_view(views, masks, None, None)

    def logits(self, views: Floats, masks: Sequence[Floats]) -> Floats:
        with torch.no_grad():
            return self(torch.from_numpy(views), *map(torch.from_numpy, masks))[0].numpy()

    def branches_at_first_mask(self) -> bool:
        """Whether nothing bypasses the first mask, and the early stages precede it, so that `view_of` may be given."""
        views, view_of = 255 * torch.rand(2, self.size, self.size, 3), torch.tensor([1, 0, 0])
        masks = [torch.rand(3, *spec.shape) for spec in self.masks]
        try:
            with torch.no_grad():
                late, early = self.by_view(views, masks, view_of, view_of), self(views[view_of], *masks)
        except (RuntimeError, IndexError):
            return False
        return all(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-4) for a, b in zip(late, early, strict=True))

    def by_view(
        self, views: Tensor, masks: Sequence[Tensor], view_of: Tensor | None, watched: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`view_of` turns views into rows at the first mask. `watched` limits the statistics to some of the views."""

        def summarise(maps: Tensor, channels: int) -> Tensor:
            return _channel_statistics(maps if watched is None else maps[watched].float(), channels)

        statistics: list[Tensor] = []
        with ExitStack() as hooks:
            for module, channels in self._stages:

                def watch(_module: nn.Module, _inputs: Any, output: Any, channels: int = channels) -> None:
                    if isinstance(output, Tensor):
                        statistics.append(summarise(output, channels))

                hooks.enter_context(module.register_forward_hook(watch))
            with _Interceptor(masks, view_of) as seen:
                logits = self.network(views)
        if seen.features is None:
            raise ExportError("the network has no linear or convolutional layer to take features from")
        features = seen.features if seen.features.ndim == 2 else seen.features.flatten(1, -2).mean(1)
        return logits, features, torch.cat(statistics or [summarise(views, 3)], dim=1)


def _channel_statistics(maps: Tensor, channels: int) -> Tensor:
    """(N, 2 * channels): each channel's mean and log deviation over all positions."""
    if maps.ndim != 4 or maps.shape[1] != channels:
        maps = maps.movedim(-1, 1).flatten(2).unsqueeze(-1)
    mean, square = (values.mean((2, 3), keepdim=True).flatten(1) for values in (maps, maps * maps))
    return torch.cat([mean, 0.5 * torch.log(torch.relu(square - mean * mean) + _VARIANCE_FLOOR)], dim=1)
