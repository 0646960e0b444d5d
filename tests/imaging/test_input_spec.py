import numpy as np
import pytest
import torch
from drawn import blob
from PIL import Image
from torchvision import transforms

from edge_uq.imaging.input_spec import Fit, InputSpec, Interpolation, ResizeThenCrop
from edge_uq.imaging.loading import load_input_image
from edge_uq.imaging.tensor_resize import resize_as_tensor

FRAME = blob("nv", 1, 120)[:90]


def framed(height, width, **choices):
    return load_input_image(FRAME, InputSpec(height=height, width=width, **choices)).pixels


@pytest.mark.parametrize("interpolation", list(Interpolation))
def test_squash_is_torchvisions_resize(interpolation):
    resize = transforms.Resize((40, 72), transforms.InterpolationMode(interpolation.value))
    np.testing.assert_array_equal(
        framed(40, 72, fit="squash", interpolation=interpolation), resize(Image.fromarray(FRAME))
    )


def test_crop_takes_the_largest_central_part_of_the_inputs_shape():
    np.testing.assert_array_equal(framed(30, 120), FRAME[30:60])
    np.testing.assert_array_equal(framed(90, 45), FRAME[:, 37:82])


def test_pad_keeps_the_whole_frame_and_its_shape():
    padded = framed(60, 60, fit="pad")
    np.testing.assert_array_equal(padded[7:52], Image.fromarray(FRAME).resize((60, 45), Image.Resampling.LANCZOS))
    assert not padded[:7].any()
    assert not padded[52:].any()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(17, 23), (90, 77), (131, 200)])
def test_resizing_as_a_tensor_gives_pytorchs_own_levels(size, interpolation):
    noise = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    planes = torch.from_numpy(noise).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(planes, size, mode=interpolation, antialias=True)[0].permute(1, 2, 0)
    np.testing.assert_array_equal(resize_as_tensor(noise, size[::-1], interpolation), expected)


def test_two_steps_are_torchvisions_resize_and_centre_crop():
    choices = {"interpolation": "bilinear", "two_steps": ResizeThenCrop(height=45, width=45)}
    expected = transforms.CenterCrop(38)(transforms.Resize(45)(Image.fromarray(FRAME)))
    np.testing.assert_array_equal(framed(38, 38, **choices), expected)
    # The frame is halved to 60 x 45, and the cut starts at 11 and at 3.5, which rounds to 4.
    assert InputSpec(height=38, width=38, **choices).place((120, 90)) == ((22, 8, 98, 84), (38, 38))


@pytest.mark.parametrize("two_steps", [None, ResizeThenCrop(height=23, width=40)])
@pytest.mark.parametrize("fit", list(Fit))
@pytest.mark.parametrize("shape", [(1, 900), (900, 1), (1, 1)])
def test_any_frame_gives_the_inputs_shape(fit, shape, two_steps):
    spec = InputSpec(height=20, width=36, fit=fit, two_steps=two_steps)
    assert load_input_image(np.full((*shape, 3), 99, np.uint8), spec).pixels.shape == (20, 36, 3)
