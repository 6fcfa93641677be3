"""Runs a command as a child process, and passes signals on to it."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SI_KERNEL = 0x80  # a terminal sends its signals to the whole foreground group
_ELF = b"\x7fELF"


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(256).removeprefix(b"\xef\xbb\xbf")


def is_python_script(target: str) -> bool:
    """Whether ``python TARGET`` is what the user means."""
    path = Path(target)
    if not target or not os.access(path, os.R_OK):
        return False
    if path.is_dir():  # a checkout may have a folder with the name of its command
        return (path / "__main__.py").exists() or not shutil.which(target)
    if path.suffix in (".py", ".pyz") or not path.is_file():
        return True
    line = _first_line(path)
    if line.startswith(b"#!"):  # a console script belongs to the Python that installed it
        return b"python" in line and path.absolute().parent.name != "bin"
    return not line.startswith(_ELF) and path.suffix not in (".sh", ".bash")


def find(target: str) -> list[str]:
    """Return the words that start the command, or none if there is no such command."""
    path = Path(target)
    if not (path.is_file() and os.access(path, os.R_OK)):
        return [target] if shutil.which(target) else []
    line, target = _first_line(path), target if os.sep in target else f"./{target}"
    if line.startswith(_ELF):
        return [target]
    # As the kernel would, except that the script need not be executable.
    interpreter = line[2:].strip().split(None, 1) if line.startswith(b"#!") else []
    return [*map(os.fsdecode, interpreter or [b"sh"]), target]


def run(command: Sequence[str], environ: Mapping[str, str]) -> int:
    """Return the command's exit status, or minus the number of the signal that killed it."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the status would be lost
    # They stay blocked afterwards, so that a late signal does not cost the summary.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    pid = os.posix_spawnp(
        command[0], list(command), environ, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON
    )
    while True:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        elif not _has_reached(pid, received):
            os.kill(pid, received.si_signo)


def _has_reached(pid: int, received: signal.struct_siginfo) -> bool:
    """Whether the command has this signal already. To many programs a second Ctrl-C means more."""
    if received.si_signo in (signal.SIGINT, signal.SIGQUIT) and received.si_code == _SI_KERNEL:
        return os.getpgid(pid) == os.getpgrp()
    return received.si_pid == pid


def die_by(number: int) -> NoReturn:
    """End this process by a signal, so that its parent sees the same cause of death."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would replace the command's core file
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # a container's first process cannot be killed from inside
