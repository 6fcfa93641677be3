"""Two GPUs in one process, with and without peer access."""

import pytest


@pytest.mark.parametrize("knobs", [{}, {"disable": "peer"}], ids=["peers", "no peer access"])
def test_pytorch_copies(run_case, knobs):
    run_case("two_gpus_cases:copies", "poison", devices=2, **knobs)


@pytest.mark.parametrize(
    "case", ["kernels_reach_old_and_new_segments", "a_peer_that_never_allocates"]
)
def test_a_peer_reaches_pytorchs_tensors(run_case, case):
    run_case(f"two_gpus_cases:{case}", devices=2, seed=0)


def test_a_gpu_that_is_not_in_use_is_left_alone(run_case):
    assert run_case("two_gpus_cases:one_gpu_of_two", devices=2, seed=0).value == 0


def test_a_peer_reaches_cupys_arrays(run_case):
    run_case("two_gpus_cupy_cases:copies", devices=2, seed=0)


def test_cupy_is_refused_a_second_gpu_without_peer_access(run_case):
    run_case("two_gpus_cupy_cases:no_peer_access", devices=2, disable="peer")
