"""An arena's figures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """An arena's figures at one moment. Live bytes count each block rounded up to 256.

    Attributes:
        allocations: Blocks allocated so far.
        reserved_bytes: What the arena holds of the broker's budget, in ``segments`` pieces.
        step: Steps ended so far.
        stale_frees: Frees of blocks that were dead already.
        poison_fills: Ranges filled with poison.
        skipped_fills: Reclaims that a capture kept from being poisoned at once.
        skipped_checks: Debug checks that were dropped because too many were unread.
        survivors: Live framework blocks that were allocated during a step and outlived it.
        rpcs: Calls made to the broker.
    """

    live_bytes: int
    peak_live_bytes: int
    live_blocks: int
    allocations: int
    reserved_bytes: int
    peak_reserved_bytes: int
    largest_free_bytes: int
    segments: int
    step: int
    stale_frees: int
    poison_fills: int
    skipped_fills: int
    skipped_checks: int
    pinned_bytes: int
    survivors: int
    survivor_bytes: int
    quarantined_bytes: int
    capturing: bool
    rpcs: int
