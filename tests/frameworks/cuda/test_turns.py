"""``run --turns`` and ``arena-broker pause``, on unchanged PyTorch scripts on a GPU."""

import pytest

from tests.frameworks.taking_turns import train_alone_and_in_turns


@pytest.mark.timeout(290)  # a turn is 20 switches long, and those are slow on a busy machine
@pytest.mark.usefixtures("run_case")  # which skips the test where there is no GPU
def test_two_scripts_that_do_not_fit_together_finish(pytestconfig):
    # The batch is large, since an idle job keeps cuBLAS's workspaces, which can take 64 MiB.
    alone, in_turns = train_alone_and_in_turns("0", 32768)
    for losses in in_turns:
        assert len(losses) > 1
        if pytestconfig.getoption("--gpu"):  # the stand-in's kernels compute nothing
            assert losses == alone[: len(losses)]


def test_a_graph_replays_after_a_pause(run_case):
    run_case("pause_cases:a_graph_replays_after_a_pause", "stock")
