"""Lists the call sites that held the most memory, and prints warnings of growth at once."""

from __future__ import annotations

import argparse
import contextlib
import heapq
import os
from collections.abc import Callable, Sequence

from arena_cli.run.feature import Feature
from arena_client.runtime.base import Runtime
from arena_core.findings import Place, library_line
from arena_core.sizes import format_size

_TOP_SITES = 5


class CallSites(Feature):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self.forked()

    def forked(self) -> None:
        self._open: set[Callable[[], None]] = set()  # each adds one arena's sites to the top
        self._top: list[tuple[int, str]] = []

    def arena_opened(self, runtime: Runtime) -> None:
        if not runtime.debug:
            return
        leaks, log, device = runtime.leaks, runtime.log, runtime.device.name
        leaks.warn = _print_at_once

        def take_stock() -> None:
            self._open.discard(take_stock)
            for each in heapq.nlargest(_TOP_SITES, leaks.totals(), key=lambda t: t.peak_bytes):
                line = (
                    f"  {format_size(each.peak_bytes):>10} on {device}, "
                    f"{_describe(log.place(each.site))}; allocations: {each.allocations:,}"
                )
                self._top = heapq.nlargest(_TOP_SITES, [*self._top, (each.peak_bytes, line)])

        self._open.add(take_stock)
        runtime.resources.on_close.append(take_stock)

    own_arena_opened = arena_opened

    def notes(self) -> Sequence[str]:
        for take_stock in self._open.copy():
            take_stock()
        lines = [line for _, line in self._top]
        heading = "top call sites, by the most bytes held at once:"
        return ["\n".join([heading, *lines])] if lines else ()


def _describe(place: Place) -> str:
    if not place:
        return "in threads that run no Python"
    inside = library_line(place)
    return f"at {place[0]}" + (f", inside {inside}" if inside else "")


def _print_at_once(text: str) -> None:
    """The program may have redirected its logging, and may be killed before the summary."""
    with contextlib.suppress(OSError):
        os.write(2, f"arena-broker run: {text}\n".encode(errors="backslashreplace"))
