"""How long a caller is prepared to wait for room."""

from __future__ import annotations

import math
import numbers
import time


class Deadline:
    """It starts when it is made. With a timeout of None, only ``expire`` ends it."""

    def __init__(self, timeout: float | None) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real | None):
            raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
        self.timeout = math.inf if timeout is None else float(timeout)
        if not self.timeout >= 0:
            raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
        self._began = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        return max(self.timeout - self.elapsed, 0)

    def expire(self) -> None:
        self.timeout = 0
