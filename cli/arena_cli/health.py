"""Exit with 0 if the broker reports SERVING over gRPC's health protocol, and with 1 if not."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from grpc_health.v1 import health_pb2, health_pb2_grpc

from arena_cli import brokers
from arena_core.errors import ArenaError

_RETRY_SECONDS = 0.1


def main(arguments: Sequence[str]) -> int:
    parser = brokers.new_parser("health", __doc__)
    parser.add_argument(
        "--wait",
        type=brokers.seconds,
        default=0.0,
        metavar="SECONDS",
        help="keep trying for this long, as for a broker that is starting",
    )
    options = parser.parse_args(arguments)
    deadline = time.monotonic() + options.wait
    while True:
        try:
            for socket in brokers.find(options.socket):
                require_serving(socket, options.timeout)
            print("SERVING")
            return 0
        except ArenaError as error:
            if time.monotonic() >= deadline:
                print(f"NOT_SERVING: {error}", file=sys.stderr)
                return 1
        time.sleep(_RETRY_SECONDS)


def require_serving(socket: Path, timeout: float) -> None:
    with brokers.channel_to(socket) as channel:
        request = health_pb2.HealthCheckRequest()
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=timeout)
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        failed = brokers.status_of(socket, timeout).state == "failed"
        why = "has a failed device, and must be restarted" if failed else "is stopping"
        raise ArenaError(f"the broker at {socket} {why}")
