"""What an operator sees of turns and pauses, and `arena-broker pause` and `resume`."""

import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from arena_cli.main import main
from tests.faults.sharing.conftest import MIB, on_host, reserved, restart
from tests.support.brokers import eventually

pytestmark = on_host

DATA = np.arange(MIB, dtype="int32")


def metrics(broker):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{broker.status().metrics_address}/metrics", timeout=30) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {
        (sample.name.removeprefix("arena_broker_"), sample.labels.get("state")): sample.value
        for family in families
        for sample in family.samples
    }


def test_status_top_and_the_metrics_show_the_holder_the_queue_and_the_copies(
    start_broker, connect, capsys
):
    broker = start_broker("--capacity=64MiB", "--metrics=127.0.0.1:0")
    holder, waiter, sleeper = (connect(broker, name=n) for n in ("one", "two", "three"))
    kept = sleeper.from_array(DATA)
    sleeper.pause()

    def wait():
        with waiter.turn("48MiB", timeout=60):
            pass

    with ThreadPoolExecutor() as pool, holder.turn("48MiB"):
        pool.submit(wait)
        eventually(lambda: metrics(broker)["turn_clients", "waiting"])
        for command in (["status"], ["top", "--count=1"]):
            assert main([*command, f"--socket={broker.socket}"]) == 0
            text = capsys.readouterr().out
            rows = {line.split()[0]: line.split() for line in text.splitlines() if line.strip()}
            assert [rows[n][2] for n in ("one", "two", "three")] == ["holding", "waiting", "paused"]
            assert rows["two"][3].isdigit() and rows["three"][6:8] == ["4", "MiB"]
            assert "turns 1, 1 waiting, 48 MiB set aside, 4 MiB spilled" in text
        seen = metrics(broker)
    assert seen["client_turn_seconds", "holding"] > seen["client_turn_seconds", "waiting"] > 0
    assert seen["spilled_bytes", None] == seen["client_spilled_bytes", None] == kept.nbytes
    after = metrics(broker)
    assert after["turns_total", None] == 2 and after["waited_seconds_total", None] > 0


@pytest.mark.parametrize("safe_point", ["step", "turn"])
def test_a_job_pauses_at_its_safe_point_until_it_is_resumed(start_broker, connect, safe_point):
    broker, done, steps = start_broker(), threading.Event(), []
    arena = connect(broker, name="trainer")
    kept = arena.from_array(DATA)

    def train():
        while not done.wait(0.01):
            with getattr(arena, safe_point)():
                steps.append(np.array_equal(kept.read(), DATA))

    def ask(verb):
        return main([verb, "trainer", "--wait=60", f"--socket={broker.socket}"])

    thread = threading.Thread(target=train, daemon=True)
    thread.start()
    assert ask("pause") == 0 and reserved(broker) == 0
    count = len(steps)
    if safe_point == "step":
        restart(broker)
        eventually(lambda: any(client.paused for client in broker.status().clients))
    assert len(steps) == count
    assert ask("resume") == 0
    eventually(lambda: len(steps) > count)
    done.set()
    thread.join()
    assert all(steps)


def test_a_request_that_cannot_be_met_says_why(small, connect, capsys):
    connect(small, name="busy"), connect(small, name="remote", mode="rpc")
    for arguments, words in [
        (["nobody"], "no job is named 'nobody'; the broker has 'busy', 'remote'"),
        (["remote"], "rpc mode"),
        (["busy", "--wait=0.01"], "busy has reached no safe point"),
    ]:
        assert main(["pause", *arguments, f"--socket={small.socket}"]) == 1
        assert words in capsys.readouterr().err
