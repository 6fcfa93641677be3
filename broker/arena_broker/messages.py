"""Turns the core's records into protobuf messages."""

from __future__ import annotations

from arena_core.devices.base import Device, Segment
from arena_core.policy import POISON_WORDS
from arena_core.records import BlockInfo, Corruption
from arena_proto import arena_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["ArenaService"]
HANDLE_KINDS = {"fd": pb.HANDLE_KIND_FD, "ipc": pb.HANDLE_KIND_IPC}
POISONS = {
    0: pb.POISON_OFF,
    POISON_WORDS["nan"]: pb.POISON_NAN,
    POISON_WORDS["wide"]: pb.POISON_WIDE,
}


def device_info(device: Device) -> pb.DeviceInfo:
    return pb.DeviceInfo(name=device.name, uuid=device.uuid, model=device.model)


def segment(source: Segment | None) -> pb.Segment:
    assert source, "only segments that this broker made are sent"
    shared = pb.HANDLE_KIND_IPC if source.ipc_handle else pb.HANDLE_KIND_FD
    kind = pb.HANDLE_KIND_PRIVATE if source.private else shared
    return pb.Segment(id=source.id, size=source.size, kind=kind, ipc_handle=source.ipc_handle)


def block(source: BlockInfo) -> pb.BlockInfo:
    return pb.BlockInfo(**source._asdict())


def corruption(found: Corruption) -> pb.Corruption:
    info = block(found.block) if found.block else None
    return pb.Corruption(overrun=found.overrun, address=found.address, block=info, site=found.site)
