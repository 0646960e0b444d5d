"""Choosing INT8 ranges and layers, from views of training images."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx

from edge_uq.arrays import Floats
from edge_uq.backends.thread_pool import ThreadPool
from edge_uq.data.datasets import Example
from edge_uq.errors import ExportError
from edge_uq.export.graph.editing import as_function
from edge_uq.export.precision.qdq import LEVELS, Ranges, for_cpu, quantisable, range_sources
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.imaging.loading import load_input_image
from edge_uq.progress import ProgressCallback
from edge_uq.sampling.masks import MaskSpec
from edge_uq.views import DIMENSIONS, ViewRanges, make_views, render

_RANGE_VIEWS, _TRIAL_VIEWS = 128, 24
_BINS = 2048
_MAX_FIRST_IN_FLOAT = 3
# The logits' error, as a share of their spread over the classes. Above it, too many classes change for the gate.
_MAX_NOISE = 0.04


def choose_ranges(
    graph: onnx.GraphProto,
    masks: Sequence[MaskSpec],
    training: Sequence[Example],
    input_spec: InputSpec,
    ranges: ViewRanges,
    track: ProgressCallback,
) -> Ranges:
    """Return the ranges for all convolutions but those that disturb the logits most."""
    layers = [node.output[0] for node in quantisable(graph)]
    if not layers:
        raise ExportError("INT8 is for convolutions, and this network has none; use --precision fp16")
    rng = np.random.default_rng(0)
    chosen = np.resize(rng.permutation(len(training)), _RANGE_VIEWS)
    views = make_views(ranges, rng.random((_RANGE_VIEWS, DIMENSIONS)), input_spec.aspect)
    drawn = [
        render(load_input_image(training[image].path, input_spec).pixels, views[place : place + 1])
        for place, image in enumerate(chosen.tolist())
    ]
    wanted = {name for subset in (layers, *([one] for one in layers)) for name in range_sources(graph, subset)}
    limits, means = _ranges(graph, masks, sorted(wanted), drawn)
    exact = _logits(graph, masks, drawn)

    def noise(subset: Collection[str], count: int) -> float:
        found = _logits(for_cpu(graph, Ranges(subset, limits, means)), masks, drawn[:count])
        return float(np.sqrt(np.mean((found - exact[:count]) ** 2) / np.mean(exact[:count] ** 2)))

    # The first layers are usually the sensitive ones, and without them the rest still runs in integers throughout.
    for start in range(min(_MAX_FIRST_IN_FLOAT + 1, len(layers))):
        if noise(layers[start:], _RANGE_VIEWS) <= _MAX_NOISE:
            return Ranges(layers[start:], limits, means)
    alone = {layer: noise([layer], _TRIAL_VIEWS) for layer in track(layers, "Finding the sensitive layers")}
    calmest = sorted(layers, key=alone.__getitem__)
    quiet, loud = 1, len(layers)
    while loud - quiet > 1:
        middle = (quiet + loud) // 2
        quiet, loud = (middle, loud) if noise(calmest[:middle], _RANGE_VIEWS) <= _MAX_NOISE else (quiet, middle)
    return Ranges(calmest[:quiet], limits, means)


def min_error_range(counts: Floats, largest: float) -> float:
    """Return the clipping limit with the least squared error, for a histogram of magnitudes from 0 to `largest`."""
    centres = (np.arange(len(counts)) + 0.5) * largest / len(counts)
    limits = np.linspace(0.05, 1, 96)[:, None] * largest
    errors = np.where(centres > limits, (centres - limits) ** 2, (limits / LEVELS) ** 2 / 12)
    return float(limits[(errors * counts).sum(axis=1).argmin(), 0])


def _ranges(
    graph: onnx.GraphProto, masks: Sequence[MaskSpec], names: list[str], drawn: list[Floats]
) -> tuple[dict[str, float], dict[str, Floats]]:
    run = as_function(graph, masks, names)

    def tensors() -> Iterator[tuple[str, Floats]]:
        for view in drawn:
            yield from zip(names, run(view), strict=True)

    largest = dict.fromkeys(names, 1e-6)
    means: dict[str, Floats] = {}
    for name, values in tensors():
        largest[name] = max(largest[name], float(np.abs(values).max()))
        means[name] = means.get(name, 0) + values.reshape(values.shape[1], -1).mean(axis=1) / len(drawn)
    counts = {name: np.zeros(_BINS) for name in names}
    for name, values in tensors():
        # Zeros are exact at any scale, and half of a ReLU's output.
        magnitudes = np.abs(values[values != 0])
        counts[name] += np.bincount((magnitudes * ((_BINS - 1) / largest[name])).astype(np.intp), minlength=_BINS)
    return {name: min_error_range(counts[name], largest[name]) for name in names}, means


def _logits(graph: onnx.GraphProto, masks: Sequence[MaskSpec], drawn: list[Floats]) -> Floats:
    """Return (N, classes) logits less their mean, which no probability depends on."""
    with ThreadPool() as pool:
        logits = np.concatenate([found for (found,) in pool.map(as_function(graph, masks), drawn)])
    return logits - logits.mean(axis=1, keepdims=True)
