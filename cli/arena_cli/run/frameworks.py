"""Hooks each framework as the program imports it, and keeps a note of those that it could not."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import wrapt

import arena_client as ac
from arena_cli.run.arenas import HOST, Arenas, NotServedError
from arena_client import hooks

_log = logging.getLogger("arena")


class Frameworks:
    def __init__(self, arenas: Arenas) -> None:
        self._arenas = arenas
        self._imported = False
        self._notes: dict[str, str] = {}
        self._torch: hooks.torch.Delegate | None = None

    def hook_on_import(self) -> None:
        wrapt.register_post_import_hook(self._hook_numpy, "numpy")
        wrapt.register_post_import_hook(self._hook_cupy, "cupy")
        wrapt.register_post_import_hook(self._hook_torch, "torch")

    def notes(self) -> list[str]:
        if not self._imported:
            return ["the program imported none of NumPy, CuPy and PyTorch, so nothing was hooked"]
        return [f"{framework} {note}" for framework, note in self._notes.items()]

    def peak_before_reset(self, arena: ac.Arena) -> int:
        return self._torch.statistics.peak_before_reset(arena) if self._torch else 0

    def _hook_numpy(self, numpy: Any) -> None:
        self._imported = True
        if self._arenas.forked:  # workers are many, and use NumPy's own allocator in any case
            return
        try:
            self._arenas.require_served(on_gpu=False)
            hooks.numpy.install(self._arenas.get(HOST))
        except NotServedError as reason:
            self._not_hooked("NumPy", reason)
        except (ac.ArenaError, OSError, ValueError) as error:
            # As an Exception it could pass for a missing NumPy, and be ignored.
            raise SystemExit(f"arena-broker run: {error}") from error

    def _hook_cupy(self, cupy: Any) -> None:
        self._imported = True
        try:
            self._arenas.require_served(on_gpu=True)
            hooks.cupy.install(self._finder("CuPy"))
        except ac.ArenaError as reason:
            self._not_hooked("CuPy", reason)

    def _hook_torch(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._imported = True
        # torch.compile would otherwise trace into the arena.
        untraced = getattr(torch, "_disable_dynamo", lambda function: function)
        register_optimizer_step_post_hook(untraced(lambda *_: self._end_step()))
        try:
            self._arenas.require_served(on_gpu=True)
            self._torch = hooks.torch.install()
            self._torch.find = self._finder("PyTorch")
        except ac.ArenaError as reason:
            self._not_hooked("PyTorch", reason)

    def _finder(self, framework: str) -> Callable[[int], ac.Arena]:
        self._notes[framework] = "allocated nothing on a GPU in this process"

        def find(gpu: int) -> ac.Arena:
            self._notes[framework] = f"got no arena on cuda:{gpu}"
            arena = self._arenas.get(f"cuda:{gpu}")
            self._notes.pop(framework, None)
            return arena

        return find

    def _not_hooked(self, framework: str, reason: Exception) -> None:
        self._notes[framework] = "was not hooked"
        _log.warning("arena-broker run: %s is not hooked: %s", framework, reason)

    def _end_step(self) -> None:
        arenas = self._arenas.open_now()
        for arena in arenas:
            hooks.growth.engine_of(arena).heap.advance_step()
        for arena in arenas:
            arena._after_reclaim()
