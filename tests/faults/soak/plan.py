"""Which faults a run deals, and in which states. The seed fixes them, though not the timing."""

from dataclasses import dataclass

from tests.faults.soak.board import HOLDING_IDLE, HOLDING_SWAP, QUEUED, STATES

FAULTS = (
    KILL := "client_kills",
    STOP := "client_stops",
    INTERRUPT := "interrupts",
    BROKER_KILL := "broker_kills",
    BROKER_STOP := "broker_stops",
)
# Turns come one at a time, so more faults in their states would keep the other workers waiting.
_OUTSIDE_TURNS = [state for state in STATES if state not in (QUEUED, HOLDING_IDLE, HOLDING_SWAP)]
_CYCLE = [*STATES, *_OUTSIDE_TURNS * 2]


@dataclass(frozen=True)
class Plan:
    seed: int = 1
    client_kills: int = 10_000
    client_stops: int = 1000
    interrupts: int = 1000
    broker_kills: int = 100
    broker_stops: int = 100

    def deck(self, random):
        """Return each fault with its state, in order. Every kind is spread over all states."""
        cards = [
            # The last broker must live through faults too, since it is the one that is measured.
            (random.uniform(0, 0.8 if fault == BROKER_KILL else 1), fault, _CYCLE[n % len(_CYCLE)])
            for fault in FAULTS
            for n in range(getattr(self, fault))
        ]
        return [(fault, state) for _, fault, state in sorted(cards)]


def table(hits):
    """Show how often each fault hit each state."""
    rows = [["", *(fault.replace("_", " ") for fault in FAULTS)]]
    rows += [[state, *(hits[fault, state] for fault in FAULTS)] for state in STATES]
    rows += [["all", *(sum(hits[fault, state] for state in STATES) for fault in FAULTS)]]
    return "\n".join(f"{name:20}" + "".join(f"{n:>14}" for n in row) for name, *row in rows)


def require_every_state(hits):
    """Fail unless the clients and the broker were both killed and stopped in every state."""
    faults = (KILL, STOP, BROKER_KILL, BROKER_STOP)
    missed = [(fault, state) for fault in faults for state in STATES if not hits[fault, state]]
    assert not missed, f"these were never dealt: {missed}"
