"""Hooks each framework as the program imports it, and keeps a note of those that it could not."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import wrapt

import arena_client as ac
from arena_cli.run.arenas import HOST, Arenas
from arena_cli.run.feature import Feature
from arena_cli.run.gpus import torch_has_gpu
from arena_client import frameworks
from arena_client.frameworks.torch import cpu, cuda, watch
from arena_client.runtime.lease import LeaseRuntime

_log = logging.getLogger("arena")

IDLE = "allocated nothing on a GPU"

_TITLES = {"numpy": "NumPy", "cupy": "CuPy", "torch": "PyTorch"}
# These have allocators of their own. NumPy's arrays that are passed to them are still watched.
_UNHOOKABLE = {
    "numba": "Numba's own arrays",
    "jax": "JAX's own arrays",
    "tensorflow": "TensorFlow's own tensors",
}


class Frameworks:
    def __init__(
        self,
        arenas: Arenas,
        features: Sequence[Feature],
        environ: Mapping[str, str],
        *,
        host_chosen: bool,
        watching: bool = False,
    ) -> None:
        self._arenas = arenas
        self._features = features
        self._environ = environ
        self._host_chosen = host_chosen
        self._watching = watching
        self._notes: dict[str, str] = {}
        self._on_host: dict[str, Callable[[LeaseRuntime], None]] = {}  # how each was installed
        self._cpu_tensors_unserved = False

    def hook_on_import(self) -> None:
        for name in _TITLES:
            wrapt.register_post_import_hook(self.hook, name)

    def hook(self, module: Any) -> None:
        """Hook a module whose import has finished, if it is a framework."""
        hooks = {"numpy": self._hook_numpy, "cupy": self._hook_cupy, "torch": self._hook_torch}
        if hook := hooks.get(module.__name__):
            hook(module)

    def hook_again_on_host(self) -> None:
        """Give a forked child an arena of its own. If that fails, it uses the usual allocators."""
        for framework, install in self._on_host.items():
            try:
                install(self._arenas.runtime(HOST))
            except (ac.ArenaError, OSError, ValueError) as reason:
                self._notes[framework] = f"was not hooked in a forked child: {reason}"

    def notes(self) -> dict[str, str]:
        """Return what went wrong with each framework that was imported, or an empty string."""
        imported = (title for name, title in _TITLES.items() if name in sys.modules)
        return {title: self._notes.get(title, "") for title in imported}

    def unwatched(self) -> list[str]:
        kinds = [kind for name, kind in _UNHOOKABLE.items() if name in sys.modules]
        return ["PyTorch's CPU tensors", *kinds] if self._cpu_tensors_unserved else kinds

    def _hook_numpy(self, numpy: Any) -> None:
        self._hook_on_host("NumPy", frameworks.numpy.install)

    def _hook_on_host(self, framework: str, install: Callable[[LeaseRuntime], None]) -> None:
        if self._arenas.left_alone:
            return
        with self._noting_failure(framework):
            self._arenas.require_served(on_gpu=False)
            try:
                runtime = self._arenas.runtime(HOST)
            except (ac.ArenaError, OSError, ValueError) as error:
                # As an Exception it could pass for a missing framework, and be ignored.
                raise SystemExit(f"arena-broker run: {error}") from error
            install(runtime)
            self._on_host[framework] = install

    def _hook_cupy(self, cupy: Any) -> None:
        with self._noting_failure("CuPy"):
            self._arenas.require_served(on_gpu=True)
            frameworks.cupy.install(self._finder("CuPy"))

    def _hook_torch(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        # torch.compile would otherwise trace into the arena.
        untraced = getattr(torch, "_disable_dynamo", lambda function: function)
        register_optimizer_step_post_hook(untraced(lambda *_: self._end_step()))
        if self._host_chosen or not torch_has_gpu(torch, self._environ):
            self._hook_torch_on_host()
        else:
            self._cpu_tensors_unserved = True
            with self._noting_failure("PyTorch"):
                self._hook_torch_on_gpus(self._finder("PyTorch"))
        for feature in self._features:
            feature.torch_imported(torch)

    def _hook_torch_on_gpus(self, find: Callable[[int], LeaseRuntime]) -> None:
        self._arenas.require_served(on_gpu=True)
        (watch.install() if self._watching else cuda.install()).find = find

    def _hook_torch_on_host(self) -> None:
        self._hook_on_host("PyTorch", cpu.install)

        def find(gpu: int) -> LeaseRuntime:
            for runtime in self._arenas.open_now():  # a GPU job's CPU tensors are not served
                cpu.uninstall(runtime)
            self._on_host.pop("PyTorch", None)
            self._cpu_tensors_unserved = True
            return self._arenas.runtime(f"cuda:{gpu}")

        # The program may still change CUDA_VISIBLE_DEVICES, and so come to have a GPU.
        with contextlib.suppress(ac.ArenaError):
            self._hook_torch_on_gpus(find)

    def _finder(self, framework: str) -> Callable[[int], LeaseRuntime]:
        self._notes[framework] = IDLE

        def find(gpu: int) -> LeaseRuntime:
            self._notes[framework] = f"got no arena on cuda:{gpu}"
            runtime = self._arenas.runtime(f"cuda:{gpu}")
            self._notes.pop(framework, None)
            return runtime

        return find

    @contextlib.contextmanager
    def _noting_failure(self, framework: str) -> Iterator[None]:
        try:
            yield
        except ac.ArenaError as reason:
            self._notes[framework] = "was not hooked"
            _log.warning("arena-broker run: %s is not hooked: %s", framework, reason)

    def _end_step(self) -> None:
        runtimes = self._arenas.open_now()
        for runtime in runtimes:
            runtime.heap.scopes.advance_step()
        for runtime in runtimes:
            # The finding is already shown and saved. Stopping here would hide the job's other bugs.
            with contextlib.suppress(ac.CorruptionError):
                runtime.after_reclaim()
        for feature in self._features:
            feature.step_ended()
