"""A lesion gets one try. The verdicts are scripted, so that only the stream's memory can turn `accept` into `refer`."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from edge_uq import LiveStream, Reason, Verdict
from edge_uq.live.memory import MAX_LESIONS
from edge_uq.live.recognition import Appearance

HEIGHT, WIDTH = 240, 320
Y, X = np.mgrid[:HEIGHT, :WIDTH] - np.array([HEIGHT, WIDTH]).reshape(2, 1, 1) / 2
REFERRED = {"label": "nv", "verdict": Verdict.REFER, "reasons": (Reason.CRITICAL_POSSIBLE,)}
CLEARED = {"label": "nv", "verdict": Verdict.ACCEPT, "reasons": ()}
ACCEPTED_AS_CANCER = CLEARED | {"label": "mel"}
CHANGES = {
    "dimmer": {"gain": 0.7},
    "brighter": {"gain": 1.2},
    "warm": {"gain": (1.12, 1, 0.88)},
    "lit from one side": {"gain": 1 + X[..., None] / WIDTH / 2},
    "noisy": {"noise": 10},
    "shifted": {"shift": (45, -30)},
    "closer": {"zoom": 1.5},
    "further": {"zoom": 0.7},
    "turned": {"turn": 37},
    "flipped and turned": {"turn": 200, "flip": True},
    "all at once": {"gain": (0.9, 0.8, 0.7), "noise": 6, "shift": (-20, 20), "zoom": 1.2, "turn": 115, "flip": True},
}


def lesion(seed):
    """All have the same colours, size and place, as one patient's naevi may. Outline and pattern differ."""
    rng = np.random.default_rng(seed)
    outline, coarse, fine = (
        cv2.resize(rng.normal(size=(3 * cells, 4 * cells)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
        for cells in (3, 8, 20)
    )
    pigment = np.clip((70 + 10 * outline - np.hypot(X, Y)) / 15, 0, 1) * (0.8 + 0.1 * coarse + 0.1 * fine)
    pixels = (205, 165, 150) - pigment[..., None] * (80, 90, 90) + 2 * fine[..., None]
    return pixels.clip(0, 255).astype(np.uint8)


def again(picture, gain=1, noise=2, shift=(0, 0), zoom=1, turn=0, flip=False):
    height, width = picture.shape[:2]
    move = cv2.getRotationMatrix2D((width / 2, height / 2), turn, zoom)
    move[:, 2] += shift
    moved = cv2.warpAffine(picture, move, (width, height), borderValue=np.median(picture[0], axis=0).tolist())
    grain = np.random.default_rng(0).normal(0, noise, moved.shape)
    return ((moved[:, ::-1] if flip else moved) * np.array(gain) + grain).clip(0, 255).astype(np.uint8)


class Clinic:
    """A stream whose network says what the test tells it to."""

    def __init__(self, stream, answer):
        self.stream, self._answer = stream, answer

    def show(self, frame, answer):
        self._answer.update(answer)
        self.stream.submit(np.zeros((8, 8, 3), np.uint8), 0)
        for seconds in 0, 1:
            self.stream.submit(frame, seconds)
        assert self.stream.wait().final
        return self.stream.latest.result

    def remembers(self, frame):
        result = self.show(frame, CLEARED)
        assert (result.verdict, result.reasons) in [("accept", ()), ("refer", ("referred-before",))]
        return result.verdict is Verdict.REFER


@pytest.fixture
def clinic(reference, monkeypatch):
    result, answer = reference.predict(lesion(0), method="single"), dict(CLEARED)
    monkeypatch.setattr(reference, "predict", lambda *_, **__: replace(result, **answer))
    with LiveStream(reference) as stream:
        yield Clinic(stream, answer)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_referral_survives_light_noise_and_framing_and_does_not_spread(clinic, change):
    clinic.show(lesion(0), REFERRED)
    assert [clinic.remembers(again(lesion(seed), **change)) for seed in (1, 2, 0)] == [False, False, True]


def test_real_lesions_are_remembered_and_told_apart(clinic, stopping_images):
    paths = list({example.lesion: example.path for example in stopping_images}.values())[:24]
    pictures = [cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in paths]
    for picture in pictures[::2]:
        clinic.show(picture, REFERRED)
    assert [clinic.remembers(again(picture, **CHANGES["all at once"])) for picture in pictures] == [True, False] * 12


@pytest.mark.parametrize("level", [0, 128, 255])
def test_a_surround_neither_hides_a_referral_nor_passes_it_on(clinic, level):
    def framed(picture):
        return np.pad(np.where(np.hypot(X, Y)[..., None] < 110, picture, level), [(80, 80)] * 2 + [(0, 0)], "edge")

    clinic.show(framed(lesion(0)), REFERRED)
    assert [clinic.remembers(framed(again(lesion(seed), 0.8, turn=50))) for seed in (1, 0)] == [False, True]


def test_a_scale_on_the_glass_neither_hides_a_referral_nor_passes_it_on(clinic):
    def with_scale(picture):
        picture[150, 60:261] = picture[138:150, 60:261:10] = 30
        return picture

    clinic.show(with_scale(lesion(0)), REFERRED)
    assert [clinic.remembers(with_scale(again(lesion(seed), turn=50))) for seed in (1, 0)] == [False, True]


def test_the_same_outline_in_another_colour_is_another_lesion():
    inside = np.hypot(X, 1.3 * Y)[..., None] < 70
    red, blue = (
        np.where(inside, colour, (205, 165, 150)).astype(np.uint8) for colour in [(160, 50, 50), (50, 50, 160)]
    )
    assert [Appearance(again(one, 0.8)).resembles(Appearance(again(red))) for one in (red, blue)] == [True, False]


def test_the_memory_follows_a_camera_that_comes_closer_and_keeps_the_first_picture(clinic):
    wide = np.pad(lesion(0), [(240, 240), (320, 320), (0, 0)], "edge")
    clinic.show(wide, REFERRED)
    assert not Appearance(again(wide, zoom=8)).resembles(Appearance(wide))
    assert all(clinic.remembers(again(wide, zoom=zoom)) for zoom in (1.6, 2.5, 4, 8, 1))


@pytest.mark.parametrize("zooms", [(1, 3), (3, 1)])
def test_a_referral_holds_between_a_wide_view_and_a_close_up(clinic, zooms):
    def seen(seed, zoom):
        return again(np.pad(lesion(seed), [(240, 240), (320, 320), (0, 0)], "edge"), zoom=zoom, turn=20 * zoom)

    clinic.show(seen(0, zooms[0]), REFERRED)
    assert [clinic.remembers(seen(seed, zooms[1])) for seed in (1, 2, 0)] == [False, False, True]


@pytest.mark.parametrize(("answer", "stays"), [(CLEARED, False), (REFERRED, True)])
def test_only_an_accept_is_taken_down_for_a_slightly_larger_lesion(clinic, answer, stays):
    first, second = (np.where(np.hypot(X, Y)[..., None] < radius, 90, (205, 165, 150)) for radius in (14, 20))
    clinic.show(first.astype(np.uint8), answer)
    clinic.stream.submit(second.astype(np.uint8), 1.1)
    assert clinic.stream.wait().final == stays


def test_the_lesion_seen_longest_ago_is_forgotten_first_and_more_tries_take_no_room(clinic):
    for seed in range(MAX_LESIONS):
        clinic.show(lesion(seed), REFERRED)
    for turn in 0, 40, 80:
        assert Reason.REFERRED_BEFORE in clinic.show(again(lesion(0), turn=turn), REFERRED).reasons
    clinic.show(lesion(MAX_LESIONS), REFERRED)
    assert [clinic.remembers(lesion(seed)) for seed in (0, 1, 2)] == [True, False, True]


def test_a_cleared_lesion_is_not_remembered_and_can_still_be_referred(clinic):
    assert [clinic.remembers(lesion(0)) for _ in range(2)] == [False, False]
    assert clinic.show(lesion(0), REFERRED).reasons == REFERRED["reasons"]
    assert clinic.remembers(lesion(0))


@pytest.mark.parametrize("first", [REFERRED, ACCEPTED_AS_CANCER])
def test_between_two_calls_of_next_lesion_nothing_is_cleared_after_a_warning(clinic, first):
    clinic.stream.next_lesion()
    clinic.show(lesion(0), first)
    assert [clinic.remembers(lesion(seed)) for seed in (1, 2)] == [True, True]
    clinic.stream.next_lesion()
    assert clinic.stream.latest is None
    assert not clinic.remembers(lesion(2))


def test_next_lesion_is_no_way_to_a_second_try(clinic):
    clinic.show(lesion(0), REFERRED)
    clinic.stream.next_lesion()
    assert [clinic.remembers(lesion(seed)) for seed in (1, 0, 1)] == [False, True, True]


def test_next_patient_forgets_the_lesions_but_not_that_the_host_marks_them(clinic):
    clinic.stream.next_lesion()
    clinic.show(lesion(0), REFERRED)
    clinic.stream.next_patient()
    assert not clinic.remembers(lesion(0))
    clinic.show(lesion(1), REFERRED)
    assert clinic.remembers(lesion(2))


def test_an_accepted_cancer_may_be_accepted_again_but_not_cleared(clinic):
    assert [clinic.show(lesion(0), ACCEPTED_AS_CANCER).verdict for _ in range(2)] == ["accept"] * 2
    assert [clinic.remembers(again(lesion(seed), turn=30)) for seed in (1, 0)] == [False, True]


def test_a_provisional_answer_does_not_touch_the_memory(clinic, monkeypatch):
    clinic.show(lesion(0), REFERRED)
    monkeypatch.delattr("edge_uq.live.stillness.Appearance")
    clinic.stream.submit(again(lesion(0), turn=90), 2)
    assert clinic.stream.wait().result.reasons == (*REFERRED["reasons"], Reason.PROVISIONAL)


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 500, 3), (1, 30_000, 3), (90, 70), (90, 70, 4), (1080, 1920, 3)])
def test_frames_of_any_shape_are_compared(shape):
    other, known = Appearance(np.random.default_rng(0).integers(0, 256, shape, np.uint8)), Appearance(lesion(0))
    assert (other.resembles(known), known.resembles(other)) == (False, False)


def test_a_grey_frame_is_recognised():
    first, second = (Appearance(picture[..., 1]) for picture in (lesion(0), again(lesion(0), 0.8, turn=70)))
    assert second.resembles(first)
