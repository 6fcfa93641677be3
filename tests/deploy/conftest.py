import json
import tempfile
from pathlib import Path

import pytest

from tests.deploy.kubernetes import ApiServer
from tests.deploy.processes import run


@pytest.fixture(scope="session")
def loopback_only():
    """The manifests and the tools listen on fixed ports, and some on every interface."""
    interfaces = [
        each["ifname"] for each in json.loads(run("ip", "-json", "link", "show", "up")) if each
    ]
    if interfaces != ["lo"]:
        pytest.fail("run these tests with `make test-deploy`, which cuts them off from the network")


@pytest.fixture(scope="session")
def api_server(loopback_only, tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")).running() as server:
        yield server


@pytest.fixture
def short_path():
    """pytest's own temporary paths are too long for a socket."""
    with tempfile.TemporaryDirectory(prefix="arena-test-", dir="/tmp") as name:
        yield Path(name)
