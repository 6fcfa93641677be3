"""A site in a library's call has the caller's line and the library's."""

import contextlib
import ctypes
import importlib.util
import pickle
import sys

import pytest

import arena_client as ac
from arena_core.findings import library_line
from tests.faults.debug.support import tag

LIBRARY = """
import numpy as np

def fit():
    return _weights(), _biases()

def _weights():
    return np.ones(100)  # weights

def _biases():
    return np.ones(10)  # biases
"""


def load(folder):
    spec = importlib.util.spec_from_file_location("trainer", folder / "trainer.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def packages(tmp_path):
    """A folder such as `pip install --target` makes."""
    (tmp_path / "packages" / "trainer-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "packages" / "trainer.py").write_text(LIBRARY)
    (tmp_path / "link").symlink_to("packages")
    return tmp_path / "packages"


@pytest.mark.parametrize(
    ("searched", "loaded"), [("packages", "packages"), ("link", "link"), ("link", "packages")]
)
def test_each_line_of_a_library_is_a_site(open_host, packages, monkeypatch, searched, loaded):
    monkeypatch.setattr(sys, "path", [*sys.path, str(packages.with_name(searched))])
    arena = open_host()
    with arena.use("numpy"):
        arrays = load(packages.with_name(loaded)).fit()  # caller
    places = [arena.explain(array).allocated for array in arrays]
    assert [tag(place) for place in places] == ["caller", "caller"]
    assert [tag([library_line(place)]) for place in places] == ["weights", "biases"]

    for array in arrays:
        ctypes.memset(array.ctypes.data + array.nbytes, 1, 1)
    with contextlib.suppress(ac.CorruptionError):
        arena.check()
    weights, biases = sorted(arena.findings(), key=lambda each: -each.nbytes)
    assert "trainer.py:8 in _weights\n      return np.ones(100)" in str(weights)
    assert biases.as_dict()["inside"]["allocated"]["function"] == "_biases"
    assert str(pickle.loads(pickle.dumps(weights))) == str(weights)


@pytest.mark.parametrize("how", ["editable", "the program's folder", "the working directory"])
def test_a_project_on_the_search_path_is_the_users_own(open_host, packages, monkeypatch, how):
    first = how == "the program's folder"
    monkeypatch.setattr(sys, "path", [str(packages), *sys.path][:: 1 if first else -1])
    if how == "editable":
        (packages / "trainer-1.0.dist-info").rmdir()
    elif not first:
        monkeypatch.chdir(packages)
    arena = open_host()
    with arena.use("numpy"):
        weights, _ = load(packages).fit()
    place = arena.explain(weights).allocated
    assert (tag(place), library_line(place)) == ("weights", None)
