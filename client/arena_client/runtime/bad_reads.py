"""Makes findings of the reads that tagged poison has shown: see core/native/heap/tags.h."""

from __future__ import annotations

from dataclasses import replace

from arena_client.runtime.findings_log import FindingsLog
from arena_core._native import Heap
from arena_core.findings import Finding, Place
from arena_core.records import BlockInfo


def note_bad_reads(heap: Heap, log: FindingsLog, otherwise: Place = ()) -> None:
    """Log the heap's new bad reads. ``otherwise`` is the reading place where it knows of none."""
    for problem, block, site in heap.checks.bad_reads():
        if problem == "past the end":
            finding = read_out_of_bounds(log, block, site)
        elif problem == "freed":
            finding = log.bad_read("use-after-free", block, site)
        else:
            finding = log.bad_read("uninitialised-read", block, site)
        finding = replace(finding, used=finding.used or otherwise)
        # A check of an operator, or a trap, has the exact line if it has met this bug already.
        known = any(
            (other.kind, other.allocated) == (finding.kind, finding.allocated)
            for other in log.found
        )
        if not known and log.note(finding):
            log.show([finding])


def read_out_of_bounds(
    log: FindingsLog, block: BlockInfo, site: int, offset: int | None = None
) -> Finding:
    where = "" if offset is None else f", at offset {offset}"
    summary = f"an array of {block.size} bytes was read past its end{where}"
    born, used = log.place(block.born_site), log.place(site)
    return Finding("overrun", summary, block.size, offset, allocated=born, used=used)
