"""Programs that know nothing of arenas, with the framework's own allocator and under `run`."""

import pytest

from tests.frameworks.cuda.harness import LAUNCHERS, cases_in

# What the one warning about each feature names.
UNAVAILABLE = {
    "compile_cudagraphs": "without CUDA graphs",
    "compile_reduce_overhead": "without CUDA graphs",
    "mem_pool": "MemPool",
    "tensor_ipc": "another process",
}
# The stand-in's memory is real, so a case that fills the GPU gets a small one.
MACHINES = {"two_devices": {"devices": 2}, "oom_and_recovery": {"memory": 512 << 20}}


@pytest.mark.parametrize("mode", LAUNCHERS)
@pytest.mark.parametrize("case", cases_in("programs_cases") + cases_in("array_cases"))
def test_program(run_case, case, mode):
    done = run_case(case, mode, **MACHINES.get(case.partition(":")[2], {}))
    assert mode == "stock" or "cuda:0, on a private broker" in done.stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", UNAVAILABLE)
def test_what_only_pytorchs_allocator_can_do_is_turned_off_with_one_warning(run_case, name):
    case = f"unavailable_cases:{name}"
    assert run_case(case, "stock", timeout=280).value is True
    done = run_case(case, "debug", timeout=280)
    assert done.value is False
    warnings = [line for line in done.stderr.splitlines() if UNAVAILABLE[name] in line]
    assert len(warnings) == 1 and "run --watch" in warnings[0], done.stderr
