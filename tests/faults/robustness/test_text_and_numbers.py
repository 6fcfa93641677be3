"""Text stays text, ordinary names work, and a bad value gets a message that names it."""

import json
import os
import random
import socket
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import arena_client as ac
from arena_broker.budget.journal import Journal
from arena_broker.buffers.numbering import Numbering
from arena_broker.daemon.sockets import Sockets
from arena_broker.errors import StartupError
from arena_cli.main import main
from arena_client.transport.channel import Channel
from arena_core.findings import printable
from arena_proto import addresses, limits, link_pb2
from tests.support import programs
from tests.support.brokers import Broker
from tests.support.processes import descriptors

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
    for _ in range(600):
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
    for _ in range(200):
        path.write_bytes(damaged({"format": 1, "floor": 2, "last": {"w": 7}}, chance))
        numbers.add(Numbering(path).advance("w", 0))
    assert {1, 8} <= numbers and all(0 < number < 1 << 64 for number in numbers)


HUGE = "9" * 30


@pytest.mark.parametrize(
    "arguments",
    [
        f"--device={HUGE}",
        f"--device=host --max-clients={HUGE}",
        f"--device=host --capacity={HUGE}",
        f"--device=host --metrics=:{HUGE}",
        "--device=host --ttl=1e999",
        f"top --count={HUGE}",
        f"replay trace.csv --warm={HUGE}",
        "health --wait=1e999",
    ],
)
def test_a_huge_value_is_refused_by_the_name_of_its_flag(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert arguments.split()[-1].partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_huge_group_is_refused_and_a_huge_time_means_for_ever(tmp_path):
    with pytest.raises(StartupError, match=f"--group {HUGE} is too large"):
        Sockets(tmp_path / "s", HUGE)
    flags = [f"--{name}=1e300" for name in ("trim-wait", "turn-seconds", "ttl", "drain")]
    with Broker("--capacity=4MiB", *flags) as broker:
        for mode in ("lease", "rpc"):
            with broker.connect(mode=mode, timeout=1e300, wait=1e300) as arena:
                assert arena.zeros(1).read() == 0
        with pytest.raises(ValueError, match="timeout must be a number of seconds"):
            broker.connect(timeout=10**400)
        assert "Traceback" not in broker.log


def test_damaged_frames_from_a_link_give_an_error_and_leak_no_descriptor(cleanup):
    path, chance, outcomes = (
        Path(cleanup.enter_context(TemporaryDirectory(dir="/tmp")), "s"),
        random.Random(0),
        set(),
    )
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    listener.bind(str(addresses.link_path(path)))
    listener.listen()
    request = link_pb2.Fetch(segment_id=7)
    frames = link_pb2.Greeting(ticket="t", boot_id="b"), link_pb2.Fetched(request=request)

    def answer(greeting, fetched):
        with listener.accept()[0] as link, open(os.devnull) as null, suppress(OSError):
            link.send(greeting)
            link.recv(limits.PACKET_BYTES)
            socket.send_fds(link, [fetched], [null.fileno()])

    def null_files():
        return list(descriptors().values()).count(os.devnull)

    before = null_files()
    for _ in range(300):
        packets = [bytearray(frame.SerializeToString()) for frame in frames]
        at = chance.randrange(len(packet := chance.choice(packets)))
        packet[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(0, 2))
        (peer := threading.Thread(target=answer, args=packets)).start()
        try:
            with closing(Channel(path, timeout=60)) as channel:
                os.close(*channel.fetch(request))
            outcomes.add("fetched")
        except ac.ArenaError:
            outcomes.add("refused")
        peer.join()
    assert (outcomes, null_files()) == ({"fetched", "refused"}, before)
