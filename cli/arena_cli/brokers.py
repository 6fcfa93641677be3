"""Finds brokers and calls them for the operator's commands, without opening an arena."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import grpc

from arena_client.transport import discovery
from arena_client.transport.channel import Reply, method_for, open_link
from arena_client.transport.errors import to_exception
from arena_core.errors import BrokerUnavailableError
from arena_core.parsing import parse_seconds
from arena_proto import addresses, arena_pb2_grpc
from arena_proto import arena_pb2 as pb


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if value := parse_seconds(text):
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


def find(given: str | None, *, private: bool = False) -> list[Path]:
    """Return the socket that was named, or else those of all the running brokers.

    With ``private``, these include the ones that this user's ``run`` and ``spawn()`` started.
    """
    if given := given or os.environ.get("ARENA_BROKER_SOCKET"):
        return [addresses.socket_path(given)]
    found = list(discovery.brokers(os.environ).values())
    if private:
        found += discovery.private_brokers(os.environ)
    if found:
        return found
    raise BrokerUnavailableError(
        f"no broker is listening in {addresses.user_directory(os.environ)}; start one with "
        "`arena-broker`, or name one with --socket"
    )


@contextlib.contextmanager
def channel_to(socket: Path) -> Iterator[grpc.Channel]:
    """Open a channel. A failed call on it raises an error that names the cause."""
    try:
        with grpc.insecure_channel(
            addresses.grpc_target(socket), addresses.GRPC_OPTIONS
        ) as channel:
            yield channel
    except grpc.RpcError as failure:
        if failure.code() == grpc.StatusCode.UNAVAILABLE:
            open_link(socket, timeout=1.0).close()  # unlike gRPC, it raises with the cause
        raise to_exception(failure, socket) from None


def call(socket: Path, request: object, reply: type[Reply], timeout: float) -> Reply:
    with channel_to(socket) as channel:
        stub = arena_pb2_grpc.ArenaServiceStub(channel)  # type: ignore[no-untyped-call]
        answer: Reply = getattr(stub, method_for(reply))(request, timeout=timeout)
        return answer


def status_of(socket: Path, timeout: float) -> pb.GetStatusResponse:
    return call(socket, pb.GetStatusRequest(), pb.GetStatusResponse, timeout)
