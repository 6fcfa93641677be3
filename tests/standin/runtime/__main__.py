"""Run a command on the stand-in driver and runtime. ``scripts/with-standin`` calls this."""

import os
import resource
import signal
import sys
from pathlib import Path

from tests.standin import runtime
from tests.standin.compiling import CACHE


def new_ledger() -> str:
    """Make the file through which the command's processes share their GPUs' memory.

    The command takes this process's place, so a later run removes the file.
    """
    for ledger in CACHE.glob("ledger.*"):
        if not Path("/proc", ledger.suffix[1:]).exists():
            ledger.unlink(missing_ok=True)
    (ledger := CACHE / f"ledger.{os.getpid()}").write_text("")
    return str(ledger)


def main(command: list[str]) -> None:
    if not command:
        sys.exit("usage: [STANDIN_DEVICES=N] [STANDIN_MEMORY=BYTES] with-standin COMMAND...")
    try:
        env = runtime.environment()
        env["STANDIN_LEDGER"] = env.get("STANDIN_LEDGER") or new_ledger()
        # The driver holds a descriptor for each allocation.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec keeps that
        os.execvpe(command[0], command, env)
    except (RuntimeError, OSError) as error:
        sys.exit(f"with-standin: cannot run {command[0]}: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
