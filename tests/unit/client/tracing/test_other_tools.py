"""Reading PyTorch's and RMM's files. Real CUDA ones are in frameworks/cuda/."""

import gzip
import json
import subprocess
import sys

import pytest

from arena_cli.report.analysis import Analysis
from arena_cli.traces import FREED, TraceError, read_trace
from tests.unit.client.tracing.samples import (
    BASE,
    HEADER,
    MIB,
    PROFILE,
    RMM_LOG,
    SNAPSHOT,
    call,
    event,
    frames,
    memory,
    profile,
    snapshot,
)

RMM_STEPS = [[(0, MIB), (1, 2048), (0, FREED), (2, 1536)]]
PROFILED = """
import json, sys, torch
model = torch.nn.Linear(64, 128)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
def train():
    model(torch.ones(256, 64)).relu().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.profiler.profile(profile_memory=True, record_shapes=True, with_stack=True) as profiler:
    for _ in range(3):
        train()
profiler.export_chrome_trace(sys.argv[1] + "/memory.json.gz")
nodes, totals = list(profiler.profiler.kineto_results.experimental_event_tree()), []
for node in nodes:
    nodes += node.children
    totals.append(getattr(node.extra_fields, "total_allocated", 0))
with torch.profiler.profile() as profiler:
    train()
profiler.export_chrome_trace(sys.argv[1] + "/timing.json")
print(max(totals))
"""


def described(trace, block):
    return [line.describe() for line in trace.stacks.get(trace.sites[block], ())]


def test_a_real_profile_gives_pytorchs_peak(tmp_path, command):
    (tmp_path / "train.py").write_text(PROFILED)
    peak = int(subprocess.check_output([sys.executable, tmp_path / "train.py", tmp_path]))
    trace, live, totals = read_trace(tmp_path / "memory.json.gz"), {}, []
    for block, size in trace.operations():
        live[block] = max(size, 0)
        totals.append(sum(live.values()))
    assert max(totals) == peak > 256 * 128 * 4
    assert trace.source == "a torch.profiler trace of cpu"
    assert (len(trace.step_ends), trace.notes) == (3, ())
    operator, caller, *_ = described(trace, 0)
    assert operator == "aten::ones"
    assert caller.endswith("in train")
    status, _, errors = command("report", tmp_path / "timing.json")
    assert status == 1
    assert "profile_memory=True" in errors


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_snapshot(write, pack):
    trace = read_trace(write(pack(SNAPSHOT)))
    early = [(0, 1000), (1, 512)]
    assert trace.steps() == [[*early, (2, 3 * MIB), (3, 256), (1, FREED)], [(2, FREED)]]
    assert list(trace.addresses - BASE) == [0, 1024, 2 * MIB, 2048]
    assert described(trace, 2) == ["train.py:7 in step"]
    assert Analysis(trace).peak_reserved == 6 * MIB
    assert sum(each.nbytes for each in trace.growth) == 4 * MIB
    assert "1.477 KiB was live before the recording began" in trace.notes[-1]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_snapshot_of_many_frames_and_a_long_string(write, protocol):
    events = [event("alloc", n * 256, 256, pool_id=(n, 0)) for n in range(6000)]
    events[3000]["user_metadata"] = "x" * 100_000
    assert read_trace(write(snapshot(events, protocol=protocol))).peak_live_bytes == 6000 * 256


def test_a_snapshots_stacks_and_the_steps_that_they_show(write):
    native = ("??", 0, "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)")
    wrapper = ("/env/site-packages/torch/optim/optimizer.py", 9, "wrapper")
    stacks = [frames(("??", 0, "malloc"), native), frames(wrapper, ("/torch/a.py", 3, "f"))]
    stacks += [frames(wrapper), []]
    events = [event("alloc", n * 256, 8, frames=each) for n, each in enumerate(stacks)]
    trace = read_trace(write(snapshot(events)))
    assert [described(trace, n) for n in range(4)] == [
        ["MmBackward0"],
        ["/torch/a.py:3 in f"],
        [f"{wrapper[0]}:9 in wrapper"],
        [],
    ]
    assert trace.step_ends == [3]


@pytest.mark.parametrize(
    "content", [PROFILE, gzip.compress(PROFILE), PROFILE.decode().encode("utf-16")], ids=len
)
def test_a_profile(write, content):
    trace = read_trace(write(content))
    assert trace.steps() == [[(0, 4096), (1, 1024), (2, 4096), (1, FREED)], [(3, 512)]]
    assert described(trace, 2) == ["aten::linear", "train.py:7 in step"]
    assert described(trace, 3) == []
    assert (Analysis(trace).peak_reserved, Analysis(trace).layout(8)) == (2 * MIB, None)


def test_a_profile_with_missing_events_gives_pytorchs_count_too(write):
    trace = read_trace(write(profile(memory(1, 0, 512, 512), memory(2, 0, -512, 4096))))
    assert "own count peaks at 4,096 bytes" in trace.notes[0]


def test_the_profilers_own_steps_come_before_the_optimizers(write):
    events = [memory(n, n * 512, 512, n * 512) for n in (1, 2, 3)]
    events += [call("user_annotation", "Optimizer.step#SGD.step", 0, 1.5)]
    events += [call("user_annotation", "ProfilerStep#4", 0, 2.5)]
    assert read_trace(write(profile(*events))).step_ends == [2]


@pytest.mark.parametrize(
    "content",
    [
        snapshot([event("alloc", 0, 512)], [], [event("alloc", 0, MIB)]),
        profile(memory(1, 0, 512, 512), memory(2, 0, MIB, MIB, device=(1, 2))),
    ],
    ids=["snapshot", "profile"],
)
def test_several_devices(command, write, shared_broker, content):
    replay = ("replay", write(content), "--json", "--socket", shared_broker("host").socket)
    _, out, errors = command(*replay)
    assert json.loads(out)["peak_live_bytes"] == MIB
    assert "This is cuda:2" in errors
    assert "--trace-device chooses another: cuda:0 (512 B)" in errors
    for name in ("cuda:0", "0"):
        assert json.loads(command(*replay, "--trace-device", name)[1])["peak_live_bytes"] == 512
    assert "no events on '1', only on cuda:2 (1 MiB)" in command(*replay, "--trace-device=1")[2]


def test_a_table_has_no_device_to_choose(write):
    with pytest.raises(TraceError, match="only in a snapshot or a profile"):
        read_trace(write(RMM_LOG), device="1")


RMM_SPELLINGS = {
    "as is": RMM_LOG,
    "gzip": gzip.compress(RMM_LOG.encode()),
    "from a spreadsheet": ("Log\n" + RMM_LOG.replace(",", ";").upper()).encode("utf-16"),
    "no last line end": RMM_LOG.rstrip(),
    "torn last row": RMM_LOG + "4101,09:15:03.000000,allocate,0x7f0000200000,10",
    "null pointers": RMM_LOG + "1,t,allocate,(nil),0,0\n1,t,allocate,0x0,0,0\n1,t,free,0x0,0,0\n",
    "a failure": RMM_LOG + "1,t,allocate failure,(nil),99999999999999999,0\n",
}


@pytest.mark.parametrize("spelling", RMM_SPELLINGS)
def test_an_rmm_log(write, spelling):
    assert read_trace(write(RMM_SPELLINGS[spelling])).steps() == RMM_STEPS


def test_events_that_do_not_pair_up(write):
    rows = ["allocate,0xa00,8", "allocate,0xa00,16", "free,0xb00,512", "free,0xb00,512"]
    rows += ["allocate failure,(nil),1024"]
    trace = read_trace(write(HEADER + "".join(f"1,t,{row},0\n" for row in rows)))
    assert trace.steps() == [[(0, 512), (1, 8), (1, FREED), (2, 16), (0, FREED)]]
    early, missing, failed = trace.notes
    assert early.startswith("512 B was live before")
    assert "2 unmatched" in missing
    assert "The last asked for 1 KiB" in failed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (snapshot([]), "no memory events.*_record_memory_history"),
        (snapshot([event("snapshot", 0, 0)]), "no memory events.*_record_memory_history"),
        (profile(call("cpu_op", "aten::mm", 0, 1)), "no memory events.*profile_memory=True"),
        (HEADER, "no memory events.*enable_logging"),
        (RMM_LOG + "1,t,grow,0x100,8,0\n", "line 6: Action 'grow'"),
        (RMM_LOG + "1,t,free,1.4E+14,8,0\n", "line 6: Pointer '1.4e"),
        (RMM_LOG + "1,t,free,0xffffffffffffffff,8,0\n", "line 6: address .* out of range"),
        (RMM_LOG.removeprefix(HEADER), "Thread,Time,Action,Pointer,Size,Stream before the first"),
        (snapshot([event("alloc", 0, -8)]), "trace.csv: a size of -8 bytes is negative"),
        (SNAPSHOT[:-40], "pickle is cut short"),
        (b"\x80\x04]\x94.", "not a memory snapshot"),
        (PROFILE[:-40], "JSON is damaged or cut short"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_refusal_names_the_cause(write, content, cause):
    with pytest.raises(TraceError, match=cause):
        read_trace(write(content))


def test_a_table_whose_title_has_brackets_is_not_json(write):
    assert read_trace(write('{"run": 3}\nop,id,bytes\nalloc,1,8\n')).steps() == [[(0, 8)]]


def test_the_page_of_a_snapshot(command, write):
    path = write(SNAPSHOT, "memory.pickle")
    assert command("report", path)[0] == 0
    page = path.with_suffix(".html").read_text()
    for words in ("snapshot of cuda:0", "was live before", "Peak reserved", "<b>train.py:7</b>"):
        assert words in page
    assert page.count("<svg") == 2
    assert "debug mode" not in page
