"""Snapshots and profiles from PyTorch's own CUDA allocator give the peaks that it reports."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from arena_cli.main import main
from arena_cli.report.analysis import Analysis
from arena_cli.traces import TraceError, read_trace

PROGRAM = """
import json
import torch
from torch.cuda import memory

peaks = {}
model = torch.nn.Linear(70, 300).cuda()
optimizer = torch.optim.Adam(model.parameters())


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def train(early):
    memory.reset_peak_memory_stats()
    for _ in range(3):
        model(torch.ones(33, 70, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        spike = allocate((50 << 20) + 70_000)
        spike.record_stream(torch.cuda.Stream())
        early.clear()
        del spike
        memory.empty_cache()


def snapshot(name, **options):
    early = [allocate((45 << 20) + 1)]
    memory._record_memory_history(**options)
    train(early)
    memory._dump_snapshot(name)
    memory._record_memory_history(None)
    peaks[name] = memory.memory_stats()


memory._dump_snapshot("off")
snapshot("stacks")
snapshot("annotated", stacks="python", global_record_annotations=True)
early = [allocate(45 << 20)]
activities = [torch.profiler.ProfilerActivity.CPU]
with torch.profiler.profile(activities=activities, profile_memory=True, with_stack=True) as profile:
    train(early)
profile.export_chrome_trace("profile")
peaks["profile"] = memory.memory_stats()
torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
snapshot("expandable", stacks="python")
snapshot("wrapped", stacks="python", max_entries=20)
with open("peaks", "w") as file:
    json.dump(peaks, file)
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    (folder / "train.py").write_text(PROGRAM)
    subprocess.run([sys.executable, "train.py"], cwd=folder, check=True)
    return folder


def pytorchs_peak(made, name, kind):
    return json.loads((made / "peaks").read_text())[name][f"{kind}_bytes.all.peak"]


def unrounded_totals(trace):
    live = {}
    for block, size in trace.operations():
        live[block] = max(size, 0)
        yield sum(live.values())


@pytest.mark.parametrize("name", ["stacks", "annotated", "expandable", "profile"])
def test_the_peaks_are_pytorchs_own(made, name):
    trace = read_trace(made / name)
    kind = "allocated" if name == "profile" else "requested"
    assert max(unrounded_totals(trace)) == pytorchs_peak(made, name, kind)
    assert Analysis(trace).peak_reserved == pytorchs_peak(made, name, "reserved")
    assert len(trace.step_ends) == 3
    assert "missing" not in " ".join(trace.notes)
    largest = Analysis(trace).groups
    assert any(line.function == "allocate" for each in largest[:3] for line in each.stack)


def test_a_history_that_lost_its_start_ends_as_pytorch_does(made):
    stats = json.loads((made / "peaks").read_text())["wrapped"]
    trace = read_trace(made / "wrapped")
    assert list(unrounded_totals(trace))[-1] == stats["requested_bytes.all.current"]
    assert sum(each.nbytes for each in trace.growth) == stats["reserved_bytes.all.current"]


def test_the_backward_pass_is_named_by_its_node(made):
    stacks = read_trace(made / "stacks").stacks.values()
    assert "AddmmBackward0" in {stack[0].function for stack in stacks}


def test_a_snapshot_with_history_off(made):
    with pytest.raises(TraceError, match="_record_memory_history"):
        read_trace(made / "off")


def test_exported_snapshots_load_in_pytorchs_viewer(made, tmp_path):
    from torch.cuda import _memory_viz as viz

    recorded = Path(__file__).parents[2] / "unit/client/tracing/version1.csv"
    for source in (recorded, made / "expandable", made / "profile"):
        assert main(["export", str(source), "--to=snapshot", "-o", str(tmp_path / "out")]) == 0
        data, trace = pickle.loads((tmp_path / "out").read_bytes()), read_trace(source)
        left = viz.Bytes(int(trace.sizes[trace.died == trace.duration].sum()))
        assert f"total_allocated: {left}" in viz.segsum(data)
        assert viz.trace(data).count("\ndel ") == sum(
            (trace.died < trace.duration) & (trace.sizes > 0)
        )
        assert "active_allocated" in viz.memory(data, format_flamegraph=str)
        assert "active_allocated" in viz.segments(data, format_flamegraph=str)
        assert "add_local_files" in viz.trace_plot(data)
