"""What a job does between two steps: it gives way to others, and obeys `arena-broker pause`."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping

from arena_client.memory import pausing
from arena_client.runtime.base import Runtime
from arena_client.runtime.lease import LeaseRuntime
from arena_client.runtime.turns import Use
from arena_client.transport.deadline import Deadline
from arena_core.errors import ArenaError, CaptureError
from arena_core.interrupts import uninterrupted
from arena_core.pause import require_no_capture
from arena_core.sizes import parse_size

_log = logging.getLogger("arena")


def require_one_rank(environ: Mapping[str, str]) -> None:
    ranks = environ.get("WORLD_SIZE", "").strip()
    if ranks.isdecimal() and int(ranks) > 1:
        raise ArenaError(
            f"a job of several ranks cannot take turns (WORLD_SIZE is {ranks}): two such jobs "
            "could each hold one GPU, and wait for the other in a collective"
        )


@contextlib.contextmanager
def turn(
    runtime: Runtime, size: int | str | None, timeout: float | None, first: Deadline | None = None
) -> Iterator[None]:
    """Hold the turn through the block. ``first`` bounds the wait before the block begins."""
    deadline = first or Deadline(timeout)
    use = Use(None if size is None else parse_size(size, "a turn's size"), timeout)
    leased = pausing.pausable(runtime, "take turns")
    require_one_rank(os.environ)
    turns = leased.turns
    if not turns.in_use and obey_pause(leased) and not first:
        deadline = Deadline(timeout)
    try:
        if turns.add(use) and turns.held and not turns.renew():
            turns.give_up()
        turns.take(deadline, leased.paused_bytes)
        yield
        turns.finish(use)
    finally:
        turns.remove(use)


@uninterrupted
def give_way(runtime: LeaseRuntime, timeout: float | None, *, swap: bool) -> None:
    """Give the turn up if it is due, and wait for the next.

    Raises:
        CaptureError: This is no safe point.
        OutOfMemoryError: There is no room for a swap's copy, and the turn is still held. Or the
            wait has failed, and after a swap the arena is still paused.
    """
    turns = runtime.turns
    require_no_capture(runtime.engine)
    if not turns.held or turns.renew():
        return
    if not swap:
        turns.give_up()
        turns.take(Deadline(timeout))
        return
    turns.trim()
    with _running_after_an_interrupt(runtime, timeout):
        pausing.pause(runtime)
        pausing.resume(runtime, timeout)


@uninterrupted
def obey_pause(runtime: Runtime) -> bool:
    """If `arena-broker pause` has asked, pause until `arena-broker resume`, and return True."""
    claims = runtime.session.claims
    if not claims.asked_to_pause or runtime.life.paused or not runtime.life.open:
        return False
    name = runtime.session.terms.name
    with _running_after_an_interrupt(runtime, None):
        try:
            pausing.pause(runtime)
        except CaptureError:
            return False
        except ArenaError as refusal:
            claims.asked_to_pause = False
            _log.warning("%r was asked to pause, but carries on: %s", name, refusal)
            return False
        claims.report_paused(True)
        _log.warning("%r is paused until `arena-broker resume` is run", name)
        claims.await_resume_request()
        pausing.resume(runtime)
        claims.report_paused(False)
    return True


@contextlib.contextmanager
def _running_after_an_interrupt(runtime: Runtime, timeout: float | None) -> Iterator[None]:
    """A program that did not pause itself may read its tensors as it handles Ctrl-C.

    So the interrupt is raised only after a resume. A second one ends that wait.
    """
    try:
        yield
    except BaseException as error:
        if runtime.life.open and not isinstance(error, ArenaError):
            with contextlib.suppress(ArenaError):
                pausing.resume(runtime, timeout)
            runtime.session.claims.report_paused(False)
        raise
