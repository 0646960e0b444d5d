"""The listening socket, and uvicorn on it."""

import errno
import os
import socket

import uvicorn
from fastapi import FastAPI

from edge_uq.errors import EdgeUQError


def listen(address: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise EdgeUQError(f"port {port} is in use; stop what listens there, or choose another --port") from error
        cause = os.strerror(error.errno) if error.errno else error
        raise EdgeUQError(f"cannot listen on {address}, port {port}: {cause}; check --host and --port") from error
    # Connections inherit it. Without it, an answer's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def server_for(app: FastAPI) -> uvicorn.Server:
    """Return a server that logs no request, and trusts no header that claims to be a proxy's."""
    return uvicorn.Server(
        uvicorn.Config(
            app, log_config=None, log_level="error", access_log=False, proxy_headers=False, ws="none", lifespan="off"
        )
    )
