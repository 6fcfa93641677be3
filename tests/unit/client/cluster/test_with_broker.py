"""deploy/with-broker, the first process of a container that holds both a job and its broker."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[4] / "deploy" / "with-broker"
HOST = ["--device=host", "--capacity=64MiB"]


@pytest.fixture
def env():
    with tempfile.TemporaryDirectory(prefix="arena-test-", dir="/tmp") as directory:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        yield os.environ | {"PATH": path, "ARENA_BROKER_SOCKET": f"{directory}/broker.sock"}


def finish(env, *arguments):
    done = subprocess.run([SCRIPT, *arguments], env=env, capture_output=True, text=True)
    assert not os.path.exists(env["ARENA_BROKER_SOCKET"]), "the broker was left running"
    return done


def test_the_command_finds_the_broker_serving_and_decides_the_status(env):
    assert finish(env, *HOST, "--", "sh", "-c", "arena-broker health && exit 7").returncode == 7


def test_sigterm_goes_to_the_command_while_the_broker_still_serves(env):
    job = "trap 'arena-broker health && exit 5' TERM; echo started; while :; do sleep 0.1; done"
    command = [SCRIPT, *HOST, "--", "sh", "-c", job]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as wrapper:
        assert wrapper.stdout.readline() == b"started\n"
        wrapper.send_signal(signal.SIGTERM)
        assert wrapper.wait(120) == 5


def test_a_command_that_is_killed_gives_the_shells_status(env):
    assert finish(env, *HOST, "--", "sh", "-c", "kill -9 $$").returncode == 137


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--capacity=lots", "--", "echo", "ran"], "the broker did not start"),
        ([*HOST, "--", "no-such-program"], "cannot run no-such-program"),
        (["echo", "ran"], "usage:"),
        ([*HOST, "--"], "usage:"),
    ],
)
def test_it_says_what_is_wrong(env, arguments, message):
    done = finish(env, *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_it_needs_a_socket(env):
    done = finish(env | {"ARENA_BROKER_SOCKET": ""}, *HOST, "--", "true")
    assert done.returncode == 1 and "set ARENA_BROKER_SOCKET" in done.stderr
