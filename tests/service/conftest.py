import io
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from drawn import blob
from PIL import Image

from edge_uq import Predictor
from edge_uq.service.access import Access
from edge_uq.service.app import create_app
from edge_uq.service.limits import Limits
from edge_uq.service.server import listen, server_for, url
from edge_uq.service.updates import ServedBundle


@pytest.fixture(scope="session")
def small():
    with Predictor(Path(__file__).parents[1] / "released" / "format-2" / "bundle", "cpu") as predictor:
        yield predictor


@pytest.fixture(scope="session")
def png():
    def encoded(label="mel", seed=1001, light=1):
        file = io.BytesIO()
        Image.fromarray(blob(label, seed, camera=(light,) * 3)).save(file, "PNG")
        return file.getvalue()

    return encoded


@pytest.fixture
def serving(small):
    """Starts the service on a loopback port, and returns its URL."""
    with ExitStack() as stack:

        def start(token=None, **limits):
            listener = stack.enter_context(listen("127.0.0.1", 0))
            server = server_for(create_app(ServedBundle(small), Access(token=token), Limits(**limits)))
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)
            return url(listener)

        yield start
