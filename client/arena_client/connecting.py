"""Opens an arena on a running broker."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from arena_client.arena import Arena
from arena_client.runtime.lease import LeaseRuntime
from arena_client.runtime.rpc.runtime import RpcRuntime
from arena_client.transport.discovery import find_broker
from arena_client.transport.session import Session
from arena_core.address_space import modest_region
from arena_core.devices import open_device
from arena_core.errors import BrokerUnavailableError
from arena_core.interrupts import interruptible, uninterrupted
from arena_core.parsing import parse_seconds
from arena_core.policy import POISON_WORDS, Policy, debug_from_environment, poison_from_environment
from arena_core.sizes import parse_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits
from arena_proto.addresses import socket_path

_log = logging.getLogger("arena")

_LONGEST_TIMEOUT = 1e6  # seconds; poll() takes milliseconds as a 32-bit number
_MODES = {"lease": pb.MODE_LEASE, "rpc": pb.MODE_RPC}
_POISONS: dict[object, pb.Poison.ValueType] = {
    None: pb.POISON_UNSPECIFIED,
    True: pb.POISON_ON,
    "on": pb.POISON_ON,
    False: pb.POISON_OFF,
    "off": pb.POISON_OFF,
    "nan": pb.POISON_NAN,
    "wide": pb.POISON_WIDE,
}
_WORDS = {pb.POISON_NAN: POISON_WORDS["nan"], pb.POISON_WIDE: POISON_WORDS["wide"]}

# Called with every arena that this process opens. `arena-broker run` adds one.
watchers: list[Callable[[Arena], None]] = []


@uninterrupted
def connect(
    address: str | os.PathLike[str] | None = None,
    name: str | None = None,
    mode: str = "lease",
    quota: int | str | None = None,
    poison: bool | str | None = None,
    debug: bool | None = None,
    *,
    device: int | str | None = None,
    quarantine: int | str | None = None,
    timeout: float | None = None,
    wait: float | None = None,
) -> Arena:
    """Open an arena.

    Args:
        address: The broker's socket. By default ``ARENA_BROKER_SOCKET``, or else the broker for
            this process's GPU, or else the host's.
        name: What the broker shows for this arena. By default the program's name.
        mode: ``lease`` runs the arena in this process, and ``rpc`` in the broker.
        quota: The most that the arena may reserve. By default the broker decides.
        poison: True, False, or a pattern: ``nan`` or ``wide``. By default the environment decides,
            or else the broker.
        debug: Turns on the sanitizer, which implies poison. Its default is found the same way.
        device: With no address, look for the broker of this GPU, or of ``host``.
        quarantine: In debug mode, how much reclaimed memory stays out of reuse.
        timeout: Seconds that a call waits for the broker, a restart included. By default
            ``ARENA_BROKER_TIMEOUT``, or 5.
        wait: Seconds to wait for a broker to appear. By default ``ARENA_BROKER_WAIT``, or 0.

    Raises:
        BrokerUnavailableError: No broker answered.
    """
    environ = os.environ
    request = open_request(name, mode, quota, poison, debug, quarantine, environ)
    timeout = min(_seconds(timeout, "timeout", environ, 5.0), _LONGEST_TIMEOUT)
    if not timeout:
        raise ValueError("timeout must be more than 0")
    if address is not None and device is not None:
        raise ValueError("give an address or a device, not both")
    deadline = time.monotonic() + _seconds(wait, "wait", environ, 0.0)
    while True:
        try:
            path = find_broker(environ, device) if address is None else socket_path(address)
            return _open(path, request, timeout)
        except BrokerUnavailableError:
            if time.monotonic() >= deadline:
                raise
            interruptible(time.sleep, 0.1)


def open_request(
    name: str | None,
    mode: str,
    quota: int | str | None,
    poison: bool | str | None,
    debug: bool | None,
    quarantine: int | str | None,
    environ: Mapping[str, str],
) -> pb.OpenArenaRequest:
    if mode not in _MODES:
        raise ValueError(f"mode must be 'lease' or 'rpc', not {mode!r}")
    if not isinstance(poison, bool | str | None) or poison not in _POISONS:
        raise ValueError(f"poison must be True, False, 'nan' or 'wide', not {poison!r}")
    if debug not in (None, True, False):
        raise TypeError(f"debug must be True or False, not {debug!r}")
    if poison is None:
        poison = poison_from_environment(environ)
        poison = None if debug and poison == "off" else poison
    if debug is None and _POISONS[poison] != pb.POISON_OFF:
        debug = debug_from_environment(environ)
    return pb.OpenArenaRequest(
        name=_program_name() if name is None else limits.check_name(name, "an arena's name"),
        mode=_MODES[mode],
        quota=None if quota is None else parse_size(quota, "quota"),
        poison=_POISONS[poison],
        debug=debug,
        quarantine_bytes=None if quarantine is None else parse_size(quarantine, "quarantine"),
        paged_replies=True,
        region_bytes=modest_region(),
    )


def _program_name() -> str:
    path = Path(sys.argv[0] if sys.argv and not sys.argv[0].startswith("-") else "python")
    name = path.parent.name if path.name == "__main__.py" else path.name
    return "".join(filter(str.isprintable, name))[:60] or "python"


def _seconds(given: float | None, name: str, environ: Mapping[str, str], default: float) -> float:
    variable = f"ARENA_BROKER_{name.upper()}"
    if given is None:
        return parse_seconds(environ.get(variable) or default, variable)
    return parse_seconds(given, name)


def _open(path: Path, request: pb.OpenArenaRequest, timeout: float) -> Arena:
    session = Session(path, request, timeout)
    try:
        terms = session.terms
        device = open_device(terms.device.uuid)
        policy = Policy(_WORDS.get(terms.poison, 0), terms.debug, terms.quarantine_bytes)
        kind = LeaseRuntime if request.mode == pb.MODE_LEASE else RpcRuntime
        arena = Arena(kind.open(session, device, policy))
    except BaseException:
        session.end()
        raise
    if policy.word:
        _log.warning("poison is on: reclaimed memory is filled with %#010x, at a cost", policy.word)
    for watcher in watchers:
        watcher(arena)
    return arena
