"""Turning every dropout call into a multiplication by a mask, and noting what the last layer was given."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from edge_uq.errors import ExportError
from edge_uq.sampling.masks import MaskSpec

_ELEMENTWISE = (functional.dropout, torch.dropout, torch.dropout_)
_CHANNELWISE = (
    *(functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(torch.feature_dropout, torch.feature_dropout_),
)
_ALPHA = (functional.alpha_dropout, functional.feature_alpha_dropout, torch.alpha_dropout, torch.feature_alpha_dropout)


class Interceptor(TorchFunctionMode):
    """Sees every call, so it also finds dropout that is no module, as in timm's EfficientNet."""

    def __init__(self, masks: Sequence[Tensor] = (), view_of: Tensor | None = None, sampled: bool = True) -> None:
        """Without `masks`, dropout does nothing. Without `sampled`, it is not even noted."""
        super().__init__()
        self._masks, self._view_of, self._sampled = masks, view_of, sampled
        self.specs: list[MaskSpec] = []
        self.features: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (*_ELEMENTWISE, *_CHANNELWISE, *_ALPHA):
            given = dict(zip(("input", "p"), args, strict=False)) | kwargs
            if not (self._sampled and given["p"]):
                return given["input"]
            if func in _ALPHA:
                raise ExportError(f"{func.__name__} is not a plain multiplication, and cannot be exported as a mask")
            dropped = self.dropout(given["input"], given["p"], func in _CHANNELWISE)
            # Its caller may go on with the tensor that it passed in.
            in_place = given.get("inplace") or func.__name__.endswith("_")
            return given["input"].copy_(dropped) if in_place else dropped
        if func is functional.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
            return self._attention(**dict(zip(names, args, strict=False)), **kwargs)
        if func in (torch.squeeze, Tensor.squeeze):
            return _squeeze(*args, **kwargs)
        if func is functional.linear:
            self.note_layer_input(args[0])
        elif func is functional.conv2d:
            self.note_layer_input(args[0].movedim(1, -1))
        return func(*args, **kwargs)

    def note_layer_input(self, values: Tensor) -> None:
        """Keep what a layer with weights is given, with its channels last. The last such layer's are the features."""
        self.features = values

    def dropout(self, values: Tensor, rate: float, channelwise: bool) -> Tensor:
        if not 0 < rate < 1:
            raise ExportError(f"a dropout rate must lie between 0 and 1, not {rate}")
        shape = (values.shape[1], *[1] * (values.ndim - 2)) if channelwise else tuple(values.shape[1:])
        layer = len(self.specs)
        self.specs.append(MaskSpec(name=f"mask_{layer}", shape=tuple(map(int, shape)), rate=rate))
        if layer == 0 and self._view_of is not None:
            values = values[self._view_of]
        return values * self._masks[layer] if self._masks else values

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0, **rest: Any) -> Tensor:
        attend = functional.scaled_dot_product_attention
        if not (self._sampled and dropout_p):
            return attend(query, key, value, **rest)
        # Attending to an identity matrix gives the weights themselves, which is what the dropout acts on.
        identity = torch.eye(value.shape[-2], dtype=value.dtype, device=value.device).expand(*value.shape[:-2], -1, -1)
        return self.dropout(attend(query, key, identity, **rest), dropout_p, channelwise=False) @ value


def _squeeze(input: Tensor, *dims: int | Sequence[int], dim: int | Sequence[int] | None = None) -> Tensor:
    """Name the axes that go, which leaves the batch alone: in a graph it would go too whenever it is one."""
    given = [*dims, *([] if dim is None else [dim])]
    asked = [axis for one in given for axis in (one if isinstance(one, Sequence) else [one])] or range(input.ndim)
    ones = [axis for axis in asked if input.ndim and isinstance(input.shape[axis], int) and input.shape[axis] == 1]
    return input.squeeze(ones) if ones else input
