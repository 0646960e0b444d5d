"""The self-test, run again while the service is up."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from fastapi import HTTPException

from edge_uq.errors import BackendError
from edge_uq.predictor import Predictor
from edge_uq.runtime import self_test


class SelfTest:
    """It has a thread of its own, so that a full queue does not look like a dead service."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._sampler, self._golden = predictor.sampler, predictor.sampler.bundle.golden()
        self._worker = ThreadPoolExecutor(1, "edge-uq-self-test")
        self._running: asyncio.Future[None] | None = None
        self._fault: str | None = None

    async def run(self) -> None:
        """Callers that arrive during a run share it."""
        if self._running is None or self._running.done():
            self._running = asyncio.get_running_loop().run_in_executor(self._worker, self._test)
        await asyncio.shield(self._running)

    def check_passed(self) -> None:
        """Raise HTTPException if the latest run failed: such a back end's answers would be wrong and look sure."""
        if self._fault:
            backend = self._sampler.backend
            raise HTTPException(500, f"the {backend} back end fails its self-test: {self._fault}; restart the service")

    def close(self) -> None:
        """Wait for a run that is under way, and then close the predictor."""
        self._worker.shutdown()
        self.predictor.close()

    def _test(self) -> None:
        try:
            ratio = self_test.error_ratio(self._sampler, self._golden)
            self._fault = None if ratio <= 1 else f"{ratio:.3g} times as far from the golden outputs as is allowed"
        except BackendError as error:
            self._fault = str(error)
