"""The gRPC service. Each module holds a group of handlers, named as in arena.proto."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import grpc

from arena_broker.errors import to_status
from arena_proto import arena_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["ArenaService"]

_Context = grpc.aio.ServicerContext[Any, Any]


def method_handlers(
    groups: Iterable[object], on_error: Callable[[Exception], None]
) -> dict[str, Any]:
    """Find each method's handler among the groups. Handlers take a request and raise errors."""
    groups = list(groups)
    handlers = {}
    for method in SERVICE.methods:
        (handler,) = (getattr(each, method.name) for each in groups if hasattr(each, method.name))
        kinds = (
            "stream" if s else "unary" for s in (method.client_streaming, method.server_streaming)
        )
        handlers[method.name] = getattr(grpc, "{}_{}_rpc_method_handler".format(*kinds))(
            _reporting_errors(handler, on_error),
            request_deserializer=getattr(pb, method.input_type.name).FromString,
            response_serializer=getattr(pb, method.output_type.name).SerializeToString,
        )
    return handlers


def _reporting_errors(
    handler: Callable[[Any], Any], on_error: Callable[[Exception], None]
) -> Callable[[Any, _Context], Any]:
    def fail(context: _Context, error: Exception) -> None:
        on_error(error)
        status = to_status(error)
        context.set_code(status.code)
        context.set_details(status.details)
        context.set_trailing_metadata(status.trailing_metadata)

    async def unary(request: Any, context: _Context) -> Any:
        try:
            return await handler(request)
        except Exception as error:
            return fail(context, error)

    async def streaming(request: Any, context: _Context) -> AsyncIterator[Any]:
        try:
            async for response in handler(request):
                yield response
        except Exception as error:
            fail(context, error)

    return streaming if inspect.isasyncgenfunction(handler) else unary
