"""Times an arena beside other pools, each through the same loop and by its own quickest calls."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import arena_client as ac
from benchmarks import workloads
from benchmarks.harness import Row, Target, Trial, compare, interleave, size_name, timed


@dataclass(frozen=True)
class Pool:
    """A pool's calls as source text, since a function around them would cost as much as they do."""

    alloc: str
    """An expression that allocates ``n`` bytes."""
    free: str
    """A statement that frees ``{block}``, of ``{n}`` bytes. Empty if dropping it does that."""
    names: Mapping[str, Any]

    def pair(self, nbytes: int, repeat: int) -> Trial:
        statement = self.free.format(block=self.alloc, n="n") or self.alloc
        return timed(statement, repeat, n=nbytes, **self.names)

    def replay(self, operations: workloads.Step) -> Trial:
        loop = f"""for b, n in operations:
            if n > 0:
                live[b] = {self.alloc}
            else:
                {self.free.format(block="live[b]", n="-n")}
                live[b] = None
        """
        live = [None] * (max(operations)[0] + 1)
        trial = timed(loop, operations=operations, live=live, **self.names)
        return lambda: trial() / len(operations)


def of_arena(arena: ac.Arena) -> Pool:
    return Pool("alloc(n)", "{block}.free()", {"alloc": arena.alloc})


def of_cupy(pool: Any) -> Pool:
    return Pool("malloc(n)", "", {"malloc": pool.malloc})


def time_pairs(
    arena: ac.Arena, peers: Mapping[str, Pool], nbytes: int, target: Target, rounds: int
) -> list[Row]:
    with arena.scope():
        pools = {"": of_arena(arena), **peers}
        times = interleave({name: pool.pair(nbytes, 500) for name, pool in pools.items()}, rounds)
    return _rows(f"`alloc(n).free()` in a scope, {size_name(nbytes)}", times, peers, target)


def time_trace(
    arena: ac.Arena, peers: Mapping[str, Pool], name: str, target: Target, rounds: int
) -> list[Row]:
    operations = workloads.whole(workloads.recorded(name))
    pools = {"": of_arena(arena), **peers}
    trials = {label: pool.replay(operations) for label, pool in pools.items()}
    times = interleave(trials, rounds, warm_up=2)
    return _rows(f"`{name}` replayed from Python, per operation", times, peers, target)


def _rows(
    work: str, times: Mapping[str, list[float]], peers: Iterable[str], target: Target
) -> list[Row]:
    return [compare(work, peer, times[""], times[peer], target) for peer in peers]
