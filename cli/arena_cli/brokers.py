"""How the operator's commands find brokers and ask them things. None opens an arena."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from arena_core.errors import ArenaError, BrokerUnavailableError
from arena_proto import addresses, arena_pb2_grpc
from arena_proto import arena_pb2 as pb


def seconds(text: str) -> float:
    if 0 < (value := float(text)) < math.inf:
        return min(value, 1e6)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def new_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"arena-broker {command}", description=description)
    parser.add_argument(
        "--socket",
        metavar="PATH",
        help="default: ARENA_BROKER_SOCKET, or else every broker that a client could find",
    )
    parser.add_argument(
        "--timeout", type=seconds, default=5.0, metavar="SECONDS", help="for a reply; default: 5"
    )
    return parser


def find(given: str | None) -> list[Path]:
    """Return the socket that was named, or else those of all the running brokers."""
    if given := given or os.environ.get("ARENA_BROKER_SOCKET"):
        return [addresses.socket_path(given)]
    from arena_client import discovery  # it brings NumPy, which a probe has no time for

    if found := discovery.brokers(os.environ):
        return list(found.values())
    raise BrokerUnavailableError(
        f"no broker is listening in {addresses.user_directory(os.environ)}; start one with "
        "`arena-broker`, or name one with --socket"
    )


@contextlib.contextmanager
def channel_to(socket: Path) -> Iterator[grpc.Channel]:
    """Give a channel, and turn a failed call on it into an error that says what is wrong."""
    try:
        with grpc.insecure_channel(
            addresses.grpc_target(socket), addresses.GRPC_OPTIONS
        ) as channel:
            yield channel
    except grpc.RpcError as failure:
        raise _explain(failure, socket) from None


def _explain(failure: Any, socket: Path) -> ArenaError:
    if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return BrokerUnavailableError(f"the broker at {socket} did not answer in time")
    if failure.code() != grpc.StatusCode.UNAVAILABLE:
        return ArenaError(failure.details())
    if "Permission denied" in failure.details():
        return BrokerUnavailableError(
            f"this user may not connect to {socket}; the broker admits its owner and its --group"
        )
    return BrokerUnavailableError(f"no broker is listening at {socket}")


def call(socket: Path, method: str, request: object, timeout: float) -> Any:
    with channel_to(socket) as channel:
        stub = arena_pb2_grpc.ArenaServiceStub(channel)  # type: ignore[no-untyped-call]
        return getattr(stub, method)(request, timeout=timeout)


def status_of(socket: Path, timeout: float) -> pb.GetStatusResponse:
    status: pb.GetStatusResponse = call(socket, "GetStatus", pb.GetStatusRequest(), timeout)
    return status
