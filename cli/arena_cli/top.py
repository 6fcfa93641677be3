"""Show a broker's budget and a row for each client, live. Ctrl-C ends it."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from rich.console import Group
from rich.live import Live
from rich.text import Text

from arena_cli import brokers, tables
from arena_core.errors import ArenaError
from arena_core.findings import printable
from arena_proto import arena_pb2 as pb


def main(arguments: Sequence[str]) -> int:
    parser = brokers.new_parser("top", __doc__)
    parser.add_argument(
        "--interval", type=brokers.seconds, default=1.0, metavar="SECONDS", help="default: 1"
    )
    parser.add_argument("--count", type=int, metavar="N", help="print N frames, then stop")
    options = parser.parse_args(arguments)
    if options.count is not None and not 1 <= options.count <= sys.maxsize:
        parser.error(f"--count must be at least 1, and at most {sys.maxsize}")
    brokers.find(options.socket, private=True)  # with nothing to watch, say so and stop
    latest: dict[Path, pb.GetStatusResponse] = {}
    console, failed = tables.console(), False

    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        show = console.print
        if console.is_terminal and not options.count:
            live = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
            show = partial(live.update, refresh=True)
        for frame in itertools.islice(itertools.count(), options.count):
            time.sleep(options.interval if frame else 0)
            views = list(_views(options.socket, options.timeout, console.width, latest))
            failed = any(isinstance(view, Text) for view in views)
            show(Group(*(Group(view, "") for view in views)))
    return int(bool(options.count) and failed)


def _views(
    given: str | None, timeout: float, width: int, latest: dict[Path, pb.GetStatusResponse]
) -> Iterator[Group | Text]:
    """Yield each broker's view, or an error's text. Asking afresh lets top survive a restart."""
    try:
        for socket in brokers.find(given, private=True):
            before = latest.pop(socket, None)
            try:
                now = latest[socket] = brokers.status_of(socket, timeout)
            except ArenaError as error:
                yield Text(printable(str(error)), "bold red")
                continue
            yield tables.broker_view(socket, now, width, step_rates(before, now) if before else {})
    except ArenaError as error:
        yield Text(printable(str(error)), "bold red")


def step_rates(before: pb.GetStatusResponse, now: pb.GetStatusResponse) -> dict[int, float]:
    """Return steps a second, by client id, between two replies of one run of a broker."""
    seconds = now.uptime_seconds - before.uptime_seconds
    if now.pid != before.pid or seconds <= 0:
        return {}
    earlier = {client.id: client.stats.step for client in before.clients if client.id}
    return {
        client.id: max(client.stats.step - earlier[client.id], 0) / seconds
        for client in now.clients
        if client.id in earlier
    }
