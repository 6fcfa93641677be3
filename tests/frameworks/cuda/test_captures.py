import pytest

from tests.frameworks.cuda.harness import cases_in


@pytest.mark.parametrize("case", cases_in("captures_cases"))
def test_case(run_case, case, run_mode):
    run_case(case, run_mode, flags=["--quota=320MiB"])
