"""Tells a leak of CPU tensors from a program that keeps its results on purpose."""

from __future__ import annotations

from arena_cli.run.arenas import Outcome
from arena_client import Finding
from arena_client.arena import runtime_of
from arena_client.frameworks.torch import cpu
from arena_core.sizes import MIB

# Correct programs keep each step's loss or predictions as CPU tensors, or fill a replay buffer.
_LEAST_LEAK_PER_STEP = MIB


def set_aside_slow_growth(outcome: Outcome) -> None:
    """Move slow growth of CPU tensors out of the findings, so that it does not fail the run."""
    places = cpu.allocating_places(runtime_of(outcome.arena))

    def is_slow(finding: Finding) -> bool:
        rate = finding.bytes_per_step
        return rate is not None and rate < _LEAST_LEAK_PER_STEP and finding.allocated in places

    outcome.slow_growth = [each for each in outcome.findings if is_slow(each)]
    outcome.findings = [each for each in outcome.findings if not is_slow(each)]
