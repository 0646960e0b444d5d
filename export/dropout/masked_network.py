"""A network in evaluation mode whose dropout is a multiplication by mask inputs."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_uq.arrays import Floats
from edge_uq.errors import ExportError
from edge_uq.export.dropout.interception import Interceptor
from edge_uq.export.dropout.probing import probe
from edge_uq.imaging.input_spec import InputSpec

# Keeps the logarithm of a flat channel finite, and above float32's noise.
VARIANCE_FLOOR = 1e-3
# The lesion distance stores the square of this many numbers.
MAX_FEATURES = 2048

Watched = tuple[nn.Module, int]
"""A layer, and the number of channels that it gives."""


class MaskedNetwork(nn.Module):
    """(views, *masks) to (logits, features, early-stage statistics). No masks means no dropout."""

    def __init__(
        self,
        network: nn.Module,
        stages: Sequence[Watched],
        input_spec: InputSpec,
        features: Watched | None = None,
        sampled: bool = True,
    ) -> None:
        """The features are the last layer's input, unless a layer is given. Without `sampled`, it has no masks."""
        super().__init__()
        self.network = network
        self.eval()
        self._stages, self._features, self._sampled = list(stages), features, sampled
        self.input_spec = input_spec
        self.masks = probe(network, input_spec, sampled).masks

    def forward(self, views: Tensor, *masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.by_view(views, masks, None, None)

    def logits(self, views: Floats, masks: Sequence[Floats]) -> Floats:
        with torch.no_grad():
            return self(torch.from_numpy(views), *map(torch.from_numpy, masks))[0].numpy()

    def by_view(
        self, views: Tensor, masks: Sequence[Tensor], view_of: Tensor | None, watched: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`view_of` turns views into rows at the first mask. `watched` limits the statistics to some of the views."""

        def summarise(maps: Tensor, channels: int) -> Tensor:
            return _channel_statistics(maps if watched is None else maps[watched].float(), channels)

        statistics: list[Tensor] = []
        named: list[Tensor] = []
        with ExitStack() as hooks:
            for module, channels in self._stages:

                def watch(_module: nn.Module, _inputs: Any, output: Any, channels: int = channels) -> None:
                    if isinstance(output, Tensor):
                        statistics.append(summarise(output, channels))

                hooks.enter_context(module.register_forward_hook(watch))
            if self._features:
                layer, width = self._features
                hook = layer.register_forward_hook(
                    lambda _m, _i, output: named.append(_maps(output, width).mean((2, 3)))
                )
                hooks.enter_context(hook)
            with Interceptor(masks, view_of, self._sampled) as seen:
                logits = self.network(views)
        if (features := named[0] if named else seen.features) is None:
            raise ExportError("the network has no linear or convolutional layer to take features from; name a layer")
        features = features if features.ndim == 2 else features.flatten(1, -2).mean(1)
        if (run := math.ceil(features.shape[1] / MAX_FEATURES)) > 1:
            features = functional.pad(features, (0, -features.shape[1] % run)).unflatten(1, (-1, run)).mean(2)
        return logits, features, torch.cat(statistics or [summarise(views, 3)], dim=1)


def _maps(values: Tensor, channels: int) -> Tensor:
    """Return (N, channels, height, width), from maps with their channels second or last, tokens, or vectors."""
    if values.ndim == 4 and values.shape[1] == channels:
        return values
    return values.unsqueeze(1).movedim(-1, 1).flatten(2).unsqueeze(-1)


def _channel_statistics(values: Tensor, channels: int) -> Tensor:
    """Return (N, 2 * channels): each channel's mean and log deviation over all positions."""
    maps = _maps(values, channels)
    mean, square = (each.mean((2, 3), keepdim=True).flatten(1) for each in (maps, maps * maps))
    return torch.cat([mean, 0.5 * torch.log(torch.relu(square - mean * mean) + VARIANCE_FLOOR)], dim=1)
