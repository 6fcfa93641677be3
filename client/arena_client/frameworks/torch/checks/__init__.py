"""Debug mode's checks of PyTorch's operators, for reads of unwritten memory and of dead blocks.

``dispatch`` shows each operator to ``observer``, which tests its arguments against dead blocks.
``unwritten`` follows the results of ``torch.empty``, with ``patterns`` and ``scans``, and
``verdicts`` decides which reads are bugs. Every module but this one imports PyTorch.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from arena_client.runtime.lease import LeaseRuntime
from arena_core.errors import ArenaError

if TYPE_CHECKING:
    from arena_client.frameworks.torch.checks.observer import OperatorChecks

_log = logging.getLogger("arena")


def install() -> OperatorChecks:
    """Return the process's checks, which are off until they are started.

    Raises:
        ArenaError: This PyTorch cannot be checked. The message says why.
    """
    try:
        from arena_client.frameworks.torch.checks import observer

        return observer.install()
    except AttributeError as missing:
        raise ArenaError(f"this release of PyTorch lacks what they need ({missing})") from missing


@contextlib.contextmanager
def use(runtime: LeaseRuntime, hook: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Enter an allocator's hook, and check the operators of this thread and new ones inside it."""
    with hook, contextlib.ExitStack() as stack:
        try:
            checks = install()
        except ArenaError as reason:
            _log.warning("PyTorch's operators get no checks: %s", reason)
        else:
            checks.watch(runtime)
            stack.callback(checks.stop, runtime.log, checks.start(runtime.log))
        yield
