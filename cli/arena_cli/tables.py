"""A broker's status, drawn for a terminal or turned into JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import Message
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from arena_core.findings import printable
from arena_core.sizes import format_size
from arena_proto import arena_pb2 as pb

_JSON_FORMAT = 1
_BAR_CELLS = 30
_WIDE_COLUMNS = 110  # a narrower terminal omits some figures, to leave room for names
_PIPE_COLUMNS = 1000


def console() -> Console:
    """Return a console that never reads markup in a name, and cuts nothing short in a pipe."""
    width = None if Console().is_terminal else _PIPE_COLUMNS
    return Console(markup=False, emoji=False, highlight=False, width=width)


def as_json(replies: Mapping[Path, Message]) -> str:
    listed = [{"socket": str(socket), **_plain(reply)} for socket, reply in replies.items()]
    return json.dumps({"format": _JSON_FORMAT, "brokers": listed}, indent=2)


def _plain(value: Any, field: Any = None) -> Any:
    """Unlike protobuf's own JSON, this keeps zeros, and keeps 64-bit numbers as numbers."""
    if isinstance(value, Message):
        return {
            each.name: _plain(getattr(value, each.name), each)
            if not each.has_presence or value.HasField(each.name)
            else None
            for each in value.DESCRIPTOR.fields
        }
    if isinstance(value, Mapping):
        return dict(sorted(value.items()))
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_plain(each, field) for each in value]
    return _word(field.enum_type, value) if field.enum_type else value


def _word(enum: Any, number: int) -> str:
    """Return an enum value's last word, such as ``fd`` for HANDLE_KIND_FD."""
    value = enum.values_by_number.get(number) if number else None
    return str(value.name.rpartition("_")[2].lower()) if value else ""


def table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table with columns of words, then columns of figures."""
    made = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2), header_style="bold")
    for heading in left:  # in a narrow terminal, only the first column wraps
        made.add_column(heading, no_wrap=heading != left[0], overflow="fold")
    for heading in right:
        made.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        made.add_row(*(Text(str(cell)) for cell in row))
    return made


def broker_view(
    socket: Path, status: pb.GetStatusResponse, width: int, rates: Mapping[int, float] | None = None
) -> Group:
    """Show a broker and its clients, largest first. ``rates`` are steps a second, by client id."""
    if not status.clients:
        return Group(*_summary(socket, status), "no clients")
    figures = ["PID", "HELD", "QUOTA", "LIVE", "PEAK", "FRAG", "STEP", "STALE"]
    if width < _WIDE_COLUMNS:
        figures = [each for each in figures if each not in ("QUOTA", "PEAK", "STALE")]
    if rates is not None:
        figures.append("STEP/S")
    words, rows = ["NAME", "MODE"], []
    if any(map(_turn, status.clients)):
        words.append("TURN")
        if width < _WIDE_COLUMNS:
            figures = [each for each in figures if each not in ("LIVE", "FRAG")]
    if status.spilled_bytes:
        figures.insert(figures.index("HELD") + 1, "SPILLED")
    for client in sorted(status.clients, key=lambda client: (-client.held_bytes, client.id)):
        cells = _client_cells(client)
        if rates and client.id in rates:
            cells["STEP/S"] = f"{rates[client.id]:.1f}"
        rows.append([cells.get(heading, "-") for heading in (*words, *figures)])
    return Group(*_summary(socket, status), "", table(words, figures, rows))


def _summary(socket: Path, status: pb.GetStatusResponse) -> list[Text]:
    totals, minutes = status.totals, int(status.uptime_seconds // 60)
    refusals = ", ".join(f"{n} {why}" for why, n in sorted(status.refusals_by_reason.items()) if n)
    live, reserved = (
        min(round(_BAR_CELLS * nbytes / max(status.capacity, 1)), _BAR_CELLS)
        for nbytes in (status.live_bytes, status.reserved_bytes)
    )
    return [
        Text.assemble(
            (f"{status.device.name} ({status.device.model})", "bold"),
            " is ",
            (status.state, "green" if status.state == "serving" else "bold red"),
            printable(f" on {socket}"),
        ),
        Text(
            f"version {status.version}, pid {status.pid}, up {minutes // 60} h {minutes % 60} min, "
            f"{_word(pb.HandleKind.DESCRIPTOR, status.handles)} handles"
        ),
        Text.assemble(
            ("#" * live, "green"),
            ("=" * (reserved - live), "yellow"),
            ("." * (_BAR_CELLS - max(live, reserved)), "dim"),
            f" {format_size(status.reserved_bytes)} of {format_size(status.capacity)} reserved",
        ),
        Text(
            f"{format_size(status.live_bytes)} live, {format_size(status.published_bytes)} in "
            f"{status.buffers} named buffer(s), fragmentation {status.fragmentation:.0%}"
        ),
        Text(
            f"steps {totals.steps}, fills {totals.poison_fills} ({totals.skipped_fills} skipped), "
            f"stale frees {totals.stale_frees}, refusals: {refusals or 'none'}"
        ),
        *_sharing(status),
    ]


def _sharing(status: pb.GetStatusResponse) -> list[Text]:
    """Return a line about turns and pauses, if the broker has had any."""
    waiting = sum(client.turn == "waiting" for client in status.clients)
    if not (status.totals.turns or waiting or status.claimed_bytes or status.spilled_bytes):
        return []
    most = f" of {format_size(status.spill_capacity)}" if status.HasField("spill_capacity") else ""
    return [
        Text(
            f"turns {status.totals.turns}, {waiting} waiting, "
            f"{format_size(status.claimed_bytes)} set aside, "
            f"{format_size(status.spilled_bytes)}{most} spilled"
        )
    ]


def _turn(client: pb.ClientStatus) -> str:
    if client.turn:
        asked = ", asked to pause" if client.asked_to_pause else ""
        return f"{client.turn} {client.turn_seconds:.0f} s{asked}"
    if client.paused or client.spilled_bytes:
        return "paused"
    return "asked to pause" if client.asked_to_pause else ""


def _client_cells(client: pb.ClientStatus) -> dict[str, object]:
    held, stats = format_size(client.held_bytes), client.stats
    if client.state == "absent":
        return {"NAME": client.name, "MODE": "absent", "HELD": held}
    poisoned = client.poison != pb.POISON_OFF
    mode = [
        _word(pb.Mode.DESCRIPTOR, client.mode),
        "debug" if client.debug else "poison" if poisoned else "",
        "capturing" if stats.capturing else "",
        "closed" if client.state == "closed" else "",
    ]
    return {
        "NAME": client.name,
        "MODE": ",".join(filter(None, mode)),
        "TURN": _turn(client) or "-",
        "SPILLED": format_size(client.spilled_bytes) if client.spilled_bytes else "-",
        "PID": client.pid or "-",
        "HELD": held,
        "QUOTA": format_size(client.quota),
        "LIVE": format_size(stats.live_bytes),
        "PEAK": format_size(stats.peak_live_bytes),
        "FRAG": f"{client.fragmentation:.0%}",
        "STEP": stats.step,
        "STALE": stats.stale_frees,
    }
