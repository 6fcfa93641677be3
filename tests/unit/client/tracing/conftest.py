from pathlib import Path

import pytest

from arena_cli.main import main


@pytest.fixture
def golden():
    """A trace in version 1 of the recorded format. Never regenerate it."""
    return Path(__file__).with_name("version1.csv")


@pytest.fixture
def real_traces(pytestconfig):
    return pytestconfig.rootpath / "benchmarks" / "traces"


@pytest.fixture
def host(shared_broker):
    return shared_broker("host")


@pytest.fixture
def write(tmp_path):
    def write(content, name="trace.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def command(capsys):
    """Run ``arena-broker``, and return its status, output and errors."""

    def run(*arguments):
        status = main([str(each) for each in arguments])
        return status, *capsys.readouterr()

    return run
