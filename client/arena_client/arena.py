"""Arena: the documented interface. Each method hands its work to a runtime or a feature."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from arena_client import frameworks
from arena_client.buffers import attaching, publishing
from arena_client.memory import pausing, safe_points
from arena_client.memory.scopes import Capture, Scope
from arena_client.memory.storage import Storage, copy_of, zeroed
from arena_client.runtime.base import Runtime
from arena_client.runtime.scope_state import ScopeState, require_outside_scopes
from arena_client.runtime.stats import Stats
from arena_core.devices.base import Stream
from arena_core.findings import Finding
from arena_core.interrupts import UninterruptedContext, uninterrupted_methods
from arena_core.sizes import parse_size

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from arena_client.debug.explain import Explanation


@uninterrupted_methods(but=["step", "scope"])  # those two change nothing until they are entered
class Arena:
    """Made by ``connect`` or ``spawn``. Any thread may use it.

    Attributes:
        address: The broker's socket.
        name: What the broker calls this arena.
        mode: ``lease`` or ``rpc``.
        device: ``host``, or ``cuda:N`` by this process's numbering.
        quota: The most bytes that it may reserve.
        poison: Whether reclaimed memory is filled with NaN.
        debug: Whether debug mode is on.
        stream: The stream that blocks are allocated on unless another is given.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.address = str(runtime.session.path)
        self.name = runtime.session.terms.name
        self.mode = runtime.mode
        self.device = runtime.device.name
        self.quota = runtime.session.terms.quota
        self.poison = bool(runtime.engine.policy.word)
        self.debug = runtime.debug
        self.stream = runtime.stream
        # The native methods replace the two below, so that an allocation runs no Python.
        self.alloc, self.empty = runtime.alloc, runtime.empty  # type: ignore[method-assign]

    # Allocation.

    def alloc(
        self, nbytes: int | str, *, persistent: bool = False, stream: object = None
    ) -> Storage:
        """Allocate uninitialised bytes, in the caller's innermost scope unless persistent."""
        storage: Storage = self._runtime.alloc(nbytes, persistent=persistent, stream=stream)
        return storage

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        persistent: bool = False,
        stream: object = None,
    ) -> Storage:
        """Allocate uninitialised storage, in the caller's innermost scope unless persistent."""
        storage: Storage = self._runtime.empty(shape, dtype, persistent=persistent, stream=stream)
        return storage

    def zeros(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        persistent: bool = False,
        stream: object = None,
    ) -> Storage:
        """Allocate storage and clear it."""
        return zeroed(self.empty(shape, dtype, persistent=persistent, stream=stream))

    def from_array(self, array: Any, *, persistent: bool = False, stream: object = None) -> Storage:
        """Allocate a copy of any NumPy, CuPy or PyTorch array, or of a storage."""
        return copy_of(self._runtime, array, persistent=persistent, stream=stream)

    # Lifetimes.

    def step(self, name: str = "step", *, reclaim: bool = False) -> Scope:
        """Return a scope whose exit also advances the step number."""
        return Scope(ScopeState(self._runtime, name, step=True, reclaim=reclaim))

    def scope(self, name: str = "", *, reclaim: bool = False) -> Scope:
        """Return a scope. With ``reclaim``, it also reclaims a hooked framework's arrays."""
        return Scope(ScopeState(self._runtime, name, step=False, reclaim=reclaim))

    def mark_step_boundary(self) -> None:
        """Make every live block outside a scope persistent."""
        require_outside_scopes(self._runtime, "mark_step_boundary()")
        self._runtime.heap.scopes.mark_step_boundary()
        self._runtime.after_reclaim()

    def reset(self) -> None:
        """End the step, and reclaim each unscoped block that is not persistent, pinned or held."""
        require_outside_scopes(self._runtime, "reset()")
        self._runtime.heap.scopes.reset(self._runtime.site(), False)
        self._runtime.after_reclaim()
        safe_points.obey_pause(self._runtime)

    def capture(self) -> Capture:
        """Return a context to put round a CUDA graph capture. It does not begin one itself."""
        return Capture(self._runtime)

    # Memory and streams.

    def reserve(self, nbytes: int | str) -> None:
        """Grow until a block of this size fits. The broker never asks for that room back.

        Inside ``use("numpy")``, or ``use("torch")`` on the host, the room is for that framework.
        """
        frameworks.reserve(self._runtime, parse_size(nbytes))

    def trim(self) -> int:
        """Give every idle segment back to the broker, reserved ones too, and return their bytes."""
        self._runtime.require_open()
        self._runtime.resources.release_unused()
        return self._runtime.engine.trim()

    def new_stream(self) -> Stream:
        self._runtime.require_open()
        return self._runtime.device.new_stream()

    def register_host_access_sync(self, hook: Callable[[], object]) -> Callable[[], None]:
        """Run ``hook`` before each host access that this process makes to the device.

        Returns:
            A function that unregisters it. So does closing the arena.
        """
        self._runtime.require_open()
        return self._runtime.resources.at_close(self._runtime.device.hooks.register(hook))

    def stats(self) -> Stats:
        """Return the arena's figures. They can still be read after ``close()``."""
        return self._runtime.stats()

    def use(self, framework: str) -> contextlib.AbstractContextManager[None]:
        """Return a context in which ``numpy``, ``cupy`` or ``torch`` allocates from this arena."""
        return frameworks.use(self._runtime, framework)

    # Turns and pauses.

    def turn(
        self, size: int | str | None = None, timeout: float | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context that queues until the arena may hold ``size`` in all.

        If ``size`` is left out, it is learnt from the first turns. Between two turns, the arena
        gives its idle memory to any job that waits. With no such job, a turn makes no call.

        Raises:
            OutOfMemoryError: ``size`` is above the quota, or waiting could never end. If there was
                no room within ``timeout`` seconds, it is a TimeoutError too.
        """
        return UninterruptedContext(lambda: safe_points.turn(self._runtime, size, timeout))

    def pause(self, discard: Iterable[Any] = ()) -> None:
        """Copy the arena's contents to the host, and give all of its memory back to the broker.

        Until ``resume``, allocation and checked access raise PausedError, and raw views fault.

        Args:
            discard: Storages or contiguous arrays whose contents are not worth keeping. They stay
                allocated, and are uninitialised after the resume.

        Raises:
            OutOfMemoryError: There is no room for the copy. The arena carries on.
        """
        pausing.pause(self._runtime, discard)

    def resume(self, timeout: float | None = None) -> None:
        """Wait for room for all that the arena held, and restore it at the same addresses.

        Raises:
            OutOfMemoryError: There was no room within ``timeout`` seconds. It is a TimeoutError
                too. The arena stays paused, as after any other failure.
        """
        pausing.resume(self._runtime, timeout)

    def paused(
        self, discard: Iterable[Any] = (), timeout: float | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context that pauses the arena, and resumes it at the end."""
        return UninterruptedContext(lambda: pausing.paused(self._runtime, discard, timeout))

    # Named buffers.

    def publish(self, name: str, arrays: Mapping[str, Any], if_version: int | None = None) -> int:
        """Copy arrays into a buffer that outlives this process, and return the version's number.

        ``arrays`` may be a nested checkpoint, and tied arrays are stored once. The copy follows
        pending writes. The name changes to the new version all at once, or not at all.

        Raises:
            VersionError: The name is not at ``if_version``, where 0 means not published.
        """
        return publishing.publish(self._runtime, name, arrays, if_version)

    def attach(
        self, name: str, *, newer_than: int | None = None, timeout: float | None = None
    ) -> attaching.AttachedBuffer:
        """Map a published buffer's current version, read-only and with no copy.

        With ``newer_than`` it waits for a version above that number, and with only ``timeout``
        for any version.

        Raises:
            KeyError: It was not to wait, and nothing is published. It is an ArenaError too.
            TimeoutError: No such version came in time. It is an ArenaError too.
        """
        return attaching.attach(self._runtime, name, newer_than, timeout)

    def unpublish(self, name: str) -> None:
        """Remove a name. Its memory is freed when the last reader detaches."""
        publishing.unpublish(self._runtime, name)

    # Debug mode.

    def check(self) -> None:
        """Verify all poison and every guard now.

        Raises:
            CorruptionError: A byte has changed.
        """
        self._runtime.require_open()
        self._runtime.engine.check(self._runtime.site())
        self._runtime.raise_findings()

    def explain(self, subject: Any) -> Explanation:
        """Report which block a storage, an array or an address is in, and what happened to it."""
        from arena_client.debug.explain import explain  # it imports NumPy

        return explain(self._runtime, subject)

    def findings(self) -> list[Finding]:
        """Return what debug mode has found so far, raised or not, and the present leaks."""
        return self._runtime.findings()

    # Closing.

    def close(self) -> None:
        """Reclaim everything and leave the broker. A raw view keeps its memory mapped.

        Raises:
            CorruptionError: Debug mode has a finding that was not raised yet.
        """
        self._runtime.close()

    def __enter__(self) -> Arena:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an arena cannot be pickled; pass its address, and connect() there")

    def __repr__(self) -> str:
        life = self._runtime.life
        state = ", paused" if life.paused else "" if life.open else ", closed"
        return f"<Arena {self.name!r} on {self.device}, {self.mode} mode{state}>"


def runtime_of(arena: Arena) -> Runtime:
    """Return the runtime behind an arena. This is internal to the project."""
    return arena._runtime  # noqa: SLF001
