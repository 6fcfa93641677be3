"""What the native heap reports about call sites in debug mode.

Times are counts of allocations. core/native/heap/site_counts.h says what a climb is.
"""

from __future__ import annotations

from typing import NamedTuple


class Climb(NamedTuple):
    """A stretch of time in which one call site's live bytes kept reaching new peaks."""

    site: int
    ended: bool  # most of the growth has been freed
    nbytes: int  # the growth, without what the site held before
    rises: int
    began: int
    peaked: int
    steps: int
    allocated_meanwhile: int  # bytes, by all sites
    allocated_afterwards: int  # bytes, by the sites that were idle during the climb
    largest_afterwards: int  # the largest of those allocations
    touched: bool | None  # whether the watched blocks were read or written; None if unknown


class KeptBlock(NamedTuple):
    address: int
    size: int
    framework: bool


class SiteTotal(NamedTuple):
    site: int
    peak_bytes: int
    allocated_bytes: int
    allocations: int
