"""Debug mode's checks of PyTorch's operators, on a GPU."""

import pytest

from tests.frameworks.cuda.harness import cases_in


@pytest.mark.parametrize("case", cases_in("operator_checks_cases"))
def test_operator_checks(run_case, case):
    run_case(case, "stock")
