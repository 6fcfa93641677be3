"""The temporary folder through which the processes of one run work together.

No process coordinates the others, since any of them may be killed. Each holds a FIFO open for
writing. When the last has gone the FIFO's readers see its end: the private brokers then stop, and
a small process removes the folder.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from arena_cli import startup
from arena_client.spawning import PrivateBroker
from arena_client.transport import discovery
from arena_core.devices import open_device

# It forks so as not to be a child of the program, which may wait for all of its children.
_REMOVE_WHEN_DONE = """
import os, sys
if not os.fork():
    os.read(0, 1)
    import shutil
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


def replace_file(path: Path, content: bytes) -> None:
    """Write a file so that it is whole whenever this process dies."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Workspace:
    """Only its owner can enter the folder, so the pickles in it can be trusted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        os.open(folder / "alive", os.O_RDWR)  # for as long as this process lives

    @classmethod
    def create(cls) -> Workspace:
        folder = discovery.make_private_directory(os.environ)
        os.mkfifo(folder / "alive")
        workspace = cls(folder)
        with (folder / "alive").open("rb") as alive:
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", _REMOVE_WHEN_DONE, folder],
                stdin=alive,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
                check=True,
            )
        return workspace

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Exclude other processes, but not other threads. A forked child does not inherit it."""
        with (self.folder / f"{name}.mutex").open("ab") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            yield

    def save(self, name: str, value: object) -> None:
        replace_file(self.folder / f"{name}.pickle", pickle.dumps(value))

    def load(self, pattern: str) -> list[Any]:
        """Return the values whose names match, in the order of their names."""
        paths = sorted(self.folder.glob(f"{pattern}.pickle"))
        return [pickle.loads(path.read_bytes()) for path in paths]

    def claim(self, name: str) -> bool:
        """Return true to the first process that asks for this name."""
        with contextlib.suppress(FileExistsError):
            (self.folder / f"{name}.claim").touch(exist_ok=False)
            return True
        return False

    def unhooked(self) -> list[str]:
        """Return a line for each Python that could not join the run."""
        path = self.folder / startup.UNHOOKED_FILE
        return path.read_text(errors="replace").splitlines() if path.exists() else []

    def broker(self, device: str) -> Path:
        """Return the socket of the run's private broker for a device, and start it if need be."""
        name = open_device(device).uuid[-12:]  # processes may number the GPUs differently
        socket = self.folder / f"{name}.sock"
        with self.locked(name):
            if not discovery.is_listening(socket):
                with (self.folder / "alive").open("rb") as alive:
                    broker = PrivateBroker(socket, [f"--device={device}"], alive.fileno())
                try:
                    broker.await_serving()
                finally:
                    broker.disown()
        return socket
