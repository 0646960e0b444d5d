import threading
from dataclasses import replace

import cv2
import numpy as np
import pytest
from drawn import blob, centre_square

from edge_uq import ImageError, LiveStream, Reason, UsageError, Verdict
from edge_uq.imaging.loading import load_input_image
from edge_uq.live.stillness import StillnessTracker

MELANOMA, NAEVUS = (centre_square(blob(label, 1001), 32) for label in ("mel", "nv"))


def played(predictor, frames, **settings):
    periods = StillnessTracker(predictor, **{"T": None, "method": None, "hold": 0.3} | settings)
    return [
        periods.step(load_input_image(frame, predictor.bundle.manifest.input), number / 10, number)
        for number, frame in enumerate(frames)
    ]


def test_each_still_period_has_one_verdict_and_nothing_earlier_is_accepted(predictor):
    answers = [
        answer for answer in played(predictor, [MELANOMA] * 9 + [NAEVUS] * 2 + [MELANOMA] * 9, hold=0.25) if answer
    ]
    finals = [answer for answer in answers if answer.final]
    assert [(answer.period, answer.frame) for answer in finals] == [(0, 3), (2, 14)]
    assert finals[0].result == predictor.predict(MELANOMA)
    assert (finals[0].result.verdict, finals[0].result.calibration) == ("accept", "measured")
    assert {(a.result.verdict, a.result.reasons) for a in answers if not a.final} == {("refer", ("provisional",))}


def test_a_slow_drift_ends_the_period(predictor):
    fading = [(share * NAEVUS + (1 - share) * MELANOMA).astype(np.uint8) for share in np.linspace(0, 1, 100)]
    answers = [answer for answer in played(predictor, [MELANOMA] * 5 + fading + [NAEVUS] * 5) if answer]
    assert (answers[-1].result.label, answers[-1].period > 0) == ("nv", True)


def test_an_unusable_picture_uses_up_no_verdict(predictor):
    glaring = cv2.circle(MELANOMA.copy(), (3, 3), 2, (255, 255, 255), cv2.FILLED)
    *waiting, last = played(predictor, [glaring] * 8 + [MELANOMA])
    assert {(answer.result.verdict, answer.final) for answer in waiting} == {("retake", False)}
    assert (last.final, last.period, last.result.verdict) == (True, 0, "accept")


def test_a_referred_lesion_is_not_accepted_on_a_later_try(predictor, monkeypatch):
    turned, predict = np.roll(np.rot90(NAEVUS), 5, axis=0), predictor.predict
    assert predict(NAEVUS).verdict is Verdict.ACCEPT

    def doubting_the_turned(square, *settings, **more):
        result = predict(square, *settings, **more)
        return replace(result, verdict=Verdict.REFER) if np.array_equal(square.pixels, turned) else result

    monkeypatch.setattr(predictor, "predict", doubting_the_turned)
    finals = [answer.result for answer in played(predictor, [turned, MELANOMA, NAEVUS], hold=0)]
    assert [result.verdict for result in finals] == ["refer", "accept", "refer"]
    assert finals[-1].reasons == (Reason.REFERRED_BEFORE,)


def test_trying_a_real_lesion_again_and_again_accepts_it_no_more_often(reference, stopping_images):
    first = at_any_try = streamed = 0
    for example in stopping_images[:80]:
        frame = cv2.imread(example.path, cv2.IMREAD_COLOR_RGB)
        tries = [np.rot90(side, turn).copy() for side in (frame, frame[::-1]) for turn in range(3)]
        answers = [answer.result for answer in played(reference, tries, method="single", hold=0) if answer]
        alone, together = (
            [result.verdict is Verdict.ACCEPT for result in results]
            for results in (reference.predict_many(tries, method="single"), answers)
        )
        first, at_any_try, streamed = first + alone[0], at_any_try + any(alone), streamed + any(together)
    assert streamed == first < at_any_try


def test_a_stream_judges_the_cameras_frame_and_not_its_resized_copy(predictor):
    with LiveStream(predictor, hold=0) as stream:
        stream.submit(cv2.resize(NAEVUS, (24, 24)))
        assert Reason.LOW_RESOLUTION in stream.wait().result.reasons


def test_a_verdict_is_at_a_calibrated_t(predictor):
    with pytest.raises(UsageError, match="up to 8"):
        LiveStream(predictor, T=9)
    assert played(predictor, [MELANOMA], hold=0, method="dropout")[0].result.calibration == "measured"


def test_only_the_newest_frame_is_worked_on(predictor):
    busy, go_on, answers = threading.Event(), threading.Event(), []

    def slow(answer):
        answers.append(answer)
        busy.set()
        go_on.wait()

    with LiveStream(predictor, channels="bgr", hold=0, on_answer=slow) as stream:
        buffer = MELANOMA[..., ::-1].copy()
        stream.submit(buffer)
        busy.wait()
        for frame in [MELANOMA // 2] * 5 + [NAEVUS]:
            buffer[...] = frame[..., ::-1]
            stream.submit(buffer)
        buffer[...] = 0
        go_on.set()
        assert stream.wait() is answers[-1]
        assert [(answer.frame, answer.result.label) for answer in answers] == [(0, "mel"), (6, "nv")]
        assert (stream.submitted, stream.dropped) == (7, 5)
        stream.next_patient()
        assert stream.latest is None
        stream.submit(NAEVUS[..., ::-1])
        assert (stream.wait().frame, stream.latest.final) == (7, True)
    with pytest.raises(UsageError, match="closed"):
        stream.submit(NAEVUS)


def test_after_a_failure_no_old_verdict_is_shown(predictor):
    with LiveStream(predictor, hold=0) as stream:
        stream.submit(MELANOMA)
        assert stream.wait().result.verdict is Verdict.ACCEPT
        stream.submit(MELANOMA.astype(np.float32))
        for call in (stream.wait, lambda: stream.latest, lambda: stream.submit(MELANOMA)):
            with pytest.raises(ImageError, match="uint8"):
                call()
