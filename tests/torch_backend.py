"""The PyTorch network as a back end: for tests and benchmarks where only PyTorch has a GPU."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from edge_uq.arrays import Tensors
from edge_uq.backends.gpu_batch import GpuBatchBackend
from edge_uq.backends.protocol import OUTPUTS, Capacity
from edge_uq.bundle.manifest import Network
from edge_uq.errors import DeviceMemoryError
from edge_uq.export.dropout.masked_network import MaskedNetwork

_MAX_VIEWS = 512
_MAX_SHAPES = 16

_Feed = dict[str, Tensor]


def draw_views(squares: Tensor, square_of: Tensor, affine: Tensor, colour: Tensor) -> Tensor:
    """`edge_uq.views.render` on any device: (V, height, width, 3)."""
    y, x = ((2 * torch.arange(side, device=affine.device) + 1) / side - 1 for side in squares.shape[1:3])
    across, down, centre = affine[:, None, None].unbind(-1)
    grid = across * x[:, None] + (down * y[:, None, None] + centre)
    planes = squares[square_of].permute(0, 3, 1, 2).float()
    warped = functional.grid_sample(planes, grid, "bilinear", "reflection", align_corners=False)
    red, green, blue = warped.unsqueeze(-1).unbind(1)
    from_red, from_green, from_blue, offset = colour[:, None, None].unbind(-1)
    return (red * from_red + green * from_green + blue * from_blue + offset).clamp(0, 255)


def branches_at_first_mask(masked: MaskedNetwork) -> bool:
    """Whether nothing bypasses the first mask, and the early stages precede it, so that `view_of` may be given."""
    views, view_of = 255 * torch.rand(2, *masked.input_spec.shape), torch.tensor([1, 0, 0])
    masks = [torch.rand(3, *spec.shape) for spec in masked.masks]
    try:
        with torch.no_grad():
            late, early = masked.by_view(views, masks, view_of, view_of), masked(views[view_of], *masks)
    except (RuntimeError, IndexError):
        return False
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-4) for a, b in zip(late, early, strict=True))


class TorchGraph:
    """On a GPU, each set of shapes is captured as a CUDA graph, from its upload to its download."""

    def __init__(self, masked: MaskedNetwork, device: str, half: bool = False, compiled: bool = False) -> None:
        """`half` computes the network in float16. `compiled` fuses its kernels, which takes a minute for each shape."""
        self._masks = [spec.name for spec in masked.masks]
        self.inputs = ["squares", "square_of", "affine", "colour", "view_of", "first_rows", *self._masks]
        self._device, self._dtype = torch.device(device), torch.float16 if half else torch.float32
        self._network = copy.deepcopy(masked).to(self._device, self._dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._branches_late = branches_at_first_mask(masked)
        self._compiled = compiled
        self._replays: dict[tuple[tuple[int, ...], ...], Callable[[Tensors], Tensors]] = {}

    def run(self, feed: Tensors) -> Tensors:
        with torch.no_grad():
            if self._device.type != "cuda":
                found = self._compute({name: torch.tensor(array) for name, array in feed.items()})
                return {name: values.numpy() for name, values in found.items()}
            shapes = tuple(array.shape for array in feed.values())
            if shapes not in self._replays:
                if len(self._replays) == _MAX_SHAPES:
                    del self._replays[next(iter(self._replays))]
                try:
                    self._replays[shapes] = self._capture(feed)
                except torch.OutOfMemoryError as error:
                    self._replays.clear()
                    raise DeviceMemoryError("PyTorch has too little GPU memory for this batch") from error
            return self._replays[shapes](feed)

    def close(self) -> None:
        self._replays.clear()

    def _compute(self, feed: _Feed) -> _Feed:
        views = draw_views(feed["squares"], feed["square_of"], feed["affine"], feed["colour"]).to(self._dtype)
        masks = [feed[name].to(self._dtype) for name in self._masks]
        view_of, first_rows = feed["view_of"], feed["first_rows"]
        if self._branches_late:
            logits, features, statistics = self._network.by_view(views, masks, view_of, view_of[first_rows])
        else:
            logits, features, statistics = self._network.by_view(views[view_of], masks, None, first_rows)
        return dict(zip(OUTPUTS, (logits.float().softmax(1), features[first_rows].float(), statistics), strict=True))

    def _capture(self, feed: Tensors) -> Callable[[Tensors], Tensors]:
        staged = {name: torch.tensor(array).pin_memory() for name, array in feed.items()}
        inputs = {name: values.to(self._device) for name, values in staged.items()}
        graph = torch.cuda.CUDAGraph()
        # TF32 would make this a lower precision than the one that was calibrated.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            compute = self._fused(inputs) if self._compiled else self._compute
            # The first run chooses the kernels, which a capture cannot.
            outputs = {name: values.cpu().pin_memory() for name, values in compute(inputs).items()}
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                for name, values in staged.items():
                    inputs[name].copy_(values, non_blocking=True)
                for name, values in compute(inputs).items():
                    outputs[name].copy_(values, non_blocking=True)

        def replay(feed: Tensors, _kept_alive: object = (inputs, compute)) -> Tensors:
            for name, array in feed.items():
                staged[name].numpy()[...] = array
            graph.replay()
            torch.cuda.synchronize(self._device)
            return {name: values.numpy().copy() for name, values in outputs.items()}

        return replay

    def _fused(self, inputs: _Feed) -> Callable[[_Feed], _Feed]:
        # Traced first: the compiler does not see through the hooks and the interception of dropout.
        from torch.fx.experimental.proxy_tensor import make_fx

        return torch.compile(make_fx(lambda feed: self._compute(feed))(inputs), dynamic=False)


def torch_backend(
    masked: MaskedNetwork, network: Network, device: str, half: bool = False, compiled: bool = False
) -> GpuBatchBackend:
    return GpuBatchBackend(TorchGraph(masked, device, half, compiled), Capacity.on_gpu(network, _MAX_VIEWS))
