"""The devices. A process has one object for each, which all of its arenas share."""

from __future__ import annotations

import os

from arena_core.devices.base import Device
from arena_core.devices.host.device import HostDevice
from arena_core.parsing import parse_device

# Keyed by process too, because a forked child inherits no stream's thread and no CUDA context.
_opened: dict[tuple[int, str], Device] = {}


def open_device(name: int | str) -> Device:
    """Return the device called ``host``, or the GPU with this ordinal or UUID.

    Raises:
        DeviceError: There is no such GPU, or it cannot be used.
    """
    device: Device
    name = parse_device(name)
    if name == "host":
        device = HostDevice()
    elif name == "auto":
        raise ValueError(f"a device is 'host', or a GPU's number or UUID, not {name!r}")
    else:
        from arena_core.devices.cuda.device import CudaDevice

        device = CudaDevice(name)
    return _opened.setdefault((os.getpid(), device.uuid), device)
