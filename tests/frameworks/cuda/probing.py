"""Lets a case open its own arena, and read and write memory behind the framework's back."""

import contextlib
import logging.handlers
from types import SimpleNamespace

import arena_client as ac
from arena_core.devices import open_device
from arena_core.devices.cuda.driver import Driver
from tests.support.rig import rig_for


@contextlib.contextmanager
def serving(*frameworks, **options):
    """Open an arena on GPU 0, and let it serve these frameworks."""
    with ac.spawn(0, **options) as arena, contextlib.ExitStack() as stack:
        for framework in frameworks:
            stack.enter_context(arena.use(framework))
        yield arena


def has_context():
    """Whether a call into the driver from this thread would find a current context."""
    return bool(int(Driver()("cuCtxGetCurrent")))


def where(array):
    """A tensor's or an array's memory, which can still be used once it has been freed."""
    ptr = array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr
    return SimpleNamespace(ptr=ptr, nbytes=array.nbytes)


def write(stream, memory, value):
    """Queue what a kernel would do: set every float32."""
    handle = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
    rig_for(open_device("0")).write(SimpleNamespace(handle=handle), memory, value)


def words(memory):
    """The distinct 32-bit words in memory, once all queued work is done."""
    rig = rig_for(open_device("0"))
    rig.finish()
    return rig.peek(memory.ptr, memory.nbytes)


def overlap(one, other):
    return one.ptr < other.ptr + other.nbytes and other.ptr < one.ptr + one.nbytes


def watch_warnings():
    """Return a function that counts the warnings from now on that mention a topic."""
    handler = logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logging.getLogger("arena").addHandler(handler)
    return lambda topic: sum(topic in record.getMessage() for record in handler.buffer)
