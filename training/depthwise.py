"""A faster backward pass for depthwise convolutions on the CPU.

oneDNN has no fast kernel for the weight gradient of a depthwise filter wider than 3, nor for the input gradient of a
strided one in bfloat16. Those two take most of a mobile network's training step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_FAST_WIDTH = 3


class _DepthwiseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, maps: Tensor, weight: Tensor, stride: tuple[int, int], padding: tuple[int, int]
    ) -> Tensor:
        context.save_for_backward(maps, weight)
        context.geometry = stride, padding
        return functional.conv2d(maps, weight, None, stride, padding, 1, len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (maps, weight), (stride, padding) = context.saved_tensors, context.geometry

        def gradients(output: Tensor, given: Tensor, kernel: Tensor, pads: tuple[int, int], which: int) -> Tensor:
            wanted = [which == 0, which == 1, False]
            arguments = (None, stride, pads, (1, 1), False, (0, 0), len(kernel), wanted)
            return torch.ops.aten.convolution_backward(output, given, kernel, *arguments)[which]

        of_maps = of_weight = None
        if context.needs_input_grad[0]:
            exact = torch.float32 if max(stride) > 1 else maps.dtype
            shaped = torch.empty_like(maps, dtype=exact)  # Only its shape and layout are read.
            of_maps = gradients(gradient.to(exact), shaped, weight.to(exact), padding, 0).to(maps.dtype)
        if context.needs_input_grad[1] and weight.shape[3] <= _FAST_WIDTH:
            of_weight = gradients(gradient, maps, weight, padding, 1)
        elif context.needs_input_grad[1]:
            # A wide filter is a row of narrow ones, each of which reads the input further to the right.
            padded, span = (
                functional.pad(maps, (padding[1],) * 2 + (padding[0],) * 2),
                (gradient.shape[3] - 1) * stride[1],
            )
            parts = [
                gradients(
                    gradient, _packed(padded.narrow(3, _FAST_WIDTH * n, span + part.shape[3])), _packed(part), (0, 0), 1
                )
                for n, part in enumerate(weight.split(_FAST_WIDTH, 3))
            ]
            of_weight = torch.cat(parts, 3)
        return of_maps, of_weight, None, None


def _packed(values: Tensor) -> Tensor:
    return values.contiguous(memory_format=torch.channels_last)


def _forward(layer: nn.Conv2d, maps: Tensor) -> Tensor:
    kind = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else maps.dtype
    output = _DepthwiseConvolution.apply(maps.to(kind), layer.weight.to(kind), layer.stride, layer.padding)
    return output if layer.bias is None else output + layer.bias.to(kind).view(-1, 1, 1)


@contextmanager
def fast_depthwise(network: nn.Module) -> Iterator[None]:
    """Within the block, the network's plain depthwise convolutions on the CPU use the faster backward pass."""
    layers = [
        layer
        for layer in network.modules()
        if type(layer) is nn.Conv2d
        and 1 < layer.groups == layer.in_channels == layer.out_channels
        and (layer.dilation, layer.padding_mode, layer.weight.device.type) == ((1, 1), "zeros", "cpu")
        and not isinstance(layer.padding, str)
    ]
    for layer in layers:
        layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
