"""Runs the programs and commands of a page of the manual, and compares what they print.

A ``python`` or ``text`` block whose first line is ``# NAME`` is saved as that file. In a
``console`` block, a line that starts with ``$`` is a command, and the other lines are output. In
output, ``...`` stands for any text, and line breaks and runs of spaces are all alike. A command
must succeed, unless the next one is ``echo $?``.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

from tests.support.programs import EXAMPLES, ROOT

_END_OF_BLOCK = "<end of block>"


def page(name, heading=None):
    """Return a page, or its section under a second-level heading."""
    text = (ROOT / name).read_text()
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def save_files(text, folder):
    for block in blocks(text, "(?:python|text)"):
        if named := re.match(r"# ([\w.]+)\n", block):
            (folder / named[1]).write_text(block)


def assert_shows(shown, printed):
    """Check that the output has each part of what a page shows, in order."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    found = re.search(".*?".join(parts), " ".join(printed.split()))
    assert found, f"the page shows\n{shown}\nbut the output is\n{printed}"


@contextlib.contextmanager
def environment():
    """Yield a user's variables, with a directory in which no other broker can be found."""
    with tempfile.TemporaryDirectory(prefix="arena-docs-") as sockets:
        inherited = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
        yield inherited | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "ARENA_BROKER_DIR": sockets,
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }


def _script(block):
    commands = re.findall(r"^\$ (.*)", block, re.M)
    for command, following in zip_longest(commands, commands[1:]):
        yield 'echo "<status $?>"' if command == "echo $?" else command
        if following != "echo $?":
            yield "[ $? = 0 ] || exit 1"
    yield f"echo '{_END_OF_BLOCK}'"


def follow(text, folder):
    """Do what the text says in one shell, in a folder that has the examples. Return the output."""
    save_files(text, folder)
    (folder / "examples").symlink_to(EXAMPLES)
    sessions = blocks(text, "console")
    assert sessions
    script = "\n".join(line for block in sessions for line in _script(block))
    with environment() as env, tempfile.TemporaryFile("a+") as log:
        shell = subprocess.Popen(
            ["bash", "-c", script],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            shell.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # whatever it left in the background
            log.seek(0)
            output = log.read().replace(f"{folder}/", "").replace(f"{ROOT}/", "")
            print(output)  # pytest shows it after a failure or a timeout
    assert shell.returncode == 0
    for block, printed in zip(sessions, output.split(_END_OF_BLOCK)[:-1], strict=True):
        shown = re.sub(r"^\$ echo \$\?\n(\d+)", r"... <status \1>", block, flags=re.M)
        assert_shows(re.sub(r"^\$ .*", "...", shown, flags=re.M), printed)
    return output
