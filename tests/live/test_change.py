import cv2
import numpy as np
import pytest

from edge_uq.live.change import Scene

HEIGHT, WIDTH = 300, 400
BROWN, BLUE, SKIN = (150, 90, 60), (70, 60, 130), (205, 165, 150)
Y, X = np.mgrid[:HEIGHT, :WIDTH] - np.array([HEIGHT, WIDTH]).reshape(2, 1, 1) / 2
RADIUS = np.hypot(X, Y) / (HEIGHT / 2)
# Each is how much skin shows at each pixel, and the colour of what hides the rest.
SURROUNDS = {
    "none": (RADIUS < 9, 0),
    "black corners": (RADIUS < 1.3, 0),
    "black ring": (RADIUS < 0.8, 0),
    "wide black ring": (RADIUS < 0.25, 0),
    "white ring": (RADIUS < 0.6, 255),
    "grey ring": (RADIUS < 0.5, 120),
    "blue ring": (RADIUS < 0.6, (20, 40, 160)),
    "vignette": (np.clip(1.6 - 1.6 * RADIUS, 0, 1), 0),
    "bars at the sides": (abs(X) < 70, 0),
    "bars above and below": (abs(Y) < 60, 255),
}
every_surround = pytest.mark.parametrize("surround", SURROUNDS)


def filmed(surround, colour=BROWN, span=0.4, place=(0, 0), shift=(0, 0), gain=1, noise=0, seed=0):
    """A round lesion on one and the same skin. Its span and place are shares of the field's height."""
    shown, level = SURROUNDS[surround]
    field = np.count_nonzero(shown[:, WIDTH // 2] > 0.5)
    mottle = cv2.resize(np.random.default_rng(0).normal(0, 5, (12, 16, 1)), (WIDTH, HEIGHT))[..., None]
    inside = np.hypot(X - place[0] * field, Y - place[1] * field) < span * field / 2
    skin = np.roll(np.where(inside[..., None], colour, SKIN) + mottle, shift, (0, 1))
    frame = shown[..., None] * gain * skin + (1 - shown[..., None]) * np.array(level)
    grain = np.random.default_rng(seed).normal(0, noise, frame.shape) if noise else 0
    return (frame + grain).clip(0, 255).astype(np.uint8)


def same(first, second, closely=False):
    return Scene(first).shows_in(second, closely)


@every_surround
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"colour": (135, 90, 75)}),
        ({"span": 0.06}, {"span": 0.06, "colour": BLUE}),
        ({"span": 0.08, "place": (0.15, 0.15)}, {"span": 0.08, "place": (-0.15, 0.1)}),
        ({"span": 0.06}, {"span": 0}),
        ({"span": 0.2}, {"span": 0.5}),
    ],
    ids=["another tint", "small, another colour", "small, elsewhere", "gone", "larger"],
)
def test_another_lesion_on_the_same_skin_is_a_change(surround, first, second):
    first, second = filmed(surround, **first), filmed(surround, **second)
    assert (same(first, second), same(second, first)) == (False, False)


@every_surround
@pytest.mark.parametrize("span", [0.06, 0.4])
@pytest.mark.parametrize("closely", [False, True])
def test_noise_flicker_and_a_shaking_hand_are_no_change(surround, span, closely):
    later = filmed(surround, span=span, shift=(4, -3), gain=1.03, noise=6, seed=1)
    assert same(filmed(surround, span=span, noise=6), later, closely)


@pytest.mark.parametrize("surround", ["none", "black ring", "white ring"])
@pytest.mark.parametrize("shift", [(0, 0), (2, -1)])
def test_a_close_look_tells_small_lesions_of_one_colour_apart(surround, shift):
    first, second = filmed(surround, span=0.12), filmed(surround, span=0.17, shift=shift)
    assert same(first, second)
    assert (same(first, second, closely=True), same(second, first, closely=True)) == (False, False)


def test_a_change_near_a_corner_or_outside_the_first_field_of_view_counts():
    corner = {"span": 0.08, "place": (0.55, 0.38)}
    assert not same(filmed("none", **corner), filmed("none", BLUE, **corner))
    narrow = filmed("wide black ring")
    assert not same(narrow, cv2.circle(narrow.copy(), (60, 60), 20, SKIN, cv2.FILLED))


def test_a_pan_a_new_light_and_a_new_frame_size_are_changes():
    first = filmed("none")
    assert not same(first, filmed("none", shift=(25, 0)))
    assert not same(first, filmed("none", gain=1.15))
    assert not same(first, cv2.resize(first, (200, 150)))


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 500, 3), (90, 70), (90, 70, 4)])
def test_frames_of_any_shape_are_compared(shape):
    frame = np.random.default_rng(0).integers(150, 200, shape, np.uint8)
    assert (same(frame, frame, closely=True), same(frame, frame // 2)) == (True, False)
