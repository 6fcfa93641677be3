"""Flags, the budget that a broker chooses, and how it starts."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from arena_broker import config
from arena_broker.budget.quotas import choose_capacity
from arena_broker.errors import StartupError
from arena_core.devices.host.pages import system_memory
from arena_proto import arena_pb2 as pb
from tests import standin
from tests.support.brokers import Broker, eventually
from tests.support.peers import MIB, Peer, refused

GIB = 1 << 30

# A value for each flag that is not its default, and what it means.
SETTINGS = {
    "device": ("cuda:1", "1"),
    "socket": ("/run/x.sock", Path("/run/x.sock")),
    "dir": ("/run/x", Path("/run/x")),
    "group": ("video", "video"),
    "capacity": ("2 gb", 2 * 10**9),
    "headroom": ("0", 0),
    "default_quota": ("1Gi", GIB),
    "max_quota": ("2GiB", 2 * GIB),
    "max_clients": ("7", 7),
    "handles": ("ipc", "ipc"),
    "trim_wait": ("0.5", 0.5),
    "turn_seconds": ("3", 3),
    "spill_capacity": ("1GiB", GIB),
    "spill_dir": ("/tmp", Path("/tmp")),
    "ttl": ("0", 0),
    "drain": ("9", 9),
    "metrics": ("[::1]:9464", ("::1", 9464)),
    "log_format": ("json", "json"),
    "poison": ("wide", "wide"),
}
SWITCHES = {"debug": ("--debug", "1", True), "zero": ("--no-zero", "0", False)}


def test_every_flag_has_a_variable():
    default = config.parse([], {})
    assert {*SETTINGS, *SWITCHES, "private", "ready_fd"} == set(vars(default))
    flags = {key: (f"--{key.replace('_', '-')}={v[0]}", *v) for key, v in SETTINGS.items()}
    for key, (flag, text, meaning) in (flags | SWITCHES).items():
        variable = f"ARENA_BROKER_{key.upper()}"
        assert getattr(default, key) != meaning
        assert getattr(config.parse([flag], {}), key) == meaning
        assert getattr(config.parse([], {variable: text}), key) == meaning
        assert getattr(config.parse([flag], {variable: "the flag wins"}), key) == meaning
        assert config.parse([], {variable: ""}) == default


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("capacity", "lots"),
        ("capacity", "0"),
        ("device", "-1"),
        ("max-clients", "0"),
        ("ttl", "nan"),
        ("drain", "soon"),
        ("metrics", "9464"),
        ("metrics", "localhost:65536"),
        ("log-format", "xml"),
        ("socket", "/" + "x" * 110),
    ],
)
def test_a_bad_value_names_where_it_came_from(capsys, key, text):
    variable = f"ARENA_BROKER_{key.upper().replace('-', '_')}"
    for source, given in (
        (f"--{key}", ([f"--{key}={text}"], {})),
        (variable, ([], {variable: text})),
    ):
        with pytest.raises(SystemExit, match="2"):
            config.parse(*given)
        assert f"error: {source}: " in capsys.readouterr().err


def capacity(*flags, kind, free, total, inherited=0):
    device = SimpleNamespace(
        memory=lambda: (free * GIB, total * GIB),
        granularity=2 * MIB,
        needs_context=kind != "host",
        uses_host_memory=kind != "gpu",
    )
    return choose_capacity(config.parse(flags, {}), device, inherited * GIB) / GIB


def test_the_default_capacity_leaves_headroom():
    assert capacity(kind="gpu", free=80, total=80) == 72
    assert capacity(kind="gpu", free=7, total=8) == 5
    assert capacity(kind="host", free=5, total=64) == 4
    assert capacity(kind="unified", free=100, total=128) == 80
    assert capacity(kind="unified", free=5, total=8) == 3  # contexts need theirs there too
    assert capacity("--headroom=1GiB", kind="gpu", free=80, total=80) == 79
    assert capacity(kind="gpu", free=50, total=80, inherited=30) == 72  # as before the restart


def test_a_private_broker_offers_all_of_a_gpus_free_memory():
    assert capacity("--private", kind="gpu", free=79, total=80) == 79
    assert capacity("--private", kind="unified", free=5, total=8) == 5
    assert capacity("--private", "--headroom=1GiB", kind="gpu", free=79, total=80) == 78
    assert capacity("--private", kind="host", free=5, total=64) == 4


@pytest.mark.parametrize(
    ("flags", "kind", "words"),
    [
        (["--capacity=9GiB"], "gpu", "more than the 8 GiB of the GPU"),
        (["--capacity=9GiB"], "unified", "cgroup"),
        (["--capacity=7GiB", "--headroom=2GiB"], "host", "plus 2 GiB of headroom"),
        (["--headroom=6GiB"], "gpu", "leaves nothing"),
        (["--default-quota=1MiB"], "gpu", "--default-quota must be at least one segment"),
    ],
)
def test_an_impossible_budget_is_refused(flags, kind, words):
    with pytest.raises(StartupError, match=words):
        capacity(*flags, kind=kind, free=6, total=8)


def test_a_capacity_with_no_room_for_contexts_is_warned_of(caplog):
    assert capacity("--capacity=72GiB", kind="gpu", free=80, total=80) == 72
    assert not caplog.text
    assert capacity("--capacity=80GiB", kind="gpu", free=80, total=80) == 80
    assert "CUDA context" in caplog.text


@pytest.mark.parametrize(
    ("entry", "mount", "limit", "usage"),
    [
        ("0::/pod/job", "", "memory.max", "memory.current"),
        ("4:memory:/pod/job", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_a_parent_cgroup_limits_the_host(tmp_path, entry, mount, limit, usage):
    pod = Path("sys/fs/cgroup", mount, "pod")
    files = {
        "proc/meminfo": f"MemTotal: {64 * MIB} kB\nMemAvailable: {60 * MIB} kB\n",
        "proc/self/cgroup": entry,
        pod / limit: 8 * GIB,
        pod / usage: 3 * GIB,
        pod / "memory.stat": f"inactive_file {GIB}\n",
        pod / "job" / limit: "max",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert system_memory(tmp_path) == (6 * GIB, 8 * GIB)


def test_default_and_maximum_quotas():
    with Broker("--default-quota=2MiB", "--max-quota=4MiB") as broker, Peer(broker) as job:
        assert job.terms.quota == 2 * MIB
        assert Peer(broker, quota=4 * MIB).terms.quota == 4 * MIB
        with refused("INVALID_ARGUMENT", "maximum of 4 MiB"):
            Peer(broker, quota=5 * MIB)
        with refused("RESOURCE_EXHAUSTED", "4 MiB"):
            job.BeginPublish(name="w", size=5 * MIB)


def fail_to_start(*flags, env=None):
    command = [sys.executable, "-m", "arena_broker", "--device=host", *flags]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_a_second_broker_leaves_the_first_serving(host, folder):
    assert "already serving" in fail_to_start(f"--socket={host.socket}")
    taken = f"--metrics={host.status().metrics_address}"
    assert "cannot offer metrics" in fail_to_start(f"--socket={folder}/s", taken)
    assert not (folder / "s").exists()
    Peer(host).close()


@pytest.mark.standin
def test_auto_takes_the_kind_of_handle_that_works(folder):
    with Broker("--device=0", env=standin.environment(disable="vmm")) as broker:
        assert broker.status().handles == pb.HANDLE_KIND_IPC
    env = standin.environment(disable="vmm,ipc")
    assert "cannot share memory" in fail_to_start("--device=0", f"--socket={folder}/s", env=env)


# Reports, on SIGUSR1, whether the broker has made a CUDA context.
_SPY = """
import signal, sys
def report(*_):
    from tests import standin
    print("contexts:", standin.Controls().calls("cuDevicePrimaryCtxRetain"), flush=True)
signal.signal(signal.SIGUSR1, report)
"""


@pytest.mark.standin
@pytest.mark.parametrize(("flag", "contexts"), [("--no-zero", 0), ("--zero", 1)])
def test_a_broker_that_only_leases_needs_no_context_unless_it_zeroes(tmp_path, flag, contexts):
    (tmp_path / "sitecustomize.py").write_text(_SPY)
    env = standin.environment()
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])])
    with Broker("--device=0", flag, "--metrics=127.0.0.1:0", env=env) as broker:
        with Peer(broker) as job:
            job.ReturnSegments(segment_ids=[job.lease(MIB).id])
            job.publish("w")
            job.Attach(name="w")
        eventually(lambda: broker.status().uptime_seconds > 1.5)  # the device has been checked
        broker.process.send_signal(signal.SIGUSR1)
        eventually(lambda: "contexts:" in broker.log and broker.log.endswith("\n"))
        assert f"contexts: {contexts}\n" in broker.log
