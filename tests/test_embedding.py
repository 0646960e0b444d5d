import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from drawn import blob

from edge_uq import Predictor, UsageError


def test_four_threads_give_the_results_of_one_and_nothing_is_printed(bundle, data, capfd):
    calls = [
        (data / label / f"{label}_{number}.png", T, method, number)
        for label in ("mel", "nv")
        for number in range(10)
        for T, method in ((None, "both"), (7, "tta"), (50, "dropout"), (1, "single"))
    ]
    with Predictor(bundle.folder, threads=1) as alone, Predictor(bundle.folder, threads=3) as shared:
        expected = [alone.predict(*call) for call in calls]
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda call: shared.predict(*call), calls)) == expected
            folders = list(threads.map(lambda _: list(shared.predict_many(call[0] for call in calls)), range(4)))
        assert folders == [list(alone.predict_many(call[0] for call in calls))] * 4
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("threads", [1, 2])
def test_the_thread_limit_holds_and_closing_ends_the_threads(bundle, data, threads):
    before = set(threading.enumerate())
    with Predictor(bundle.folder, threads=threads) as predictor:
        unfinished = predictor.predict_many(sorted((data / "nv").iterdir()), T=8)
        next(unfinished)
        assert len(set(threading.enumerate()) - before) == threads
    assert not set(threading.enumerate()) - before
    for call in (lambda: predictor.predict(blob("nv", 1)), lambda: list(unfinished)):
        with pytest.raises(UsageError, match="closed"):
            call()
    predictor.close()
