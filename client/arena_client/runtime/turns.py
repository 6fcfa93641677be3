"""An arena's turns: when it queues for room, how much it asks for, and when it gives way.

A turn is kept after its block ends, so that a job with no rival makes no call. Once another job
waits, the turn is given up at a safe point if its time is up, and by the listener if it is unused.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from arena_client.transport.deadline import Deadline
from arena_client.transport.session import Session
from arena_core.engine import Engine
from arena_core.errors import ArenaError, BrokerUnavailableError, OutOfMemoryError
from arena_proto import arena_pb2 as pb
from arena_proto.link_pb2 import Notice

# A turn is unused once its last block has been over for as long as a switch takes, within these.
_LEAST_UNUSED_SECONDS, _MOST_UNUSED_SECONDS = 0.05, 0.25
_NOTICE_SECONDS = 1.0  # the broker repeats its request for as long as another job waits
# An optimizer makes its state at the end of the first step, so that step's peak is too low.
_FEWEST_STEPS_TO_LEARN = 2
_MOST_STEPS_TO_LEARN = 8


@dataclass(eq=False)
class Use:
    """One ``with`` block, or a whole program, that runs in turns.

    Attributes:
        size: The room that it needs, or None if that is to be learnt.
        timeout: The longest that it waits each time.
        allowance: How much the arena may hold before it queues for the first time.
        on_admit: Called when the arena's growth has begun a turn.
    """

    size: int | None
    timeout: float | None
    allowance: int = 0
    on_admit: Callable[[], None] = lambda: None


class Turns:
    """Any thread may use it. It has no reference to the runtime, which can thus be collected."""

    def __init__(self, session: Session, engine: Engine) -> None:
        self._session, self._claims, self._engine = session, session.claims, engine
        # Weak, so that a block whose exit Ctrl-C has cut short does not keep the turn for ever.
        self._uses: weakref.WeakSet[Use] = weakref.WeakSet()
        self._lock = threading.RLock()  # never held during a wait for room
        self._asked = pb.Room()
        self._peak = self._peak_at_last_step = self._steps = 0
        self._learning = True
        self._time_up_at = self._left_at = -math.inf
        self._switch_seconds = 0.0

    @property
    def in_use(self) -> bool:
        return bool(self._uses)

    @property
    def held(self) -> bool:
        room = self._claims.held
        return room is not None and room.turn

    @property
    def due(self) -> bool:
        """Whether the next safe point has anything to do for the turn that is held."""
        return self.held and (self._time_up() or self._room() != self._asked)

    def add(self, use: Use) -> bool:
        """Keep the listener from giving the turn up. False if another use does so already."""
        with self._lock:
            alone = not self._uses
            self._uses.add(use)
            self._peak = self._peak or self._held_bytes()
        return alone

    def remove(self, use: Use) -> None:
        with self._lock:
            self._left_at = time.monotonic()
            self._uses.discard(use)

    def finish(self, use: Use) -> None:
        """End a block that has done its work. The end of the last one is a safe point."""
        with self._lock:
            last = len(self._uses) == 1 and self._session.life.open
        if last and self.held:
            self.note_step()
            keep = self.renew()
            with self._lock:
                if not keep and len(self._uses) == 1:
                    self.give_up()
        self.remove(use)

    def take(self, deadline: Deadline, least: int = 0) -> None:
        """Wait for the turn, unless it is held with the right size."""
        room = self._room()
        if not self.held or room != self._asked:
            # One cost stands for a whole round, so that it stretches every job's turn alike.
            held, size = self._claims.held, max(room.nbytes, least)
            seconds = held.switch_seconds if held else self._switch_seconds
            claim = pb.Room(nbytes=size, turn=True, learning=room.learning, switch_seconds=seconds)
            is_new = not self.held
            self._claims.claim(claim, deadline)
            self._asked = room
            if is_new:
                self._time_up_at, self._switch_seconds = -math.inf, 0

    def renew(self) -> bool:
        """At a safe point, bring the claim up to date. False if the turn has to be given up."""
        if not self.held or self._time_up():
            return False
        try:
            self.take(Deadline(0))
        except (OutOfMemoryError, BrokerUnavailableError):
            return False
        return True

    def give_up(self) -> None:
        """Return the idle segments, and then the turn. Other threads may carry on meanwhile."""
        self.trim()
        self._claims.release()

    def trim(self) -> None:
        with self.switching(), contextlib.suppress(ArenaError):  # the broker may have gone
            self._engine.trim(spare_reserved=True)

    def _time_up(self) -> bool:
        return time.monotonic() < self._time_up_at + _NOTICE_SECONDS

    def _room(self) -> pb.Room:
        with self._lock:
            sizes = [use.size for use in self._uses]
        # A learner keeps the room that the broker has guessed for it.
        learnt = self._asked.nbytes if self._learning and self.held else self._peak
        nbytes = max((learnt if size is None else size for size in sizes), default=0)
        return pb.Room(nbytes=nbytes, learning=self._learning and None in sizes)

    def _held_bytes(self) -> int:
        return sum(segment.size for segment in self._session.held.leased)

    # What is learnt.

    def note_step(self) -> None:
        if self.held and self._learning:
            self._steps += 1
            steady = self._steps >= _FEWEST_STEPS_TO_LEARN and self._peak == self._peak_at_last_step
            self._learning = not steady and self._steps < _MOST_STEPS_TO_LEARN
            self._peak_at_last_step = self._peak

    def note_lease(self, spare: int, seconds: float) -> None:
        """Count a new segment, less the ``spare`` bytes that it could have done without."""
        if self._uses and not self._session.life.paused:
            self._peak = max(self._peak, self._held_bytes() - spare)
            self._switch_seconds += seconds

    @contextlib.contextmanager
    def switching(self) -> Iterator[None]:
        """Count the block as part of the cost of a switch, by which the broker stretches turns."""
        began = time.monotonic()
        yield
        self._switch_seconds += time.monotonic() - began

    # For the engine.

    def admit(self, size: int) -> bool:
        with self._lock:
            uses = list(self._uses)
        if not self.held and any(self._held_bytes() + size > use.allowance for use in uses):
            self.take(self._deadline())
            for use in uses:
                use.on_admit()
        return self.held and bool(uses)

    def wait_for(self, nbytes: int) -> None:
        self._claims.enlarge(self._held_bytes() + nbytes, self._deadline())

    def _deadline(self) -> Deadline:
        with self._lock:
            timeouts = [use.timeout for use in self._uses if use.timeout is not None]
        return Deadline(min(timeouts, default=None))

    # On the listener's thread.

    def hear(self, notice: Notice) -> None:
        if not notice.HasField("turn_wanted"):
            return
        now, time_up = time.monotonic(), notice.turn_wanted.time_up
        if time_up:
            self._time_up_at = now
        with self._lock:
            gap = min(max(self._switch_seconds, _LEAST_UNUSED_SECONDS), _MOST_UNUSED_SECONDS)
            unused = now >= self._left_at + gap
            if not self._uses and self._session.life.open and (time_up or unused):
                self.give_up()
