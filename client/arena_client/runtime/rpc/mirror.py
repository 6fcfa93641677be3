"""Maps an rpc arena's segments into this process, laid out as they are in the broker."""

from __future__ import annotations

from collections.abc import Sequence

from arena_client.transport.session import Session
from arena_core.address_space import AddressSpace, Mapping, Region
from arena_core.devices.base import Device
from arena_core.records import BlockInfo, Corruption
from arena_proto import arena_pb2 as pb


class Mirror:
    def __init__(self, session: Session, device: Device) -> None:
        self.space = AddressSpace(device)
        self._session = session
        self._regions: dict[int, Region] = {}  # by their address in the broker

    def apply(self, layout: pb.Layout) -> None:
        self._unmap([self.space.mappings[each] for each in layout.removed])
        self._session.give_back(layout.removed)
        for granted in layout.added:
            with self._session.opened(granted) as segment:
                if segment.ipc_handle:
                    region = self.space.map_alone(segment).region
                else:
                    known = self._regions.get(granted.region_address)
                    region = known or self.space.new_region(granted.region_size)
                    offset = granted.address - granted.region_address
                    self.space.map(segment, region, region.base + offset)
                self._regions[granted.region_address] = region

    def unmap_except(self, held: Sequence[tuple[int, int]]) -> None:
        self._unmap(self.space.outside(held))

    def _unmap(self, mappings: list[Mapping]) -> None:
        self.space.discard(mappings)
        if mappings:
            self._regions = {at: region for at, region in self._regions.items() if region.spans}

    def local(self, address: int) -> int:
        """Return where one of the broker's addresses is here, or 0."""
        for base, region in self._regions.items():
            if 0 <= address - base < region.size:
                return region.base + address - base
        return 0

    def remote(self, address: int) -> int:
        for base, region in self._regions.items():
            if 0 <= address - region.base < region.size:
                return base + address - region.base
        return 0

    def block(self, message: pb.BlockInfo) -> BlockInfo:
        block = BlockInfo(*(getattr(message, field) for field in BlockInfo._fields))
        return block._replace(address=self.local(block.address))

    def corruption(self, message: pb.Corruption) -> Corruption:
        block = self.block(message.block) if message.HasField("block") else None
        if not block:
            return Corruption(message.overrun, self.local(message.address), None, message.site)
        # The address is found from the block's, since its segment may be unmapped by now.
        address = block.address + message.address - message.block.address
        return Corruption(message.overrun, address, block, message.site)
