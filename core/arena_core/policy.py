"""How an arena treats reclaimed memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

# "nan" is NaN as float32 and float64. "wide" is NaN in every float type from float64 to fp8.
POISON_WORDS = {"nan": 0x7FF80000, "wide": 0x7FFF7FFF}

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Policy:
    """``word`` is the poison pattern, or 0 with poison off. Debug mode needs one."""

    word: int = 0
    debug: bool = False
    quarantine_bytes: int = 0


def parse_switch(environ: Mapping[str, str], name: str) -> bool | None:
    """Read a variable that is on or off. None if it is unset."""
    text = environ.get(name, "").strip().lower()
    if text and text not in _ON + _OFF:
        raise ValueError(f"{name} must be 1 or 0, not {text!r}")
    return text in _ON if text else None


def poison_from_environment(environ: Mapping[str, str]) -> str | None:
    """Return ``on``, ``off`` or a pattern's name. None if the environment does not say."""
    if (text := environ.get("ARENA_BROKER_POISON", "").strip().lower()) in POISON_WORDS:
        return text
    if text and text not in _ON + _OFF:
        raise ValueError(f"ARENA_BROKER_POISON must be 1, 0, nan or wide, not {text!r}")
    if text:
        return "on" if text in _ON else "off"
    return "on" if environ.get("ZTENSOR_ARENA_POISON") == "1" else None


def debug_from_environment(environ: Mapping[str, str]) -> bool | None:
    own = parse_switch(environ, "ARENA_BROKER_DEBUG")
    if own is None and environ.get("TORCHLEAN_ARENA_DEBUG", "") not in ("", "0"):
        return True
    return own
