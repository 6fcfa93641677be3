"""Builds an rpc arena's replies, which may be about a million blocks.

A long list is sent in pages. It is also copied in short pieces, because one long copy would keep
the interpreter's lock from every other client's call.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Sequence

from arena_broker import messages
from arena_core.records import BlockInfo, Corruption
from arena_proto import arena_pb2 as pb
from arena_proto import limits

_PIECE = 8192


class PendingEffects:
    """The reclaimed blocks and the corruptions that the client has yet to be told of."""

    def __init__(self, *, paged: bool) -> None:
        self._most_dead = limits.PAGE_DEAD if paged else sys.maxsize
        self._most_corruptions = limits.PAGE_CORRUPTIONS if paged else sys.maxsize
        self._dead: Sequence[int] = ()  # of the latest reclaim that did not fit in its reply
        self._sent = 0  # of those
        self.corruptions: deque[Corruption] = deque()

    def first_page(self, into: pb.Effects, dead: Sequence[int]) -> None:
        if (sent := self._add_dead(into, dead, 0)) < len(dead):
            self._dead, self._sent, into.more = dead, sent, True
        self._add_corruptions(into)

    def next_page(self, into: pb.Effects) -> None:
        self._sent = self._add_dead(into, self._dead, self._sent)
        if self._sent < len(self._dead):
            into.more = True
        else:
            self._dead, self._sent = (), 0
        self._add_corruptions(into)

    def _add_dead(self, into: pb.Effects, dead: Sequence[int], begin: int) -> int:
        end = min(begin + self._most_dead, len(dead))
        for at in range(begin, end, _PIECE):
            into.dead.extend(dead[at : min(at + _PIECE, end)])
        return end

    def _add_corruptions(self, into: pb.Effects) -> None:
        while self.corruptions and len(into.corruptions) < self._most_corruptions:
            into.corruptions.append(messages.corruption(self.corruptions.popleft()))
        if self.corruptions:
            into.more = True


def list_blocks(into: pb.InspectResponse, blocks: Iterable[tuple[int, BlockInfo]]) -> None:
    """Add one page of blocks. Each comes with the ``page`` that would list those after it."""
    room, page = limits.PAGE_BLOCK_BYTES - into.ByteSize(), 0
    for following, block in blocks:
        if page and (room <= 0 or len(into.blocks) == limits.BATCH):
            into.next_page = page
            return
        into.blocks.append(message := messages.block(block))
        room -= message.ByteSize() + 3  # with its tag and its length
        page = following
