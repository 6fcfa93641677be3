"""Lets a CPU build of PyTorch accept a pluggable CUDA allocator, and call it. See pluggable.cpp."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch

SOURCE = Path(__file__).with_suffix(".cpp")
TORCH = Path(torch.__file__).parent


def build():
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = SOURCE.parents[2] / "build" / "pluggable" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{TORCH}/include", f"-L{TORCH}/lib"]
        subprocess.run(["g++", *flags, SOURCE, "-lc10", "-o", draft], check=True)
        draft.replace(library)
    return library


class Pluggable:
    """Changes PyTorch for the rest of the process. Calls are made without the GIL."""

    def __init__(self):
        self.library = ctypes.CDLL(str(build()))
        self.library.call_alloc.restype = ctypes.c_char_p
        self.stream = 0  # PyTorch's current one
        torch.backends.cuda.is_built = lambda: True
        torch.cuda.current_stream = lambda gpu=None: SimpleNamespace(cuda_stream=self.stream)
        torch._C._cuda_customAllocator = self._create
        torch._C._cuda_changeCurrentAllocator = lambda allocator: None

    def _create(self, alloc, free):
        self.set_alloc_fn(alloc)
        self.set_free_fn(free)
        return self

    def __getattr__(self, name):
        function = getattr(self.library, name)
        return lambda *arguments: function(*map(ctypes.c_uint64, arguments))

    def tensor(self, nbytes, stream=None, gpu=0):
        """Allocate. What the entry point throws is raised as a RuntimeError."""
        address, stream = ctypes.c_void_p(), self.stream if stream is None else stream
        if failure := self.call_alloc(ctypes.addressof(address), nbytes, gpu, stream):
            raise RuntimeError(failure.decode())
        ptr = address.value or 0
        return SimpleNamespace(
            ptr=ptr, nbytes=nbytes, free=lambda: self.call_free(ptr, nbytes, stream)
        )
