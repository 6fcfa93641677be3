"""``--watch``, which leaves PyTorch's CUDA allocator in place. ``frameworks`` acts on the flag."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from arena_cli.run.feature import Feature
from arena_client.runtime.lease import LeaseRuntime


class Watching(Feature):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        if options.watch and options.device == "host":
            raise ValueError("--watch is about PyTorch's CUDA allocator, and --device names no GPU")
        if options.watch and options.turns:
            raise ValueError("--turns moves the arena's memory, and with --watch PyTorch owns it")
        self._on_gpu = False

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--watch",
            action="store_true",
            help="leave PyTorch's CUDA allocator in place and watch it, for compiled CUDA graphs, "
            "MemPool and tensors sent between processes; its tensors get no guards or quarantine",
        )

    def arena_opened(self, runtime: LeaseRuntime) -> None:
        self._on_gpu |= runtime.device.queues_work

    def notes(self) -> Sequence[str]:
        if not (self.options.watch and self.options.debug and self._on_gpu):
            return ()
        return ["--watch: overruns of PyTorch's CUDA tensors and stale writes were not looked for"]
