import json

import pytest

from tests.support.brokers import Broker

MIB = 1 << 20
# Block 0 is never freed, and each step's survivor is freed by the next.
TRACE = f"op,id,bytes\nalloc,0,{MIB}\nstep,,\n" + "".join(
    f"alloc,{n}1,{3 * MIB}\nalloc,{n}2,100\nfree,{n}1,\n"
    + (f"free,{n - 1}2,\n" if n > 1 else "")
    + "step,,\n"
    for n in range(1, 5)
)


@pytest.fixture
def replay(command):
    def run(*arguments):
        status, out, errors = command("replay", "--json", *arguments)
        assert status == 0, errors
        return json.loads(out)

    return run


def test_the_figures_on_every_back_end(replay, write, broker, mode, driver_controls):
    result = replay(write(TRACE), "--socket", broker.socket, "--mode", mode)
    assert (result["mode"], result["operations"], result["steps"]) == (mode, 16, 4)
    assert result["peak_live_bytes"] == 4 * MIB + 512
    assert result["peak_reserved_bytes"] >= result["peak_live_bytes"]
    assert result["segments"] >= 1
    assert result["cold_ns_per_operation"] > 0
    if mode == "lease":
        assert result["rpcs_by_step"][0] > 0 == result["rpcs_by_step"][-1]
        assert result["warm_ns_per_operation"] > 0
    else:
        assert result["rpcs_by_step"][-1] == 2 + 2  # its two frees go with those calls
        assert result["warm_ns_per_operation"] is None


def test_a_private_broker_is_the_default(replay, real_traces, monkeypatch):
    monkeypatch.setenv("ARENA_BROKER_SOCKET", "/nonexistent/broker.sock")
    result = replay(real_traces / "generate_kv.csv.gz", "--device=host", "--warm=1")
    assert (result["peak_live_bytes"], result["steps"]) == (143633920, 129)


def test_only_the_flag_turns_poison_on(replay, write):
    with Broker("--debug") as broker:
        assert not replay(write(TRACE), "--socket", broker.socket)["poison"]
        assert replay(write(TRACE), "--socket", broker.socket, "--poison")["poison"]


def test_a_recorded_trace_and_the_text_form(command, golden, write, host):
    unfinished = write(golden.read_text().removesuffix("end,,,,,\n"))
    status, out, _ = command("replay", unfinished, "--socket", host.socket)
    assert status == 0
    assert "peak live           3.001 MiB" in out
    assert "was not finished" in out


@pytest.mark.parametrize("rows", ["step,,\n", "alloc,1,0\n"])
def test_a_trace_with_nothing_to_divide_by(command, replay, write, host, rows):
    arguments = (write("op,id,bytes\n" + rows), "--socket", host.socket)
    result = replay(*arguments)
    assert (result["reserved_over_live"], result["rpcs_per_step"]) == (None, None)
    assert command("replay", *arguments)[0] == 0


def test_a_trace_that_does_not_fit_names_the_step(command, write, host):
    status, out, errors = command("replay", write(TRACE), "--socket", host.socket, "--quota=2MiB")
    assert (status, out) == (1, "")
    assert "does not fit, in step 1: cannot allocate 3 MiB" in errors


def test_a_broken_trace_is_refused_before_any_broker_is_needed(command, write):
    path = write("op,id,bytes\nalloc,1,8\nfree,2,\n")
    status, out, errors = command("replay", path, "--socket=/nonexistent/broker.sock")
    assert (status, out) == (1, "")
    assert f"{path}, line 3: id 2 is freed, but was never allocated" in errors
