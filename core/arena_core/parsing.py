"""Durations and device names, as people write them in flags, variables and arguments."""

from __future__ import annotations

import contextlib
import math
import re

_DEVICE = re.compile(r"(?:cuda:)?(auto|host|[0-9]{1,9}|GPU-.*)")
_LONGEST_SECONDS = 1e9  # 31 years; a much longer wait overflows the system's timers


def parse_seconds(seconds: float | str, what: str = "the time") -> float:
    """Return a finite number of seconds that is not negative. ``what`` names it in an error."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 <= (number := float(seconds)) < math.inf:
            return min(number, _LONGEST_SECONDS)
    raise ValueError(f"{what} must be a number of seconds, not {seconds!r}")


def parse_device(device: int | str) -> str:
    """Return ``auto``, ``host``, or a GPU's number or UUID. A ``cuda:`` prefix is dropped."""
    if match := _DEVICE.fullmatch(str(device)):
        return match[1]
    raise ValueError(f"a device is 'host', or a GPU's number or UUID, not {device!r}")
