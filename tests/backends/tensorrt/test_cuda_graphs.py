"""The buffers and CUDA graphs on their own, with a copy on the device in the place of an engine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edge_uq.backends.tensorrt.cuda_graphs import CudaGraphRunner
from edge_uq.backends.tensorrt.device import Gpu, call, cuda_runtime
from edge_uq.errors import DeviceMemoryError, EdgeUQError


class Copies:
    """Copies each input through the scratch memory to an output."""

    launches = 0
    waits = False

    def __init__(self, inputs):
        self.outputs = {f"{name}.copy": spec for name, spec in inputs.items()}
        self.sizes = {name: int(np.prod(spec.shape)) * spec.dtype.itemsize for name, spec in inputs.items()}
        self.scratch_bytes = max(self.sizes.values())

    def bind(self, addresses, scratch):
        self.addresses, self.scratch = addresses, scratch

    def launch(self, stream):
        Copies.launches += 1
        cuda = cuda_runtime()
        for name, size in self.sizes.items():
            for ends in ((self.scratch, self.addresses[name]), (self.addresses[f"{name}.copy"], self.scratch)):
                call(cuda.cudaMemcpyAsync, *ends, size, cuda.cudaMemcpyKind.cudaMemcpyDeviceToDevice, stream)
        if self.waits:
            call(cuda.cudaStreamSynchronize, stream)


@pytest.fixture
def real_gpu():
    try:
        return Gpu.current()
    except EdgeUQError as error:
        pytest.skip(f"needs a GPU and cuda-bindings: {error}")


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    request.getfixturevalue(f"{request.param}_gpu")
    return Gpu.current()


def round_trip(replayer, rows, seed):
    rng = np.random.default_rng(seed)
    feed = {"bytes": rng.integers(256, size=(rows, 7), dtype=np.uint8), "floats": rng.random((33, rows), np.float32).T}
    return feed, replayer.run(feed)


def assert_same(feed, found):
    for name, array in feed.items():
        np.testing.assert_array_equal(found[f"{name}.copy"], array)


def test_a_replay_gives_the_new_input_and_leaves_earlier_outputs_alone(gpu):
    replayer, Copies.launches = CudaGraphRunner(gpu, Copies), 0
    trips = [round_trip(replayer, 100, seed) for seed in range(6)]
    assert Copies.launches == 2
    trips += [round_trip(replayer, rows, seed) for seed, rows in enumerate([3, 3, 3, 9000, 100, 3, *range(1, 20)] * 3)]
    with ThreadPoolExecutor(1) as other_thread:
        trips.append(other_thread.submit(round_trip, replayer, 19, 0).result())
    replayer.close()
    for trip in trips:
        assert_same(*trip)


def test_it_goes_on_after_running_out_of_memory(gpu):
    def prepare(inputs):
        job = Copies(inputs)
        job.scratch_bytes += 2**42 * (inputs["bytes"].shape[0] == 13)
        return job

    replayer = CudaGraphRunner(gpu, prepare)
    for seed in range(3):
        assert_same(*round_trip(replayer, 5, seed))
    with pytest.raises(DeviceMemoryError):
        round_trip(replayer, 13, 0)
    assert_same(*round_trip(replayer, 5, 3))


@pytest.mark.gpu
def test_work_that_cannot_be_captured_still_runs(real_gpu, monkeypatch):
    monkeypatch.setattr(Copies, "waits", True)
    replayer, Copies.launches = CudaGraphRunner(real_gpu, Copies), 0
    for seed in range(4):
        assert_same(*round_trip(replayer, 5, seed))
    assert Copies.launches == 5


@pytest.mark.gpu
def test_closing_gives_the_memory_back(real_gpu):
    def free():
        return call(cuda_runtime().cudaMemGetInfo)[0]

    replayer = CudaGraphRunner(real_gpu, Copies)
    round_trip(replayer, 2**20, 0)
    while_open = free()
    replayer.close()
    assert free() - while_open > 400_000_000
