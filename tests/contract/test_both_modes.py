"""One random program, run in each mode, must see the same at every point."""

import contextlib
import random

import numpy as np
import pytest

import arena_client as ac

FIGURES = ("live_bytes", "live_blocks", "allocations", "step", "pinned_bytes", "capturing")
LENGTH = 250


class Program:
    def __init__(self, arena, rig, seed):
        self.arena, self.rig, self.chance = arena, rig, random.Random(seed)
        self.streams = [arena.stream, arena.new_stream()]
        self.storages, self.views, self.scopes, self.captures = [], [], [], []
        self.capture = None
        arena.reserve("4MiB")

    def any(self):
        return self.chance.choice(self.storages[-6:])

    def allocate(self):
        count, stream = self.chance.choice([0, 1, 100, 3000]), self.chance.choice(self.streams)
        persistent = self.chance.random() < 0.1
        self.storages.append(self.arena.zeros(count, persistent=persistent, stream=stream))

    def drop(self):
        self.storages.remove(self.any())

    def change_lifetime(self):
        getattr(self.any(), self.chance.choice(["free", "pin", "unpin", "unpin", "persist"]))()

    def take_a_part(self):
        self.storages.append(self.any().view(0, 1))

    def hold_a_raw_view(self):
        self.views = [*self.views[-2:], self.rig.view(self.any())]

    def run_a_kernel(self):
        storage, stream = self.any(), self.chance.choice(self.streams)
        storage.fill(-1)
        storage.record_stream(stream)
        if storage.nbytes and not self.capture:
            self.rig.write(stream, storage, self.chance.randrange(100))

    def read(self):
        return self.any().read().tobytes()

    def write(self):
        self.any().write(np.full(1, self.chance.random(), "float32"))

    def enter(self):
        self.scopes.append(self.chance.choice([self.arena.scope, self.arena.step])().__enter__())

    def keep(self):
        self.chance.choice(self.scopes).keep(self.any())

    def leave(self):
        scope = self.chance.choice(self.scopes[-2:] + self.scopes[-1:] * 3)
        scope.__exit__(self.chance.choice([None, None, KeyError]), None, None)
        self.scopes.remove(scope)

    def end_the_step(self):
        self.chance.choice([self.arena.reset] * 3 + [self.arena.mark_step_boundary])()

    def turn_a_capture(self):
        if self.capture:
            self.capture.__exit__(None)
            self.captures.append(self.capture)
            self.capture = None
        elif self.captures:
            self.captures.pop().release()
        else:
            self.capture = self.arena.capture().__enter__()

    def run(self):
        moves = [self.allocate] * 4 + [self.change_lifetime, self.read, self.leave] * 2
        moves += [self.drop, self.take_a_part, self.hold_a_raw_view, self.run_a_kernel, self.write]
        moves += [self.enter, self.keep, self.end_the_step, self.turn_a_capture]
        for _ in range(LENGTH):
            move, outcome = self.chance.choice(moves), None
            try:
                with contextlib.suppress(IndexError):  # there was nothing to choose from
                    outcome = move()
            except (ac.ArenaError, ValueError) as error:
                outcome = repr(error)
            stats = self.arena.stats()
            figures = [getattr(stats, name) for name in FIGURES]
            yield move.__name__, outcome, [each.alive for each in self.storages], figures


@pytest.mark.parametrize("seed", range(3))
def test_the_modes_agree(broker, rig, seed, driver_controls):
    with contextlib.ExitStack() as stack:
        arenas = [broker.connect(mode=mode, poison=bool(seed % 2)) for mode in ("lease", "rpc")]
        runs = [Program(stack.enter_context(each), rig, seed).run() for each in arenas]
        for leased, remote in zip(*runs, strict=True):
            assert leased == remote
