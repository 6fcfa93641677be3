"""The daemon's flags. Each has an ``ARENA_BROKER_*`` variable, and the flag wins."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from arena_core.policy import debug_from_environment, parse_switch, poison_from_environment
from arena_core.sizes import parse_size
from arena_proto import addresses

VERSION = metadata.version("arena-broker")


@dataclass(frozen=True)
class Config:
    device: str
    socket: Path | None
    dir: Path
    group: str | None
    capacity: int | None
    headroom: int | None
    default_quota: int | None
    max_quota: int | None
    max_clients: int
    handles: str
    zero: bool
    poison: str | None  # a pattern's name
    debug: bool
    trim_wait: float
    ttl: float
    drain: float
    metrics: tuple[str, int] | None  # host and port
    log_format: str
    private: bool


def _device(text: str) -> str:
    name = text.removeprefix("cuda:")
    if name in ("auto", "host") or (name.isascii() and name.isdigit()) or name.startswith("GPU-"):
        return name
    raise ValueError(f"{text!r} is not auto, host, or a GPU's number or UUID")


def _positive_size(text: str) -> int:
    if size := parse_size(text):
        return size
    raise ValueError("it must be more than 0")


def _count(text: str) -> int:
    if text.isascii() and text.isdigit() and 0 < int(text) < 1 << 32:
        return int(text)
    raise ValueError(f"{text!r} is not a whole number above 0")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise ValueError(f"{text!r} is not a number of seconds")


def _host_and_port(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if colon and port.isascii() and port.isdigit() and int(port) < 1 << 16:
        return host.removeprefix("[").removesuffix("]"), int(port)
    raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9464, or :9464 for any host")


def _one_of(*choices: str) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return choose


# Flag, what it takes, its parser, its default, its help.
_OPTIONS: list[tuple[str, str, Callable[[str], Any], Any, str]] = [
    ("device", "N|host|auto", _device, "auto", "auto takes GPU 0 if there is one"),
    ("socket", "PATH", addresses.socket_path, None, "default: named for the device, in --dir"),
    ("dir", "PATH", Path, None, "where clients that are given no address look for brokers"),
    ("group", "GROUP", str, None, "let this group connect too; default: the owner only"),
    ("capacity", "SIZE", _positive_size, None, "the budget; default: free memory less --headroom"),
    ("headroom", "SIZE", parse_size, None, "left for CUDA contexts and other programs"),
    ("default-quota", "SIZE", _positive_size, None, "for a client that asks for none"),
    ("max-quota", "SIZE", _positive_size, None, "the most that a client may ask for"),
    ("max-clients", "N", _count, 512, "default: 512"),
    ("handles", "auto|fd|ipc", _one_of("auto", "fd", "ipc"), "auto", "how GPU memory is shared"),
    ("trim-wait", "SECONDS", _seconds, 1.0, "how long to wait for idle memory; default: 1"),
    ("ttl", "SECONDS", _seconds, 300.0, "idle life of an arena with no link; default: 300"),
    ("drain", "SECONDS", _seconds, 5.0, "how long SIGTERM waits for clients; default: 5"),
    ("metrics", "HOST:PORT", _host_and_port, None, "offer /metrics and /healthz over HTTP"),
    ("log-format", "text|json", _one_of("text", "json"), "text", "default: text"),
]


def parse(arguments: Sequence[str], environ: Mapping[str, str], epilog: str = "") -> Config:
    """Read the configuration, or exit with what is wrong in it."""
    parser = argparse.ArgumentParser(
        prog="arena-broker",
        description="Own one device's memory, and serve it to training jobs.\n"
        "Each flag has a variable: ARENA_BROKER_MAX_QUOTA for --max-quota, and so on.",
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"arena-broker {VERSION}")
    for flag, metavar, _, _, help_text in _OPTIONS:
        parser.add_argument(f"--{flag}", metavar=metavar, help=help_text)
    parser.add_argument(
        "--poison",
        nargs="?",
        const="nan",
        choices=("nan", "wide", "off"),
        help="fill reclaimed memory with NaN, for clients that do not choose",
    )
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--debug", action=switch, help="the same for debug mode; implies --poison")
    parser.add_argument("--zero", action=switch, help="clear each new GPU segment; default: yes")
    # For spawn(): stop when standard input closes, and remove the socket's directory.
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    given = vars(parser.parse_args(arguments))

    for flag, _, convert, default, _ in _OPTIONS:
        key = flag.replace("-", "_")
        source, text = f"--{flag}", given[key]
        if text is None:
            source = f"ARENA_BROKER_{key.upper()}"
            text = environ.get(source) or None
        try:
            given[key] = default if text is None else convert(text)
        except ValueError as error:
            parser.error(f"{source}: {error}")
    try:
        poison = given["poison"] or poison_from_environment(environ)
        if given["debug"] is None:
            given["debug"] = bool(debug_from_environment(environ))
        if given["zero"] is None:
            given["zero"] = parse_switch(environ, "ARENA_BROKER_ZERO") is not False
    except ValueError as error:
        parser.error(str(error))
    if given["debug"] and poison == "off":
        parser.error("debug mode needs poison, which is turned off")
    if given["max_quota"] and (given["default_quota"] or 0) > given["max_quota"]:
        parser.error("--default-quota is above --max-quota")
    given["poison"] = {"on": "nan", "off": None}.get(poison or "off", poison)
    given["dir"] = given["dir"] or addresses.user_directory(environ)
    return Config(**given)
