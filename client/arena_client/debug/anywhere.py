"""``arena_client.explain``, for a program that does not hold the arena, as under ``run``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from arena_client.runtime.base import existing_runtimes

if TYPE_CHECKING:
    from arena_client.debug.explain import Explanation


def explain(subject: Any) -> Explanation:
    """Explain a storage, an array or an address, in whichever arena of this process holds it."""
    from arena_client.debug.explain import explain_in_any  # it imports NumPy

    working = [runtime for runtime in existing_runtimes() if not runtime.life.failure()]
    # An open arena may have the addresses of one that has closed.
    return explain_in_any(sorted(working, key=lambda runtime: not runtime.life.open), subject)
