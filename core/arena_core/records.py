"""What the native heap reports. Call sites are numbers here, and 0 is an unknown one."""

from __future__ import annotations

from typing import NamedTuple


class BlockInfo(NamedTuple):
    """A block's place, state and history.

    ``fate`` is live, freed, dropped, scope, step, reset or closed. ``scope`` and ``depth`` name
    the scope that it lives in or that took it; ``depth`` is -1 if there is none.
    """

    id: int
    address: int
    size: int
    fate: str = "live"
    persistent: bool = False
    framework: bool = False
    viewed: bool = False
    pins: int = 0
    views: int = 0
    born_step: int = 0
    died_step: int = 0
    born_site: int = 0
    died_site: int = 0
    view_site: int = 0
    scope: str = ""
    depth: int = -1

    @property
    def cause(self) -> str:
        """What reclaimed it, to follow "reclaimed by"."""
        step = self.died_step
        scope = f"scope {self.scope!r}" if self.scope else "an unnamed scope"
        return {
            "freed": f"free() in step {step}",
            "dropped": f"the loss of its last reference in step {step}",
            "scope": f"the exit of {scope} (depth {self.depth}) in step {step}",
            "step": f"the end of step {step}",
            "reset": f"the reset that ended step {step}",
            "closed": "the arena's close()",
        }[self.fate]


class Corruption(NamedTuple):
    """A changed byte: in a guard if ``overrun``, otherwise in reclaimed memory."""

    overrun: bool
    address: int
    block: BlockInfo | None
    site: int  # where it was noticed


class Leak(NamedTuple):
    """A call site whose live bytes keep rising."""

    site: int
    nbytes: int
    steps: int
    bytes_per_step: float
