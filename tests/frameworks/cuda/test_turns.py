"""``run --turns`` and ``arena-broker pause``, on unchanged PyTorch scripts on a GPU."""

import pytest

from tests.frameworks.taking_turns import STEPS, train_alone_with_a_pause, train_in_turns


@pytest.mark.usefixtures("run_case")  # which skips the test where there is no GPU
def test_two_scripts_that_do_not_fit_together_finish(pytestconfig):
    losses, peak = train_alone_with_a_pause("0")
    in_turns = train_in_turns("0", peak)
    assert [len(each) for each in in_turns] == [STEPS, STEPS]
    if pytestconfig.getoption("--gpu"):  # the stand-in's kernels compute nothing
        assert in_turns == [losses, losses]


def test_a_graph_replays_after_a_pause(run_case):
    run_case("pause_cases:a_graph_replays_after_a_pause", "stock")
