"""Runs the outside tools."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
EXAMPLES = ROOT / "examples" / "cluster"
# As in the image: this Python, arena-broker and with-broker come first.
PATH = os.pathsep.join([str(Path(sys.executable).parent), str(DEPLOY), os.environ["PATH"]])


def run(*command, **options):
    """Return what a command prints, and fail the test with all of its output if it fails."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def background(*command, **options):
    """Start a command, and end it and all that it started on the way out."""
    with subprocess.Popen(command, start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
