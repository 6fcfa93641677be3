"""Let a job that `pause` has stopped carry on, once there is room for all of its memory."""

from __future__ import annotations

from collections.abc import Sequence

from arena_cli import pause


def main(arguments: Sequence[str]) -> int:
    return pause.ask("resume", __doc__, arguments)
