"""`run --watch`, which leaves PyTorch's CUDA allocator in place."""

import json
import linecache

import pytest

from arena_client.tracing.reader import read_trace

WATCH = ["--watch"]


def comment_at(place):
    lines = (linecache.getline(frame["file"], frame["line"]) for frame in place)
    return next(line.partition("  # ")[2].strip() for line in lines if "  # " in line)


@pytest.mark.parametrize("mode", ["poison", "debug"])
def test_ordinary_programs_keep_all_of_pytorchs_features(run_case, mode):
    done = run_case("watch_cases:ordinary_programs", mode, flags=WATCH)
    assert "cuda:0, on a private broker" in done.stderr and "PyTorch hook" not in done.stderr


def test_compiled_code_replays_graphs(run_case):
    assert run_case("unavailable_cases:compile_cudagraphs", "debug", flags=WATCH).value is True


def test_the_first_allocation_may_be_in_a_capture(run_case):
    run_case("watch_cases:the_first_allocation_is_in_a_capture", "poison", flags=WATCH)


def test_poison_needs_no_compiler_and_spares_memory_that_is_still_read(run_case):
    run_case("watch_cases:poison", "poison", flags=WATCH, env={"PATH": "", "CXX": "false"})


def test_findings_and_the_trace(run_case, tmp_path):
    findings, trace = tmp_path / "findings.json", tmp_path / "trace.csv"
    flags = [*WATCH, "--findings", findings, "--record", trace]
    done = run_case("watch_cases:a_leak_and_a_read_of_a_freed_tensor", flags=flags, check=False)
    assert done.returncode == 3 and not done.violations, done.stderr
    stale, leak = json.loads(findings.read_text())["findings"]
    assert (stale["kind"], comment_at(stale["used"])) == ("use-after-free", "used")
    assert comment_at(stale["allocated"]) == "allocated"
    assert (leak["kind"], comment_at(leak["allocated"])) == ("leak", "leaked")
    assert list(read_trace(trace).sizes).count(1 << 20) == 20 == len(read_trace(trace).step_ends)


@pytest.mark.parametrize("expandable", [False, True])
def test_the_quota_holds_and_the_broker_counts_what_is_reserved(run_case, expandable):
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    flags = [*WATCH, "--quota=256MiB"]
    run_case("watch_cases:a_quota_of_256_mib", flags=flags, env=env, fresh=expandable)


def test_idle_memory_moves_between_the_job_and_a_neighbour(run_case):
    run_case("watch_cases:a_neighbour_and_the_job_take_each_others_idle_memory", flags=WATCH)


@pytest.mark.parametrize("flag", ["--turns", "--device=host"])
def test_flags_that_contradict_it_are_refused(run_case, flag):
    done = run_case("watch_cases:poison", flags=[*WATCH, flag], check=False)
    assert done.returncode and done.value is None and "Traceback" not in done.stderr
    assert "--watch" in done.stderr and flag.partition("=")[0] in done.stderr
