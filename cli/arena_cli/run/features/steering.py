"""``--suppress`` and ``--quarantine``, with which the user steers debug mode."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from arena_cli.run.feature import Feature
from arena_client.runtime.base import Runtime
from arena_client.runtime.suppressions import Rule, Suppressions, read_rules
from arena_core.sizes import parse_size


class Steering(Feature):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self._suppressions = Suppressions(options.suppress or ())

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--suppress",
            metavar="FILE",
            type=_rules,
            action="extend",
            help="drop the findings that match a line of FILE, such as `leak file=loader.py` or "
            "`* function=warm_up`; implies --debug",
        )
        parser.add_argument(
            "--quarantine",
            metavar="SIZE",
            type=_size,
            help="how much freed memory stays out of reuse, so that a late use of it is still "
            "caught; implies --debug",
        )

    @staticmethod
    def implies_debug(options: argparse.Namespace) -> bool:
        return options.suppress is not None or options.quarantine is not None

    def arena_options(self) -> Mapping[str, Any]:
        return {"quarantine": self.options.quarantine}

    def arena_opened(self, runtime: Runtime) -> None:
        runtime.log.suppressions = self._suppressions

    own_arena_opened = arena_opened

    def forked(self) -> None:
        """The parent reports what it has suppressed, so the child counts afresh."""
        self._suppressions = Suppressions(self.options.suppress or ())

    def notes(self) -> Sequence[str]:
        return self._suppressions.describe()


def _rules(path: str) -> tuple[Rule, ...]:
    try:
        return read_rules(path)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _size(text: str) -> int:
    try:
        return parse_size(text, "the quarantine")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
