"""A broker removes only what is its own, and what a program drops is freed."""

import contextlib
import gc
import shutil
import signal
import sys

import numpy as np
import pytest

import arena_client as ac
from arena_broker.daemon.sockets import Sockets
from arena_broker.errors import StartupError
from arena_client.tracing.recorder import Recorder
from arena_core.children import with_search_paths
from tests.support import programs
from tests.support.brokers import Broker, eventually


def wipe(broker):
    for path in broker.directory.glob("broker.sock*"):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def test_a_broker_whose_sockets_are_deleted_serves_on_until_a_successor_takes_over(cleanup):
    broker = cleanup.enter_context(Broker("--drain=150"))
    arena = cleanup.enter_context(broker.connect())
    kept, old = arena.from_array(np.arange(3)), broker.process
    cleanup.callback(old.kill)
    wipe(broker)
    eventually(lambda: "has been deleted or replaced" in broker.log)
    grown = arena.alloc("8MiB")
    broker.start()
    assert old.wait(60) == 1
    eventually(lambda: broker.status().reserved_bytes > grown.nbytes)  # the successor counts it
    assert kept.read().tolist() == [0, 1, 2]
    broker.connect().close()

    # With no client left, it has no reason to stay.
    arena.close()
    wipe(broker)
    assert broker.process.wait(60) == 1


def test_a_broker_that_is_stopped_before_it_notices_spares_its_successors_sockets():
    with Broker() as broker, contextlib.ExitStack() as stack:
        stack.callback((old := broker.process).kill)
        old.send_signal(signal.SIGSTOP)
        wipe(broker)
        broker.start()
        old.terminate()
        old.send_signal(signal.SIGCONT)
        old.wait(60)
        broker.connect().close()


def test_a_deleted_lock_lets_no_second_broker_in(host):
    host.socket.with_name("broker.sock.lock").unlink()
    with pytest.raises(StartupError, match="already serving"):
        Sockets(host.socket, None)
    host.connect().close()


def test_an_arena_in_a_cycle_with_its_storages_is_collected(host, mode):
    arena = host.connect(mode=mode, name="cycle")
    arena.publish("cycle", {"w": np.ones(2)})
    arena.weights, arena.attached = arena.alloc("8MiB"), arena.attach("cycle")
    arena.attached.owner, arena.attached.first = arena, arena.attached["w"]
    arena.unpublish("cycle")
    del arena
    gc.collect()
    eventually(lambda: "cycle" not in [client.name for client in host.status().clients])


def test_hooks_and_recordings_that_have_ended_leave_nothing(host, tmp_path):
    with host.connect() as arena:
        callbacks = arena._runtime.resources.on_close
        before, calls = len(callbacks), []
        for _ in range(100):
            arena.register_host_access_sync(lambda: calls.append("unregistered"))()
        Recorder(arena._runtime, tmp_path / "trace.csv").close()
        assert len(callbacks) == before
        unregister = arena.register_host_access_sync(lambda: calls.append("registered"))
    unregister()
    with host.connect() as arena:
        arena.zeros(1).read()
    assert calls == []


def test_a_child_python_finds_what_its_parent_finds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("relative", "added", "program"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"in_{folder}.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "program"), str(tmp_path / "added")])
    given = {"PYTHONPATH": "relative", "LD_LIBRARY_PATH": "lib:$ORIGIN"}
    environment = with_search_paths(given)
    assert environment["LD_LIBRARY_PATH"] == f"{tmp_path}/lib:$ORIGIN"
    code = "import in_relative, in_added, in_program"
    done = programs.python("-S", "-c", code, env=environment, cwd="/")
    assert "No module named 'in_program'" in done.stderr


def test_spawn_passes_a_relative_pythonpath_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("open(__file__ + '.found', 'w').close()")
    monkeypatch.setenv("PYTHONPATH", "site")
    ac.spawn("host", "64MiB").close()
    assert (tmp_path / "site/sitecustomize.py.found").exists()


def test_spawn_gives_the_cause_when_no_file_can_be_written(job):
    job.run("""
        import resource, tempfile
        tempfile.gettempdir()
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    """)
    with pytest.raises(ac.ArenaError, match=r"File too large; check its `ulimit -f`"):
        job.run("ac.spawn('host', '64MiB').zeros(1)")
    with pytest.raises(ac.BrokerUnavailableError, match=r"did not start: .*capacity"):
        job.run("ac.spawn('host', '60TiB')")
