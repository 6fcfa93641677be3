"""A ``grpc.aio`` server that does nothing, not even protobuf: the floor for the broker's calls."""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator

import grpc

from arena_proto.addresses import GRPC_OPTIONS
from arena_proto.limits import CHUNK_BYTES

EMPTY, STREAM = "/Bare/Empty", "/Bare/Stream"


@contextlib.contextmanager
def channel() -> Iterator[grpc.Channel]:
    """Run the server in a process of its own, as the broker is."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        target = f"unix://{folder}/bare.sock"
        with (
            subprocess.Popen([sys.executable, __file__, target], stdin=subprocess.PIPE),
            grpc.insecure_channel(target, GRPC_OPTIONS) as opened,
        ):
            grpc.channel_ready_future(opened).result(timeout=60)
            yield opened


async def _serve(target: str) -> None:
    chunk = b"\x01" * CHUNK_BYTES

    async def empty(request: bytes, context: object) -> bytes:
        return b""

    async def stream(nbytes: bytes, context: object) -> AsyncIterator[bytes]:
        for _ in range(int(nbytes) // len(chunk)):
            yield chunk

    handlers = {
        "Empty": grpc.unary_unary_rpc_method_handler(empty),
        "Stream": grpc.unary_stream_rpc_method_handler(stream),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", handlers)])
    server.add_insecure_port(target)
    await server.start()
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
