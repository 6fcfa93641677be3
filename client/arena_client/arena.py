"""Arena: a client's heap, in either mode."""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from arena_client import arrays, hooks, named
from arena_client.interfaces import AnyHeap
from arena_client.owner import Owner
from arena_client.reporter import Reporter
from arena_client.scopes import Capture, Scope
from arena_client.stats import Stats
from arena_client.storage import Storage
from arena_client.tenancy import Tenancy
from arena_core import _native
from arena_core.devices.base import Stream
from arena_core.errors import ArenaError, BrokerUnavailableError, CaptureError, ScopeError
from arena_core.findings import Finding
from arena_core.sizes import parse_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from arena_client.explain import Explanation

_log = logging.getLogger("arena")


class Arena(Owner):
    """Made by ``connect`` or ``spawn``. Any thread may use it. ``alloc`` and ``empty`` are native.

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

    _engine: AnyHeap

    def __init__(self, tenancy: Tenancy, reporter: Reporter) -> None:
        self._tenancy = tenancy
        self._backend = engine = tenancy.engine
        session, debug = tenancy.session, engine.policy.debug
        super().__init__(
            engine.heap,
            engine.access,
            engine.device,
            engine.stream.handle,
            session,
            reporter,
            debug,
        )
        self.address = str(session.path)
        self.name = session.terms.name
        self.mode = "lease" if isinstance(engine.heap, _native.Heap) else "rpc"
        self.device = engine.device.name
        self.quota = session.terms.quota
        self.poison = bool(engine.policy.word)
        self.debug = debug
        self.stream = engine.stream
        self._observers: list[Callable[[], None]] = []  # called whenever the heap is attended to
        self._last_leaks: list[Finding] = []
        self._last_counters = dict.fromkeys(_native.COUNTERS, 0)
        if debug:
            at_exit = partial(_look_at_exit, weakref.ref(self))
            atexit.register(at_exit)
            tenancy.on_close.append(partial(atexit.unregister, at_exit))

    # Allocation. The native methods come here for all but the common case.

    def _alloc(
        self, nbytes: int | str, *, persistent: bool = False, stream: object = None
    ) -> Storage:
        return self._place(parse_size(nbytes), None, None, *self._placement(persistent, stream))

    def _empty(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        persistent: bool = False,
        stream: object = None,
    ) -> Storage:
        element = arrays.as_dtype(dtype)
        extents = arrays.as_shape(shape, element.itemsize)
        nbytes = math.prod(extents) * element.itemsize
        return self._place(nbytes, extents, element, *self._placement(persistent, stream))

    _dtype = staticmethod(arrays.as_dtype)

    def _placement(self, persistent: bool, stream: object) -> tuple[int, int]:
        handle = (
            self.stream.handle if stream is None else self._streams.note(stream, allocating=True)
        )
        return handle, _native.PERSISTENT if persistent else 0

    def _place_slowly(self, size: int, stream: int, site: int, flags: int) -> tuple[int, int]:
        self._require_open()
        scope = self._open_scope()
        return self._backend.alloc(size, stream, scope._id if scope else 0, site, flags)

    def zeros(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        persistent: bool = False,
        stream: object = None,
    ) -> Storage:
        """Allocate storage and clear it."""
        storage = self._empty(shape, dtype, persistent=persistent, stream=stream)
        with storage._using("zeros()") as extent:  # another thread may reclaim it meanwhile
            self._access.fill(extent, b"\0", fresh=True)
        return storage

    def from_array(self, array: Any, *, persistent: bool = False, stream: object = None) -> Storage:
        """Allocate a copy of any NumPy, CuPy or PyTorch array, or of a storage."""
        source = array if isinstance(array, Storage) else arrays.as_source(array, self._device)
        storage = self._empty(source.shape, source.dtype, persistent=persistent, stream=stream)
        try:
            storage.write(source)
        except BaseException:
            storage.free()  # the traceback would keep it
            raise
        return storage

    # Lifetimes.

    def step(self, name: str = "step", *, reclaim: bool = False) -> Scope:
        """Return a scope whose exit also advances the step number."""
        return Scope(self, name, step=True, reclaim=reclaim)

    def scope(self, name: str = "", *, reclaim: bool = False) -> Scope:
        """Return a scope. With ``reclaim``, it takes what a hooked framework allocates too."""
        return Scope(self, name, step=False, reclaim=reclaim)

    def mark_step_boundary(self) -> None:
        """Make every live block outside a scope persistent."""
        self._require_outside_scopes("mark_step_boundary()")
        self._engine.mark_step_boundary()
        self._after_reclaim()

    def reset(self) -> None:
        """End the step, and reclaim all outside scopes that is not persistent, pinned or held."""
        self._require_outside_scopes("reset()")
        self._engine.reset(self._site(), False)
        self._after_reclaim()

    def capture(self) -> Capture:
        """Return a context to put round a CUDA graph capture. It does not begin one itself."""
        return Capture(self)

    # Memory and streams.

    def reserve(self, nbytes: int | str) -> None:
        """Grow until a block of this size fits. The broker never asks for that room back.

        Inside ``use("numpy")``, or ``use("torch")`` on the host, the room is for that framework.
        """
        self._require_open()
        if hooks.serves_private_pages(self):
            hooks.growth.engine_of(self).reserve(parse_size(nbytes), private=True)
        else:
            self._backend.reserve(parse_size(nbytes))

    def trim(self) -> int:
        """Return every idle segment to the broker, reserved ones too, and give their bytes."""
        self._require_open()
        self._tenancy.settle()
        return self._backend.trim()

    def new_stream(self) -> Stream:
        self._require_open()
        return self._device.new_stream()

    def register_host_access_sync(self, hook: Callable[[], object]) -> Callable[[], None]:
        """Run ``hook`` before this process's every host access to the device.

        Returns:
            A function that unregisters it. So does closing the arena.
        """
        self._require_open()
        unregister = self._device.hooks.register(hook)
        self._tenancy.on_close.append(unregister)
        return unregister

    def stats(self) -> Stats:
        """Return the arena's figures. They can still be read after ``close()``."""
        if gone := self._gone():
            raise gone
        remote_and_closed = self.mode == "rpc" and self._tenancy.closed
        counters = self._last_counters if remote_and_closed else self._engine.counters()
        figures: dict[str, Any] = counters | {"capturing": bool(counters["capturing"])}
        return Stats(**figures, rpcs=self._session.rpcs)

    def use(self, framework: str) -> contextlib.AbstractContextManager[None]:
        """Return a context in which ``numpy``, ``cupy`` or ``torch`` allocates from this arena."""
        return hooks.use(self, framework)

    # Named buffers.

    def publish(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Copy arrays into a buffer that outlives this process, once its pending writes are done.

        The name changes to the new version all at once, or not at all.
        """
        self._require_open()
        self._tenancy.settle()
        named.publish(self, name, arrays)

    def attach(self, name: str) -> dict[str, Storage]:
        """Map a published buffer's current version, read-only and with no copy.

        Raises:
            KeyError: Nothing is published under that name. It is an ArenaError too.
        """
        self._require_open()
        return named.attach(self, name)

    def unpublish(self, name: str) -> None:
        """Remove a name. Its memory is freed when the last reader lets go."""
        self._require_open()
        self._tenancy.settle()
        request = pb.UnpublishRequest(name=limits.check_name(name, "a buffer's name"))
        self._session.call("Unpublish", request)

    # Debug mode.

    def check(self) -> None:
        """Verify all poison and every guard now.

        Raises:
            CorruptionError: A byte has changed.
        """
        self._require_open()
        self._backend.check(self._site())
        self._attend()

    def explain(self, subject: Any) -> Explanation:
        """Tell the story of a storage, a raw view, a framework's array or an address."""
        from arena_client.explain import explain

        return explain(self, subject)

    def findings(self) -> list[Finding]:
        """Return what debug mode has found so far, raised or not, and the present leaks."""
        if self._debug and self._engine.usable:
            self._last_leaks = [self._reporter.leak(each) for each in self._engine.leaks()]
            self._collect()
        return [*self._reporter.found, *self._last_leaks]

    def _collect(self) -> None:
        """Read what the heap has for us, and raise none of it."""
        if self._debug:
            self._reporter.add(self._backend.corruptions())
        for observer in self._observers:
            observer()

    def _attend(self) -> None:
        self._collect()
        self._reporter.raise_unraised()

    def _after_reclaim(self) -> None:
        if not self._engine.usable:
            return
        self._backend.raise_deferred()
        if self.poison:
            self._warn_of_skipped_fills()
        self._attend()

    def _warn_of_skipped_fills(self) -> None:
        for count in self._engine.take_skipped():
            _log.warning(
                "a graph capture kept %d reclaimed block(s) from being poisoned; a stale read "
                "inside that graph will not show as NaN",
                count,
            )

    # The arena's own life.

    def close(self) -> None:
        """Reclaim everything and leave the broker. Memory under a raw view stays until that goes.

        Raises:
            CorruptionError: Debug mode has a finding that was not raised yet.
        """
        if self._tenancy.closed or self._session.inherited:
            return
        if self._device.ordinal is not None and self._capturing_on_device():
            raise CaptureError("an arena cannot be closed while one of its streams is capturing")
        try:
            with contextlib.suppress(BrokerUnavailableError):
                self._last_look()
        finally:
            self._tenancy.close(self._site())
        self._reporter.raise_unraised()

    def _capturing_on_device(self) -> bool:
        with contextlib.suppress(ArenaError):
            return any(
                map(self._device.capturing, {self.stream.handle, *self._engine.known_streams()})
            )
        return False

    def _last_look(self) -> None:
        if self._debug:
            with contextlib.suppress(ArenaError):  # a capture or a failed stream: not close's news
                self._backend.check(self._site())
            self.findings()
            self._reporter.log(self._last_leaks)
        if self.mode == "rpc":
            lasting = ("peak_", "allocations", "step", "stale_", "poison_", "skipped_")
            counters = self._engine.counters().items()
            self._last_counters |= {key: n for key, n in counters if key.startswith(lasting)}

    def _look_unasked(self) -> None:
        """Debug mode's last check, for an arena that the program never closes."""
        if self._engine.usable:
            with contextlib.suppress(ArenaError):
                self._last_look()
            self._reporter.log_unraised()

    def __enter__(self) -> Arena:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if not (self._tenancy.closed or self._tenancy.session.inherited):
            if self._debug:
                self._tenancy.on_close.append(self._look_unasked)
            self._tenancy.abandon()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an arena cannot be pickled; pass its address, and connect() there")

    def __repr__(self) -> str:
        state = ", closed" if self._tenancy.closed else ""
        return f"<Arena {self.name!r} on {self.device}, {self.mode} mode{state}>"

    def _require_open(self) -> None:
        if gone := self._gone():
            raise gone
        if not self._engine.usable:
            raise ArenaError("the arena is closed")

    def _open_scope(self) -> Scope | None:
        """Return the caller's innermost scope, passing over those that have ended elsewhere."""
        scope: Scope | None = self._scope()
        while scope:
            scope._end_if_overdue()
            if scope._open:
                break
            scope = scope._parent
            self._set_scope(scope)
        return scope

    def _require_outside_scopes(self, operation: str) -> None:
        self._require_open()
        if scope := self._open_scope():
            where = f"scope {scope.name!r}" if scope.name else "a scope"
            raise ScopeError(f"{operation} cannot be called inside {where}")


def _look_at_exit(reference: weakref.ref[Arena]) -> None:
    if arena := reference():
        arena._look_unasked()
