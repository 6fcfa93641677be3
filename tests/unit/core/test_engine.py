"""Growing and shrinking a heap on the host."""

import ctypes
import os
import threading

import numpy as np
import pytest

from arena_core import _native
from arena_core.access import Extent
from arena_core.errors import ArenaError, OutOfMemoryError
from arena_core.sizes import KIB, MIB
from arena_core.streams import StreamTable
from tests.support.local_engine import DEBUG, POISONED, LocalEngine


def test_growth_adds_only_what_the_free_tail_lacks():
    with LocalEngine() as engine:
        _, start = engine.take(MIB)
        _, address = engine.take(5 * MIB)
        assert (address, engine.source.held) == (start + MIB, 6 * MIB)
        ctypes.memset(address, 1, 5 * MIB)


def test_a_large_segment_is_mapped_whole_and_in_order():
    with LocalEngine() as engine:
        _, address = engine.take(18 * MIB)
        (segment,) = engine.source.segments.values()
        for number, at in enumerate((0, 8 * MIB, 18 * MIB - 1), 1):
            ctypes.memset(address + at, number, 1)
            assert os.pread(segment.fd, 1, at) == bytes([number])


def test_small_requests_lease_seldom_and_waste_little():
    with LocalEngine() as engine:
        for _ in range(4096):
            engine.take(4 * KIB)
        assert (engine.source.leases, engine.source.held) == (8, 16 * MIB)


def test_idle_segments_in_the_wrong_place_are_traded_for_room():
    with LocalEngine(limit=6 * MIB) as engine:
        blocks = [engine.take(2 * MIB)[0] for _ in range(3)]
        engine.heap.drop(blocks[0], 0)
        engine.heap.drop(blocks[2], 0)
        assert engine.take(4 * MIB)[0]
        assert engine.source.held == 6 * MIB


def test_the_address_range_is_replaced_when_trimming_has_used_it_up():
    with LocalEngine(limit=4 * MIB) as engine:
        engine.source.limit = 1 << 29  # a region of 1 GiB
        held, regions = engine.take(64 * MIB, private=True)[0], set()
        for _ in range(40):
            engine.segments.grow(64 * MIB, engine.stream.handle, True, False, use_gaps=False)
            block, address = engine.take(64 * MIB, private=True)
            regions.add(engine.segments.space.at(address).region)
            ctypes.memset(address + 64 * MIB - 1, 1, 1)
            engine.heap.drop(held, 0)
            held = block
            assert engine.trim() == 64 * MIB
        assert len(regions) > 1


def test_reserved_room_is_spared_until_the_program_itself_trims():
    with LocalEngine() as engine:
        engine.reserve(2 * MIB)
        engine.heap.drop(engine.take(6 * MIB)[0], 0)
        assert engine.trim(spare_reserved=True) == 4 * MIB
        assert engine.trim() == 2 * MIB


def test_trim_stops_at_enough():
    with LocalEngine() as engine:
        for block, _ in [engine.take(2 * MIB) for _ in range(4)]:
            engine.heap.drop(block, 0)
        assert engine.trim(3 * MIB) == engine.source.held == 4 * MIB


def test_the_quarantine_gives_way_before_a_refusal():
    with LocalEngine(policy=DEBUG, limit=2 * MIB) as engine:
        engine.heap.drop(engine.take(128 * KIB)[0], 0)
        assert engine.heap.reports.counters()["quarantined_bytes"]
        assert engine.take(2 * MIB - KIB)[0]
        with pytest.raises(OutOfMemoryError):
            engine.take(KIB)


def test_a_segment_that_cannot_be_mapped_goes_back(monkeypatch):
    with LocalEngine() as engine:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(engine.device, "map", lambda *_, **__: 1 / 0)
            engine.take(1)
        assert engine.source.held == engine.heap.reports.counters()["reserved_bytes"] == 0
        assert engine.take(1)[0]


def test_threads_that_run_out_together_lease_once():
    with LocalEngine() as engine:
        ready = threading.Barrier(8)
        threads = [
            threading.Thread(target=lambda: (ready.wait(), engine.take(KIB))) for _ in range(8)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert (engine.source.leases, engine.heap.reports.counters()["live_blocks"]) == (1, 8)


def test_a_closed_engine_does_not_grow():
    with LocalEngine() as engine:
        engine.close()
        with pytest.raises(ArenaError, match="closed"):
            engine.take(1)
        assert engine.source.leases == 0


def test_a_block_stays_mapped_for_the_length_of_an_access():
    with LocalEngine(policy=POISONED) as engine:
        block, _ = engine.take(8)
        with engine.access.held(Extent(block, 0, 8)) as address:
            engine.heap.drop(block, 0)
            assert engine.trim() == 0
            assert ctypes.string_at(address, 4) == b"\0\0\xf8\x7f"
        assert engine.trim() == 2 * MIB


@pytest.mark.parametrize("words", [0, 1, 1023, 1025, (32 * MIB + 76) // 4])
def test_each_way_of_filling_words_stays_in_bounds(words):
    memory = np.zeros(words + 8, "uint32")
    _native.fill_words(memory[4:].ctypes.data, memory[4:].ctypes.data + 4 * words, 7)
    assert (memory[4 : 4 + words] == 7).all() and memory.sum() == 7 * words


def test_streams_are_kept_alive_only_while_a_block_names_them():
    with LocalEngine() as engine:
        table = StreamTable(engine.device, engine.heap.known_streams)
        used = table.note(engine.device.new_stream())
        engine.take(1, stream=used)
        for _ in range(500):
            table.note(engine.device.new_stream())
        assert used in table.kept_alive() and len(table.kept_alive()) <= 130
