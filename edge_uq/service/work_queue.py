"""Taking uploads in, and answering them one at a time, within the limits."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from edge_uq.service.limits import UPLOADS_HELD, Limits

Answer = TypeVar("Answer")


class WorkQueue:
    """One image already keeps every core busy, and one at a time bounds the memory of decoding.

    Only the event loop touches the counts, so they need no lock.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._worker = ThreadPoolExecutor(1, "edge-uq-service")
        self._turn = asyncio.Lock()
        self._images = self._bytes = 0

    async def answer(self, request: Request, work: Callable[[bytes], Answer]) -> Answer:
        """Return what `work` makes of the request's body. An upload takes a place only once it is complete."""
        self._check_size(int(request.headers.get("content-length", 0)))
        self._check_room()
        body = bytearray()
        try:
            await self._read(request, body)
            self._check_room()
            self._images += 1
            try:
                return await self._in_turn(request, work, body)
            finally:
                self._images -= 1
        finally:
            self._bytes -= len(body)
            body.clear()  # An error's traceback would otherwise keep it until the next garbage collection.

    async def _read(self, request: Request, body: bytearray) -> None:
        limits, start, more = self._limits, time.monotonic(), True
        while more:
            lag = max(0, time.monotonic() - start - len(body) / limits.bytes_per_second)
            try:
                message = await asyncio.wait_for(request.receive(), limits.pause_seconds - lag)
            except asyncio.TimeoutError:
                raise HTTPException(408, "the upload stalled or is too slow; send it again") from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, more = message.get("body", b""), message.get("more_body", False)
            self._check_size(len(body) + len(chunk))
            if self._bytes + len(chunk) > UPLOADS_HELD * limits.megabytes * 10**6:
                raise _busy("other uploads fill its memory")
            body += chunk
            self._bytes += len(chunk)

    async def _in_turn(self, request: Request, work: Callable[[bytes], Answer], body: bytearray) -> Answer:
        try:
            await asyncio.wait_for(self._turn.acquire(), self._limits.wait_seconds)
        except asyncio.TimeoutError:
            raise _busy(f"the image waited for {self._limits.wait_seconds:g} seconds") from None
        try:
            if await request.is_disconnected():
                raise ClientDisconnect
            return await asyncio.get_running_loop().run_in_executor(self._worker, lambda: work(bytes(body)))
        finally:
            self._turn.release()

    def _check_size(self, size: int) -> None:
        if size > self._limits.megabytes * 10**6:
            limit = self._limits.megabytes
            raise HTTPException(413, f"the upload is larger than {limit} MB; shrink it, or raise --max-megabytes")

    def _check_room(self) -> None:
        if self._images > self._limits.queue:
            raise _busy("its queue is full")


def _busy(cause: str) -> HTTPException:
    return HTTPException(503, f"the service is busy: {cause}; try again in a second", {"Retry-After": "1"})
