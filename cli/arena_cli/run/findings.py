"""The findings of a whole run. Each is printed and saved at once, as its process may then die."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from arena_cli.run.identity import Identity, is_stream
from arena_cli.run.stderr import Stderr
from arena_cli.run.workspace import Workspace, replace_file
from arena_client import Finding

FORMAT = "arena-broker-findings"
VERSION = 1

MOST_SHOWN = 20


@dataclass
class Entry:
    """One bug on one rank. ``process`` met it first, and ``shown`` says if the user has seen it."""

    finding: Finding
    process: Identity
    shown: bool = False

    def __str__(self) -> str:
        return str(self.finding) + ("" if self.process.obvious else f"\n  in {self.process}")

    def as_dict(self) -> dict[str, object]:
        who = self.process
        name = who.worker or who.program
        return {**self.finding.as_dict(), "rank": who.rank, "pid": who.pid, "process": name}


class Findings:
    """With a workspace, each process's instance holds the same entries and writes the same file."""

    def __init__(self, path: Path | None, workspace: Workspace | None, stderr: Stderr) -> None:
        self._path = path
        self._workspace = workspace
        self._stderr = stderr
        self._entries: dict[object, Entry] = {}
        self.forked()

    def forked(self) -> None:
        self._waiting: collections.deque[tuple[Finding, Identity]] = collections.deque()
        self._lock = threading.RLock()
        self._saving = False

    def begin(self) -> None:
        """Replace an earlier run's file. ``--findings train.py`` must not cost the script."""
        if self._path and self._path.is_file() and self._path.stat().st_size:
            with self._path.open("rb") as file:
                if FORMAT.encode() not in file.read(100):
                    problem = "exists and is not a findings file, so it is left alone"
                    raise ValueError(f"{self._path} {problem}")
        self._write(finished=False)

    def add(self, finding: Finding, process: Identity) -> None:
        """Record a finding, or ``finding.count`` more occurrences of a known one."""
        self._waiting.append((finding, process))
        with self._lock:
            if not self._saving:  # a finalizer can find a bug while this thread is saving another
                self.save()

    def save(self) -> None:
        """Print and store the findings that are waiting."""
        with self._lock:
            while self._waiting:
                self._saving = True
                try:
                    with self._shared():
                        self._merge_waiting()
                        self._write(finished=False)
                except OSError as error:
                    self._stderr.print(f"arena-broker run: cannot save a finding: {error}")
                    self._merge_waiting()
                finally:
                    self._saving = False

    def finish(self) -> tuple[list[Entry], list[str]]:
        """Write the file for the last time. Return the findings, and the error if that failed."""
        with self._lock:
            self.save()
            try:
                with self._shared():
                    self._write(finished=True)
            except OSError as error:
                return list(self._entries.values()), [f"cannot save the findings: {error}"]
            return list(self._entries.values()), []

    @contextlib.contextmanager
    def _shared(self) -> Iterator[None]:
        # A program's own cleaning of its temporary files may have removed the folder.
        if not self._workspace or not self._workspace.folder.exists():
            yield
            return
        with self._workspace.locked("findings"):
            for saved in self._workspace.load("findings"):
                self._entries.update(saved)
            try:
                yield
            finally:
                self._workspace.save("findings", self._entries)

    def _merge_waiting(self) -> None:
        while self._waiting:
            finding, process = self._waiting.popleft()
            key = finding.signature, process.rank
            if known := self._entries.get(key):
                latest = finding if finding.kind == "leak" else known.finding
                known.finding = replace(latest, count=known.finding.count + finding.count)
                continue
            entry = self._entries[key] = Entry(finding, process)
            if len(self._entries) <= MOST_SHOWN:
                entry.shown = self._stderr.print(str(entry))

    def _write(self, *, finished: bool) -> None:
        if not self._path or (is_stream(self._path) and not finished):
            return
        findings = [entry.as_dict() for entry in self._entries.values()]
        document = {"format": FORMAT, "version": VERSION, "finished": finished}
        content = (json.dumps({**document, "findings": findings}, indent=2) + "\n").encode()
        if self._is_replaceable(self._path):
            replace_file(self._path, content)
        else:
            self._path.write_bytes(content)

    @staticmethod
    def _is_replaceable(path: Path) -> bool:
        """A link must stay a link, and a container may mount the one file from its host."""
        if path.exists() and path.stat().st_dev != path.parent.stat().st_dev:
            return False
        return not (path.is_symlink() or is_stream(path)) and os.access(path.parent, os.W_OK)
