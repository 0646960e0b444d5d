"""What happens around every request: the access rules, the safety headers, and refusals that arrive."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edge_uq.service.access import Access
from edge_uq.service.messages import refusal

_SAFETY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_LINGER_SECONDS = 5


@dataclass
class Guard:
    app: ASGIApp
    access: Access
    public_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SAFETY_HEADERS)
            await send(message)

        answer = self.app
        try:
            self.access.check(Headers(scope=scope), scope["path"] in self.public_paths)
        except HTTPException as error:
            answer = refusal(error)
        await answer(scope, receive, send_safely)


@dataclass
class LingeringClose:
    """After an early refusal, discards the rest of the upload before closing.

    Most clients send all of it before they read. If the socket closed under them, they would see only a reset.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        unread = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"

        async def watch() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def discard() -> None:
            while unread:
                await watch()

        async def send_and_linger(message: Message) -> None:
            if unread and message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Connection"] = "close"
            elif unread and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(discard(), _LINGER_SECONDS)
                message = {"type": "http.response.body"}
            await send(message)

        await self.app(scope, watch, send_and_linger)
