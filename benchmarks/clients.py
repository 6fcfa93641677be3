"""A broker's memory and time per call with 256 clients connected, beside one with 25.

Every client is a leased arena with its own connections and one segment. They all live in this
process, and one of them calls at a time: this measures what idle clients cost the others.
"""

import contextlib
import itertools
import resource
from functools import partial
from pathlib import Path

import arena_client as ac
from arena_proto import arena_pb2 as pb
from benchmarks.harness import Row, compare, interleave, show, timed

FEW, MANY = 25, 256
MIB = 1 << 20


class Crowd:
    def __init__(self, stack: contextlib.ExitStack, size: int) -> None:
        first = stack.enter_context(ac.spawn("host", "1GiB", timeout=60))
        self.arenas = [first] + [
            stack.enter_context(ac.connect(first.address, timeout=60)) for _ in range(size - 1)
        ]
        self._blocks = [arena.alloc("2MiB") for arena in self.arenas]  # each fills its segment
        self._turns = itertools.cycle(self.arenas)
        status = first._session.call("GetStatus", pb.GetStatusRequest())
        assert len(status.clients) == size
        self._pid = status.pid

    def call(self) -> None:
        next(self._turns)._session.call("GetStats", pb.GetStatsRequest())

    def grow_and_trim(self) -> None:
        arena = next(self._turns)
        arena.alloc("2MiB").free()
        assert arena.trim()

    def resident_bytes(self) -> int:
        pages = int(Path(f"/proc/{self._pid}/statm").read_text().split()[1])
        return pages * resource.getpagesize()


def run() -> list[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rows, beside = [], f"{FEW} clients"
    with contextlib.ExitStack() as stack:
        many, few = Crowd(stack, MANY), Crowd(stack, FEW)
        for name, method, repeat in [
            ("A call", Crowd.call, 128),
            ("Leasing and returning 2 MiB", Crowd.grow_and_trim, 32),
        ]:
            trials = {crowd: timed(partial(method, crowd), repeat) for crowd in (many, few)}
            times = interleave(trials, rounds=11)
            rows.append(compare(f"{name} with {MANY} clients", beside, times[many], times[few]))
        large, small = many.resident_bytes(), few.resident_bytes()
    detail = (
        f"{large / MIB:.1f} MiB beside {small / MIB:.1f} MiB, or "
        f"{(large - small) / (MANY - FEW) / 1024:.0f} KiB a client"
    )
    work = f"The broker's own memory with {MANY} clients"
    return [*rows, Row(work, beside, large / small, detail=detail)]


if __name__ == "__main__":
    show(run())
