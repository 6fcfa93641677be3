"""The CUDA driver, with its results checked."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import uuid
from collections.abc import Iterator
from typing import Any

from arena_core.errors import ArenaError, CaptureError, DeviceError, OutOfMemoryError

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
NOT_READY, CAPTURE_IMPLICIT = 600, 906

_OUT_OF_MEMORY, _NOT_INITIALIZED, _NO_DEVICE = 2, 3, 100
_CAPTURE_ERRORS = range(900, 909)
_STICKY_ERRORS = {214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911}
_FORKED = "CUDA cannot be used in a forked child; start it with spawn instead"
_NATIVE_ABI = 12000  # the signatures in core/native/devices/cuda.h


class Driver:
    """``driver("cuName", ...)`` makes a call and returns its outputs; ``api`` has the types.

    Raises:
        DeviceError: CUDA cannot be used here. The message is the cause, in a few words.
    """

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise DeviceError(
                "cuda-bindings is not installed (install the cuda12 or cuda13 extra)"
            ) from error
        self.api: Any = driver
        try:
            (status,) = driver.cuInit(0)
        except (RuntimeError, OSError) as error:
            raise DeviceError("the NVIDIA driver's libcuda.so.1 could not be loaded") from error
        if int(status) == _NO_DEVICE:
            raise DeviceError("the NVIDIA driver sees no GPU")
        if int(status) == _NOT_INITIALIZED:  # in the child of a process that had started CUDA
            raise DeviceError(_FORKED)
        self.check("cuInit", int(status))

    def __call__(self, name: str, *args: object) -> Any:
        status, *outputs = getattr(self.api, name)(*args)
        self.check(name, int(status))
        return outputs[0] if len(outputs) == 1 else outputs

    def check(self, name: str, status: int) -> None:
        if status:
            raise self._error(name, status)

    def _error(self, name: str, status: int) -> ArenaError:
        try:
            label = self.api.CUresult(status).name
        except ValueError:
            label = "an unknown error"
        message = f"{name} failed with {label} ({status})"
        if status == _OUT_OF_MEMORY:
            return OutOfMemoryError(f"the GPU has no memory left: {message}")
        if status in _CAPTURE_ERRORS:
            return CaptureError(message)
        return DeviceError(message, sticky=status in _STICKY_ERRORS)

    def locate(self, target: Any, ordinal: int) -> Any:
        """Set a structure's ``location`` to a GPU, and return the structure."""
        target.location.type = self.api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        target.location.id = ordinal
        return target

    def uuids(self) -> list[str]:
        """Return the UUID of each visible GPU, by ordinal."""
        # Only the second version tells MIG instances apart. CUDA 13 gives it the plain name.
        query = (
            "cuDeviceGetUuid_v2" if hasattr(self.api, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
        )
        found = (self(query, self("cuDeviceGet", n)) for n in range(self("cuDeviceGetCount")))
        return [f"GPU-{uuid.UUID(bytes=bytes(each.bytes))}" for each in found]

    @functools.cached_property
    def _get_address(self) -> Any:
        function = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
        pointer = ctypes.c_void_p
        function.argtypes = (ctypes.c_char_p, pointer, ctypes.c_int, ctypes.c_uint64, pointer)
        return function

    def address_of(self, name: str) -> int:
        """Return a function's address, for native code to call."""
        address = ctypes.c_void_p()
        self._get_address(name.encode(), ctypes.byref(address), _NATIVE_ABI, 0, None)
        if not address.value:
            raise DeviceError(f"the NVIDIA driver lacks {name}; it must support CUDA 12 or later")
        return address.value


class Context:
    """A GPU's primary context, retained at first use since that costs GPU memory."""

    def __init__(self, driver: Driver, device: object) -> None:
        self._driver = driver
        self._device = device
        self._pid = os.getpid()
        self._retaining = threading.RLock()
        self._handle = 0

    @property
    def retained(self) -> bool:
        return bool(self._handle)

    @property
    def handle(self) -> int:
        with self._retaining:
            if not self._handle:
                self._handle = int(self._driver("cuDevicePrimaryCtxRetain", self._device))
            return self._handle

    def call(self, name: str, *args: object) -> Any:
        """Make one driver call in this context."""
        with self.bound() as driver:
            return driver(name, *args)

    def new_stream(self) -> int:
        flags = self._driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(self.call("cuStreamCreate", flags))

    @contextlib.contextmanager
    def bound(self) -> Iterator[Driver]:
        """Make the context current, and allow driver calls while another library captures."""
        if os.getpid() != self._pid:
            raise DeviceError(_FORKED)
        driver, api = self._driver, self._driver.api
        driver("cuCtxPushCurrent", self.handle)
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        status, mode = api.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield driver
        finally:
            if not int(status):
                api.cuThreadExchangeStreamCaptureMode(mode)
            api.cuCtxPopCurrent()
