"""The gRPC service. Each module holds a group of handlers, named as in arena.proto."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from arena_broker.errors import refusal_reason, to_status
from arena_broker.meters import Meters
from arena_proto import arena_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["ArenaService"]

_Context = grpc.aio.ServicerContext[Any, Any]
_OnError = Callable[[Exception], None]


def method_handlers(groups: Iterable[object], meters: Meters, on_error: _OnError) -> dict[str, Any]:
    """Find each method's handler among the groups. Handlers take a request and raise errors."""
    groups = list(groups)
    handlers = {}
    for method in SERVICE.methods:
        (handler,) = (getattr(each, method.name) for each in groups if hasattr(each, method.name))
        kinds = (
            "stream" if s else "unary" for s in (method.client_streaming, method.server_streaming)
        )
        handlers[method.name] = getattr(grpc, "{}_{}_rpc_method_handler".format(*kinds))(
            _wrap(method, handler, meters, on_error),
            response_serializer=None  # Read encodes its own
            if method.name == "Read"
            else getattr(pb, method.output_type.name).SerializeToString,
        )
    return handlers


def _wrap(
    method: MethodDescriptor, handler: Callable[[Any], Any], meters: Meters, on_error: _OnError
) -> Callable[[Any, _Context], Any]:
    """Add parsing, timing and error reports. gRPC's own parsing logs a traceback for bad bytes."""
    meter = meters.methods[method.name]
    parse_one = getattr(pb, method.input_type.name).FromString

    async def parse_each(packets: AsyncIterator[bytes]) -> AsyncIterator[Any]:
        async for packet in packets:
            yield parse_one(packet)

    parse = parse_each if method.client_streaming else parse_one

    def fail(context: _Context, error: Exception) -> None:
        if isinstance(error, DecodeError):
            error = ValueError(f"the message is not a valid {method.input_type.name}")
        meter.errors += 1
        if reason := refusal_reason(error):
            meters.refusals[reason] += 1
        on_error(error)
        status = to_status(error)
        context.set_code(status.code)
        context.set_details(status.details)
        context.set_trailing_metadata(status.trailing_metadata)

    async def unary(request: Any, context: _Context) -> Any:
        began = perf_counter()
        try:
            return await handler(parse(request))
        except Exception as error:
            return fail(context, error)
        finally:
            meter.observe(perf_counter() - began)

    async def streaming(request: Any, context: _Context) -> AsyncIterator[Any]:
        began = perf_counter()
        try:
            async for response in handler(parse(request)):
                yield response
        except Exception as error:
            fail(context, error)
        finally:
            meter.observe(perf_counter() - began)

    return streaming if method.server_streaming else unary
