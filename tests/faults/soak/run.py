"""Deals the faults and checks the promises."""

import contextlib
import os
import random
import signal
import statistics
import sys
import time
from collections import Counter, deque

from arena_core.sizes import format_size
from tests.faults.soak import board, census, worker
from tests.faults.soak.crew import HANG_SECONDS, Crew
from tests.faults.soak.forked_broker import ForkedBroker
from tests.faults.soak.plan import BROKER_KILL, BROKER_STOP, INTERRUPT, KILL, STOP

_SETTLE_SECONDS = 90.0  # gRPC keeps a spare thread for a while
_FAULTS_PER_CENSUS = 10
_ROUSE_SECONDS = 1.0
_PROGRESS_SECONDS = 30.0
# Of the faults that a cheaper worker could take as well.
_TORCH_SHARE, _TAKER_SHARE = 0.08, 0.15
_HOLDING = (board.HOLDING_IDLE, board.HOLDING_SWAP)
# A worker is in one of these states only if the broker agrees.
_CONFIRMATIONS = {
    board.QUEUED: lambda client: client.turn == "waiting",
    board.PAUSED: lambda client: client.spilled_bytes and not client.held_bytes,
    **dict.fromkeys(_HOLDING, lambda client: client.turn == "holding"),
}


class Run:
    def __init__(self, plan):
        self.plan, self.random = plan, random.Random(plan.seed)
        self.deck = deque(plan.deck(self.random))
        self.traps = {}  # the fault that awaits each slot, and since when
        self.hits = Counter()
        self.peak = self.samples = 0
        self.outage = None  # the broker's fault, and when it ends
        self.holder_killed = None  # when, while the next turn is being timed
        self.handovers = []
        self._cut_short = False
        self._rouse_due, self._progress_due = 0, time.monotonic() + _PROGRESS_SECONDS
        self._dealt_at = time.monotonic()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.crew = stack.enter_context(contextlib.closing(Crew(self.random)))
            flags = f"--capacity={worker.CAPACITY}", "--trim-wait=0.2", "--turn-seconds=0.02"
            self.broker = stack.enter_context(ForkedBroker(*flags))
            stack.pop_all()
        return self

    def __exit__(self, failure, *_):
        if failure and not self.outage:
            with contextlib.suppress(Exception):
                print(self.broker.status().clients, self.broker.log[-3000:], file=sys.stderr)
        self.crew.close()  # before the broker, which the workers would miss
        self.broker.close()

    def execute(self):
        before = self._footprint_at_rest()
        self.crew.start(self.broker.socket)
        census_due, slots = 0, self.crew.slots
        while self._more_to_deal() or self.traps or self.outage or not self._all_work_seen():
            for slot in self.crew.attend():
                self._spring(slot)
            self._set_traps()
            self._end_outage()
            self._rouse()
            self._time_handover()
            if self.hits.total() >= census_due:
                self._check_memory()
                census_due += _FAULTS_PER_CENSUS
            time.sleep(0.015)
        while any(slot.killed for slot in slots):
            self.crew.attend()
            time.sleep(0.01)
        self.crew.finish()
        return self._figures(before, self._await_rest(before))

    def cut_short(self):
        self._cut_short = True

    def _more_to_deal(self):
        return self.deck and not self._cut_short

    def _all_work_seen(self):
        missing = [name for name in board.WORK if not self.crew.board[name].any()]
        assert not missing or time.monotonic() < self._dealt_at + HANG_SECONDS, f"no {missing}"
        return not missing

    def _figures(self, before, after):
        counts = {name: int(self.crew.board[name].sum()) for name in (*board.WORK, *board.EVENTS)}
        checked, times = format_size(counts.pop("bytes")), self.handovers
        handovers = "never timed"
        if times:
            handovers = (
                f"median {statistics.median(times):.3f} s, longest {max(times):.3f} s; "
                f"{sum(each > 1 for each in times)} of {len(times)} took over a second"
            )
        return {
            "seed": self.plan.seed,
            "workers": ", ".join(f"{n} {name}" for name, n in self.crew.counts.items()),
            **{name.replace("_", " "): count for name, count in counts.items()},
            "bytes checked": checked,
            "from a holder's kill to the next turn": handovers,
            "most held": (
                f"{format_size(self.peak)} of {format_size(worker.CAPACITY)}, "
                f"in {self.samples} samples"
            ),
            "broker at the start": before,
            "broker at the end": after,
        }

    def _rouse(self):
        """Have workers with no trap do a round now and then, as bystanders and as rivals."""
        if (now := time.monotonic()) < self._rouse_due:
            return
        self._rouse_due, slots = now + _ROUSE_SECONDS, self.crew.slots
        self.random.choice(slots).ring()
        awaited = [board.STATES[slot.row["trap"]] for slot in self.traps]
        if board.QUEUED in awaited:
            self.random.choice([slot for slot in slots if slot.takes_turns]).ring()
        if not self.crew.board["outputs"].any():
            for slot in slots:
                if slot.role.torch:
                    slot.ring()
        if now >= self._progress_due:
            self._progress_due = now + _PROGRESS_SECONDS
            print(f"{self.hits.total()} faults dealt; traps are set for {awaited}", file=sys.stderr)

    # Faults.

    def _set_traps(self):
        now = time.monotonic()
        for slot, (_, since) in self.traps.items():
            if now - since > 2 * HANG_SECONDS:
                self.crew.fail(slot, f"is never caught {board.STATES[slot.row['trap']]}")
        while self._more_to_deal():
            fault, state = self.deck[0]
            luck = random.Random(len(self.deck)).random()
            torch, takers = (
                luck < _TORCH_SHARE,
                luck < _TAKER_SHARE or state not in worker.Pauser.STATES,
            )
            able = [
                slot
                for slot in self.crew.slots
                if state in slot.role.states
                and not (slot in self.traps or slot.wake or slot.killed)
                and not (slot.role.spared and fault == KILL)
                and (torch or not slot.role.torch)
                and (takers or not slot.takes_turns)
            ]
            if not able:
                return
            slot = max(self.random.sample(able, len(able)), key=lambda each: each.role.torch)
            self.traps[slot], slot.row["trap"] = (fault, now), board.STATES.index(state)
            self.deck.popleft()
            slot.ring()

    def _spring(self, slot):
        """Deal a frozen worker's fault, or let it go on until its trap freezes it again."""
        fault, state = self.traps[slot][0], slot.state
        on_broker = fault in (BROKER_KILL, BROKER_STOP)
        confirm = _CONFIRMATIONS.get(state)
        clients = (
            {c.pid: c for c in self.broker.status().clients} if confirm and not self.outage else {}
        )
        if (
            (confirm and not (slot.pid in clients and confirm(clients[slot.pid])))
            or (self.outage and on_broker)
            or (self.holder_killed and (on_broker or slot.takes_turns))  # it would spoil the timing
        ):
            os.kill(slot.pid, signal.SIGCONT)
            return
        del self.traps[slot]
        slot.row["trap"], self._dealt_at = board.NO_TRAP, time.monotonic()
        self.hits[fault, state] += 1
        if fault == KILL:
            if state in _HOLDING and self._next_turn_is_due(clients):
                self.holder_killed = time.monotonic()
            self.crew.kill(slot)
        elif fault == STOP:
            slot.wake = time.monotonic() + self._duration()
        else:
            if fault == INTERRUPT:
                os.kill(slot.pid, signal.SIGINT)
            else:
                self._begin_outage(fault)
            os.kill(slot.pid, signal.SIGCONT)

    def _duration(self):
        """Return how long a stop or an outage lasts. A few outlast the clients' timeout."""
        if self.random.random() < 0.02:
            return self.random.uniform(1, 2) * worker.TIMEOUT
        return self.random.uniform(0, 0.15)

    def _begin_outage(self, fault):
        self._check_broker()
        if fault == BROKER_KILL:
            self.broker.kill()
        else:
            self.broker.process.send_signal(signal.SIGSTOP)
        self.outage = fault, time.monotonic() + self._duration()

    def _end_outage(self):
        if not self.outage or time.monotonic() < self.outage[1]:
            return
        if self.outage[0] == BROKER_KILL:
            self.broker.start()
        else:
            self.broker.process.send_signal(signal.SIGCONT)
        self.outage = None
        self._check_memory()  # before every survivor has reconnected

    # Promises.

    def _next_turn_is_due(self, clients):
        """Whether another worker waits for the turn, and no stopped one can be given it first."""
        takers = [slot for slot in self.crew.slots if slot.takes_turns and not slot.killed]
        waits = any(slot.pid in clients and clients[slot.pid].turn == "waiting" for slot in takers)
        return waits and not any(slot.wake for slot in takers)

    def _time_handover(self):
        if killed := self.holder_killed:
            began = self.crew.board["turn_began"]
            if (began > killed).any():
                self.handovers.append(began[began > killed].min() - killed)
                self.holder_killed = None
            assert time.monotonic() < killed + HANG_SECONDS, (
                f"no turn began\n{self.broker.status()}"
            )

    def _check_memory(self):
        def counted():
            return worker.CAPACITY if self.outage else self.broker.status().reserved_bytes

        dead = self.outage and self.outage[0] == BROKER_KILL
        broker = None if dead else self.broker.process.pid
        held, admitted = census.held_during(broker, self.crew.pids, counted)
        self.peak, self.samples = max(self.peak, held), self.samples + 1
        assert held <= admitted <= worker.CAPACITY, (
            f"{held} bytes are held, and the broker counts {admitted} of {worker.CAPACITY}"
        )

    def _check_broker(self):
        log = self.broker.log
        assert self.broker.process.poll() is None, f"the broker died\n{log[-5000:]}"
        assert "Traceback" not in log, log[max(log.find("Traceback") - 1000, 0) :][:6000]

    def _footprint_at_rest(self):
        """Remove every name, and measure the broker once it has seen this last client leave."""
        with self.broker.connect() as arena:
            for name in (*worker.NAMES, worker.POLICY):
                with contextlib.suppress(KeyError):
                    arena.unpublish(name)
        readings = []
        while len(readings) < 3 or readings[-1] != readings[-3]:
            readings.append(self._footprint())
            time.sleep(0.1)
        return readings[-1]

    def _footprint(self):
        status = self.broker.status()
        return {
            "clients": len(status.clients),
            "reserved bytes": status.reserved_bytes,
            "claimed bytes": status.claimed_bytes,
            "spilled bytes": status.spilled_bytes,
            "holdings files": len(list(self.broker.directory.glob("*.held/*"))),
            **census.footprint(self.broker.process.pid),
        }

    def _await_rest(self, before):
        deadline, after = time.monotonic() + _SETTLE_SECONDS, self._footprint_at_rest()
        while any(after[name] > figure for name, figure in before.items()):
            assert time.monotonic() < deadline, f"the broker began at {before}, and is at {after}"
            time.sleep(0.2)
            after = self._footprint()
        self._check_broker()
        return after
