"""The base class of the optional parts of ``run``, which are in ``features/``."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from arena_client.runtime.base import Runtime
    from arena_client.runtime.lease import LeaseRuntime


class Feature:
    """One instance is made in each hooked process, before any arena opens there.

    Options reach child processes as a pickle, so paths in them must be absolute. ``options.debug``
    is true if anything turned debug mode on. A forked child inherits its parent's instance.
    The constructor may refuse bad options with ValueError, and should import no framework.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        """Add this feature's flags."""

    @staticmethod
    def implies_debug(options: argparse.Namespace) -> bool:
        """Say whether the flags that were given turn debug mode on."""
        return False

    def arena_options(self) -> Mapping[str, Any]:
        """Return extra keywords for ``connect``, with which the run's arenas are opened."""
        return {}

    def arena_opened(self, runtime: LeaseRuntime) -> None:
        """The run has opened an arena in this process, and nothing has allocated from it yet."""

    def own_arena_opened(self, runtime: Runtime) -> None:
        """The program has opened an arena itself. It may close it, so do not keep it alive."""

    def torch_imported(self, torch: Any) -> None:
        """The program has imported PyTorch, and the run has hooked its allocator."""

    def step_ended(self) -> None:
        """A PyTorch optimizer has stepped, and the run's arenas have moved to the next step."""

    def forked(self) -> None:
        """This process is a new forked child, in which the parent's arenas cannot be used."""

    def concluded(self) -> None:
        """The program has ended. Findings that are logged here still count."""

    def notes(self) -> Sequence[str]:
        """Return lines for the summary. This is called after ``concluded``."""
        return ()
