"""The client of arena-broker. Importing it imports no framework and starts no thread.

::

    with arena_client.connect() as arena:
        weights = arena.zeros((784, 10), "float32", persistent=True)
        for batch in batches:
            with arena.step():
                x = arena.from_array(batch)

PYTEST_DONT_REWRITE, since `arena-broker run` may import this package before pytest does.
"""

from typing import TYPE_CHECKING, Any

from arena_client import aio
from arena_client.arena import Arena
from arena_client.buffers.attaching import AttachedBuffer
from arena_client.connecting import connect
from arena_client.debug.anywhere import explain
from arena_client.memory.scopes import Capture, Scope
from arena_client.memory.storage import Storage, require_live
from arena_client.runtime.stats import Stats
from arena_client.spawning import spawn
from arena_core.errors import (
    ArenaError,
    BrokerUnavailableError,
    CaptureError,
    CorruptionError,
    DeviceError,
    OutOfMemoryError,
    PausedError,
    ScopeError,
    UseAfterFreeError,
    VersionError,
)
from arena_core.findings import Finding

if TYPE_CHECKING:
    from arena_client.debug.explain import Explanation
else:

    def __getattr__(name: str) -> object:
        if name != "Explanation":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from arena_client.debug.explain import Explanation  # it imports NumPy

        return Explanation


def load_ipython_extension(shell: Any) -> None:
    """``%load_ext arena_client`` turns debug mode on, with the hooks of ``arena-broker run``."""
    shell.extension_manager.load_extension("arena_cli.notebook")


__all__ = [
    "Arena",
    "ArenaError",
    "AttachedBuffer",
    "BrokerUnavailableError",
    "Capture",
    "CaptureError",
    "CorruptionError",
    "DeviceError",
    "Explanation",
    "Finding",
    "OutOfMemoryError",
    "PausedError",
    "Scope",
    "ScopeError",
    "Stats",
    "Storage",
    "UseAfterFreeError",
    "VersionError",
    "aio",
    "connect",
    "explain",
    "require_live",
    "spawn",
]
