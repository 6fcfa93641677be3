"""Lists the public surface, one fact to a line.

At each release, run `python -m tests.contract.surface > tests/contract/released_surface.txt`.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

import arena_client as ac
from arena_cli.main import main
from arena_proto import arena_pb2, link_pb2
from tests.support.brokers import Broker

MODULES = ("arena_client", "arena_client.aio", "arena_client.spark", "arena_cli.traces")
MADE_BY_THE_ARENA = ("Arena", "Capture", "Scope", "Storage")  # programs never call these


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))


def _describe(name, thing):
    yield name
    if inspect.isclass(thing):
        if issubclass(thing, BaseException):
            yield from (
                f"{name} is a {base.__name__}"
                for base in thing.__mro__[1:-1]
                if base.__name__[0] != "_"
            )
        if dataclasses.is_dataclass(thing):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))
        for member in dir(thing):
            special = re.fullmatch(r"__(a?enter|a?exit|array|dlpack\w*|cuda\w*)__", member)
            if not member.startswith("_"):
                yield from _describe(f"{name}.{member}", getattr(thing, member))
            elif special:
                yield f"{name}.{member}"
    if callable(thing) and not name.endswith(MADE_BY_THE_ARENA):
        yield from _parameters(name, thing)


def _parameters(name, function):
    with contextlib.suppress(ValueError):  # some built-in methods have no signature
        given = inspect.signature(function).parameters.values()
        for place, each in enumerate(each for each in given if each.name != "self"):
            where = f"argument {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else "takes"
            yield f"{name} {where}: {each.replace(annotation=each.empty)}"


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def flags():
    commands = re.findall(r"^  (\w+)  ", _help().partition("\ncommands")[2], re.M)
    for command in [[], *([name] for name in commands)]:
        for line in re.findall(r"^  (-.*?)(?:  |$)", _help(*command), re.M):
            for flag in re.findall(r"(?<![\w-])--?[a-z][\w=-]*", line):
                yield " ".join(["arena-broker", *command, flag])


def protocol():
    for file in (arena_pb2.DESCRIPTOR, link_pb2.DESCRIPTOR):
        for service in file.services_by_name.values():
            for call in service.methods:
                yield f"rpc {call.full_name}({call.input_type.name}) {call.output_type.name}"
        for enum in file.enum_types_by_name.values():
            yield from (f"enum {enum.name}.{each.name} = {each.number}" for each in enum.values)
        messages = list(file.message_types_by_name.values())
        for message in messages:
            messages += message.nested_types
            for field in message.fields:
                named = field.message_type or field.enum_type
                kind = named.name if named else field.type
                yield f"field {field.full_name} = {field.number}, {kind}"


def live_broker():
    """The metrics, and the attributes that only an instance has."""
    with Broker("--metrics=127.0.0.1:0") as broker, broker.connect(debug=True) as arena:
        kept = arena.alloc(1)
        arena.publish("weights", {"kept": kept})
        for name in ("address", "name", "mode", "device", "quota", "poison", "debug", "stream"):
            yield f"arena.{name} is a {type(getattr(arena, name)).__name__}"
        yield from (f"OutOfMemoryError.{name}" for name in vars(ac.OutOfMemoryError("")))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{broker.status().metrics_address}/metrics") as reply:
            for family in text_string_to_metric_families(reply.read().decode()):
                yield f"metric {family.name} is a {family.type}"
                yield from (
                    f"metric {each.name} by {sorted(each.labels)}" for each in family.samples
                )


PARTS = (python_names, flags, protocol, live_broker)

if __name__ == "__main__":
    print(*sorted({line for part in PARTS for line in part()}), sep="\n")
