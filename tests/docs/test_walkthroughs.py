"""The README, the tutorial and the quick recipes do what they say. recipes.py has the slow ones."""

import json

import pytest
from jupyter_client import KernelManager

from tests.docs.pages import assert_shows, blocks, environment, follow, page


def test_the_readme_shows_a_real_finding(tmp_path):
    follow(page("README.md", "Find a bug"), tmp_path)


@pytest.mark.timeout(600)  # it starts PyTorch four times
def test_the_tutorial(tmp_path):
    output = follow(page("docs/tutorial.md"), tmp_path)
    assert "<svg" in (tmp_path / "run.html").read_text()
    assert "on a private broker" not in output.partition("SERVING")[2]


def test_the_recipe_for_ci(tmp_path):
    output = follow(page("docs/recipes.md", "CI"), tmp_path)
    assert output.count("1 passed") == 2
    (finding,) = json.loads((tmp_path / "findings.json").read_text())["findings"]
    assert finding["test"] == "test_rates.py::test_rates"


def test_the_recipe_for_notebooks(tmp_path):
    recipe, messages = page("docs/recipes.md", "Notebooks"), []
    with environment() as env:
        manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
        manager.ip = env["ARENA_BROKER_DIR"] + "/kernel"
        manager.start_kernel(cwd=tmp_path, env=env | {"IPYTHONDIR": str(tmp_path)})
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(120)
            for cell in blocks(recipe, "ipython"):
                messages.clear()
                client.execute_interactive(cell, output_hook=messages.append, timeout=120)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    (shown,) = blocks(recipe, "text")
    assert_shows(shown, "".join(message["content"].get("text", "") for message in messages))
