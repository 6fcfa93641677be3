"""``run --turns`` and ``arena-broker pause``, on unchanged PyTorch scripts on the CPU."""

from tests.frameworks.taking_turns import train_alone_and_in_turns


def test_two_scripts_that_do_not_fit_together_have_bit_identical_losses():
    alone, in_turns = train_alone_and_in_turns("host", 8192)
    for losses in in_turns:
        assert len(set(losses)) > 1 and losses == alone[: len(losses)]
