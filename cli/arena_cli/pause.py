"""Ask a job to copy its memory out and give it back, at its next safe point."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from arena_cli import brokers
from arena_client.transport.channel import Channel
from arena_core.errors import ArenaError
from arena_proto import arena_pb2 as pb

_POLL_SECONDS = 0.05


def main(arguments: Sequence[str]) -> int:
    return ask("pause", __doc__, arguments)


def ask(verb: str, description: str | None, arguments: Sequence[str]) -> int:
    """Pass ``pause`` or ``resume`` on to a job, on each broker that has one of that name."""
    parser = brokers.new_parser(verb, description)
    parser.add_argument("name", metavar="NAME", help="as `status` shows it")
    parser.add_argument(
        "--wait",
        type=brokers.seconds,
        metavar="SECONDS",
        help="wait this long until the job has done so, and exit with 1 if it has not",
    )
    options = parser.parse_args(arguments)
    name, timeout, pause = options.name, options.timeout, verb == "pause"
    paths = brokers.find(options.socket, private=True)
    statuses = {path: brokers.status_of(path, timeout) for path in paths}
    hosts = [path for path in paths if any(c.name == name for c in statuses[path].clients)]
    # A job on a GPU has a host arena too. Its arenas pause one at a time, and the GPU's matters.
    on_gpus = [path for path in hosts if statuses[path].device.name != "host"]
    chosen = (pause and on_gpus) or hosts or paths[:1]  # the last has the broker say what it has
    asked = {path: _send(path, name, pause, timeout) for path in chosen}
    if not options.wait:
        print(f"asked {name} to {verb}{' at its next safe point' if pause else ''}")
        return 0
    deadline = time.monotonic() + options.wait
    while any(
        client.id in ids and client.paused != pause
        for path, ids in asked.items()
        for client in brokers.status_of(path, timeout).clients
    ):
        if time.monotonic() >= deadline:
            why = "has reached no safe point" if pause else "is still waiting for room"
            raise ArenaError(f"{name} {why} after {options.wait:g} s; the request stands")
        time.sleep(_POLL_SECONDS)
    print(f"{verb}d {name}")
    return 0


def _send(path: Path, name: str, pause: bool, timeout: float) -> Sequence[int]:
    """Return the ids of the arenas that were asked. The link tells the broker which user asks."""
    with contextlib.closing(Channel(path, timeout)) as channel:
        request = pb.AskToPauseRequest(ticket=channel.ticket, name=name, resume=not pause)
        reply: pb.AskToPauseResponse = channel.call("AskToPause", request, timeout)
        return reply.ids
