"""Run a command on the stand-in driver and runtime. ``scripts/with-standin`` calls this."""

import os
import resource
import signal
import sys

from tests.standin import runtime


def main(command: list[str]) -> None:
    if not command:
        sys.exit("usage: [STANDIN_DEVICES=N] [STANDIN_MEMORY=BYTES] with-standin COMMAND...")
    try:
        env = runtime.environment()
        # The driver holds a descriptor for each allocation.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec keeps that
        os.execvpe(command[0], command, env)
    except (RuntimeError, OSError) as error:
        sys.exit(f"with-standin: cannot run {command[0]}: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
