"""The HTTP port. It serves /metrics and /healthz to anybody, and nothing else.

prometheus-client's own server gives each peer a thread for as long as it likes. Here a peer gets
one short request within a deadline, and can crowd out only other peers of this port.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from http import HTTPStatus

import h11

from arena_broker.errors import StartupError

_PEERS = 64
_REQUEST_BYTES = 8192
_PEER_SECONDS = 10.0
_REST_FACTOR = 10  # rest ten times as long as a rendering took, to bound scraping's CPU use

_HEADERS = [("Allow", "GET, HEAD"), ("Connection", "close")]
_TEXT = "text/plain; charset=utf-8"
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class HttpServer:
    def __init__(self, render: Callable[[], bytes], state: Callable[[], str]) -> None:
        self._render = render
        self._state = state
        self._peers: dict[asyncio.WriteTransport, None] = {}  # oldest first
        self._rendering: asyncio.Task[bytes] | None = None
        self._rest_until = 0.0

    async def listen(self, host: str, port: int) -> str:
        """Start serving, and return the address as HOST:PORT."""
        try:
            self._server = await asyncio.start_server(
                self._serve, host or None, port, limit=_REQUEST_BYTES
            )
        except OSError as error:
            raise StartupError(f"cannot offer metrics on {host}:{port}: {error}") from None
        host, port = min(self._server.sockets, key=lambda each: each.family).getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.transport
        self._peers[peer] = None
        if len(self._peers) > _PEERS:  # drop the oldest, so that idle peers cannot fail a probe
            self._drop(next(iter(self._peers)))
        deadline = asyncio.get_running_loop().call_later(_PEER_SECONDS, self._drop, peer)
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
                writer.write(await self._answer(await reader.readuntil(b"\r\n\r\n")))
                writer.close()
                await writer.wait_closed()
        finally:
            deadline.cancel()
            self._drop(peer)

    def _drop(self, peer: asyncio.WriteTransport) -> None:
        self._peers.pop(peer, None)
        if not peer.is_closing() or peer.get_write_buffer_size():
            peer.abort()

    async def _answer(self, head: bytes) -> bytes:
        http = h11.Connection(h11.SERVER)
        # No header matters here, and h11 would refuse a hand-written probe that sends no Host.
        http.receive_data(head.partition(b"\r\n")[0] + b"\r\nHost: broker\r\n\r\n")
        request = None
        with contextlib.suppress(h11.RemoteProtocolError):
            request = http.next_event()
        status, body, kind = await self._page(request)
        headers = [("Content-Type", kind), ("Content-Length", str(len(body))), *_HEADERS]
        sent = http.send(h11.Response(status_code=status, reason=status.phrase, headers=headers))
        return sent if getattr(request, "method", None) == b"HEAD" else sent + body

    async def _page(self, request: object) -> tuple[HTTPStatus, bytes, str]:
        if not isinstance(request, h11.Request):
            return HTTPStatus.BAD_REQUEST, b"this port speaks HTTP/1.1\n", _TEXT
        if request.method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b"only GET and HEAD work here\n", _TEXT
        path = request.target.partition(b"?")[0]
        if path == b"/metrics":
            # Concurrent requests share one rendering, which is never older than any of them.
            self._rendering = self._rendering or asyncio.create_task(self._render_after_rest())
            return HTTPStatus.OK, await asyncio.shield(self._rendering), _PROMETHEUS_TEXT
        if path == b"/healthz":
            state = self._state()
            status = HTTPStatus.OK if state == "serving" else HTTPStatus.SERVICE_UNAVAILABLE
            return status, f"{state}\n".encode(), _TEXT
        return HTTPStatus.NOT_FOUND, b"try /metrics or /healthz\n", _TEXT

    async def _render_after_rest(self) -> bytes:
        await asyncio.sleep(self._rest_until - time.monotonic())
        self._rendering = None
        began = time.thread_time()
        body = self._render()
        self._rest_until = time.monotonic() + _REST_FACTOR * (time.thread_time() - began)
        return body
