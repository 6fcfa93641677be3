"""Tells how much of a mask is true, without waiting for the GPU that holds it.

A scan on a GPU is queued on the current stream, and followed by a copy of its answer to pinned
memory. The host reads answers as they arrive there, with no call to CUDA. So an answer can be read
even if the next kernel kills the context, as one that indexes with unwritten memory does.
"""

from __future__ import annotations

import contextlib
import enum
from collections import deque
from dataclasses import dataclass

import torch

_SLOTS = 4096
# An answer is eight bytes: the mask's least and greatest values, and then the filler.
_FILLER = 0x5A
_AWAITED = int.from_bytes(b"awaited.", "little")


class Extent(enum.IntEnum):
    NONE = 0
    SOME = 1
    ALL = 2


_ANSWERS = {
    int.from_bytes(bytes([*ends, *[_FILLER] * 6]), "little"): Extent(sum(ends))
    for ends in ((0, 1), (1, 1))
}


@dataclass(slots=True)
class Scan:
    extent: Extent | None = None  # None until the answer arrives


class Scanner:
    """Callers hold a lock, and hide these operators with ``dispatch.unobserved``.

    Attributes:
        queued: How many scans have been queued on GPUs.
        skipped: How many were left out, because too many answers were outstanding.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every scan, as a forked child must, since it cannot use its parent's GPUs."""
        self.queued = self.skipped = 0
        self._awaited: deque[tuple[Scan, int]] = deque()
        self._slots: torch.Tensor | None = None
        self._devices: set[torch.device] = set()

    def scan(self, mask: torch.Tensor) -> Scan:
        if not mask.numel():
            return Scan(Extent.NONE)
        if mask.is_cpu:
            return Scan(Extent(sum(map(int, mask.view(torch.uint8).aminmax()))))
        if len(self._awaited) == _SLOTS:
            self.skipped += 1
            return Scan(Extent.NONE)
        if self._slots is None:
            self._slots = torch.empty(_SLOTS, dtype=torch.int64, device="cpu", pin_memory=True)
        answer = torch.full((8,), _FILLER, dtype=torch.uint8, device=mask.device)
        torch.aminmax(mask.view(torch.uint8), out=(answer[0], answer[1]))
        scan, slot = Scan(), self.queued % _SLOTS
        self._slots[slot].fill_(_AWAITED).copy_(answer.view(torch.int64)[0], non_blocking=True)
        self._awaited.append((scan, slot))
        self._devices.add(mask.device)
        self.queued += 1
        return scan

    def collect(self) -> None:
        """Read the answers that have arrived."""
        while self._awaited and self._slots is not None:
            scan, slot = self._awaited[0]
            if (answer := int(self._slots[slot])) == _AWAITED:
                return
            scan.extent = _ANSWERS.get(answer, Extent.NONE)
            self._awaited.popleft()

    def wait(self) -> None:
        """Read every answer. One that a failed GPU will never give counts as nothing found."""
        self.collect()
        if self._awaited:
            for device in self._devices:
                with contextlib.suppress(RuntimeError):
                    torch.cuda.synchronize(device)
        while self._awaited:
            self.collect()
            if self._awaited:
                self._awaited.popleft()[0].extent = Extent.NONE
