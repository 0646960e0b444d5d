import cv2
import numpy as np
import pytest
from drawn import blob

from edge_uq.imaging.input_spec import Fit, InputSpec, ResizeThenCrop, Surround
from edge_uq.imaging.loading import load_input_image
from edge_uq.live.preview import preview


def camera_frame(field):
    """A 1080p frame, black outside this (left, top, right, bottom)."""
    left, top, right, bottom = field
    frame = np.zeros((1080, 1920, 3), np.uint8)
    frame[top:bottom, left:right] = cv2.resize(blob("nv", 1), (right - left, bottom - top))
    return frame


@pytest.mark.parametrize("surround", Surround)
@pytest.mark.parametrize("fit", Fit)
@pytest.mark.parametrize("two_steps", [None, ResizeThenCrop(height=72, width=72)], ids=["one step", "two steps"])
def test_a_preview_is_nearly_the_input_image_and_knows_the_true_frame(surround, fit, two_steps):
    spec = InputSpec(height=48, width=64, fit=fit, surround=surround, two_steps=two_steps)
    frame = camera_frame((301, 50, 1502, 1031))
    quick, exact = preview(frame, spec, "bgr").image, load_input_image(frame, spec, "bgr", identify=False)
    # A crop begins at a whole pixel of the reduced copy, which moves the black edges by a quarter of an input pixel.
    assert cv2.absdiff(quick.pixels, exact.pixels).mean() < 3
    assert quick.frame == pytest.approx(exact.frame, abs=4)
    assert quick.magnification == pytest.approx(exact.magnification, rel=0.01)


def test_a_narrow_field_in_a_large_frame_keeps_its_detail_and_its_low_resolution():
    spec, frame = InputSpec(height=160, width=160, surround=Surround.CROP), camera_frame((900, 500, 1020, 620))
    frame[500:620:2, 900:1020] //= 2
    quick = preview(frame, spec, "rgb").image
    assert quick.magnification == pytest.approx(160 / 120)
    np.testing.assert_array_equal(quick.pixels, load_input_image(frame, spec).pixels)


@pytest.mark.parametrize(
    ("surround", "fit", "shown"),
    [
        ("crop", "squash", (200, 100, 1400, 900)),
        ("crop", "crop", (400, 100, 1200, 900)),
        ("mask", "crop", (420, 0, 1500, 1080)),
        ("ignore", "pad", (0, 0, 1920, 1080)),
    ],
)
def test_a_preview_says_what_the_network_is_shown(surround, fit, shown):
    spec = InputSpec(height=32, width=32, fit=fit, surround=surround)
    assert preview(camera_frame((200, 100, 1400, 900)), spec, "rgb").shown == shown
