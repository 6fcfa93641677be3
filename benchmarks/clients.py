"""A broker's memory and time per call with 256 clients connected, beside one with 25.

Every client is a leased arena with its own connections and one segment. They all live in this
process, and one of them calls at a time: this measures what idle clients cost the others.
The last row is how soon a killed client's memory is back in the budget.
"""

import contextlib
import itertools
import resource
import subprocess
import sys
import time
from pathlib import Path

import arena_client as ac
from arena_proto import arena_pb2 as pb
from benchmarks.harness import Row, at_most, compare, interleave, show, timed

FEW, MANY = 25, 256
MIB = 1 << 20
KILLS = 5

# Its child lives on until its standard input closes.
VICTIM = """
import os, sys, arena_client
block = arena_client.connect(sys.argv[1], timeout=60).alloc("1GiB")
if os.fork():
    print(flush=True)
sys.stdin.read()
os._exit(0)
"""


class Crowd:
    def __init__(self, stack: contextlib.ExitStack, size: int) -> None:
        first = stack.enter_context(ac.spawn("host", "1GiB", timeout=60))
        self.arenas = [first] + [
            stack.enter_context(ac.connect(first.address, timeout=60)) for _ in range(size - 1)
        ]
        self._blocks = [arena.alloc("2MiB") for arena in self.arenas]  # each fills its segment
        self._turns = itertools.cycle(self.arenas)
        status = first._runtime.session.call(pb.GetStatusRequest(), pb.GetStatusResponse)
        assert len(status.clients) == size
        self._pid = status.pid

    def call(self) -> None:
        next(self._turns)._runtime.session.call(pb.GetStatsRequest(), pb.GetStatsResponse)

    def resident_bytes(self) -> int:
        pages = int(Path(f"/proc/{self._pid}/statm").read_text().split()[1])
        return pages * resource.getpagesize()


def seconds_to_reclaim(arena: ac.Arena) -> float:
    """The broker takes a segment out of the budget only once its pages have been freed."""
    command = [sys.executable, "-c", VICTIM, arena.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as victim:
        assert victim.stdout and victim.stdout.readline()
        began = time.perf_counter()
        victim.kill()
        while arena._runtime.session.call(
            pb.GetStatusRequest(), pb.GetStatusResponse
        ).reserved_bytes:
            time.sleep(0.002)
        return time.perf_counter() - began


def reclaiming() -> Row:
    with ac.spawn("host", "1GiB", timeout=60) as arena:
        slowest = max(seconds_to_reclaim(arena) for _ in range(KILLS))
    work = "From SIGKILL until a client's 1 GiB is free, with its forked child alive"
    return Row(work, "", slowest * 1e3, at_most(1000), detail=f"the slowest of {KILLS}", unit="ms")


def run() -> list[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rows, beside = [], f"{FEW} clients"
    with contextlib.ExitStack() as stack:
        many, few = Crowd(stack, MANY), Crowd(stack, FEW)
        times = interleave({crowd: timed(crowd.call, 128) for crowd in (many, few)}, rounds=11)
        rows.append(compare(f"A call with {MANY} clients", beside, times[many], times[few]))
        large, small = many.resident_bytes(), few.resident_bytes()
    detail = (
        f"{large / MIB:.1f} MiB beside {small / MIB:.1f} MiB, or "
        f"{(large - small) / (MANY - FEW) / 1024:.0f} KiB a client"
    )
    work = f"The broker's own memory with {MANY} clients"
    return [*rows, Row(work, beside, large / small, detail=detail), reclaiming()]


if __name__ == "__main__":
    show(run())
