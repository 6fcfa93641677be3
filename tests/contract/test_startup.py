"""Importing the client, and starting brokers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import arena_client as ac
from tests.support.brokers import Broker, eventually
from tests.support.rig import on_host


def python(*arguments, env=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def refusal(*flags, env=None):
    """Return the one sentence with which a broker declines to start."""
    done = python("-m", "arena_broker", *flags, env=env)
    assert done.returncode != 0
    (sentence,) = done.stderr.splitlines()
    return sentence


@pytest.fixture
def no_gpu(cuda_env):
    return cuda_env | {"CUDA_VISIBLE_DEVICES": ""}


def test_importing_the_client_imports_no_framework_and_starts_no_thread():
    done = python(
        "-c",
        "import os, sys, arena_client, arena_client.aio\n"
        "heavy = {'numpy', 'ml_dtypes', 'torch', 'cupy', 'cuda.bindings'}\n"
        "print(sorted(heavy & set(sys.modules)))\n"
        "print(len(os.listdir('/proc/self/task')))",
    )
    assert done.stdout.splitlines() == ["[]", "1"], done.stderr


@pytest.mark.parametrize(("device", "chosen"), [("host", "host"), ("auto", "cuda:0")])
def test_spawn_gives_a_private_broker_that_goes_with_its_arena(
    device, chosen, cuda_env, monkeypatch
):
    monkeypatch.setenv("LD_LIBRARY_PATH", cuda_env.get("LD_LIBRARY_PATH", ""))
    with ac.spawn(device, capacity="8MiB", poison=True, timeout=60) as arena:
        assert (arena.device, arena.quota, arena.poison) == (chosen, 8 << 20, True)
        assert np.isnan(arena.empty(4).read()).all()
        with ac.connect(arena.address, mode="rpc", timeout=60) as guest:
            assert guest.from_array(np.arange(3)).read().tolist() == [0, 1, 2]
    eventually(lambda: not Path(arena.address).parent.exists())


def test_a_spawned_broker_goes_with_a_caller_that_never_closed():
    done = python(
        "-c",
        "import arena_client, os\n"
        "arena = arena_client.spawn('host', '8MiB', timeout=60)\n"
        "print(arena.address, flush=True)\n"
        "os._exit(0)",
    )
    assert done.stdout.startswith("/"), done.stderr
    eventually(lambda: not Path(done.stdout.strip()).parent.exists())


async def test_spawn_for_asyncio():
    async with await ac.aio.spawn("host", "8MiB", mode="rpc", timeout=60) as arena:
        assert (await (await arena.zeros(2)).read()).tolist() == [0, 0]


def test_spawn_passes_on_why_its_broker_did_not_start(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ac.BrokerUnavailableError, match="cannot use GPU 0"):
        ac.spawn(0)


@on_host
def test_a_gpu_that_is_not_there_is_refused_in_one_sentence(broker, no_gpu, cuda_env):
    socket = broker.directory / "unused.sock"
    for device, env, cause in (
        (0, no_gpu, "sees no GPU"),
        (0, os.environ | {"CUDA_VISIBLE_DEVICES": ""}, "NVIDIA driver"),
        (99, cuda_env, "not among"),
    ):
        sentence = refusal(f"--device={device}", f"--socket={socket}", env=env)
        assert f"cannot use GPU {device}" in sentence and cause in sentence
    assert not socket.exists()


def test_auto_says_which_device_it_chose(cuda_env, no_gpu):
    with Broker("--device=auto", env=no_gpu) as broker:
        assert "using the host, because the NVIDIA driver sees no GPU" in broker.log
        assert broker.status().device.name == "host"
    with Broker("--device=auto", env=cuda_env) as broker:
        assert "serving cuda:0" in broker.log
        assert broker.status().device.name == "cuda:0"


@on_host
def test_a_second_broker_is_refused_and_the_first_carries_on(broker):
    with broker.connect(mode="rpc") as arena:
        x = arena.from_array(np.arange(3))
        assert "already serving" in refusal("--device=host", f"--socket={broker.socket}")
        assert x.read().tolist() == [0, 1, 2]
    broker.connect().close()
    assert broker.status().pid == broker.process.pid


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--socket=/tmp/" + "x" * 108, "too long"), ("--capacity=lots", "'lots' is not a size")],
    ids=["socket", "capacity"],
)
def test_a_bad_flag_is_named(flag, cause):
    done = python("-m", "arena_broker", "--device=host", flag)
    last = done.stderr.splitlines()[-1]
    assert done.returncode != 0 and flag.split("=")[0] in last and cause in last
