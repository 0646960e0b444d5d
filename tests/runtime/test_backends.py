"""One suite for every back end. The GPU's graph also runs here on the CPU provider."""

from dataclasses import replace

import numpy as np
import pytest
from drawn import blob

from edge_uq import BackendError, Method, Predictor, sampling
from edge_uq.backends import sessions
from edge_uq.backends.cuda import OneBatchBackend
from edge_uq.engines import open_sampler
from edge_uq.images import working_square
from edge_uq.sampling import Sampler

SQUARE = working_square(blob("nv", 900) // 2 + blob("mel", 900) // 2, 32)
METHODS = Method.BOTH.contains
HAS_CUDA = sessions.CUDA in sessions.runtime().get_available_providers()


class Recording:
    def __init__(self, backend, change=lambda outputs: outputs):
        self.backend, self.change, self.batches = backend, change, []

    def run(self, square, batch):
        self.batches.append(batch)
        return self.change(self.backend.run(square, batch))


def one_batch(bundle):
    return OneBatchBackend(sessions.open_session(bundle.folder / bundle.manifest.networks[0].sampler, sessions.CPU))


@pytest.fixture(
    params=[
        "cpu",
        "graph",
        pytest.param("cuda", marks=pytest.mark.skipif(not HAS_CUDA, reason="needs a CUDA provider")),
    ]
)
def sampler(request, bundle):
    return (
        Sampler(bundle, "graph", [one_batch(bundle)])
        if request.param == "graph"
        else open_sampler(bundle, request.param)
    )


def test_it_agrees_with_the_opencv_path(sampler, bundle):
    found, expected = (s.draw(SQUARE, METHODS, 20) for s in (sampler, open_sampler(bundle, "cpu", threads=1)))
    for method in METHODS:
        np.testing.assert_allclose(found.samples[method], expected.samples[method], atol=1e-4)
    np.testing.assert_allclose(found.features, expected.features, atol=1e-3)
    np.testing.assert_allclose(found.statistics, expected.statistics, atol=1e-3)


@pytest.mark.parametrize("method", [Method.BOTH, Method.DROPOUT, Method.TTA])
def test_a_sample_depends_on_the_seed_and_its_number_alone(sampler, method, monkeypatch):
    many = sampler.draw(SQUARE, METHODS, 20, seed=5).samples[method]
    assert len(np.unique(many, axis=0)) == 20
    assert np.abs(sampler.draw(SQUARE, [method], 20, seed=6).samples[method] - many).max() > 1e-3
    monkeypatch.setattr(sampling, "_MOST_VIEWS", 3)
    monkeypatch.setattr(sampling, "_MOST_MASK_VALUES", 1000)
    np.testing.assert_allclose(sampler.draw(SQUARE, [method], 11, seed=5).samples[method], many[:11], atol=1e-5)


@pytest.mark.parametrize(("method", "views"), [(Method.BOTH, 100), (Method.DROPOUT, 1)])
def test_a_hundred_samples_are_one_batch(bundle, method, views):
    backend = Recording(one_batch(bundle))
    assert Sampler(bundle, "graph", [backend]).draw(SQUARE, [method], 100).samples[method].shape == (100, 3)
    assert [len(batch.views) for batch in backend.batches] == [views]


def test_nan_is_an_error_and_never_an_answer(bundle):
    predictor = Predictor(bundle.folder)
    broken = Recording(one_batch(bundle), lambda out: replace(out, probabilities=out.probabilities * np.nan))
    predictor.sampler = Sampler(bundle, "graph", [broken])
    with pytest.raises(BackendError, match="NaN"):
        predictor.predict(SQUARE, T=4)


def test_a_back_end_that_misses_the_golden_outputs_is_refused(bundle, monkeypatch):
    monkeypatch.setattr("edge_uq.backends.cpu.render", lambda square, views: square[None, :, :, ::-1].copy())
    with pytest.raises(BackendError, match="self-test"):
        Predictor(bundle.folder, "cpu")


@pytest.mark.skipif(HAS_CUDA, reason="needs a machine without a CUDA provider")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_request_never_runs_on_the_cpu(bundle, monkeypatch):
    with pytest.raises(BackendError, match="no CUDA provider"):
        Predictor(bundle.folder, "cuda")
    # The GPU package lists CUDA on any machine, and then hands out a CPU session.
    monkeypatch.setattr(sessions.runtime(), "get_available_providers", lambda: [sessions.CUDA, sessions.CPU])
    with pytest.raises(BackendError, match="did not start"):
        Predictor(bundle.folder, "cuda")
    assert Predictor(bundle.folder, "auto").predict(SQUARE, T=2).backend == "cpu"
