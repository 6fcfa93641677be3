"""Text stays text, ordinary names work, and a bad value gets a message that names it."""

import json
import os
import random
import sys

import numpy as np
import pytest

import arena_client as ac
from arena_broker.budget.journal import Journal
from arena_broker.buffers.numbering import Numbering
from arena_broker.errors import StartupError
from arena_cli.main import main
from arena_core.findings import printable
from arena_proto import limits
from tests.support import programs

NAMES = ["学習\u3000ジョブ", "می\u200cخواهم", "👩\u200d🔬", "run\u00a01", "\u200fשלום"]  # noqa: RUF001


def test_ordinary_names_work_everywhere_and_on_any_terminal(host, cleanup):
    for name in NAMES:
        arena = cleanup.enter_context(host.connect(name=name, mode="rpc"))
        with arena.scope(name):
            arena.publish(name, {name: np.ones(1)})
        cleanup.callback(arena.unpublish, name)
        assert (arena.name, list(arena.attach(name)), printable(name)) == (name, [name], name)
    latin = {**os.environ, "PYTHONIOENCODING": "latin-1"}
    for command in ("status", "buffers"):
        done = programs.python(
            "-m", "arena_cli", command, f"--socket={host.socket}", env=latin, encoding="latin-1"
        )
        assert "\\u5b66\\u7fd2" in programs.output(done)


def test_a_name_is_refused_exactly_when_a_report_would_escape_it():
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    refused = set(limits._UNPRINTABLE.findall(everything))
    assert refused >= set("\0\t\n\r\x1b\x7f\x85\x9b\u2028\u202e\u2066\ud800")
    assert all(printable(each).isascii() and printable(each).isprintable() for each in refused)
    allowed = limits._UNPRINTABLE.sub("", everything)
    assert printable(allowed) == allowed


def test_an_escape_in_a_file_name_does_not_reach_the_terminal(host, tmp_path, capsys):
    (path := tmp_path / "\x1b[31m.csv").write_text("not a trace")
    for arguments in (["report", path], ["replay", path], ["status", "--socket=/\x1b[31m"]):
        assert main(list(map(str, arguments))) == 1
        said = capsys.readouterr().err
        assert "\\x1b[31m" in said and "\x1b" not in said
    with host.connect(debug=True) as arena, pytest.raises(ac.UseAfterFreeError) as caught:
        exec(compile("x = arena.alloc(8); x.free(); x.read()", str(path), "exec"), {"arena": arena})
    assert "\\x1b[31m" in str(caught.value) and "\x1b" not in str(caught.value)


ODD = [None, True, -1, 1 << 64, 10**400, 1.5, float("inf"), float("nan"), "7", "\x1b", [], [[]], {}]


def damaged(record, chance):
    """Return a record's JSON with one value replaced, or with a few of its bytes changed."""
    record = json.loads(json.dumps(record))
    if chance.random() < 0.5:
        data = bytearray(json.dumps(record).encode())
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 99])] = chance.choice(
            [b"", b"-", b"e999", b"\xff", b"[" * 9999]
        )
        return bytes(data)
    holder, key = record, chance.choice(list(record))
    while isinstance(inner := holder[key], list | dict) and chance.random() < 0.7:
        holder, key = (
            inner,
            chance.choice(list(inner if isinstance(inner, dict) else range(len(inner)))),
        )
    holder[key] = chance.choice(ODD)
    return json.dumps(record).encode()


def test_damaged_holdings_are_read_as_real_segments_or_refused_by_name(tmp_path):
    original = {"format": 1, "name": "job", "leased": [[1, 4096], [3, 8192]], "attached": [[5, 64]]}
    chance, path, outcomes = random.Random(0), tmp_path / "key.json", set()
    for _ in range(1500):
        path.write_bytes(damaged(original, chance))
        try:
            record = Journal(tmp_path, "key").read()
        except StartupError as error:
            assert str(path) in str(error) and len(str(error)) < 600
            outcomes.add("refused")
        else:
            numbers = [number for entry in record.leased + record.attached for number in entry]
            assert all(type(number) is int and 0 <= number < 1 << 64 for number in numbers)
            assert record.name.isprintable()
            outcomes.add("read")
    assert outcomes == {"read", "refused"}
    path.unlink()
    path.mkdir()
    with pytest.raises(StartupError, match="Is a directory"):
        Journal(tmp_path, "key").read()


def test_damaged_version_numbers_never_stop_a_publish(tmp_path):
    chance, path, numbers = random.Random(0), tmp_path / "versions", set()
    for _ in range(500):
        path.write_bytes(damaged({"format": 1, "floor": 2, "last": {"w": 7}}, chance))
        numbers.add(Numbering(path).advance("w", 0))
    assert {1, 8} <= numbers and all(0 < number < 1 << 64 for number in numbers)
