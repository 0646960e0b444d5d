"""The graph's input image and quality scores, against the runtime's."""

import itertools

import cv2
import numpy as np
import pytest
from drawn import blob
from onnx import TensorProto, helper
from PIL import Image

from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.decision import quality
from edge_uq.export.graph.editing import Builder, as_model, replace_nodes
from edge_uq.export.standalone.fixed_graph import settled
from edge_uq.export.standalone.framing_graph import add_framing
from edge_uq.export.standalone.quality_graph import quality_scores
from edge_uq.imaging.artefacts import round_field
from edge_uq.imaging.input_spec import Fit, InputSpec, Interpolation, ResizeThenCrop, Surround
from edge_uq.imaging.loading import load_input_image

STEPS = {
    "one step": None,
    "torchvision": ResizeThenCrop(height=29, width=45),
    "rounded otherwise": ResizeThenCrop(height=21, width=37, round_size=True, round_offset=False),
    "widened": ResizeThenCrop(height=21, width=51, round_size=True, round_offset=False),
    "as a tensor": ResizeThenCrop(height=31, width=47, as_tensor=True),
}
SHAPES = [(1, 1), (1, 300), (7, 50), (24, 40), (32, 60), (53, 67), (83, 97), (75, 211), (230, 173)]


def framing(spec, outputs=lambda image: image, fixed=None):
    graph = helper.make_graph([], "g", [], [])
    for value in outputs(add_framing(Builder(graph, "op"), spec, fixed)):
        graph.output.append(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, None))
    replace_nodes(graph, graph.node)
    assert all(node.attribute for node in graph.node if node.op_type == "Transpose")
    assert TensorProto.DOUBLE not in [node.attribute[0].i for node in graph.node if node.op_type == "Cast"]
    model = settled(as_model(graph)) if fixed else as_model(graph)
    session = open_session(model.SerializeToString(), CPU)
    return lambda frame: session.run(None, {"image": frame})


def width_first(image, size, resample, box=None, resize=Image.Image.resize):
    """Pillow 12's order of passes. Pillow 13 takes the height first where it shrinks twice as much as the width."""
    left, top, right, bottom = box or (0, 0, *image.size)
    narrowed = resize(image, (size[0], image.height), resample, (left, 0, right, image.height))
    return resize(narrowed, size, resample, (0, top, size[0], bottom))


def gaps(graph, frame, spec):
    expected, (planes, size, magnification, longest_side) = load_input_image(frame, spec), graph(frame)
    assert (tuple(size), magnification[0]) == (expected.frame, pytest.approx(expected.magnification))
    assert longest_side[0] == max(frame.shape)
    return np.abs(planes[0].transpose(1, 2, 0) - expected.pixels)


@pytest.mark.parametrize(("fit", "interpolation", "steps"), list(itertools.product(Fit, Interpolation, STEPS)))
def test_every_framing_gives_the_runtimes_input_image(fit, interpolation, steps, monkeypatch):
    if steps == "widened":
        # Only here does Pillow 13 resize the height first, which the graph never does. The bounds below still hold.
        monkeypatch.setattr(Image.Image, "resize", width_first)
    spec = InputSpec(
        height=24, width=40, fit=fit, interpolation=interpolation, two_steps=STEPS[steps], fill=(9, 99, 199)
    )
    graph, rng = framing(spec), np.random.default_rng(0)
    apart = np.array([gaps(graph, rng.integers(0, 256, (*shape, 3), np.uint8), spec) for shape in SHAPES])
    # A sum within float32's error of a half may round the other way. Bilinear weights give many such sums.
    assert apart.max() <= (interpolation is not Interpolation.NEAREST)
    assert apart.mean() <= (0.01 if interpolation is Interpolation.BILINEAR else 0.002)


@pytest.mark.parametrize("fit", Fit)
def test_it_cuts_to_the_runtimes_field_of_view(fit):
    spec, rng = InputSpec(height=32, width=32, fit=fit, surround=Surround.CROP), np.random.default_rng(0)
    graph, skin = framing(spec), cv2.resize(blob("mel", 1), (300, 210))
    bars = [np.pad(skin, ((3, 40), (17, 0), (0, 0)), constant_values=level) for level in (0, 32, 33, 244, 245, 255)]
    one_hot_pixel, two, black_and_white = bars[0].copy(), bars[0].copy(), bars[0].copy()
    one_hot_pixel[-5, 100], two[-5, 100:102], black_and_white[-20:] = 200, 200, 255
    lone_pixel = np.pad(skin[:1, :1], ((5, 5), (5, 5), (0, 0)))
    frames = [*bars, one_hot_pixel, two, black_and_white, lone_pixel, 0 * skin, 0 * skin + 255]
    for frame in (*frames, *(round_field(skin, rng) for _ in range(6))):
        assert gaps(graph, frame, spec).mean() < 0.005
    assert len({load_input_image(frame, spec).frame for frame in frames}) >= 4


@pytest.mark.parametrize(
    ("fit", "interpolation", "steps", "surround"),
    [
        ("crop", "lanczos", "one step", "crop"),
        ("squash", "bicubic", "one step", "crop"),
        ("pad", "bicubic", "one step", "crop"),
        ("crop", "bicubic", "as a tensor", "crop"),
        ("crop", "nearest", "one step", "mask"),
    ],
)
def test_a_fixed_size_frames_a_field_of_any_size_anywhere(fit, interpolation, steps, surround, monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", width_first)
    spec = InputSpec(
        height=26, width=40, fit=fit, interpolation=interpolation, two_steps=STEPS[steps], surround=surround
    )
    rng = np.random.default_rng(0)
    graph, free = framing(spec, fixed=(190, 331)), framing(spec)
    for number in range(30):
        frame = np.full((190, 331, 3), 255 * (number % 2), np.uint8)
        (top, bottom), (left, right) = (sorted(rng.choice(side + 1, 2, replace=False)) for side in (190, 331))
        field = frame[top:bottom, left:right] if number else frame
        field[:] = rng.integers(40, 240, field.shape)
        np.testing.assert_array_equal(graph(frame)[0], free(frame)[0])
        assert gaps(graph, frame, spec).max() <= 1


@pytest.mark.parametrize("shape", [(160, 160), (90, 131), (10, 10)])
def test_its_quality_scores_are_the_runtimes(shape):
    spec, rng = InputSpec(height=shape[0], width=shape[1], fit="squash", surround="crop"), np.random.default_rng(0)
    graph = framing(spec, lambda image: quality_scores(image, spec).values())
    skin = cv2.resize(blob("mel", 1), (203, 151))
    glaring = cv2.circle(skin.copy(), (90, 70), 30, (255, 255, 255), cv2.FILLED)
    for frame in (skin, 0 * skin, glaring, skin[:40, :170], *(round_field(skin, rng) for _ in range(12))):
        expected = quality.by_name(quality.measure(load_input_image(frame, spec), spec))
        np.testing.assert_allclose(np.concatenate(graph(frame)), list(expected.values()), rtol=3e-3, atol=1e-4)
