"""The table that the workers share with the run, and the trap that freezes one inside a state.

Most states last about a millisecond, which is too short to aim a signal at from outside. So the
run names a state in a worker's row. On entering that state, the worker has the kernel send it
SIGSTOP after a random part of the time that the state last took. The run then deals the fault.
"""

import contextlib
import ctypes
import mmap
import signal
import struct
import time

import numpy as np

STATES = (
    WORKING := "working",
    PAUSING := "pausing",
    PAUSED := "paused",
    QUEUED := "queued",
    RESUMING := "resuming",
    HOLDING_IDLE := "holding, idle",
    HOLDING_SWAP := "holding, swap",
    PUBLISHING := "publishing",
    WAITING := "awaiting a version",
    REFRESHING := "refreshing",
)
# The work that every run must have done some of, and what else is counted.
WORK = ("steps", "turns", "pauses", "publishes", "attaches", "refreshes", "losses", "outputs")
EVENTS = ("refusals", "timeouts", "unavailable", "rpc_arenas_lost", "interrupts_caught", "bytes")

_ROW = np.dtype(
    [
        *((name, "i8") for name in (*WORK, *EVENTS, "rounds")),
        ("state", "i8"),  # an index into STATES
        ("seconds", "f8", len(STATES)),  # how long each state last took
        ("turn_began", "f8"),
        ("finished", "i8"),
        # The run writes these two.
        ("trap", "i8"),  # an index into STATES, or NO_TRAP
        ("leave", "i8"),
    ],
    align=True,
)
NO_TRAP = -1
_SIGEV_SIGNAL = 0
_rt = ctypes.CDLL("librt.so.1")  # Python's own timers cannot send SIGSTOP


def new_board(slots):
    """Return a table with a row for each worker, which forked processes share."""
    board = np.ndarray(slots, _ROW, mmap.mmap(-1, slots * _ROW.itemsize))
    board["seconds"] = 0.001
    return board


class Trap:
    def __init__(self, row, random):
        self._row, self._random, self._timer = row, random, ctypes.c_void_p()
        event = struct.pack("Pii48x", 0, signal.SIGSTOP, _SIGEV_SIGNAL)
        assert not _rt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer))

    @property
    def state(self):
        """The state that the run wants to catch this worker in, if any."""
        index = self._row["trap"]
        return None if index == NO_TRAP else STATES[index]

    @contextlib.contextmanager
    def during(self, state):
        row, index, began = self._row, STATES.index(state), time.monotonic()
        row["state"] = index
        if self.state == state:
            self._set(self._random.uniform(1e-6, row["seconds"][index]))
        try:
            yield
        finally:
            self._set(0)
            row["seconds"][index] = time.monotonic() - began

    def _set(self, seconds):
        delay = struct.pack("4l", 0, 0, *divmod(int(seconds * 1e9), 10**9))
        assert not _rt.timer_settime(self._timer, 0, delay, None)
