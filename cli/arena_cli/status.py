"""Show a broker's budget and its clients."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from arena_cli import brokers, tables
from arena_core.errors import ArenaError


def main(arguments: Sequence[str]) -> int:
    parser = brokers.new_parser("status", __doc__)
    parser.add_argument("--json", action="store_true", help="print every figure, for programs")
    options = parser.parse_args(arguments)
    sockets, replies = brokers.find(options.socket, private=True), {}
    for socket in sockets:
        try:
            replies[socket] = brokers.status_of(socket, options.timeout)
        except ArenaError as error:  # a stuck broker must not hide the others
            print(f"arena-broker status: {error}", file=sys.stderr)
    if options.json:
        print(tables.as_json(replies))
    else:
        console = tables.console()
        for number, (socket, status) in enumerate(replies.items()):
            if number:
                console.print()
            console.print(tables.broker_view(socket, status, console.width))
    return int(len(replies) < len(sockets))
