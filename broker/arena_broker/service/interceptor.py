"""Times every call, and turns its handler's exception into a gRPC status."""

from __future__ import annotations

import contextlib
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterator
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from arena_broker.errors import REFUSALS, to_status
from arena_broker.messages import SERVICE
from arena_broker.telemetry.counters import LATENCY_BOUNDS, Counters


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, counters: Counters, on_error: Callable[[Exception], None]) -> None:
        self._counters = counters
        self._on_error = on_error
        self._wrapped: dict[str, Any] = {}  # by the method's path

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        if handler := self._wrapped.get(details.method):
            return handler
        handler = await continuation(details)
        service, _, name = details.method.rpartition("/")
        if handler and service == f"/{SERVICE.full_name}":
            handler = self._wrapped[details.method] = self._wrap(name, handler)
        return handler

    def _wrap(self, name: str, handler: Any) -> Any:
        streams_in, streams_out = handler.request_streaming, handler.response_streaming
        kind = "_".join("stream" if each else "unary" for each in (streams_in, streams_out))
        handle, parse = getattr(handler, kind), handler.request_deserializer

        # Requests are parsed here, because gRPC logs a traceback for bytes that it cannot parse.
        def request_in(packets: Any) -> Any:
            return (parse(each) async for each in packets) if streams_in else parse(packets)

        async def unary(packets: Any, context: Any) -> Any:
            with self._reporting(name, context):
                return await handle(request_in(packets), context)

        async def streaming(packets: Any, context: Any) -> AsyncIterator[Any]:
            with self._reporting(name, context):
                async for response in handle(request_in(packets), context):
                    yield response

        new_handler = getattr(grpc, f"{kind}_rpc_method_handler")
        return new_handler(streaming if streams_out else unary, None, handler.response_serializer)

    @contextlib.contextmanager
    def _reporting(self, name: str, context: Any) -> Iterator[None]:
        method, began = self._counters.methods[name], perf_counter()
        try:
            yield
        except Exception as error:
            if isinstance(error, DecodeError):
                error = ValueError(f"the message is not a valid {name}Request")
            method.errors += 1
            if reason := REFUSALS.get(type(error)):
                self._counters.refusals[reason] += 1
            self._on_error(error)
            status = to_status(error)
            context.set_code(status.code)
            context.set_details(status.details)
            context.set_trailing_metadata(status.trailing_metadata)
        finally:
            seconds = perf_counter() - began
            method.counts[bisect_left(LATENCY_BOUNDS, seconds)] += 1
            method.seconds += seconds
