"""The evidence that makes growth a leak. Growth without such evidence is only mentioned.

A dataset, a cache that is filling and a leak all grow alike. What sets a leak apart is that the
program has no use for the memory: it keeps only a small slice of each block, or never touches the
blocks again, or goes on growing step after step.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from arena_client.runtime.leaks.holders import Holding
from arena_core.climbs import Climb
from arena_core.records import Leak
from arena_core.sizes import MIB, format_size

LEAST_BYTES = 16 * MIB
_LEAST_RISES = 16
_LEAST_STEPS = 8
_EPOCH_RISES = 64  # more than the layers of a forward pass, whose activations climb too
_BY_PRODUCT = 2  # a loop that allocates this many times what it keeps is not merely loading

# Growth by the step below these rates is a list of metrics, or of predictions.
_STORAGE_BYTES_PER_STEP = 128
_ARRAY_BYTES_PER_STEP = 1024
_CPU_TENSOR_BYTES_PER_STEP = MIB

_UNUSED = "the program never used them again"
_CYCLES = "they are in reference cycles, so they wait for the garbage collector"
_SLOW = "that is too slow to count as a leak"


class Verdict(NamedTuple):
    fails: bool
    summary: str


@dataclass
class Suspect:
    """What is known about one call site that has grown."""

    climb: Climb
    holding: Holding = field(default_factory=Holding)
    kept_by_graph: bool = False  # its blocks are out of the program's reach while a graph grows
    in_cycles: bool = False  # the garbage collector has freed its blocks
    collected: bool = False  # a comprehension allocates its blocks
    wasted_epochs: int = 0

    @property
    def excuse(self) -> str | None:
        """Why the growth is known to be wanted, or to have an end."""
        if self.in_cycles:
            return _CYCLES
        if self.holding.bounded:
            return "they are in a container that has a limit"
        if self.holding.parameters:
            return "they are a model's parameters"
        return "the program used them later" if self.climb.touched else None

    @property
    def large(self) -> bool:
        return self.climb.nbytes >= LEAST_BYTES and self.climb.rises >= _LEAST_RISES

    def untouched(self, climb: Climb) -> bool:
        """On a GPU only PyTorch's uses are seen. A comprehension keeps its results on purpose."""
        wanted = self.collected and self.holding.visible
        return climb.touched is False and not self.holding.cupy and not wanted

    @property
    def unused(self) -> bool:
        """Whether a loop has kept many blocks that nothing has touched since."""
        climb, holding = self.climb, self.holding
        # A checkpoint that is loaded or copied has mixed sizes, and no other work goes with it.
        loop = holding.alike or climb.allocated_meanwhile >= _BY_PRODUCT * climb.nbytes
        kept = (holding.visible and loop) or (self.kept_by_graph and climb.rises >= _EPOCH_RISES)
        return self.large and self.untouched(climb) and kept and not self.excuse


def _grew(climb: Climb) -> str:
    return f"one call site's blocks grew steadily by {format_size(climb.nbytes)}"


def while_growing(suspect: Suspect) -> Verdict | None:
    """Judge a climb that goes on. A mention warns of it, in case the program does not survive."""
    climb, holding = suspect.climb, suspect.holding
    if not suspect.large or holding.bounded or suspect.in_cycles:
        return None
    if holding.slice_bytes:
        return Verdict(
            True,
            f"{_grew(climb)}; only a view of {format_size(holding.slice_bytes)} is kept of each "
            f"block of {format_size(holding.block_bytes)}, so copy the view to let the block go",
        )
    if suspect.excuse or not (holding.visible or suspect.kept_by_graph or climb.steps):
        return None
    return Verdict(False, f"{_grew(climb)}, and go on growing")


def after_epoch(suspect: Suspect, climb: Climb) -> Verdict | None:
    """Judge a climb that has just been freed. Only waste that repeats is a leak."""
    holding = suspect.holding
    stepped = climb.steps >= _LEAST_STEPS
    long = climb.nbytes >= LEAST_BYTES and (stepped or climb.rises >= _EPOCH_RISES)
    if not long or holding.bounded or holding.parameters or not (holding.visible or stepped):
        return None
    grew = f"{_grew(climb)} before they were freed"
    if suspect.in_cycles:
        return Verdict(False, f"{grew}; {_CYCLES}")
    if suspect.untouched(climb):
        waste = _UNUSED
    elif _only_summed(holding, climb):
        waste = "they were kept only to be added up, which a running total does without them"
    elif stepped and suspect.climb.touched is None and not _gathered(holding, climb):
        waste = "nothing was computed from them"
    else:
        return Verdict(False, f"{grew}; they may be results that the program collects")
    suspect.wasted_epochs += 1
    repeated = suspect.wasted_epochs > 1
    return Verdict(repeated, f"{grew}{', time after time' * repeated}; {waste}")


def _gathered(holding: Holding, climb: Climb) -> bool:
    return 2 * climb.allocated_afterwards >= holding.block_bytes


def _only_summed(holding: Holding, climb: Climb) -> bool:
    """Whether by-products of a loop were folded into one block of their own size, and dropped."""
    return (
        holding.uniform
        and climb.nbytes >= 2 * LEAST_BYTES
        and climb.allocated_meanwhile >= (_BY_PRODUCT + 1) * climb.nbytes
        and climb.largest_afterwards == holding.block_bytes
        and climb.allocated_afterwards <= 1.1 * climb.nbytes
    )


def at_end(suspect: Suspect, now: int) -> Verdict | None:
    """Judge a site's latest climb, supposing that the program ends at allocation ``now``."""
    climb = suspect.climb
    lasted = 2 * (now - climb.peaked) <= climb.peaked - climb.began
    if lasted and suspect.unused:
        return Verdict(True, f"{_grew(climb)}; {_UNUSED}")
    kept = suspect.holding.visible or suspect.kept_by_graph or not climb.ended
    if not suspect.large or not kept or (climb.ended and not lasted):
        return None
    doubt = "they may be data that the program needs" if lasted else "then the growth stopped"
    return Verdict(False, f"{_grew(climb)}; {suspect.excuse or doubt}")


def by_steps(leak: Leak, suspect: Suspect | None, *, cpu_tensors: bool) -> Verdict:
    """Judge a site that holds more at each step's end. An arena in rpc mode has no suspects."""
    rate = leak.bytes_per_step
    grew = (
        f"one call site holds {format_size(leak.nbytes)}, and has grown by "
        f"{format_size(rate)} a step for {leak.steps} steps"
    )
    if not suspect or not suspect.holding.framework:
        doubt = _SLOW if rate < _STORAGE_BYTES_PER_STEP else None
    elif suspect.excuse or suspect.unused:
        doubt = suspect.excuse
    elif not cpu_tensors or suspect.holding.numpy:
        doubt = _SLOW if rate < _ARRAY_BYTES_PER_STEP else None
    else:
        doubt = _SLOW if rate < _CPU_TENSOR_BYTES_PER_STEP else None
    return Verdict(not doubt, f"{grew}; {doubt}" if doubt else grew)
