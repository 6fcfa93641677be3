"""Sequences of allocations and frees: the recorded traces, and synthetic ones of other shapes."""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from arena_cli.traces import FREED, read_trace
from arena_core.sizes import KIB, MIB

Step = list[tuple[int, int]]
"""Pairs of a block's number and its size. A negative size frees the block."""

TRACES = ("bert_varlen", "generate_kv", "gpt2_adamw", "resnet_sgd")


def recorded(name: str) -> list[Step]:
    """Return a trace's set-up, and then its steps."""
    trace = read_trace(Path(__file__).parent / "traces" / f"{name}.csv.gz")
    sizes = trace.sizes.tolist()
    return [
        [(block, -sizes[block] if size == FREED else size) for block, size in step]
        for step in trace.steps()
    ]


def survivors(operations: Step) -> Step:
    """The allocations that are not freed."""
    freed = {block for block, size in operations if size < 0}
    return [(block, size) for block, size in operations if block not in freed]


def whole(steps: list[Step]) -> Step:
    """All the steps, and then the frees of what they leave."""
    operations = list(itertools.chain.from_iterable(steps))
    return operations + [(block, -size) for block, size in survivors(operations)]


def looped(steps: list[Step]) -> tuple[Step, Iterator[Step]]:
    """Return a trace's beginning, and up to seven of its last steps over and over.

    Where those free what an earlier step left, later turns free what the turn before left.
    """
    cycle = steps[max(2, len(steps) - 7) :]
    operations = list(itertools.chain.from_iterable(cycle))
    born = {block for block, size in operations if size > 0}
    inherited = sorted({block for block, _ in operations} - born)
    left = [block for block, _ in survivors(operations)]
    heirs = dict(zip(inherited, left, strict=True))
    # Turns alternate between two sets of numbers, since one's survivors live into the next.
    shift = max(born) + 1

    def turn(own: int, earlier: int) -> list[Step]:
        return [
            [(heirs[b] + earlier if b in heirs else b + own, size) for b, size in step]
            for step in cycle
        ]

    beginning = list(itertools.chain.from_iterable(steps[: -len(cycle)]))
    return beginning, itertools.chain(cycle, itertools.cycle(turn(shift, 0) + turn(0, shift)))


class _Script:
    def __init__(self) -> None:
        self.random = random.Random(0)
        self.operations: Step = []

    def alloc(self, size: float) -> int:
        self.operations.append((len(self.operations), int(size)))
        return len(self.operations) - 1

    def free(self, block: int) -> None:
        self.operations.append((block, -self.operations[block][1]))

    def any_size(self, least: int, most: int) -> float:
        return float(least * (most / least) ** self.random.random())


def ragged_batches() -> Step:
    """A forward and backward pass whose length changes at every step, and a log that grows."""
    script = _Script()
    for _ in range(200):
        length = script.random.randint(32, 512)
        saved = []
        for _ in range(12):
            scores = script.alloc(64 * length**2)
            saved += [script.alloc(width * length) for width in (8 * KIB, 32 * KIB, 32)]
            script.free(scores)
        script.alloc(4)
        gradient = script.alloc(8 * KIB * length)
        for block in reversed(saved):
            gradient, used = script.alloc(script.operations[block][1]), gradient
            script.free(used)
            script.free(block)
        script.free(gradient)
    return script.operations


def request_queue() -> Step:
    """Buffers of any size, freed in the order in which they came."""
    script, queue = _Script(), deque[int]()
    for _ in range(20_000):
        queue.append(script.alloc(script.any_size(4 * KIB, 8 * MIB)))
        if len(queue) > 300:
            script.free(queue.popleft())
    return script.operations


def random_lifetimes() -> Step:
    """Buffers of any size, freed in any order."""
    script = _Script()
    live = [script.alloc(script.any_size(256, 4 * MIB)) for _ in range(1000)]
    for _ in range(20_000):
        index = script.random.randrange(len(live))
        script.free(live[index])
        live[index] = script.alloc(script.any_size(256, 4 * MIB))
    return script.operations


def growing_buffers() -> Step:
    """Sequences that grow by copying, and end at different times, as in a busy server."""
    script = _Script()
    live = [script.alloc(script.random.randint(1, 256) * 64 * KIB) for _ in range(32)]
    for _ in range(400):
        for index, block in enumerate(live):
            size = script.operations[block][1]
            ended = script.random.random() < 0.005 or size > 20 * MIB
            live[index] = script.alloc(MIB if ended else size + 64 * KIB)
            script.free(block)
    return script.operations


def growing_cache() -> Step:
    """Decoding from one token: 24 caches, each replaced by a longer copy at every token."""
    script = _Script()
    caches = [script.alloc(16 * KIB) for _ in range(24)]
    for tokens in range(2, 201):
        for index, block in enumerate(caches):
            caches[index] = script.alloc(tokens * 16 * KIB)
            script.free(block)
    return script.operations


SYNTHETIC = (ragged_batches, request_queue, random_lifetimes, growing_buffers)
