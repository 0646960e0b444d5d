"""The threads that do a predictor's decoding and its passes on the CPU."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from edge_uq.backends.cores import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


class ThreadPool(ThreadPoolExecutor):
    """One pool for all the work, so that `count` limits the cores that it takes."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count or usable_cores()
        self._local = threading.local()
        super().__init__(self.count, "edge-uq", setattr, (self._local, "is_worker", True))

    def is_current(self) -> bool:
        """Return whether the calling thread is one of these."""
        return hasattr(self._local, "is_worker")

    def share(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return `work`'s result for each item. A worker that calls this does the work itself, helped by idle ones."""
        results: dict[int, Result] = {}
        waiting = deque(enumerate(items))

        def drain() -> None:
            while True:
                try:
                    place, item = waiting.popleft()
                except IndexError:
                    return
                results[place] = work(item)

        is_worker, workers = self.is_current(), min(self.count, len(items))
        helpers = [self.submit(drain) for _ in range(workers - 1 if is_worker else workers)]
        try:
            if is_worker:
                drain()
            for helper in helpers:
                if not (is_worker and helper.cancel()):
                    helper.result()
        finally:
            waiting.clear()
        return [results[place] for place in range(len(items))]


def ahead(futures: Iterator[Future[Result]], count: int) -> Generator[Future[Result], None, None]:
    """Yield the futures in order, with `count` more of them started. If the reader leaves, those are cancelled."""
    started: deque[Future[Result]] = deque()
    try:
        for future in futures:
            started.append(future)
            if len(started) > count:
                yield started.popleft()
        while started:
            yield started.popleft()
    finally:
        for future in started:
            future.cancel()
