"""The client of arena-broker. Importing it imports no framework and starts no thread.

::

    with arena_client.connect() as arena:
        weights = arena.zeros((784, 10), "float32", persistent=True)
        for batch in batches:
            with arena.step():
                x = arena.from_array(batch)
"""

from arena_client import aio
from arena_client.arena import Arena
from arena_client.connecting import connect
from arena_client.scopes import Capture, Scope
from arena_client.spawning import spawn
from arena_client.stats import Stats
from arena_client.storage import Storage, require_live
from arena_core.errors import (
    ArenaError,
    BrokerUnavailableError,
    CaptureError,
    CorruptionError,
    DeviceError,
    OutOfMemoryError,
    ScopeError,
    UseAfterFreeError,
)
from arena_core.findings import Finding

__all__ = [
    "Arena",
    "ArenaError",
    "BrokerUnavailableError",
    "Capture",
    "CaptureError",
    "CorruptionError",
    "DeviceError",
    "Finding",
    "OutOfMemoryError",
    "Scope",
    "ScopeError",
    "Stats",
    "Storage",
    "UseAfterFreeError",
    "aio",
    "connect",
    "require_live",
    "spawn",
]
