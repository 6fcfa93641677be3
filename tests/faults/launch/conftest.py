import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import programs

BUGS = """
    import ctypes, numpy as np
    def overrun(array):
        ctypes.memset(array.ctypes.data, 1, array.nbytes + 8)
        return array
"""


class Project:
    """A user's folder, with this Python first on PATH and the module ``bugs`` in it."""

    def __init__(self, folder, broker):
        self.folder = folder
        self.broker = broker
        self.joined = f"--socket={broker.socket}"  # saves starting a private broker
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self.write("bugs.py", BUGS)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))

    def run(self, *arguments, **variables):
        return programs.run(*arguments, cwd=self.folder, env=self.env | variables)

    def document(self, name="found.json"):
        return json.loads((self.folder / name).read_text())

    def findings(self, name="found.json"):
        return self.document(name)["findings"]


@pytest.fixture
def project(tmp_path, shared_broker):
    return Project(tmp_path, shared_broker("host"))
