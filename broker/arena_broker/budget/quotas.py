"""Chooses the broker's capacity and each arena's quota, poison and quarantine."""

from __future__ import annotations

from arena_broker import logs, messages
from arena_broker.config import Config
from arena_broker.errors import StartupError
from arena_core.devices.base import Device
from arena_core.policy import POISON_WORDS, Policy
from arena_core.sizes import GIB, MIB, format_size, parse_size
from arena_proto import arena_pb2 as pb


def choose_capacity(config: Config, device: Device, inherited: int) -> int:
    """Return the budget. ``inherited`` bytes are held by survivors, and so do not show as free."""
    for flag in ("capacity", "default_quota", "max_quota"):
        if 0 < (getattr(config, flag) or 0) < device.granularity:
            raise StartupError(
                f"--{flag.replace('_', '-')} must be at least one segment of "
                f"{format_size(device.granularity)}"
            )
    free, total = device.memory()
    free = min(free + inherited, total)
    headroom = config.headroom
    if headroom is None and config.private and device.needs_context:
        headroom = 0  # the job may fill the GPU, as it could alone, and the driver refuses the rest
    elif headroom is None:
        for_programs = free // 5 if device.uses_host_memory else total // 10
        headroom = max(for_programs, min(2 * GIB, total // 2) if device.needs_context else 0)
    if config.capacity is None:
        if free - headroom < device.granularity:
            raise StartupError(
                f"{format_size(free)} is free, which leaves nothing after {format_size(headroom)} "
                "of headroom"
            )
        return (free - headroom) // device.granularity * device.granularity
    if config.capacity + (config.headroom or 0) > total:
        plus = f" plus {format_size(headroom)} of headroom" if config.headroom else ""
        what = "that the machine and the cgroup allow" if device.uses_host_memory else "of the GPU"
        raise StartupError(
            f"a capacity of {format_size(config.capacity)}{plus} is more than the "
            f"{format_size(total)} {what}"
        )
    if config.capacity + (headroom if device.needs_context else 0) > free:
        contexts = ", and each client's CUDA context needs some" if device.needs_context else ""
        logs.warning(
            "tight_capacity",
            f"the capacity is {format_size(config.capacity)}, but only {format_size(free)} is "
            f"free now{contexts}",
            capacity=config.capacity,
            free=free,
        )
    return config.capacity


def choose_quota(config: Config, request: pb.OpenArenaRequest, least: int, most: int) -> int:
    """Return an arena's quota. ``least`` is one segment, and ``most`` is what a client may have."""
    if not request.HasField("quota"):
        return min(config.default_quota or most, most)
    quota = parse_size(request.quota, "the quota")
    if quota < least:
        raise ValueError(f"the quota must be at least one segment of {format_size(least)}")
    # A survivor must be let back in whatever the new broker's limits are.
    if config.max_quota and quota > config.max_quota and not request.resume.token:
        raise ValueError(
            f"a quota of {format_size(quota)} is above this broker's maximum of "
            f"{format_size(config.max_quota)}"
        )
    return min(quota, most)


def choose_policy(config: Config, request: pb.OpenArenaRequest, gpu: bool, quota: int) -> Policy:
    off = request.poison == pb.POISON_OFF
    debug = request.debug if request.HasField("debug") else config.debug and not off
    if debug and off:
        raise ValueError("debug mode needs poison, which is turned off")
    words = {poison: word for word, poison in messages.POISONS.items()}
    if request.poison in words:
        word = words[request.poison]
    elif request.poison not in (pb.POISON_UNSPECIFIED, pb.POISON_ON):
        raise ValueError(f"unknown poison pattern {request.poison}")
    elif debug or request.poison == pb.POISON_ON or config.poison:
        word = POISON_WORDS[config.poison or "nan"]
    else:
        word = 0
    quarantine = min(GIB if gpu else 64 * MIB, quota // 4)
    if request.HasField("quarantine_bytes"):
        quarantine = parse_size(request.quarantine_bytes, "the quarantine")
    return Policy(word, debug, quarantine if debug else 0)
