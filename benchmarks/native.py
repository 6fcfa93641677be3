"""The core with no Python in the way: random churn, and the poison fill."""

import ctypes
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import nanobind

import arena_client as ac
from arena_core.policy import POISON_WORDS
from arena_core.sizes import KIB, MIB
from benchmarks.harness import Row, at_least, at_most, compare, interleave, show, size_name

_HERE = Path(__file__).parent
_CORE = _HERE.parent / "core" / "native"


def build() -> ctypes.CDLL:
    """Compile native.cpp and the core as one unit, which inlines as the real build's LTO does."""
    sources = [*sorted(_CORE.glob("heap/*.cpp")), _CORE / "devices" / "host.cpp"]
    unit = "".join(f'#include "{path}"\n' for path in [*sources, _HERE / "native.cpp"])
    robin_map = Path(nanobind.include_dir()).parent / "ext" / "robin_map" / "include"
    flags = ["-std=c++17", "-O3", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden"]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/loops.so"
        command = [os.environ.get("CXX", "c++"), *flags, f"-I{_CORE}", f"-I{robin_map}"]
        subprocess.run([*command, "-x", "c++", "-", "-o", path], input=unit, text=True, check=True)
        library = ctypes.CDLL(path)
    word, seconds = ctypes.c_uint64, ctypes.c_double
    for name, result, arity in [
        ("churn_open", word, 1),
        ("churn_run", seconds, 2),
        ("churn_close", word, 1),
        ("poison_run", seconds, 4),
        ("memset_run", seconds, 4),
    ]:
        function = getattr(library, name)
        function.restype, function.argtypes = result, [word] * arity
    return library


def churn(library: ctypes.CDLL) -> Row:
    many, few = 100_000, 1_000
    heaps = {blocks: library.churn_open(blocks) for blocks in (many, few)}
    trials = {blocks: partial(library.churn_run, heap, 300_000) for blocks, heap in heaps.items()}
    times = interleave(trials, rounds=31, warm_up=3)
    for blocks, heap in heaps.items():
        if library.churn_close(heap) != blocks:
            raise RuntimeError("an allocation failed during the churn")
    work = f"native alloc and free under random churn, {many:,} live blocks"
    return compare(work, f"the same with {few:,}", times[many], times[few], at_most(2))


def fill(library: ctypes.CDLL, arena: ac.Arena, nbytes: int) -> Row:
    with arena.scope():
        block = arena.alloc(nbytes)
        extent = block.ptr, nbytes, max(1, 256 * MIB // nbytes)
        trials = {
            "ours": partial(library.poison_run, *extent, POISON_WORDS["nan"]),
            "memset": partial(library.memset_run, *extent, 0x7F),  # some CPUs skip writing zeros
        }
        times = interleave(trials, rounds=31)
    work = f"host poison fill, {size_name(nbytes)}"
    return compare(work, "`memset`", *times.values(), at_least(0.9), nbytes=nbytes)


def run() -> list[Row]:
    library = build()
    with ac.spawn("host") as arena:
        return [churn(library), *(fill(library, arena, n) for n in (64 * KIB, 256 * MIB))]


if __name__ == "__main__":
    show(run())
