"""Reads, writes, fills and copies of a heap's blocks, each ordered after the block's streams."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from arena_core.devices.base import EVERY_STREAM, Device
from arena_core.errors import ArenaError, CaptureError, PausedError, UseAfterFreeError
from arena_core.records import BlockInfo
from arena_core.streams import StreamTable


class Blocks(Protocol):
    """The part of a Heap that access needs."""

    def hold(self, block: int, /) -> bool: ...
    def drop_view(self, block: int, /) -> None: ...
    def alive(self, block: int, /) -> bool: ...
    def info(self, block: int, /) -> BlockInfo | None: ...
    def streams_of(self, block: int, /) -> list[int]: ...
    def known_streams(self) -> list[int]: ...
    def capturing(self, stream: int, /) -> bool: ...


class Extent(NamedTuple):
    """Some bytes of a block."""

    block: int
    offset: int
    nbytes: int


class Access:
    def __init__(self, blocks: Blocks, device: Device) -> None:
        # Kept here and not in the arena, since the engine waits for them after the arena is gone.
        self.streams = StreamTable(device, blocks.known_streams)
        self._blocks = blocks
        self.device = device
        self.suspended = False
        self._accessing: list[int] = []  # a thread for each access in progress

    def suspend(self) -> None:
        """Refuse new accesses, and wait for those in progress."""
        if threading.get_ident() in self._accessing:
            raise ArenaError("an arena cannot be paused in the middle of an access to its memory")
        self.suspended = True
        while self._accessing:
            time.sleep(0.001)

    def read(self, extent: Extent, host: int) -> None:
        with self.held(extent) as address:
            if extent.nbytes:
                self.settle(extent.block)
                self.device.read(host, address, extent.nbytes)

    def read_bytes(self, extent: Extent) -> bytes:
        with self.held(extent) as address:
            self.settle(extent.block)
            return self.device.read_bytes(address, extent.nbytes)

    def write(self, extent: Extent, host: int) -> None:
        with self.held(extent) as address:
            self.settle(extent.block)
            if extent.nbytes:
                self.device.write(address, host, extent.nbytes)

    def fill(self, extent: Extent, pattern: bytes, *, fresh: bool = False) -> None:
        """Repeat a pattern. A ``fresh`` block has had no other use to wait for."""
        if not pattern or extent.nbytes % len(pattern):
            raise ValueError(
                f"{extent.nbytes} bytes is no multiple of a {len(pattern)}-byte pattern"
            )
        with self.held(extent) as address, self._in_order([extent.block], fresh) as stream:
            if extent.nbytes:
                self.device.fill(address, extent.nbytes, pattern, stream)

    def copy(self, target: Extent, source: Extent) -> None:
        if target.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {source.nbytes} bytes into {target.nbytes}")
        with self.held(source) as address:
            self._copy(target, address, [target.block, source.block], ())

    def copy_in(self, target: Extent, address: int, streams: Sequence[int]) -> None:
        """Copy from device memory outside the heap, which is in use on ``streams``."""
        self._copy(target, address, [target.block], streams)

    def _copy(self, target: Extent, address: int, blocks: list[int], others: Sequence[int]) -> None:
        with self.held(target) as to:
            if 0 < abs(to - address) < target.nbytes:
                raise ValueError("the source and the target of a copy overlap")
            with self._in_order(blocks, fresh=False, others=others) as stream:
                if target.nbytes and to != address:
                    self.device.copy(to, address, target.nbytes, stream)

    def order(self, waiters: Sequence[int], after: Sequence[int]) -> None:
        """Order CUDA streams after others, except where that would break a capture."""
        if EVERY_STREAM in after and self._blocks.capturing(EVERY_STREAM):
            after = [stream for stream in after if stream != EVERY_STREAM]
        self.device.order(waiters, after)

    @contextlib.contextmanager
    def held(self, extent: Extent) -> Iterator[int]:
        """Yield an extent's address, and keep it mapped whatever other threads do meanwhile."""
        if not self._blocks.hold(extent.block):
            raise UseAfterFreeError("the block has been reclaimed")
        thread = threading.get_ident()
        try:
            self._accessing.append(thread)
            if self.suspended:
                raise PausedError
            block = self._blocks.info(extent.block)
            assert block
            if extent.offset + extent.nbytes > block.size:
                raise ValueError(
                    f"{extent.nbytes} bytes at offset {extent.offset} do not fit in a block of "
                    f"{block.size} bytes"
                )
            yield block.address + extent.offset
        finally:
            self._accessing.remove(thread)
            self._blocks.drop_view(extent.block)

    def settle(self, *blocks: int) -> None:
        """Wait until the host may touch these blocks."""
        streams = self._streams(blocks)
        if self.device.queues_work and self._viewed(blocks):
            streams += self.streams.kept_alive()  # a wait for the device breaks any capture on it
        if any(map(self._blocks.capturing, streams)):
            raise CaptureError("the host cannot read or write device memory during a capture")
        self.device.hooks.run()
        self._wait(blocks)

    def _wait(self, blocks: Sequence[int], everything: bool = False) -> None:
        everything = everything or self._viewed(blocks)
        self.device.synchronize(None if everything else self._streams(blocks))
        if not all(map(self._blocks.alive, blocks)):
            raise UseAfterFreeError("the block was reclaimed while its streams were awaited")

    def _viewed(self, blocks: Sequence[int]) -> bool:
        """Whether one ever had a raw view, which may have been used on any stream at all."""
        return any(info.viewed for info in map(self._blocks.info, blocks) if info)

    def _streams(self, blocks: Sequence[int]) -> list[int]:
        return [stream for block in blocks for stream in self._blocks.streams_of(block)]

    @contextlib.contextmanager
    def _in_order(
        self, blocks: Sequence[int], fresh: bool, others: Sequence[int] = ()
    ) -> Iterator[int]:
        """Yield a stream for device work that follows and precedes the blocks' other uses."""
        streams = [*self._streams(blocks), *others]
        if fresh:
            yield streams[0]
            return
        if not any(map(self._blocks.capturing, streams)):
            self.device.hooks.run()
        if not self.device.queues_work:
            self._wait(blocks, everything=bool(others))
            yield streams[0]
            return
        self._streams(blocks)  # raises if a hook has reclaimed one
        stream = next(filter(self.device.capturing, streams), streams[0])
        self.order([stream], after=streams)
        yield stream
        self.order(streams, after=[stream])
