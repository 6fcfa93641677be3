"""How much an arena reserves for what is live in it. These figures do not depend on the machine."""

import itertools
from typing import Any

import arena_client as ac
from benchmarks import workloads
from benchmarks.harness import Row, Target, at_most, show, size_name


def _play(arena: ac.Arena, operations: workloads.Step, live: dict[int, Any]) -> None:
    for block, nbytes in operations:
        if nbytes > 0:
            live[block] = arena.alloc(nbytes)
        else:
            live.pop(block).free()


def peak(address: str, work: str, operations: workloads.Step, target: Target | None) -> Row:
    with ac.connect(address) as arena:
        _play(arena, operations, {})
        stats = arena.stats()
    reserved, live = stats.peak_reserved_bytes, stats.peak_live_bytes
    detail = f"{size_name(reserved)} in {stats.segments} segments beside {size_name(live)}"
    return Row(f"peak reserved, {work}", "peak live", reserved / live, target, detail=detail)


def creep(address: str, name: str) -> Row:
    beginning, steps = workloads.looped(workloads.recorded(name))
    live: dict[int, Any] = {}
    reserved = []
    with ac.connect(address) as arena:
        _play(arena, beginning, live)
        for count in (10, 990):
            for step in itertools.islice(steps, count):
                _play(arena, step, live)
            reserved.append(arena.stats().reserved_bytes)
    early, late = reserved
    detail = f"{size_name(late)} beside {size_name(early)}"
    work = f"reserved at step 1,000 of the worst trace, `{name}`"
    return Row(work, "at step 10", late / early, at_most(1.01), detail=detail)


def run() -> list[Row]:
    with ac.spawn("host") as owner:
        rows = [
            peak(
                owner.address, f"`{name}`", workloads.whole(workloads.recorded(name)), at_most(1.1)
            )
            for name in workloads.TRACES
        ]
        work = "a cache that grows by concatenation"
        rows.append(peak(owner.address, work, workloads.growing_cache(), at_most(1.15)))
        for shape in workloads.SYNTHETIC:
            work = f"{shape.__name__.replace('_', ' ')} (synthetic)"
            rows.append(peak(owner.address, work, shape(), None))
        creeps = [creep(owner.address, name) for name in workloads.TRACES]
        return [*rows, max(creeps, key=lambda row: row.value or 0)]


if __name__ == "__main__":
    show(run())
