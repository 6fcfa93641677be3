"""Reads the CSV log of RMM's ``logging_resource_adaptor``."""

from __future__ import annotations

import re

from arena_client.tracing.format import Trace
from arena_client.tracing.interop.builder import Builder
from arena_client.tracing.numbers import Numbers
from arena_client.tracing.table import Header, Table

HEADER = Header(("action", "pointer", "size", "stream"), "Thread,Time,Action,Pointer,Size,Stream")

_POINTER = re.compile(r"0x([0-9a-f]{1,16})|0|\(nil\)")


def read(table: Table) -> Trace:
    builder, numbers, has_streams = Builder(), Numbers(table.delimiter), False
    for row in table.rows():
        action, pointer, size, stream = (cell.strip().lower() for cell in row)
        # The log is buffered, so a program that is killed leaves part of a row.
        if table.unterminated and has_streams and not stream:
            builder.notes.append("The log's last row is cut short, and is ignored.")
            break
        has_streams |= bool(stream)
        if action == "allocate failure":
            builder.failed(numbers.read(size, "Size"))
        elif action in ("allocate", "free"):
            if not (match := _POINTER.fullmatch(pointer)):
                raise ValueError(f"Pointer {pointer[:40]!r} is not an address like 0x7f3a00000000")
            if address := int(match[1] or "0", 16):  # a request for no bytes gets a null pointer
                add = builder.alloc if action == "allocate" else builder.free
                add(address, numbers.read(size, "Size"))
        elif action or pointer or size:
            raise ValueError(f"Action {action[:40]!r} is not allocate, free or allocate failure")
    if builder.empty:
        raise ValueError(
            "the RMM log has no memory events; call rmm.enable_logging(log_file_name=...) before "
            "the work, and let the program exit so that the log is flushed"
        )
    return builder.build("an RMM log")
