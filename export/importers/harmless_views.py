"""Finding out which kinds of change a network from elsewhere can bear in its views.

A lesion may be turned any way, but an ultrasound scan has a way up, and its brightness is evidence. Nothing in a
model's files says which it is, so each kind of change is tried on labelled images.
"""

import logging
from collections.abc import Sequence

import numpy as np
from scipy import stats

from edge_uq.arrays import Floats, Integers
from edge_uq.backends.thread_pool import ThreadPool
from edge_uq.calibration.fitting.measurement import CalibrationImages
from edge_uq.calibration.fitting.ood import class_balanced_rows
from edge_uq.data.datasets import class_numbers
from edge_uq.export.bundling.graph_files import Model
from edge_uq.export.graph.editing import as_function
from edge_uq.imaging.loading import load_input_image
from edge_uq.progress import ProgressCallback
from edge_uq.views import DIMENSIONS, ViewRanges, Views, make_views, plain_view, render

log = logging.getLogger(__name__)

KINDS = {
    "left-right flips": ("flip_horizontal",),
    "up-down flips": ("flip_vertical",),
    "turns": ("rotation", "quarter_turns"),
    "crops and shifts": ("scale", "ratio", "shift"),
    "changes of light and colour": ("brightness", "contrast", "saturation", "hue"),
}
"""Each kind of change, with its fields of `ViewRanges`."""
_MAX_IMAGES, _VIEWS = 240, 3
_MIN_HARM = 0.05
"""A smaller loss of a class's recall is not worth the views that it would cost."""
_SIGNIFICANCE = 0.05


def harmless_views(model: Model, images: CalibrationImages, track: ProgressCallback) -> ViewRanges:
    """Return the model's views without the kinds of change that clearly lower some class's recall, and say so."""
    examples = [image.example for image in images.held_out]
    labels = class_numbers(examples, model.classes)
    rows = class_balanced_rows(labels, _MAX_IMAGES)
    pixels, labels = [load_input_image(examples[row].path, model.input).pixels for row in rows.tolist()], labels[rows]
    (network,) = model.members
    run = as_function(network.graph, network.masks)

    def recall(views: Views) -> Floats:
        """Return (N,): the share of each image's own views that get its class. They are dealt out evenly."""
        each = len(views) // len(pixels)

        def share_right(image: int) -> float:
            (logits,) = run(render(pixels[image], views[image * each : (image + 1) * each]))
            return float(np.mean(logits.argmax(axis=1) == labels[image]))

        with ThreadPool() as pool:
            return np.array(list(pool.map(share_right, range(len(pixels)))))

    plain = recall(plain_view(model.views)[np.zeros(len(pixels), np.int64)])

    def lost(kinds: Sequence[str]) -> Floats:
        uniform = np.random.default_rng(0).random((len(pixels), _VIEWS, DIMENSIONS))
        # A flip that is tried alone is always made, or only half of the views would show its harm.
        if len(kinds) == 1 and "flips" in kinds[0]:
            uniform = np.ones((len(pixels), 1, DIMENSIONS)) * 0.75
        views = make_views(_only(model.views, kinds), uniform.reshape(-1, DIMENSIONS), model.input.aspect)
        return plain - recall(views)

    offered = [kind for kind in KINDS if _only(model.views, [kind]) != ViewRanges()]
    losses = {kind: lost([kind]) for kind in track(offered, "Trying each kind of view")}
    kept = [kind for kind in offered if not clear_harm(losses[kind], labels)]
    # Kinds that each do a little harm can do much together.
    while len(kept) > 1 and clear_harm(lost(kept), labels):
        kept.remove(max(kept, key=lambda kind: _by_class(losses[kind], labels).max()))
    for kind in (kind for kind in offered if kind not in kept):
        by_class = _by_class(losses[kind], labels)
        name = model.classes[np.unique(labels)[by_class.argmax()]]
        log.warning("views leave out %s, which cost %s %.0f points of recall", kind, name, 100 * by_class.max())
    log.info("views keep %s; tried on %d images", ", ".join(kept) or "no change at all", len(pixels))
    return _only(model.views, kept)


def clear_harm(lost: Floats, labels: Integers) -> bool:
    """Return whether the (N,) losses of recall are large in some class, and beyond chance by a one-sided t-test."""
    present = np.unique(labels)
    for losses in (lost[labels == label] for label in present):
        if len(losses) > 1 and losses.mean() >= _MIN_HARM:
            needed = stats.t.ppf(1 - _SIGNIFICANCE / len(present), len(losses) - 1)
            if losses.mean() > needed * stats.sem(losses):
                return True
    return False


def _by_class(lost: Floats, labels: Integers) -> Floats:
    return np.array([lost[labels == label].mean() for label in np.unique(labels)])


def _only(ranges: ViewRanges, kinds: Sequence[str]) -> ViewRanges:
    return ViewRanges(**{field: getattr(ranges, field) for kind in kinds for field in KINDS[kind]})
