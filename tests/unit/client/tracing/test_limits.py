"""Damaged and oversized files are refused with a message, and a pickle never runs code."""

import contextlib
import gzip
import json
import os
import pickle
import random

import pytest

from arena_cli.report.analysis import Analysis
from arena_cli.traces import TraceError, read_trace
from arena_client.tracing.interop import to_perfetto, to_snapshot
from arena_client.tracing.sink import Sink
from arena_client.tracing.unpacking import MOST_WHOLE_BYTES, read_whole, unpacked
from tests.unit.client.tracing.samples import (
    HEADER,
    MIB,
    PROFILE,
    RMM_LOG,
    SNAPSHOT,
    event,
    frames,
    memory,
    profile,
    snapshot,
)

START = b"\x80\x04"
ODD_VALUES = [None, True, -1, 0, 1 << 62, 1 << 70, 0.5, float("nan"), "", "alloc", [], {}, [[]]]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_runs_no_code(write, tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(TraceError, match="none of it was run"):
        read_trace(write(snapshot([MakesAFolder()], protocol=protocol)))
    assert not (tmp_path / "ran").exists()


PAST_A_LIMIT = {
    "memo index": (START + b"Nr\x00\x00\x00\x01.", "plain data"),
    "tuples that share tuples": (START + b"})\x94h\x00\x86Ns.", "plain data"),
    "nested tuples": (START + b"})" + b"\x85" * 50 + b"Ns.", "plain data"),
    "a string longer than the file": (START + b"X\xff\xff\xff\xff.", "cut short"),
    "a frame within a frame": (START + b"N\x95" + bytes(8) + b".", "plain data"),
    "empty lists": (START + b"]" * 200_000 + b".", "one list or dictionary in every 8 bytes"),
    "one event many times": (snapshot([event("alloc", 0, 8)] * 9), "one record twice"),
    "one trace many times": (snapshot(*[[event("alloc", 0, 8)]] * 9), "one record twice"),
    "snapshot devices": (snapshot(*[[]] * 257), "over 256 devices"),
    "profile devices": (profile(*(memory(0, 0, 8, 8, (1, n)) for n in range(257))), "over 256"),
    "nested JSON": (b'{"traceEvents":' + b"[" * 100_000, "nested too deeply"),
    "empty JSON lists": (b'{"traceEvents":[' + b"[]," * 200_000, "in every 8 bytes"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit(write, case):
    content, cause = PAST_A_LIMIT[case]
    with pytest.raises(TraceError, match=cause):
        read_trace(write(content))


@pytest.mark.parametrize("start", [START, b'{"traceEvents":', HEADER.encode(), b"op,id,bytes\n"])
def test_a_gzip_bomb(write, start):
    bomb = gzip.compress(start) + gzip.compress(b" " * (MIB // 2) + b"\n") * 100
    with pytest.raises(TraceError, match="over 500 times its size"):
        read_trace(write(bomb))


def test_a_file_that_is_too_large(write):
    os.truncate(path := write(SNAPSHOT), MOST_WHOLE_BYTES + 1)
    with pytest.raises(TraceError, match="over 1 GiB"):
        read_trace(path)
    with write(gzip.compress(SNAPSHOT)).open("rb") as file, pytest.raises(ValueError, match="over"):
        read_whole(unpacked(file), limit=100)


def test_a_shared_stack_is_read_once(write):
    stack = frames(("a" * 50_000 + ".py", 1, "f")) * 200_000  # hours, if read for each event
    trace = read_trace(write(snapshot([event("alloc", n, 1, frames=stack) for n in range(20_000)])))
    (kept,) = trace.stacks.values()
    assert (len(kept), len(kept[0].file)) == (8, 300)


@pytest.mark.parametrize("content", [RMM_LOG.encode(), SNAPSHOT, PROFILE], ids=len)
def test_a_recording_never_replaces_another_tools_file(write, content):
    with pytest.raises(ValueError, match="is not a trace"):
        Sink(write(content))


def check_usable_or_refused(path):
    """Return whether the file was read."""
    with contextlib.suppress(TraceError):
        trace = read_trace(path)
        assert sorted([*trace.born, *trace.died[trace.died < trace.duration]]) == [
            *range(trace.duration)
        ]
        assert (trace.born < trace.died).all()
        Analysis(trace).layout(16)
        json.loads(to_perfetto.export(trace))
        pickle.loads(to_snapshot.export(trace))
        return True
    return False


@pytest.mark.parametrize("original", [RMM_LOG.encode(), SNAPSHOT, PROFILE], ids=len)
def test_damaged_bytes(write, original):
    chance, outcomes = random.Random(0), set()
    for number in range(400):
        data = bytearray(original if number % 8 else gzip.compress(original, mtime=0))
        at, length = chance.randrange(len(data)), chance.choice([1, 1, 1, 4, 30])
        data[at : at + length] = chance.randbytes(chance.choice([0, length]))
        outcomes.add(check_usable_or_refused(write(bytes(data))))
    assert outcomes == {True, False}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


@pytest.mark.parametrize(("codec", "original"), [(pickle, SNAPSHOT), (json, PROFILE)], ids="SP")
def test_damaged_records(write, codec, original):
    chance, outcomes = random.Random(0), set()
    for _ in range(600):
        content = codec.loads(original)
        holder, key = chance.choice(list(places(content)))
        holder[key] = chance.choice(ODD_VALUES)
        if chance.random() < 0.2:
            del holder[key]
        outcomes.add(check_usable_or_refused(write(codec.dumps(content))))
    assert outcomes == {True, False}
