"""The fine-tuning example, on a Llama built from its config. pretrained.py does the whole check."""

import pytest

from tests.frameworks.cpu import pretrained
from tests.support.programs import output, run


def test_a_llama_trains_and_generates_the_same_in_debug_mode(shared_broker):
    command = pretrained.command_for("llama", steps=10)
    plain, profilers_peak = pretrained.profile(command)
    done = run("--debug", "--socket", shared_broker("host").socket, *command)
    assert output(done) == plain and plain.count("loss") == 10 and "loss nan" not in plain
    assert "10 steps" in done.stderr and "growth, not" not in done.stderr
    assert pretrained.arena_peak(done) == pytest.approx(profilers_peak, rel=pretrained.TOLERANCE)
