"""What the PyTorch and CuPy hooks promise to a program that uses its arena directly."""

import pytest

from tests.frameworks.cuda.harness import cases_in

ON_TWO_GPUS = ("the_everyday_statistics", "a_second_gpu_needs_an_arena_of_its_own")


@pytest.mark.parametrize("case", cases_in("use_torch_cases") + cases_in("use_cupy_cases"))
def test_use(run_case, case):
    run_case(case, "stock", devices=2 if case.endswith(ON_TWO_GPUS) else 1)


def test_a_gpu_job_gets_an_arena_on_each_device_when_it_first_allocates(run_case, tmp_path):
    done = run_case("both_frameworks.py", flags=["--record", tmp_path / "job.csv"], fresh=True)
    assert "cuda:0, on a private broker: 2 allocations, peak 5 MiB live" in done.stderr
    assert "not hooked" not in done.stderr and "nothing" not in done.stderr
    assert str(3 << 20) in (tmp_path / "job.csv").read_text()
    assert str(3 << 20) not in (tmp_path / "job-host.csv").read_text()
