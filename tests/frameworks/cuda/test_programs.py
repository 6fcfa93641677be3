import pytest

from tests.frameworks.cuda.harness import LAUNCHERS, cases_in


@pytest.mark.parametrize("mode", LAUNCHERS)
@pytest.mark.parametrize("case", cases_in("programs_cases"))
def test_program(run_case, case, mode):
    run_case(case, mode)
