"""List a broker's named buffers, or remove some. Readers keep what they have attached."""

from __future__ import annotations

import contextlib
import pwd
import sys
from collections.abc import Sequence
from pathlib import Path

from arena_cli import brokers, tables
from arena_client.transport.channel import Channel
from arena_core.errors import ArenaError
from arena_core.sizes import format_size
from arena_proto import arena_pb2 as pb


def main(arguments: Sequence[str]) -> int:
    parser = brokers.new_parser("buffers", __doc__)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--json", action="store_true", help="list them for programs")
    action.add_argument("--remove", nargs="+", metavar="NAME", help="as their owner, or as root")
    options = parser.parse_args(arguments)
    paths = brokers.find(options.socket)
    if options.remove:
        if len(paths) > 1:
            parser.error(f"choose a broker with --socket: {', '.join(map(str, paths))}")
        return _remove(paths[0], options.remove, options.timeout)

    request = pb.ListBuffersRequest()
    replies = {
        path: brokers.call(path, request, pb.ListBuffersResponse, options.timeout) for path in paths
    }
    if options.json:
        print(tables.as_json(replies))
        return 0
    console = tables.console()
    for path, reply in replies.items():
        if len(replies) > 1:
            console.print(f"{path}:")
        rows = [
            (
                each.name,
                each.version or "-",
                _user(each.uid),
                format_size(each.nbytes),
                each.arrays,
                each.readers,
            )
            for each in reply.buffers
        ]
        listing = tables.table(["NAME", "VERSION", "OWNER"], ["SIZE", "ARRAYS", "READERS"], rows)
        console.print(listing if rows else "no named buffers")
    return 0


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _remove(path: Path, names: Sequence[str], timeout: float) -> int:
    """Remove each buffer, going on after a failure. The link tells the broker which user asks."""
    failed = False
    with contextlib.closing(Channel(path, timeout)) as channel:
        for name in names:
            request = pb.UnpublishRequest(ticket=channel.ticket, name=name)
            try:
                channel.call("Unpublish", request, timeout)
                print(f"removed {name}")
            except (ArenaError, ValueError) as error:
                print(f"arena-broker buffers: {error}", file=sys.stderr)
                failed = True
    return int(failed)
