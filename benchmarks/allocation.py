"""What an allocation costs from Python, beside CuPy's pool."""

import arena_client as ac
from arena_core.sizes import KIB, MIB
from benchmarks import peers, pools
from benchmarks.harness import Row, at_most, show

SIZES = (4 * KIB, 64 * MIB)
_ROUNDS = 401  # of short trials, so that few are interrupted


def beside_cupy(arena: ac.Arena) -> list[Row]:
    cupy = peers.import_cupy()

    def fresh_pool() -> dict[str, pools.Pool]:  # one size alone is its best case: it never splits
        return {"CuPy's pool": pools.of_cupy(peers.memory_pool(cupy))}

    rows = []
    for nbytes in SIZES:
        rows += pools.time_pairs(arena, fresh_pool(), nbytes, at_most(0.3), _ROUNDS)
    for name in ("gpt2_adamw", "generate_kv"):
        rows += pools.time_trace(arena, fresh_pool(), name, at_most(0.5), 31)
    return rows


def run() -> list[Row]:
    with ac.spawn("host") as arena:
        return beside_cupy(arena)


if __name__ == "__main__":
    show(run())
