"""Chooses the device and how its memory is shared, and watches it for failure."""

from __future__ import annotations

from collections.abc import Callable

from arena_broker import logs
from arena_broker.config import Config
from arena_broker.daemon import probe
from arena_broker.errors import LimitError, StartupError
from arena_broker.tasks import Sleep, in_thread
from arena_core.devices import open_device
from arena_core.devices.base import Device
from arena_core.errors import DeviceError

_CHECK_SECONDS = 1.0


def choose_device(name: str) -> Device:
    try:
        return open_device("0" if name == "auto" else name)
    except DeviceError as error:
        if name != "auto":
            raise StartupError(f"cannot use GPU {name}: {error}") from error
        logs.info("device", f"device auto: using the host, because {error}")
        return open_device("host")


def choose_handles(config: Config, device: Device) -> list[str]:
    """Return the kinds of handle to serve, the preferred first."""
    claimed = device.handle_kinds()
    if config.handles != "auto":
        if config.handles not in claimed:
            raise StartupError(f"{device.name} does not support --handles {config.handles}")
        kinds = [config.handles]
        # A trial segment creates the CUDA context, if granting needs one. Then no client waits for
        # it, the budget allows for it, and a GPU that admits only one context fails at start.
        size = device.granularity
        device.destroy(device.create(1, size, kinds[0], zero=config.zero, draft=False), revoke=True)
    elif device.host_addressable:
        kinds = claimed
    else:
        kinds = [_first_that_works(config, device)]
    # A client with no link cannot be sent a descriptor, so it is offered IPC handles.
    return kinds + [kind for kind in claimed if kind == "ipc" and kind not in kinds]


def _first_that_works(config: Config, device: Device) -> str:
    reasons = []
    for kind in ("fd", "ipc"):
        if not (reason := probe.why_not(device, kind, read_back=config.zero)):
            return kind
        logs.warning("handles", f"{kind} handles do not work here: {reason}", kind=kind)
        reasons.append(f"{kind}: {reason}")
    raise StartupError(f"{device.name} cannot share memory ({'; '.join(reasons)})")


async def watch_device(device: Device, on_error: Callable[[Exception], None], sleep: Sleep) -> None:
    """Check the device until it fails for good, so that an idle broker notices too."""
    while True:
        await sleep(_CHECK_SECONDS)
        try:
            await in_thread(device.verify)
        except (DeviceError, LimitError) as error:
            if getattr(error, "sticky", False):
                return on_error(error)
