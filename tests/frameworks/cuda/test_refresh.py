import pytest

from tests.frameworks.cuda.harness import cases_in


@pytest.mark.parametrize("case", cases_in("refresh_cases"))
def test_case(run_case, case):
    run_case(case, "stock")
