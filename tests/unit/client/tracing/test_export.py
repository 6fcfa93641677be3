import errno
import gzip
import json
import pickle
from pathlib import Path

import pytest

from arena_cli.report.analysis import Analysis
from arena_cli.traces import read_trace
from tests.unit.client.tracing.samples import MIB, PROFILE, RMM_LOG, SNAPSHOT


@pytest.fixture
def export(command, tmp_path):
    def run(trace, to, name="out"):
        status, out, errors = command("export", trace, "--to", to, "-o", tmp_path / name)
        assert (status, out) == (0, f"wrote {tmp_path / name}\n"), errors
        return tmp_path / name

    return run


@pytest.mark.parametrize("content", [RMM_LOG, SNAPSHOT, PROFILE], ids=len)
def test_an_exported_snapshot_reads_back_the_same(export, write, content):
    before = read_trace(path := write(content))
    after = read_trace(output := export(path, "snapshot"))
    assert after.steps() == before.steps()
    for site, stack in before.stacks.items():
        assert [line[1:] for line in after.stacks[site]] == [line[1:] for line in stack]
    for segment in pickle.loads(output.read_bytes())["segments"]:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]


def test_a_recorded_trace_keeps_its_segments(export, golden):
    trace = read_trace(export(golden, "snapshot", "out.pickle.gz"))
    assert (trace.peak_live_bytes, Analysis(trace).peak_reserved) == (3 * MIB + 1024, 8 * MIB)
    assert list(trace.addresses) == [each for each in read_trace(golden).addresses if each]


def test_perfetto_gets_counters_steps_blocks_and_findings(export, golden):
    packed = export(golden, "perfetto", "out.json.gz").read_bytes()
    events = json.loads(gzip.decompress(packed))["traceEvents"]

    def of(phase, name=None):
        return [each for each in events if each["ph"] == phase and name in (None, each["name"])]

    assert max(each["args"]["bytes"] for each in of("C", "live")) == 3 * MIB + 1024
    assert max(each["args"]["bytes"] for each in of("C", "reserved")) == 8 * MIB
    assert [(each["ts"], each["dur"]) for each in of("X")] == [(0, 5), (5, 4)]
    hidden = "train.py:8 in <module>"
    assert [each["ts"] for each in of("b", hidden) + of("e", hidden)] == [2, 6, 4, 8]
    assert [each["id2"] for each in of("b")] == [each["id2"] for each in of("e")]
    assert of("i", "use-after-free")[0]["args"]["allocated"] == [hidden]


def test_the_input_is_never_overwritten(command, write, tmp_path):
    (link := tmp_path / "link").symlink_to(trace := write(SNAPSHOT))
    for output in (trace, link):
        status, _, errors = command("export", trace, "--to=snapshot", "-o", output)
        assert (status, trace.read_bytes()) == (1, SNAPSHOT)
        assert "is the trace itself" in errors


def test_a_full_disk_keeps_the_earlier_file_behind_a_link(
    command, golden, write, tmp_path, monkeypatch
):
    (link := tmp_path / "link").symlink_to(earlier := write("earlier", "out"))

    def fill_the_disk(path, data):
        path.write_text("part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert "No space left" in command("export", golden, "--to=perfetto", "-o", link)[2]
    assert earlier.read_text() == "earlier"
    assert sorted(tmp_path.iterdir()) == [link, earlier]
