"""With no address, connect() finds the broker of the process's own GPU."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path

import pytest

import arena_client as ac
from arena_client.transport.discovery import find_broker
from arena_proto import addresses
from tests.support.node import Node

pytestmark = pytest.mark.standin

CONNECT = """
import arena_client as ac
with ac.connect(timeout=60, {options}) as arena:
    assert arena.from_array([1.0, 2.0]).read().tolist() == [1.0, 2.0]
    print(arena.address, arena.device)
"""
SET_DEVICE = """
from cuda.bindings import driver
driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(1)[1])[1])
"""


def connected(node, before="", options="", **variables):
    done = node.run(before + CONNECT.format(options=options), **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("visible", "rank", "served_by", "local_name"),
    [
        (None, None, 0, "cuda:0"),
        (None, "1", 1, "cuda:1"),
        ("1,0", "0", 1, "cuda:0"),
        ("1,0", "1", 0, "cuda:1"),
        ("1,0", "2", 1, "cuda:0"),  # more ranks than GPUs
        ("1", "1", 1, "cuda:0"),  # the launcher gave each rank its own list
        ("1,0", "-1", 1, "cuda:0"),  # the usual way to say "not distributed"
        ("{1},{0}", "1", 0, "cuda:1"),
        ("", "1", "host", "host"),
    ],
)
def test_the_broker_is_matched_by_uuid(node, visible, rank, served_by, local_name):
    variables = {} if rank is None else {"LOCAL_RANK": rank}
    if visible is not None:
        variables["CUDA_VISIBLE_DEVICES"] = visible.format(node.uuid(0), node.uuid(1))
    assert connected(node, **variables) == [node.sockets[served_by], local_name]


def test_a_gpu_that_the_process_chose_goes_before_its_rank(node):
    found = connected(node, SET_DEVICE, CUDA_VISIBLE_DEVICES="1,0", LOCAL_RANK="0")
    assert found == [node.sockets[0], "cuda:1"]


def test_a_device_argument_goes_before_the_rank(node):
    found = connected(node, options="device='cuda:0'", CUDA_VISIBLE_DEVICES="1,0", LOCAL_RANK="1")
    assert found == [node.sockets[1], "cuda:0"]


def test_a_gpu_whose_broker_died_gets_an_error_and_not_another_broker():
    with Node(0, 1, "host") as node:
        node.processes[1].kill()
        node.processes[1].wait()
        error = node.run(CONNECT.format(options=""), LOCAL_RANK="1").stderr
    assert f"no broker for {node.uuid(1)} is listening" in error
    assert f"there are brokers for {node.uuid(0)}, host" in error


@pytest.fixture
def directory():
    with tempfile.TemporaryDirectory(prefix="arena-test-", dir="/tmp") as name:
        yield Path(name)


def listen(path, backlog=8):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    path.touch()
    listener.bind(str(addresses.link_path(path)))
    listener.listen(backlog)
    return listener


def test_the_error_says_why_the_gpu_brokers_are_of_no_use(node, directory):
    hide_bindings = "import sys; sys.modules['cuda.bindings'] = None\n"
    with listen(directory / "GPU-a.sock"):
        done = node.run(hide_bindings + CONNECT.format(options=""), ARENA_BROKER_DIR=str(directory))
    assert "can use no GPU, because cuda-bindings is not installed" in done.stderr


def test_a_host_broker_alone_does_not_start_cuda(node, directory):
    code = """
import os, sys
from arena_client.transport.discovery import find_broker
print(find_broker(os.environ).name, "cuda.bindings.driver" in sys.modules)
"""
    with listen(directory / "host.sock"):
        done = node.run(code, ARENA_BROKER_DIR=str(directory))
    assert done.stdout.split() == ["host.sock", "False"], done.stderr


def test_a_broker_with_a_full_backlog_is_still_found(directory):
    path = directory / "host.sock"
    with listen(path, backlog=0), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as waiting:
        waiting.connect(str(addresses.link_path(path)))
        assert find_broker({"ARENA_BROKER_DIR": str(directory)}) == path


def test_the_socket_variable_goes_before_the_search(node):
    environ = {"ARENA_BROKER_DIR": str(node.directory), "ARENA_BROKER_SOCKET": node.sockets[1]}
    assert find_broker(environ) == Path(node.sockets[1])
    assert find_broker(environ, "host") == Path(node.sockets["host"])


def test_a_directory_in_tmp_that_anyone_can_write_to_is_refused(directory):
    directory.chmod(0o777)
    with (
        listen(directory / "host.sock"),
        pytest.raises(ac.BrokerUnavailableError, match="any user"),
    ):
        find_broker({"ARENA_BROKER_DIR": str(directory)})


@pytest.mark.parametrize(("searched", "message"), [("", "may not look in"), ("sub", "no broker")])
def test_a_directory_that_the_user_cannot_read(node, directory, searched, message):
    closed = directory / "closed"
    (closed / "sub").mkdir(parents=True)
    code = """
import os
from arena_client.transport.discovery import find_broker
if os.getuid() == 0:  # root reads everything
    os.setuid(65534)
find_broker(os.environ)
"""
    with contextlib.ExitStack() as stack:
        directory.chmod(0o755)
        closed.chmod(0)
        stack.callback(closed.chmod, 0o700)
        error = node.run(code, ARENA_BROKER_DIR=os.fspath(closed / searched)).stderr
    assert "BrokerUnavailableError" in error and message in error
