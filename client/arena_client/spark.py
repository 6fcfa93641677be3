"""Arenas for PySpark tasks. Importing this does not import PySpark.

::

    def predict(rows):
        with task_arena() as arena:
            weights = attach_or_publish(arena, "model-v1", load_weights)
            ...

    rdd.mapPartitions(predict)
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from arena_client.arena import Arena
from arena_client.connecting import connect
from arena_client.memory.storage import Storage
from arena_core.errors import ArenaError

__all__ = ["attach_or_publish", "task_arena"]

_POLL_SECONDS = 0.1


def task_arena(context: Any = None, **options: Any) -> Arena:
    """Open an arena for a Spark task, on the GPU that Spark assigned to it. Use it in ``with``.

    Leaving the block reclaims all that the task allocated, and if the Python worker dies first,
    the broker does. A task with no assigned GPU gets the broker that ``connect()`` finds.

    Args:
        context: A ``pyspark.TaskContext``. By default that of the running task.
        options: Passed to ``connect``.

    Raises:
        ArenaError: No task is running here, or it has several GPUs and no ``device`` was given.
    """
    if context is None:
        pyspark = sys.modules.get("pyspark")  # every worker has imported it
        context = pyspark and pyspark.TaskContext.get()
    if context is None:
        raise ArenaError("task_arena() works only in a Spark task; on the driver, use connect()")
    name = f"stage {context.stageId()} task {context.partitionId()}.{context.attemptNumber()}"
    chosen = options.get("address") is not None or options.get("device") is not None
    if not chosen and not os.environ.get("ARENA_BROKER_SOCKET"):
        options["device"] = _assigned_gpu(context)
    return connect(**{"name": name, **options})


def _assigned_gpu(context: Any) -> str | None:
    resource = context.resources().get("gpu")
    gpus: list[str] = list(resource.addresses) if resource else []
    if len(gpus) > 1:
        raise ArenaError(f"this task has GPUs {', '.join(gpus)}; choose one with device=")
    return gpus[0] if gpus else None


def attach_or_publish(
    arena: Arena, name: str, load: Callable[[], Mapping[str, Any]]
) -> dict[str, Storage]:
    """Attach a named buffer, publishing what ``load`` returns if nobody has published it yet.

    Of the workers that ask at once, one loads and the others wait. If that one raises or dies,
    another takes its place. Nothing replaces the buffer, so put the model's version in ``name``.
    """
    while (found := _try_attach(arena, name)) is None:
        with socket.socket(socket.AF_UNIX) as claim:
            if not _try_claim(claim, f"{os.path.realpath(arena.address)}\0{name}"):
                time.sleep(_POLL_SECONDS)
            elif (found := _try_attach(arena, name)) is not None:  # published since the first try
                break
            else:
                arena.publish(name, load())
    return found


def _try_attach(arena: Arena, name: str) -> dict[str, Storage] | None:
    with contextlib.suppress(KeyError):
        return arena.attach(name)
    return None


def _try_claim(claim: socket.socket, key: str) -> bool:
    """Lock by binding an abstract socket name, which needs no file and is freed at exit."""
    try:
        claim.bind(f"\0arena-publish-{hashlib.sha256(os.fsencode(key)).hexdigest()}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
