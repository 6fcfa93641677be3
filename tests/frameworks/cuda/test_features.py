"""PyTorch's memory features give the same answers under the hook as with its own allocator."""

import pytest

MIB = 1 << 20


def warnings_in(outcome):
    return [line for line in outcome.stderr.splitlines() if "under the PyTorch hook" in line]


@pytest.mark.parametrize(
    "case",
    [
        "statistics",
        "history",
        "observer",
        "fraction",
        "profiler",
        "raw_allocations",
        "context_after_the_first_tensor",
        "stream_sanitizer",
    ],
)
def test_matches_pytorch(run_case, case):
    stock, hooked = (run_case(f"features_cases:{case}", mode) for mode in ("stock", "plain"))
    assert hooked.value == stock.value
    assert not warnings_in(hooked) and "in the PyTorch hook" not in hooked.stderr


@pytest.mark.parametrize("mode", ["plain", "debug"])
def test_the_viewer_reads_a_snapshot(run_case, mode):
    run_case("features_cases:snapshot_in_the_viewer", mode)


def test_recording_history_does_not_swallow_an_interrupt(run_case):
    run_case("features_cases:interrupt_while_recording")


def test_the_fraction_can_come_from_the_environment(run_case):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.25"}
    assert run_case("features_cases:fraction_from_the_environment", env=env).value == 0.25


def test_the_autotuner_is_offered_what_the_quota_leaves(run_case):
    done = run_case("features_cases:autotuning", flags=["--quota=256MiB"])
    assert 128 * MIB < done.value <= 256 * MIB and not warnings_in(done)


def test_each_missing_symbol_costs_one_feature_and_one_warning(run_case):
    warnings = warnings_in(run_case("features_cases:without_symbols", "stock"))
    assert len(warnings) == len(set(warnings)) == 7


@pytest.mark.parametrize(
    ("case", "named"),
    [("pools", "MemPool"), ("sharing", "another process"), ("compiled_graphs", "CUDA graphs")],
)
def test_an_unavailable_feature_warns_once(run_case, case, named):
    # In a fresh interpreter, the compiler is imported after the hook has changed PyTorch.
    done = run_case(f"features_cases:{case}", fresh=case == "compiled_graphs")
    (warning,) = warnings_in(done)
    assert named in warning
