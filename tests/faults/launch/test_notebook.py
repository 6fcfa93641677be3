"""``%load_ext arena_client``, in a real IPython kernel."""

import contextlib
import sys

import pytest
from jupyter_client import KernelManager


@contextlib.contextmanager
def kernel(project, *launcher):
    """Yield a function that runs a cell, and returns what appears under it as an error."""
    manager = KernelManager(transport="ipc", connection_file=str(project.folder / "kernel.json"))
    manager.ip = str(project.broker.directory / project.folder.name[-8:])  # a short socket path
    start = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.kernel_spec.argv = [*launcher, *start]
    own = {"IPYTHONDIR": str(project.folder), "ARENA_BROKER_SOCKET": str(project.broker.socket)}
    manager.start_kernel(cwd=project.folder, env=project.env | own)
    client = manager.client()
    client.start_channels()

    def cell(code):
        messages = []
        client.execute_interactive(code, output_hook=messages.append, timeout=120)
        contents = [message["content"] for message in messages]
        errors = [each["evalue"] for each in contents if "evalue" in each]
        return "".join(errors + [each["text"] for each in contents if each.get("name") == "stderr"])

    try:
        client.wait_for_ready(120)
        yield cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


RUN = [sys.executable, "-m", "arena_cli", "run"]


@pytest.mark.parametrize("launcher", [[], [*RUN, "--debug"]], ids=["alone", "under run"])
def test_a_finding_is_shown_under_each_cell_that_causes_it(project, launcher):
    with kernel(project, *launcher) as cell:
        assert cell("from bugs import *") == ""
        assert cell("%load_ext arena_client") == ""
        assert cell("%reload_ext arena_client\nassert np.ones(100).sum() == 100") == ""
        shown = cell("x = 1\nkept = overrun(np.zeros(3))")
        assert shown.count("overrun: an array of 24 bytes") == 1
        assert "allocated at Cell In[4]:2 in <module>\n      kept = overrun(np.zeros(3))" in shown
        assert cell("del kept") == ""
        for _ in range(2):
            assert cell("for _ in range(5): overrun(np.zeros(1))").count("overrun: an array") == 1
        assert cell("np.ones(100).sum()") == ""


def test_under_a_run_without_debug_it_says_what_is_missing(project):
    with kernel(project, *RUN) as cell:
        assert "needs --debug" in cell("%load_ext arena_client")
