"""Records allocations for ``torch.cuda.memory._record_memory_history`` and the stream sanitizer.

The native hook calls ``History.traced``, and so takes the GIL, only while one of the two is on.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from arena_core import _native

Frames = list[dict[str, Any]]

_CONTEXTS = (None, "state", "alloc", "all")  # each keeps the stacks of the one before, and more
_FREES = ("free_requested", "free_completed")
_ACTIONS = {"alloc", *_FREES, "oom", "snapshot", "annotate"} | {
    f"segment_{verb}" for verb in ("alloc", "free", "map", "unmap")
}


class History:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._enabled = False
        self._context = 0  # an index into _CONTEXTS
        self._cpp_stacks = False
        self._skipped: set[str] = set()
        self._max_entries = 1
        self._entries: dict[int, deque[dict[str, Any]]] = {}
        self._live: dict[int, tuple[int, int, int, object]] = {}  # GPU, size, stream and stack
        self._thread = threading.local()
        self._sanitizing = False
        native = torch._C
        native._cuda_record_memory_history = self._configure
        native._cuda_record_memory_history_legacy = self._configure_legacy
        native._cuda_isHistoryEnabled = lambda: self._enabled
        native._cuda_memoryMetadataSupported = lambda: True
        native._cuda_setMemoryMetadata = functools.partial(setattr, self._thread, "metadata")
        native._cuda_getMemoryMetadata = self._metadata
        native._cuda_annotateMemory = self._annotate
        native._cuda_allocationTraceback = lambda at: self.frames_of([at])[0] or None
        activate = native._activate_gpu_trace

        def activate_gpu_trace() -> None:
            activate()
            self._sanitizing = True
            _native.trace_torch(True)

        native._activate_gpu_trace = activate_gpu_trace

    def _configure(
        self,
        enabled: str | None,
        context: str | None,
        stacks: str,
        max_entries: int,
        clear: bool = False,
        compile_context: bool = False,
        annotations: bool = False,
        skipped: Sequence[str] = (),
        pinned: bool = False,
        cuda: bool = True,
    ) -> None:
        for name, value, choices in (
            ("enabled", enabled, (None, "state", "all")),
            ("context", context, _CONTEXTS),
            ("stacks", stacks, ("python", "all")),
            *(("skip_actions", action, sorted(_ACTIONS)) for action in skipped),
        ):
            if value not in choices:
                raise RuntimeError(f"{name} takes one of {list(choices)}, not {value!r}")
        self._enabled = bool(enabled and cuda)
        self._context = _CONTEXTS.index(context) if self._enabled else 0
        self._cpp_stacks = stacks == "all"
        self._skipped = set(skipped)
        self._max_entries = max(max_entries, 1) if enabled == "all" else 1
        kept = self._entries if self._enabled and not clear else {}
        self._entries = {gpu: deque(old, self._max_entries) for gpu, old in list(kept.items())}
        if not self._enabled:
            self._live.clear()  # frees go unseen from here on
        _native.trace_torch(self._enabled or self._sanitizing)

    def _configure_legacy(
        self, on: bool, stacks: bool, max_entries: int, in_trace: bool, cpp: bool, *rest: Any
    ) -> None:
        context = ("alloc" if in_trace else "state") if stacks else None
        enabled = "all" if on else None
        self._configure(enabled, context, "all" if cpp else "python", max_entries, *rest)

    def traced(self, allocated: bool, gpu: int, address: int, size: int, stream: int) -> None:
        if self._sanitizing:
            trace = self._torch.cuda._gpu_trace
            on_alloc, on_free = trace.MemoryAllocationCallbacks, trace.MemoryDeallocationCallbacks
            (on_alloc if allocated else on_free).fire_callbacks(address)
        if not self._enabled:
            return
        if allocated:
            stack = self._stack("state")
            self._live[address] = gpu, size, stream, stack
            in_trace = self._context >= _CONTEXTS.index("alloc")
            self._add("alloc", gpu, stack if in_trace else None, size, stream, addr=address)
        else:
            *_, allocated_at = self._live.pop(address, (None,))
            stack = allocated_at if _CONTEXTS[self._context] == "alloc" else self._stack("all")
            for action in _FREES:
                self._add(action, gpu, stack, size, stream, addr=address)

    def record(self, action: str, gpu: int, address: int, size: int) -> None:
        self._add(action, gpu, self._stack("alloc"), size, 0, addr=address)

    def record_refusal(self, gpu: int, size: int, stream: int, free: int) -> None:
        self._add("oom", gpu, self._stack("alloc"), size, stream, device_free=free)

    def _annotate(self, address: int, text: str) -> None:
        if block := self._live.get(address):
            gpu, size, stream, _ = block
            stack = self._stack("alloc")
            self._add("annotate", gpu, stack, size, stream, addr=address, user_metadata=text)

    def _metadata(self) -> str:
        return getattr(self._thread, "metadata", "")

    def _stack(self, least_context: str) -> object:
        if self._context < _CONTEXTS.index(least_context):
            return None
        return self._torch._C._profiler.gather_traceback(True, True, self._cpp_stacks)

    def _add(
        self, action: str, gpu: int, stack: object, size: int, stream: int, **more: object
    ) -> None:
        if self._enabled and action not in self._skipped:
            entry = {
                "action": action,
                "size": size,
                "stream": stream,
                "time_us": time.time_ns() // 1000,
                "compile_context": "N/A",
                "user_metadata": self._metadata(),
                "pool_id": (0, 0),
                "frames": stack,
            }
            self._entries.setdefault(gpu, deque(maxlen=self._max_entries)).append(entry | more)

    def trace_of(self, gpu: int) -> list[dict[str, Any]]:
        entries = list(self._entries.get(gpu, ()))
        stacks = self._symbolize([entry["frames"] for entry in entries])
        return [entry | {"frames": frames} for entry, frames in zip(entries, stacks, strict=True)]

    def frames_of(self, addresses: Iterable[int]) -> list[Frames]:
        """Return where each of these live blocks was allocated, as far as that was recorded."""
        return self._symbolize([self._live.get(address, (None,))[-1] for address in addresses])

    def _symbolize(self, stacks: Sequence[object]) -> list[Frames]:
        known = [stack for stack in stacks if stack is not None]
        found = iter(self._torch._C._profiler.symbolize_tracebacks(known) if known else ())
        return [[] if stack is None else _callers(next(found)) for stack in stacks]


def _callers(frames: Frames) -> Frames:
    """Drop the hook's own frames, which are the innermost."""
    own = (
        n
        for n, frame in enumerate(frames, 1)
        if "/arena_client/frameworks/torch/" in frame["filename"]
    )
    return frames[max(own, default=0) :]
