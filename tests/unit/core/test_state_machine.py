"""Random programs against the native heap and against the model, step by step.

Each block has a tag, which every one of its streams is asked to write. The writes are held back,
so memory that is reissued or poisoned too early shows a wrong tag.
"""

import contextlib
import ctypes
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from arena_core import _native
from arena_core.errors import ScopeError, UseAfterFreeError
from arena_core.sizes import KIB, MIB
from tests.support.local_engine import DEBUG, PLAIN, POISONED, LocalEngine
from tests.unit.core.model import Block, Model, Scope

BY_FRAMEWORK = _native.FRAMEWORK | _native.BY_ADDRESS

picks = st.integers(0, 255)
sizes = st.sampled_from([0, 1, 256, 257, 4 * KIB, 64 * KIB, 65 * KIB, MIB]) | st.integers(1, MIB)
requests = st.tuples(
    sizes, picks, picks, st.sampled_from([0, 0, 0, _native.PERSISTENT, BY_FRAMEWORK])
)


def pick(candidates, number):
    return candidates[-1 - number % len(candidates)]


class HostStreams:
    """Streams that run only when told to, with no threads."""

    def __init__(self, engine):
        self.handles = [_native.acquire_host_stream() for _ in range(3)]
        self._heap = engine.heap
        self._queues = {handle: [] for handle in self.handles}

    def write(self, stream, address, nbytes, tag):
        self._queues[stream].append((address, tag, nbytes))
        _native.host_work_submitted(stream)

    def run(self, stream):
        while self._queues[stream]:
            ctypes.memset(*self._queues[stream].pop(0))
            _native.host_work_completed(stream)

    def close(self):
        for handle in self.handles:
            _native.recycle_host_stream(handle)


class CudaStreams:
    def __init__(self, engine):
        self._device = engine.device
        self._streams = [engine.stream, self._device.new_stream(), self._device.new_stream()]
        self.handles = [each.handle for each in self._streams]

    def write(self, stream, address, nbytes, tag):
        self._device.fill(address, nbytes, bytes([tag]), stream)

    def run(self, stream):
        self._device.synchronize([stream])

    def close(self):
        self._streams.clear()


class Machine(RuleBasedStateMachine):
    def __init__(self, device, policy, kind):
        super().__init__()
        self.engine = LocalEngine(device, policy, kind=kind)
        self.heap = self.engine.heap
        self.streams = (HostStreams if device == "host" else CudaStreams)(self.engine)
        self.model = Model()
        self.capture = 0

    def tag(self, block):
        return 1 + self.model.blocks.index(block) % 100

    def write(self, block, stream):
        if block.size:
            self.streams.write(stream, block.address, block.size, self.tag(block))

    def owned(self):
        return [each for each in self.model.blocks if each.owned]

    def own(self):
        """The blocks that a storage refers to. A framework's have no handle to misuse."""
        return [each for each in self.owned() if not each.framework]

    @rule(batch=st.lists(requests, min_size=1, max_size=6))
    def allocate(self, batch):
        for size, stream_pick, scope_pick, flags in batch:
            stream = pick(self.streams.handles, stream_pick)
            scope, framework = pick([None, *self.model.scopes], scope_pick), flags == BY_FRAMEWORK
            size = max(size, framework)  # an address must name one block
            scope_id = scope.id if scope else 0
            placed = self.engine.take(size, stream=stream, scope=scope_id, flags=flags)
            persistent = flags == _native.PERSISTENT
            block = Block(*placed, size, framework, persistent, self.capture, [stream])
            self.check_placement(block)
            self.model.add(block, scope)
            self.write(block, stream)

    def check_placement(self, block):
        assert block.address % 256 == 0
        for other in self.model.blocks:
            assert other.id != block.id
            held = other.capture in self.model.captures and other.capture != block.capture
            if other.fate == "live" or held:
                assert not block.overlaps(other)
            elif other.framework:
                assert not block.address <= other.address < block.address + block.size

    @precondition(own)
    @rule(number=picks)
    def free(self, number):
        block = pick(self.own(), number)
        self.heap.free(block.id, 0)
        self.model.free(block)

    @precondition(owned)
    @rule(numbers=st.lists(picks, min_size=1, max_size=4))
    def drop_some(self, numbers):
        for number in numbers:
            if self.owned():
                self.drop(pick(self.owned(), number))

    def drop(self, block):
        if block.framework:
            assert self.heap.drop_address(block.address, 0)
        else:
            self.heap.drop(block.id, 0)
        self.model.drop(block)

    @precondition(own)
    @rule(number=picks, action=st.sampled_from(["pin", "unpin", "unpin", "persist"]))
    def change_lifetime(self, number, action):
        block = pick(self.own(), number)
        arguments = (block.id, 0) if action == "unpin" else (block.id,)
        if block.fate != "live" or (action == "unpin" and not block.pins):
            with pytest.raises(ValueError if block.fate == "live" else UseAfterFreeError):
                getattr(self.heap, action)(*arguments)
            return
        getattr(self.heap, action)(*arguments)
        if action == "pin":
            block.pins += 1
        else:
            getattr(self.model, action)(block)

    @precondition(lambda self: self.model.live)
    @rule(number=picks, stream_pick=picks)
    def use_on_another_stream(self, number, stream_pick):
        block, stream = pick(self.model.live, number), pick(self.streams.handles, stream_pick)
        self.heap.record_stream(block.id, stream)
        self.engine.device.order([stream], after=block.streams)
        block.streams += {stream} - set(block.streams)
        assert self.heap.streams_of(block.id) == block.streams
        self.write(block, stream)

    @precondition(lambda self: self.model.blocks)
    @rule(number=picks)
    def make_or_drop_a_view(self, number):
        block = pick(self.model.blocks, number)
        if block.views:
            self.heap.drop_view(block.id)
            block.views = 0
        else:
            block.views = self.heap.add_view(block.id, 0)
            assert block.views == (block.fate == "live")

    @rule(parent_pick=picks, step=st.booleans(), reclaim=st.booleans())
    def enter_scope(self, parent_pick, step, reclaim):
        parent = pick([None, *self.model.scopes], parent_pick)
        number = self.heap.scopes.enter(parent.id if parent else 0, "", step, reclaim)
        self.model.enter(Scope(number, parent, step, reclaim))

    @precondition(lambda self: self.model.scopes and self.model.live)
    @rule(scope_pick=picks, number=picks)
    def keep(self, scope_pick, number):
        scope, block = pick(self.model.scopes, scope_pick), pick(self.model.live, number)
        self.heap.scopes.keep(scope.id, block.id)
        self.model.keep(scope, block)

    @precondition(lambda self: self.model.scopes)
    @rule(number=picks, failed=st.booleans())
    def exit_scope(self, number, failed):
        scope, before = pick(self.model.scopes, number), self.model.live
        if any(each.parent is scope for each in self.model.scopes):
            with pytest.raises(ScopeError):
                self.heap.scopes.exit(scope.id, failed, 0, True)
            return
        dead = self.heap.scopes.exit(scope.id, failed, 0, True)
        self.model.exit(scope, failed)
        assert sorted(dead) == sorted(each.id for each in before if each.fate != "live")

    @rule(boundary=st.sampled_from([False, False, False, True]))
    def reset_or_mark_a_boundary(self, boundary):
        if boundary:
            self.heap.scopes.mark_step_boundary()
            self.model.mark_step_boundary()
            return
        before, dead = self.model.live, self.heap.scopes.reset(0, True)
        self.model.reset()
        assert sorted(dead) == sorted(each.id for each in before if each.fate != "live")

    @rule(release=st.booleans())
    def begin_end_or_release_a_capture(self, release):
        if self.capture:
            self.heap.captures.end()
            assert self.heap.reports.counters()["poison_fills"] == self.fills_before_capture
            self.capture = 0
        elif release and self.model.captures:
            self.heap.captures.release(number := min(self.model.captures))
            self.model.captures.remove(number)
        else:
            self.capture = self.heap.captures.begin()
            self.model.captures.add(self.capture)
            self.fills_before_capture = self.heap.reports.counters()["poison_fills"]

    @rule(number=picks)
    def run_a_stream(self, number):
        self.streams.run(pick(self.streams.handles, number))

    @rule(enough=st.sampled_from([0, 1, 3 * MIB]))
    def trim(self, enough):
        before = self.engine.source.held
        trimmed = self.engine.trim(enough)
        assert trimmed == before - self.engine.source.held
        assert not (trimmed and self.capture)

    @rule(first=picks)
    def look_at_memory(self, first):
        for number in range(3):
            self.streams.run(pick(self.streams.handles, first + number))
        self.heap.collect()
        self.engine.segments.drain()  # a framework's block is not poisoned while a stream is busy
        self.engine.device.synchronize(None)
        word, blocks = self.engine.policy.word, self.model.blocks
        for number, block in enumerate(blocks):
            if block.fate == "live":
                assert (self.read(block, "uint8") == self.tag(block)).all()
            elif block.views:
                seen = self.read(block, "uint32")  # whatever it holds, it must not fault
                guard = 1024 * self.engine.policy.debug  # guards hold a pattern of their own
                reused = any(block.overlaps(later, guard) for later in blocks[number + 1 :])
                if word and not (reused or self.capture or block.capture in self.model.captures):
                    assert (seen == word).all()

    @initialize(number=picks)
    def begin_in_mid_training(self, number):
        self.mix_every_rule(number)

    @rule(number=picks)
    def mix_every_rule(self, number):
        """Hypothesis favours few rules and small values, and ordering bugs need many of both."""
        chance = random.Random(number + 256 * len(self.model.blocks))

        def some():
            return chance.randrange(8)

        def request():
            size = chance.choice([1, 300, 20 * KIB, 70 * KIB, chance.randrange(300 * KIB)])
            return size, some(), some(), chance.choice([0, 0, BY_FRAMEWORK])

        for _ in range(6):
            self.allocate([request(), request(), request()])
            if self.model.live:
                self.use_on_another_stream(some(), some())
            if self.own():
                self.change_lifetime(some(), chance.choice(["pin", "unpin"]))
                self.make_or_drop_a_view(some())
            self.drop_some([some(), some()])
            if self.model.scopes and some() < 5:
                self.exit_scope(0, failed=not some())
            elif some() < 5:
                self.enter_scope(0, step=some() < 4, reclaim=some() < 4)
            else:
                self.reset_or_mark_a_boundary(boundary=False)
            if some() < 3:
                self.run_a_stream(some())
            self.agrees_with_the_model()
        self.look_at_memory(some())

    def read(self, block, dtype):
        found = np.empty(block.size // np.dtype(dtype).itemsize, dtype)
        if found.size:
            self.engine.device.read(found.ctypes.data, block.address, found.nbytes)
        return found

    @invariant()
    def agrees_with_the_model(self):
        counters, source = self.heap.reports.counters(), self.engine.source
        expected = self.model.counters() | {
            "reserved_bytes": source.held,
            "segments": len(source.segments),
            "capturing": bool(self.capture),
        }
        assert {name: counters[name] for name in expected} == expected
        assert self.engine.policy.word or not counters["poison_fills"]
        for block in self.model.blocks:
            assert self.heap.alive(block.id) == (block.fate == "live")
        for block in self.owned():
            assert self.heap.info(block.id).fate == block.fate

    def let_go_of_everything(self):
        while self.model.captures:
            self.begin_end_or_release_a_capture(release=True)
        self.look_at_memory(0)
        for block in self.model.blocks:
            if block.views:
                self.heap.drop_view(block.id)
            for _ in range(block.pins):
                self.heap.unpin(block.id, 0)
                self.model.unpin(block)
            if block.owned:
                self.drop(block)

    def teardown(self):
        engine = self.engine
        try:
            self.let_go_of_everything()
            self.agrees_with_the_model()
            if engine.policy.debug:
                engine.check(0)
                assert engine.corruptions() == []
            engine.segments.drain()
            self.heap.ranges.empty_quarantine()
            engine.segments.drain()
            self.heap.ranges.prepare(1, engine.stream.handle, False)
            counters = self.heap.reports.counters()
            assert counters["largest_free_bytes"] == self.longest_range()
            assert counters["live_blocks"] == self.heap.holders() == 0
            assert engine.trim() == counters["reserved_bytes"]
        finally:
            engine.__exit__()
            self.streams.close()

    def longest_range(self):
        longest = length = end = 0
        for mapping in sorted(self.engine.segments.space.all(), key=lambda each: each.address):
            joins = self.engine.source.merges and mapping.address == end
            length, end = mapping.size + length * joins, mapping.address + mapping.size
            longest = max(longest, length)
        return longest


@pytest.mark.parametrize("policy", [PLAIN, POISONED, DEBUG], ids=["plain", "poison", "debug"])
@pytest.mark.parametrize(
    ("device", "kind"),
    [("host", "fd"), ("0", "fd"), ("0", "ipc")],
    ids=["host", "cuda-fd", "cuda-ipc"],
)
def test_the_heap_follows_the_model(device, kind, policy, driver_controls):
    @seed(2)
    class Configured(Machine):
        def __init__(self):
            super().__init__(device, policy, kind)

    limits = settings(
        max_examples=50 if device == "host" else 25,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking these long runs would outlast the time limit
        suppress_health_check=list(HealthCheck),
    )
    # Queries must not advance the stand-in's work, or an example would not replay the same way.
    with driver_controls.hold() if driver_controls else contextlib.nullcontext():
        run_state_machine_as_test(Configured, settings=limits)
