"""``run --turns`` and ``arena-broker pause``, on unchanged PyTorch scripts on the CPU."""

from tests.frameworks.taking_turns import train_alone_with_a_pause, train_in_turns


def test_two_scripts_that_do_not_fit_together_have_bit_identical_losses():
    losses, peak = train_alone_with_a_pause("host")
    assert len(set(losses)) > 1
    assert train_in_turns("host", peak) == [losses, losses]
