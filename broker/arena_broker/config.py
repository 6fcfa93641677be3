"""The daemon's flags. Each has an ``ARENA_BROKER_*`` variable, and the flag wins."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib import metadata
from pathlib import Path
from typing import Any

from arena_core.parsing import parse_device, parse_seconds
from arena_core.policy import debug_from_environment, parse_switch, poison_from_environment
from arena_core.sizes import parse_size
from arena_proto.addresses import socket_path, user_directory

VERSION = metadata.version("arena-broker")


def _size(text: str) -> int:
    if size := parse_size(text):
        return size
    raise ValueError("it must be more than 0")


def _count(text: str) -> int:
    if text.isascii() and text.isdigit() and 0 < int(text) < 1 << 32:
        return int(text)
    raise ValueError(f"{text!r} is not a whole number above 0")


def _address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if colon and port.isascii() and port.isdigit() and int(port) < 1 << 16:
        return host.removeprefix("[").removesuffix("]"), int(port)
    raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9464, or :9464 for any host")


def _directory(text: str) -> Path:
    if Path(text).is_dir():
        return Path(text).absolute()
    raise ValueError(f"{text!r} is not a directory")


def _flag(metavar: str, convert: Callable[[str], Any], help_text: str, default: Any = None) -> Any:
    return field(
        default=default, metadata={"metavar": metavar, "convert": convert, "help": help_text}
    )


def _choice(choices: str, help_text: str) -> Any:
    """Declare a flag that takes one of ``a|b|c``. The first is the default."""

    def choose(text: str) -> str:
        if text not in choices.split("|"):
            raise ValueError(f"{text!r} is not one of {choices.replace('|', ', ')}")
        return text

    return _flag(choices, choose, help_text, choices.partition("|")[0])


@dataclass(frozen=True)
class Config:
    device: str = _flag("N|host|auto", parse_device, "auto takes GPU 0 if there is one", "auto")
    socket: Path | None = _flag("PATH", socket_path, "default: named for the device, in --dir")
    dir: Path = _flag("PATH", Path, "where clients that are given no address look for brokers")
    group: str | None = _flag("GROUP", str, "let this group connect too; default: the owner only")
    capacity: int | None = _flag("SIZE", _size, "the budget; default: free memory less --headroom")
    headroom: int | None = _flag("SIZE", parse_size, "left for CUDA contexts and other programs")
    default_quota: int | None = _flag("SIZE", _size, "for a client that asks for none")
    max_quota: int | None = _flag("SIZE", _size, "the most that a client may ask for")
    max_clients: int = _flag("N", _count, "default: 512", 512)
    handles: str = _choice("auto|fd|ipc", "how GPU memory is shared")
    trim_wait: float = _flag("SECONDS", parse_seconds, "the wait for idle memory; default: 1", 1)
    turn_seconds: float = _flag("SECONDS", parse_seconds, "while another waits; default: 10", 10)
    spill_capacity: int | None = _flag("SIZE", parse_size, "for all paused jobs' copies together")
    spill_dir: Path | None = _flag("PATH", _directory, "for those copies; default: in memory")
    ttl: float = _flag("SECONDS", parse_seconds, "idle life with no link; default: 300", 300)
    drain: float = _flag("SECONDS", parse_seconds, "SIGTERM's wait for clients; default: 5", 5)
    metrics: tuple[str, int] | None = _flag("HOST:PORT", _address, "serve /metrics and /healthz")
    log_format: str = _choice("text|json", "default: text")
    zero: bool = True
    poison: str | None = None  # a pattern's name
    debug: bool = False
    # These two are for spawn().
    private: bool = False  # stop when standard input closes, and remove the socket's directory
    ready_fd: int | None = None  # a pipe that is sent a newline once it serves, or why it cannot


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
    flags = {f"--{each.name.replace('_', '-')}": each for each in fields(Config) if each.metadata}
    for flag, each in flags.items():
        parser.add_argument(flag, metavar=each.metadata["metavar"], help=each.metadata["help"])
    fills = "fill reclaimed memory with NaN, for clients that do not choose"
    parser.add_argument(
        "--poison", nargs="?", const="nan", choices=("nan", "wide", "off"), help=fills
    )
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--debug", action=switch, help="the same for debug mode; implies --poison")
    parser.add_argument("--zero", action=switch, help="clear each new GPU segment; default: yes")
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--ready-fd", type=int, help=argparse.SUPPRESS)
    given = vars(parser.parse_args(arguments))

    for flag, each in flags.items():
        source, text = flag, given[each.name]
        if text is None:
            source = f"ARENA_BROKER_{each.name.upper()}"
            text = environ.get(source) or None
        try:
            given[each.name] = each.default if text is None else each.metadata["convert"](text)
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
    given["dir"] = given["dir"] or user_directory(environ)
    return Config(**given)
