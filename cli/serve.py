"""`edge-uq serve`"""

import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.cli import options
from edge_uq.cli.output import console
from edge_uq.predictor import Predictor
from edge_uq.runtime.registry import BackendName
from edge_uq.service.limits import STOP_SECONDS, Limits


def serve(
    model: options.Model = None,
    trust: options.Trust = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs a token in EDGE_UQ_TOKEN.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name that clients may use. It needs a token too.")
    ] = None,
    backend: options.Backend = BackendName.AUTO,
    threads: options.Threads = None,
    queue: Annotated[int, typer.Option(metavar="N", min=0, help="The images that may wait.")] = Limits.queue,
    max_megabytes: Annotated[
        int, typer.Option(metavar="N", min=1, help="The size limit of one upload.")
    ] = Limits.megabytes,
    max_megapixels: Annotated[
        int, typer.Option(metavar="N", min=1, help="The size limit of one image.")
    ] = Limits.megapixels,
) -> None:
    """Answer over HTTP, for a host in any language, with a page on which to drop pictures.

    If the bundle is replaced, the new one answers once it has passed its checks.

    Example: edge-uq serve, and then curl --data-binary @lesion.jpg http://127.0.0.1:8000/predict
    """
    from edge_uq.service.access import TOKEN_VARIABLE, Access
    from edge_uq.service.app import create_app
    from edge_uq.service.server import listen, server_for, url
    from edge_uq.service.updates import ServedBundle

    address = "127.0.0.1" if host == "localhost" else host
    access = Access(address, tuple(allow_host or ()), os.environ.get(TOKEN_VARIABLE) or None)
    with listen(access.address, port) as listener:
        predictor = Predictor(model or locations.default_bundle(), backend, threads, trust=trust)
        served = ServedBundle(predictor, trust)
        server = server_for(create_app(served, access, Limits(max_megabytes, max_megapixels, queue)))
        # The decoders' warnings quote a file's metadata, which may name the patient.
        warnings.filterwarnings("ignore", module=r"(PIL|pydicom|pillow_heif)\b")
        # uvicorn finishes the open requests and then raises the signal again, which would skip closing the device.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        if not access.is_local:
            console.log.warning("HTTP is not encrypted; beyond a trusted network, put a TLS proxy or a tunnel in front")
        console.log.info(
            "model %s, back end %s, at %s (Ctrl-C stops)", predictor.name, predictor.backend, url(listener)
        )
        with _ending_in_time(lambda: server.should_exit), served:
            server.run([listener])


@contextmanager
def _ending_in_time(asked_to_stop: Callable[[], bool]) -> Iterator[None]:
    """End the process if the block outlasts a request to stop by STOP_SECONDS.

    A client may never read its answer, or have asked for minutes of work. The service writes no file, so none is hurt.
    """
    finished = threading.Event()

    def watch() -> None:
        while not (asked_to_stop() or finished.wait(0.2)):
            pass
        if not finished.wait(STOP_SECONDS):
            console.log.warning("requests that are still open after %d seconds are dropped", STOP_SECONDS)
            os._exit(0)

    threading.Thread(target=watch, name="edge-uq-stop", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
