"""status, top, buffers, health and doctor."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from arena_cli.main import main
from arena_cli.top import step_rates
from arena_proto import arena_pb2 as pb
from tests import standin
from tests.support.brokers import Broker
from tests.support.peers import KIB, MIB, PATIENCE, Peer


@pytest.fixture
def run(capsys):
    def run(command, *flags):
        status = main([command, f"--timeout={PATIENCE}", *map(str, flags)])
        return status, *capsys.readouterr()

    return run


def row(text, name):
    return next(line for line in text.splitlines() if line.startswith(name)).split()


def test_status_has_a_row_for_each_client_largest_first(host, run):
    with Peer(host, name="[red]:x:", quota=8 * MIB) as small, Peer(host, "rpc", name="big") as big:
        small.fetch_files().lease(2 * MIB)
        small.report(live_bytes=MIB, peak_live_bytes=MIB, largest_free_bytes=MIB // 4, step=7)
        big.Alloc(sizes=[4 * MIB])
        status, out, _ = run("status", "--socket", host.socket)
        (shown,) = json.loads(run("status", "--json", "--socket", host.socket)[1])["brokers"]
    assert status == 0
    assert "6 MiB of 64 MiB reserved" in out
    assert " ".join(row(out, "[red]:x:")[1:]) == (
        f"lease {os.getpid()} 2 MiB 8 MiB 1 MiB 1 MiB 75% 7 0"
    )
    assert out.index("big") < out.index("[red]")
    assert (shown["capacity"], shown["handles"], shown["buffers"]) == (64 * MIB, "fd", 0)
    assert [(c["mode"], c["stats"]["step"]) for c in shown["clients"]] == [("lease", 7), ("rpc", 0)]


@pytest.mark.parametrize("command", ["status", "top", "buffers", "health"])
def test_with_no_broker_each_says_so(run, folder, command):
    count = ["--count=1"] if command == "top" else []
    for flags in ([], ["--socket", folder / "s"]):
        status, out, err = run(command, *count, *flags)
        assert status == 1
        assert "no broker is listening" in out + err


def test_with_no_address_they_find_the_broker(host, run, folder, monkeypatch):
    for suffix in ("", ".link"):
        (folder / f"host.sock{suffix}").symlink_to(f"{host.socket}{suffix}")
    monkeypatch.setenv("ARENA_BROKER_DIR", str(folder))
    assert f"is serving on {folder}/host.sock" in run("status")[1]
    assert run("health")[:2] == (0, "SERVING\n")
    monkeypatch.setenv("ARENA_BROKER_SOCKET", str(host.socket))
    assert f"is serving on {host.socket}" in run("status")[1]


def test_health_fails_for_a_stopped_broker_and_can_wait_for_one():
    with Broker() as broker:
        broker.process.send_signal(signal.SIGSTOP)
        assert main(["health", f"--socket={broker.socket}", "--timeout=0.2"]) == 1
        broker.kill()
        command = [sys.executable, "-m", "arena_cli", "health", f"--socket={broker.socket}"]
        with subprocess.Popen([*command, "--wait=120"]) as probe:
            broker.start()
        assert probe.returncode == 0


def test_top_in_a_terminal_redraws_until_interrupted(host):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "arena_cli", "top", f"--socket={host.socket}", "--interval=.1"]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "LINES": "24"}

    def await_text(text):
        seen = b""
        while text not in seen:
            seen += os.read(screen, 1 << 16)

    with subprocess.Popen(command, stdout=terminal, env=env) as top:
        os.close(terminal)
        try:
            await_text(b"no clients")
            with Peer(host, name="a-newcomer"):
                await_text(b"a-newcomer")
            top.send_signal(signal.SIGINT)
            await_text(b"\x1b[?1049l")  # the screen is given back
            assert top.wait(PATIENCE) == 0
        finally:
            top.kill()
            os.close(screen)


def test_step_rates_follow_each_client_within_one_run_of_a_broker():
    def status(pid, uptime, steps):
        clients = [{"id": number, "stats": {"step": n}} for number, n in steps.items()]
        return pb.GetStatusResponse(pid=pid, uptime_seconds=uptime, clients=clients)

    before = status(1, 10, {1: 100, 2: 5})
    assert step_rates(before, status(1, 12, {1: 150, 3: 9})) == {1: 25}
    assert step_rates(before, status(2, 12, {1: 150})) == {}


def test_buffers_lists_and_removes_on_a_full_broker(run):
    with Broker("--max-clients=1") as broker, Peer(broker) as job:
        where = f"--socket={broker.socket}"
        assert run("buffers", where)[1] == "no named buffers\n"
        job.publish("weights", MIB, [{"key": "a"}, {"key": "b"}])
        job.publish("old", 64 * KIB)
        job.Attach(name="weights")
        assert row(run("buffers", where)[1], "weights")[3:] == ["1", "MiB", "2", "1"]
        assert row(run("buffers", where)[1], "weights")[1] == "1"  # its version
        status, out, err = run("buffers", where, "--remove", "typo", "old")
        assert (status, out) == (1, "removed old\n")
        assert "no buffer is published as 'typo'" in err
        (listed,) = json.loads(run("buffers", where, "--json")[1])["brokers"]
        assert [buffer["name"] for buffer in listed["buffers"]] == ["weights"]


def doctor(env, *flags):
    command = [sys.executable, "-m", "arena_cli", "doctor", "--json", *flags]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=170)
    assert not done.stderr
    checks = json.loads(done.stdout)["checks"]
    assert all(check["advice"] for check in checks if check["result"] != "ok")
    return done.returncode, {check["subject"]: check["result"] for check in checks}


def test_doctor_tries_each_kind_of_handle_and_the_kernels(cuda_env):
    status, results = doctor(cuda_env)
    assert status == 0
    for subject in ("host fd handles", "cuda:0 fd handles", "cuda:0 ipc handles", "cuda:0 kernels"):
        assert results[subject] == "ok"


@pytest.mark.standin
@pytest.mark.parametrize(
    ("knobs", "status", "expected"),
    [
        ({"disable": "vmm,module"}, 0, {"cuda:0 fd handles": "warn", "cuda:0 kernels": "warn"}),
        ({"disable": "vmm,ipc"}, 1, {"cuda:0 fd handles": "fail", "cuda:0 ipc handles": "fail"}),
        ({"driver_version": 11080}, 1, {"CUDA": "fail"}),
        ({"driver_version": 12040}, 0, {"CUDA": "ok", "cuda:0 kernels": "ok"}),
        ({"devices": 0}, 1, {"CUDA": "fail"}),
    ],
)
def test_doctor_says_what_is_wrong_with_a_gpu(knobs, status, expected):
    found, results = doctor(standin.environment(**knobs), "--device=0")
    assert found == status
    assert expected.items() <= results.items()


def test_doctor_fails_a_socket_directory_that_anybody_can_write(folder, monkeypatch, capsys):
    folder.chmod(0o777)
    monkeypatch.setenv("ARENA_BROKER_DIR", str(folder))
    assert main(["doctor", "--device=host"]) == 1
    assert "fail  socket directory" in capsys.readouterr().out
