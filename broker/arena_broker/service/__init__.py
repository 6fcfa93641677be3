"""The gRPC service. Each module holds a group of handlers, named as in arena.proto."""

from arena_broker.service.arenas import ArenaCalls
from arena_broker.service.buffers import BufferCalls
from arena_broker.service.rpc import RpcCalls
from arena_broker.service.status import StatusCalls


class Service(StatusCalls, ArenaCalls, RpcCalls, BufferCalls):
    """The servicer for all of ArenaService."""
