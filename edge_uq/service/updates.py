"""The bundle that answers, and taking up its replacement between two requests."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from edge_uq.bundle.signatures import Trust
from edge_uq.bundle.store import Bundle
from edge_uq.errors import first_line
from edge_uq.predictor import Predictor
from edge_uq.service.health import SelfTest

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class ServedBundle:
    """As a context manager it watches the predictor's folder, and at the end closes whichever predictor answers."""

    def __init__(self, predictor: Predictor, trust: Trust = None) -> None:
        self.refusal: str | None = None
        """Why the bundle that is in the folder now does not answer."""
        self._current, self._trust = SelfTest(predictor), trust
        self._folder = predictor.bundle.folder
        self._users: Counter[SelfTest] = Counter()
        self._change, self._stop = threading.Condition(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="edge-uq-updates", daemon=True)

    def __enter__(self) -> "ServedBundle":
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._watcher.join()
        self._current.close()

    @contextmanager
    def use(self) -> Iterator[tuple[Predictor, SelfTest]]:
        """Yield the predictor that answers now, and its self-test. They stay open until the block ends."""
        with self._change:
            current = self._current
            self._users += Counter([current])
        try:
            yield current.predictor, current
        finally:
            with self._change:
                self._users -= Counter([current])
                self._change.notify_all()

    def _watch(self) -> None:
        previous = tried = None
        while not self._stop.wait(_POLL_SECONDS):
            state = _state(self._folder)
            # A folder that is still being copied is left until it has settled.
            if state == previous and state != tried:
                tried = state
                try:
                    self._take_up()
                    self.refusal = None
                except Exception as error:  # A broken bundle may make a library raise anything.
                    self.refusal = first_line(error)
                    log.warning("the new bundle is refused, and the old one goes on answering: %s", self.refusal)
            previous = state

    def _take_up(self) -> None:
        old, bundle = self._current, Bundle.open(self._folder, self._trust)
        if bundle.sha256 == old.predictor.bundle.sha256:
            return
        with ExitStack() as unless_ready:
            # The back end is named, so that a bundle which fails on the GPU is refused and not moved to the CPU.
            predictor = Predictor(bundle, old.predictor.backend, old.predictor.sampler.pool.count)
            new = SelfTest(unless_ready.enter_context(predictor))
            unless_ready.pop_all()
        with self._change:
            self._current, self.refusal = new, None
            self._change.wait_for(lambda: old not in self._users)
        old.close()
        log.info("now serving %s", bundle.manifest.identity)


def _state(folder: Path) -> list[object]:
    """Return something that changes when the folder is replaced, or any file in it is written or touched."""
    try:
        files = {path.name: path.stat() for path in sorted(folder.iterdir())}
    except OSError:
        return []
    return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files.items()]
