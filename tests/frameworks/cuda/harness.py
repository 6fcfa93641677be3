"""Runs cases, which are ordinary PyTorch or CuPy programs, each in a process of its own.

A case is a public function in a module of this folder, and is named ``"module:function"``. It
asserts what it likes, may return JSON, and may raise ``unittest.SkipTest``. A test runs it with
the ``run_case`` fixture::

    @pytest.mark.parametrize("case", cases_in("programs_cases"))
    def test_program(run_case, case, run_mode):  # plain, poison and debug
        run_case(case, run_mode)

    def test_quota(run_case):
        done = run_case("programs_cases:oom_and_recovery", flags=["--quota=1GiB"], devices=2)
        assert done.value["blocks"] == 4 and "warning" not in done.stderr

Importing a framework takes seconds. So a server imports it once, and forks for each case. The
child then goes through the whole of ``arena-broker run``, and exits as any program does.
"""

from __future__ import annotations

import ast
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import SkipTest

from arena_proto import addresses
from tests.support.brokers import Broker

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]

# What goes between `python` and the program in each mode. "stock" is the framework's allocator.
LAUNCHERS = {
    "stock": [],
    "plain": ["-m", "arena_cli", "run"],
    "poison": ["-m", "arena_cli", "run", "--poison"],
    "debug": ["-m", "arena_cli", "run", "--debug"],
}
RUN_MODES = ("plain", "poison", "debug")

# If a module of cases imports the key at its top level, its server imports the values.
_PRELOADS = {"torch": ["torch", "torch._dynamo"], "cupy": ["cupy"]}
_SERVER_START_SECONDS = 300


@dataclass
class Outcome:
    returncode: int
    stdout: str
    stderr: str
    violations: list[str]  # from every process, the brokers included
    value: Any  # what the case returned

    def check(self) -> None:
        """Fail if the case failed, debug mode had a finding, or a rule of CUDA's was broken."""
        report = "\n".join([self.stdout, self.stderr, *dict.fromkeys(self.violations)]).strip()
        if self.returncode or self.violations:
            counts = f"exit status {self.returncode}, {len(self.violations)} violations"
            raise AssertionError(f"{counts}\n{report}")


def _statements(module: str) -> list[ast.stmt]:
    return ast.parse((HERE / f"{module}.py").read_text()).body


def cases_in(module: str) -> list[str]:
    """Name a module's public functions, without importing it or its framework."""
    functions = [each.name for each in _statements(module) if isinstance(each, ast.FunctionDef)]
    return [f"{module}:{name}" for name in functions if not name.startswith("_")]


def _preloads(module: str) -> tuple[str, ...]:
    names = set()
    for statement in _statements(module):
        if isinstance(statement, ast.Import):
            names.update(alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            names.add(statement.module or "")
    packages = {name.partition(".")[0] for name in names}
    return tuple(name for key, values in _PRELOADS.items() if key in packages for name in values)


class _Server:
    """The other side is forkserver.py."""

    def __init__(self, preloads: Sequence[str], env: Mapping[str, str]) -> None:
        command = [sys.executable, "-m", f"{__package__}.forkserver", *preloads]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen(command, cwd=ROOT, env=env, **pipes)

    def run(self, request: dict[str, Any], timeout: float) -> int:
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        group = self._read_number(_SERVER_START_SECONDS)
        try:
            return self._read_number(timeout)
        except TimeoutError:
            os.kill(group, signal.SIGABRT)  # faulthandler prints each thread's stack
            return self._read_number(30)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)

    def _read_number(self, timeout: float) -> int:
        if not select.select([self.process.stdout], [], [], timeout)[0]:
            raise TimeoutError("the fork server did not answer")
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"the fork server ended with status {self.process.wait()}")
        return int(line)

    def close(self) -> None:
        with self.process:
            self.process.kill()


class Runner:
    """Runs cases on the stand-in, or if ``gpus`` is a number, on that many real GPUs."""

    def __init__(self, gpus: int | None = None) -> None:
        self._gpus = gpus
        self._servers: dict[tuple[str, ...], _Server] = {}
        self._env = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        # NumPy's arena goes on this broker, which saves starting one for each case.
        self._host = Broker()
        findable = addresses.socket_in(self._host.directory, "host")
        findable.symlink_to(self._host.socket)
        addresses.link_path(findable).symlink_to(addresses.link_path(self._host.socket))

    def __call__(
        self,
        case: str,
        mode: str = "plain",
        *,
        arguments: Sequence[Any] = (),
        flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        fresh: bool = False,
        check: bool = True,
        timeout: float = 150,
        **knobs: object,
    ) -> Outcome:
        """Run one case.

        Args:
            case: ``"module:function"``, or a script in this folder such as ``"late_exit.py"``.
            mode: One of ``LAUNCHERS``.
            arguments: JSON for the function, or strings for the script.
            flags: More options for ``arena-broker run``.
            env: More environment variables.
            fresh: Start a new interpreter with no broker at hand, for a case about start-up.
            check: Whether to call ``Outcome.check``.
            knobs: Those of ``tests.standin.environment``. The default is one GPU of 4 GiB. On real
                GPUs, ``devices`` is the least that the case needs, and other knobs skip the case.
        """
        module, _, function = case.partition(":")
        with tempfile.TemporaryDirectory(prefix="arena-case-") as scratch:
            folder = Path(scratch)
            if function:
                call = [case, json.dumps(list(arguments)), str(folder / "result")]
                program = [str(HERE / "call.py"), *call]
            else:
                program = [str(HERE / case), *map(str, arguments)]
            settings = {"CASE_MODE": mode, **self._settings(folder, knobs)}
            if not fresh:
                settings["ARENA_BROKER_DIR"] = str(self._host.directory)
            request = {
                "command": [*LAUNCHERS[mode], *map(str, flags), *program],
                "env": {**settings, **(env or {})},
                "folder": scratch,
                "fresh": fresh,
            }
            preloads = () if fresh else _preloads(module.removesuffix(".py"))
            returncode = self._run(preloads, request, timeout)
            stdout, stderr, violations, result = (
                path.read_text(errors="replace") if (path := folder / name).exists() else ""
                for name in ("stdout", "stderr", "violations", "result")
            )
        result = json.loads(result or "{}")
        if "skipped" in result:
            raise SkipTest(result["skipped"])
        outcome = Outcome(returncode, stdout, stderr, violations.splitlines(), result.get("value"))
        if check:
            outcome.check()
        return outcome

    def _settings(self, folder: Path, knobs: dict[str, object]) -> dict[str, str]:
        if self._gpus is None:
            shared = {"ledger": folder / "ledger", "violations": folder / "violations"}
            knobs = {"devices": 1, "memory": 4 << 30, **shared, **knobs}
            return {
                f"STANDIN_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
                for name, value in knobs.items()
            }
        if knobs.pop("devices", 1) > self._gpus:
            raise SkipTest("this machine has too few GPUs")
        if knobs:
            raise SkipTest(f"only the stand-in can set {', '.join(knobs)}")
        return {}

    def _run(self, preloads: tuple[str, ...], request: dict[str, Any], timeout: float) -> int:
        if preloads not in self._servers:
            self._servers[preloads] = _Server(preloads, self._env)
        try:
            return self._servers[preloads].run(request, timeout)
        except BaseException:
            self._servers.pop(preloads).close()  # its next answer would belong to this request
            raise

    def close(self) -> None:
        for server in self._servers.values():
            server.close()
        self._host.close()
