"""What changes a process for good runs in one of its own."""

from tests.frameworks.numpy import numpy_suite


def test_a_slice_of_numpys_own_tests_goes_the_same_in_debug_mode():
    classes = "TestResize or TestIO or TestCreation or TestPickling or TestFlat or TestTemporary"
    selection = ["numpy._core.tests.test_multiarray", "-k", f"({classes}) and not big"]
    plain, _ = numpy_suite.run_suite(selection)
    hooked, summary = numpy_suite.run_suite(selection, ["--debug"])
    assert numpy_suite.differences(plain, hooked) == {}
    assert list(plain.values()).count("passed") > 100
    assert " 0 findings" in summary and " 0 allocations" not in summary
