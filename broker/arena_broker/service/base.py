"""What every group of handlers shares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import grpc

from arena_broker.buffers.store import Buffers
from arena_broker.clients.registry import Registry
from arena_proto.arena_pb2_grpc import ArenaServiceServicer

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(eq=False)
class Calls(ArenaServiceServicer):
    """A handler reports a failure by raising. The interceptor turns that into a gRPC status."""

    registry: Registry
    buffers: Buffers
