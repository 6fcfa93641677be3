"""The result file: every row of one run, and the machine that it ran on."""

import datetime
import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, Target

VERSION = 1
_PACKAGES = re.compile(r"arena.broker|numpy|grpcio|torch|cupy(-.*)?|rmm(-.*)?|cuda.bindings")


def read_row(fields: dict[str, Any]) -> Row:
    target, spread = fields["target"], fields["spread"]
    return Row(**fields | {"target": target and Target(**target), "spread": spread and (*spread,)})


def this_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def _software() -> dict[str, str]:
    names = {each.name for each in metadata.distributions() if _PACKAGES.fullmatch(each.name or "")}
    return {"Python": platform.python_version()} | {n: metadata.version(n) for n in sorted(names)}


def _now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y%m%dT%H%M%SZ")


@dataclass
class Results:
    hardware: str
    software: dict[str, str] = field(default_factory=_software)
    started: str = field(default_factory=_now)
    load: float = field(default_factory=lambda: os.getloadavg()[0])
    sections: dict[str, list[Row]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def busy(self) -> bool:
        """Whether other work was running when the benchmarks began."""
        return self.load > 1

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"version": VERSION, **asdict(self)}, indent=1, ensure_ascii=False)
        draft = path.with_name(f"{path.name}.draft")  # so that a killed run leaves a whole file
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(path)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            fields = json.loads(path.read_text(encoding="utf-8"))
            if (version := fields.pop("version")) != VERSION:
                raise ValueError(f"it has version {version}, and this reads version {VERSION}")
            sections = {name: [*map(read_row, rows)] for name, rows in fields["sections"].items()}
            return cls(**fields | {"sections": sections})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a result file: {error}") from error
