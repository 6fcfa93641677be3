"""Programs that still use PyTorch while the interpreter shuts down."""

import atexit
import sys
import threading

import torch

from tests.frameworks.cuda.tensors import MIB, data, raw


class _Logger:
    def __init__(self):
        self.total, self.empty, self.bytes = torch.arange(4.0).cuda(), torch.empty, torch.uint8

    def __del__(self):
        larger_than_the_arena = self.empty(64 << 20, dtype=self.bytes, device="cuda")
        print("flushed", self.total.clone().cpu().tolist(), len(larger_than_the_arena), flush=True)


def finalizer():
    sys.modules["__main__"].logger = _Logger()
    atexit.register(lambda: print("handler", len(raw(16 * MIB)), flush=True))
    torch.cuda.memory._record_memory_history(stacks="python")


def daemon_thread_in_the_hook():
    """The thread is inside one of the hook's calls into Python when the script ends."""
    inside = threading.Event()

    def observer(*_):
        inside.set()
        for _ in range(200):
            threading.Event().wait(0.002)
        print("observed", flush=True)

    def allocate():
        try:
            raw(1 << 44)
        finally:
            threading.Event().wait()

    data(1)
    torch._C._cuda_attach_out_of_memory_observer(observer)
    threading.Thread(target=allocate, daemon=True).start()
    inside.wait()
