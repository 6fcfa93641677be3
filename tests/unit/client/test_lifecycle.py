"""The state machine by itself, with no broker."""

import random

import pytest

import arena_client as ac
from arena_client.lifecycle import Event, Lifecycle, Link, Phase


def after(*events):
    life = Lifecycle()
    for event in events:
        assert life.apply(event), event
    return life


def test_an_interrupted_close_is_owed_until_it_finishes():
    life = after(Event.BEGIN_CLOSE, Event.INTERRUPT_CLOSE)
    assert life.phase is Phase.CLOSE_DUE and not life.open
    assert life.apply(Event.BEGIN_CLOSE) and life.apply(Event.FINISH_CLOSE)
    assert not life.apply(Event.INTERRUPT_CLOSE) and not life.apply(Event.BEGIN_CLOSE)
    assert life.phase is Phase.CLOSED


def test_a_closed_arena_still_reconnects_until_it_has_ended():
    life = after(Event.BEGIN_CLOSE, Event.FINISH_CLOSE, Event.DISCONNECT, Event.RECONNECT)
    assert life.connected
    life.apply(Event.END)
    assert not life.connected and life.failure() is None


def test_a_lost_arena_keeps_its_first_reason():
    life = Lifecycle()
    life.lose("first")
    life.lose("second")
    with pytest.raises(ac.BrokerUnavailableError, match="first"):
        life.raise_failure()


@pytest.mark.parametrize("seed", range(5))
def test_no_events_reopen_an_arena_or_bring_back_a_lost_or_inherited_one(seed):
    choose = random.Random(seed)
    for _ in range(200):
        life = Lifecycle()
        for event in choose.choices([*Event, "fork"], k=12):
            phase, link = life.phase, life.link
            life.forked() if event == "fork" else life.apply(event)
            assert phase is Phase.OPEN or not life.open
            assert link is not Link.LOST or life.lost
            assert phase is not Phase.INHERITED or life.inherited
            assert phase is not Phase.ENDED or life.phase in (Phase.ENDED, Phase.INHERITED)
            assert (life.failure() is not None) == (life.lost or life.inherited)
