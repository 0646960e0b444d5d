import dataclasses
import io
import itertools

import numpy as np
import pytest
from drawn import blob
from PIL import Image

from edge_uq import ImageError, Method, Reason, UsageError, Verdict
from edge_uq.result import CalibrationStatus


def test_a_clear_melanoma_is_referred_and_the_result_says_how_it_was_made(predictor):
    result = predictor.predict(blob("mel", 1001), T=8, method="both")
    assert (result.label, result.verdict, result.reasons, result.ood) == (
        "mel",
        "refer",
        ("critical-class-likely",),
        False,
    )
    assert (result.samples, result.model, result.backend, result.calibration) == (8, "tiny-both", "cpu", "measured")
    assert sum(result.probabilities.values()) == pytest.approx(1)
    assert result.variance > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.label = "nv"


@pytest.mark.parametrize("settings", [{"T": 1}, {"method": "single", "T": 50}])
def test_one_sample_has_no_spread(predictor, settings):
    result = predictor.predict(blob("nv", 1001), **settings)
    assert (result.samples, result.variance, result.bhattacharyya, result.mutual_information) == (1, None, None, None)


def test_every_smaller_t_is_measured_and_a_larger_one_says_it_is_not(predictor):
    statuses = [predictor.predict(blob("nv", 1001), T=T).calibration for T in range(1, 10)]
    assert statuses == [CalibrationStatus.MEASURED] * 8 + [CalibrationStatus.OTHER_T]


def test_an_unfamiliar_image_is_flagged_whatever_the_settings_and_keeps_its_class(predictor):
    noise = np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8)
    results = [predictor.predict(noise, T=4, method=method, seed=i) for i, method in enumerate(Method.BOTH.contains)]
    assert len({result.ood_scores["image"] for result in results}) == 1
    for result in results:
        assert result.ood
        assert result.verdict is not Verdict.ACCEPT
        assert Reason.UNFAMILIAR_IMAGE in result.reasons
        assert result.label == max(result.probabilities, key=result.probabilities.get)


def test_twelve_bit_colour_is_never_accepted(predictor):
    result = predictor.predict(blob("nv", 1001) // 16, T=4)
    assert (result.verdict, result.reasons[0]) == (Verdict.RETAKE, Reason.TOO_DARK)


def test_a_result_does_not_depend_on_what_came_before(predictor):
    first = predictor.predict(blob("nv", 1002), T=8)
    predictor.predict(blob("mel", 1002), T=30, seed=9)
    assert predictor.predict(blob("nv", 1002), T=8) == first


@pytest.mark.parametrize(
    "settings", [{"T": 0}, {"T": 2.5}, {"T": 10**6}, {"seed": -1}, {"method": "bsm"}, {"method": "x"}], ids=str
)
def test_wrong_settings_are_refused(predictor, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        predictor.predict(blob("nv", 1), **settings)


@pytest.mark.parametrize("settings", [{"method": "single"}, {"T": 3}, {"T": 200, "method": "dropout"}, {}], ids=str)
def test_many_images_give_what_each_gives_alone_in_order(predictor, data, settings):
    paths = [data / label / f"{label}_{number}.png" for number in range(15) for label in predictor.classes]
    assert list(predictor.predict_many(paths, **settings)) == [predictor.predict(path, **settings) for path in paths]


def test_a_bad_file_fails_in_its_turn(predictor, data, tmp_path):
    images = [data / "nv" / "nv_0.png", tmp_path / "gone.jpg", data / "mel" / "mel_0.png"]
    first, failure, last = predictor.predict_many(images, method="single", return_errors=True)
    assert (first.label, type(failure), last.label) == ("nv", ImageError, "mel")
    results = predictor.predict_many(images, method="single")
    assert next(results) == first
    with pytest.raises(ImageError, match=r"gone\.jpg"):
        next(results)
    with pytest.raises(UsageError, match="give one to predict"):
        predictor.predict_many(str(images[0]))


def test_an_endless_source_that_reuses_its_buffer_is_streamed(predictor):
    def camera(buffer):
        for label in itertools.cycle(predictor.classes):
            buffer[...] = blob(label, 1001)
            yield buffer

    results = predictor.predict_many(camera(blob("nv", 0)), method="single")
    assert [result.label for result in itertools.islice(results, 60)] == list(predictor.classes) * 20


def test_several_photographs_give_one_verdict(predictor):
    naevus = blob("nv", 1001)
    assert predictor.predict_lesion([naevus]) == predictor.predict(naevus)
    assert predictor.predict_lesion([naevus, naevus[::-1]]).verdict == "accept"
    mixed = predictor.predict_lesion([naevus, blob("mel", 1001)])
    assert (mixed.verdict, mixed.label, mixed.reasons) == (
        "refer",
        "mel",
        ("critical-class-likely", "photographs-disagree"),
    )
    for images, cause in [([], "at least one"), (naevus, "several images")]:
        with pytest.raises(UsageError, match=cause):
            predictor.predict_lesion(images)


def test_a_region_is_judged_as_if_it_were_the_frame(predictor):
    frame = np.concatenate([blob("mel", 1001), blob("nv", 1001)], axis=1)
    assert predictor.predict(frame, roi=(0, 0, 48, 48)) == predictor.predict(blob("mel", 1001))
    assert predictor.predict(frame, roi=np.array([48, 0, 96, 48])) == predictor.predict(blob("nv", 1001))
    for roi, cause in [((48, 0, 48, 48), "empty"), ((50, 0, 98, 48), "outside"), ((1, 2, 3), "four numbers")]:
        with pytest.raises(UsageError, match=cause):
            predictor.predict(frame, roi=roi)


def test_the_source_itself_can_stop_an_acceptance(predictor):
    def jpeg(quality):
        Image.fromarray(naevus).save(file := io.BytesIO(), "JPEG", quality=quality)
        return file.getvalue()

    naevus = blob("nv", 1001)
    for image, verdict, reason in [
        (Image.fromarray(naevus).resize((30, 30)), "retake", Reason.LOW_RESOLUTION),
        (jpeg(20), "retake", Reason.COMPRESSED),
        (Image.open(io.BytesIO(jpeg(20))), "retake", Reason.COMPRESSED),
        (np.pad(naevus, ((0, 0), (20, 20), (0, 0)), "edge"), "refer", Reason.UNFAMILIAR_SHAPE),
    ]:
        result = predictor.predict(image)
        assert (result.verdict, reason in result.reasons) == (verdict, True)
    assert Reason.SMALL_LESION in predictor.predict(np.pad(naevus, ((30, 30), (30, 30), (0, 0)), "edge")).reasons
    assert Reason.COMPRESSED not in predictor.predict(jpeg(75)).reasons
