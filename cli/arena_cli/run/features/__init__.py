"""The optional parts of ``run``, one in each module. They are called in the order given here."""

from __future__ import annotations

from arena_cli.run.feature import Feature
from arena_cli.run.features.call_sites import CallSites
from arena_cli.run.features.memory_checks import MemoryChecks
from arena_cli.run.features.operators import Operators
from arena_cli.run.features.steering import Steering
from arena_cli.run.features.turns import TakingTurns
from arena_cli.run.features.watching import Watching

FEATURES: tuple[type[Feature], ...] = (
    Steering,
    MemoryChecks,
    Operators,
    CallSites,
    TakingTurns,
    Watching,
)
