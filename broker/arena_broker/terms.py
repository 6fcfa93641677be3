"""The budget, and the terms on which an arena is opened."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from arena_broker import wire
from arena_broker.config import Config
from arena_broker.errors import StartupError
from arena_core.devices.base import Device
from arena_core.policy import POISON_WORDS, Policy
from arena_core.sizes import GIB, MIB, format_size, parse_size
from arena_proto import arena_pb2 as pb

_log = logging.getLogger("arena.broker")


def choose_capacity(config: Config, device: Device, inherited: int) -> int:
    """Return the budget. ``inherited`` bytes are held by survivors, and so do not show as free."""
    free, total = device.memory()
    free = min(free + inherited, total)
    what = "memory that the machine and the cgroup allow" if device.uses_host_memory else "the GPU"
    if config.capacity is not None:
        if config.capacity > total:
            raise StartupError(
                f"a capacity of {format_size(config.capacity)} is more than the "
                f"{format_size(total)} of {what}"
            )
        if config.capacity > free:
            _log.warning("the capacity is more than the %s that is free now", format_size(free))
        return config.capacity
    usual = free // 5 if device.uses_host_memory else min(max(2 * GIB, total // 10), total // 2)
    headroom = usual if config.headroom is None else config.headroom
    if free - headroom < device.granularity:
        raise StartupError(
            f"{format_size(free)} is free, which leaves nothing after {format_size(headroom)} "
            "of headroom"
        )
    return (free - headroom) // device.granularity * device.granularity


@dataclass(frozen=True)
class Terms:
    config: Config
    device: Device
    capacity: int

    @property
    def max_quota(self) -> int:
        return min(self.config.max_quota or self.capacity, self.capacity)

    def quota(self, request: pb.OpenArenaRequest) -> int:
        if not request.HasField("quota"):
            return min(self.config.default_quota or self.max_quota, self.max_quota)
        quota = parse_size(request.quota, "the quota")
        if quota < self.device.granularity:
            raise ValueError(
                f"the quota must be at least one segment of {format_size(self.device.granularity)}"
            )
        # A survivor must be let back in whatever the new broker's limits are.
        if self.config.max_quota and quota > self.config.max_quota and not request.resume.token:
            raise ValueError(
                f"a quota of {format_size(quota)} is above this broker's maximum of "
                f"{format_size(self.config.max_quota)}"
            )
        return min(quota, self.max_quota)

    def policy(self, request: pb.OpenArenaRequest, quota: int) -> Policy:
        off = request.poison == pb.POISON_OFF
        debug = request.debug if request.HasField("debug") else self.config.debug and not off
        if debug and off:
            raise ValueError("debug mode needs poison, which is turned off")
        words = {poison: word for word, poison in wire.POISONS.items()}
        if request.poison in words:
            word = words[request.poison]
        elif request.poison not in (pb.POISON_UNSPECIFIED, pb.POISON_ON):
            raise ValueError(f"unknown poison pattern {request.poison}")
        elif debug or request.poison == pb.POISON_ON or self.config.poison:
            word = POISON_WORDS[self.config.poison or "nan"]
        else:
            word = 0
        quarantine = min(64 * MIB if self.device.ordinal is None else GIB, quota // 4)
        if request.HasField("quarantine_bytes"):
            quarantine = parse_size(request.quarantine_bytes, "the quarantine")
        return Policy(word, debug, quarantine if debug else 0)
