"""Loads a pickle of plain data. It runs no code, and its cost is linear in the file's size.

Refusing classes is not enough. A memo index can claim gigabytes, and hashing nested tuples can
overflow the stack or take for ever. So every opcode is checked before any is run.
"""

from __future__ import annotations

import io
import pickle
import re
from typing import Any, NoReturn

from arena_client.tracing.unpacking import check_containers

_LONG = b"|".join(b"\\x%02x.{%d}" % (length, length) for length in range(10))
_INTEGER = rb"(?:K.|M..|J....|\x8a(?:%b))" % _LONG
_FIXED_SIZE_OPCODES = re.compile(
    rb"""(?:
        j.... | [hq]. | [\x94] | r...\x00   # the memo, with a bounded index
      | [(aesu]                             # filling a list or a dictionary
      | %b (?: %b \x86 )?                   # an integer, or a pool's id: the only tuple
      | [N\x88\x89)] | G.{8} | \x80.        # None, a bool, (), a float, the protocol
    ){0,1000}"""
    % (_INTEGER, _INTEGER),
    re.DOTALL | re.VERBOSE,
)
_LENGTH_BYTES = {pickle.SHORT_BINUNICODE: 1, pickle.BINUNICODE: 4}
_NOT_PLAIN = "the pickle holds more than a memory snapshot's plain data; none of it was run"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(_NOT_PLAIN)


def loads(data: bytes) -> Any:
    data = _without_frames(data)
    _check_opcodes(data)
    try:
        return _Unpickler(io.BufferedReader(io.BytesIO(data))).load()
    except (pickle.UnpicklingError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"the pickle is damaged ({ascii(str(error))[1:-1][:100]})") from None


def _without_frames(data: bytes) -> bytes:
    """The unpickler may skip the end of a frame, and then see other opcodes than were checked."""
    joined, view, at = io.BytesIO(), memoryview(data), 2
    joined.write(view[:at])
    while (opcode := data[at : at + 1]) in (pickle.FRAME, pickle.BINUNICODE):
        body = at + (9 if opcode == pickle.FRAME else 5)  # a long string lies between frames
        end = body + int.from_bytes(view[at + 1 : body], "little")
        joined.write(view[body if opcode == pickle.FRAME else at : end])
        at = end
    joined.write(view[at:])
    return joined.getvalue()


def _check_opcodes(data: bytes) -> None:
    at = containers = 0
    while at < len(data) and (run := _FIXED_SIZE_OPCODES.match(data, at)):
        opcode = data[run.end() : run.end() + 1]
        if opcode == pickle.STOP:
            return
        if opcode in (pickle.EMPTY_DICT, pickle.EMPTY_LIST):
            at, containers = run.end() + 1, containers + 1
            check_containers(containers, at)
        elif opcode in _LENGTH_BYTES:
            text = run.end() + 1 + _LENGTH_BYTES[opcode]
            at = text + int.from_bytes(data[run.end() + 1 : text], "little")
        elif run.end() > at:
            at = run.end()
        elif data.endswith(pickle.STOP):
            raise ValueError(_NOT_PLAIN)
        else:
            break
    raise ValueError("the pickle is cut short")
