"""Turns off what PyTorch cannot do under any pluggable allocator, with one warning for each.

Left alone, these fail deep inside a training step with a message that names none of them.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

_log = logging.getLogger("arena")

_REMEDY = "`arena-broker run --watch` keeps PyTorch's own allocator, which has no such limit"
_NO_SHARING = (
    "CUDA tensors cannot be sent to another process; send tensor.cpu(), or use arena.publish()"
)
_NO_POOLS = "torch.cuda.MemPool is unavailable: tensors stay in the arena, and a pool stays empty"


@functools.cache
def warn(message: str) -> None:
    _log.warning("under the PyTorch hook, %s (%s)", message, _REMEDY)


def install(torch: Any) -> None:
    import wrapt

    _turn_off_pools(torch)
    wrapt.register_post_import_hook(_turn_off_compiled_graphs, "torch._inductor.cudagraph_trees")
    torch.UntypedStorage._share_cuda_ = _refuse_sharing
    torch.UntypedStorage._new_shared_cuda = staticmethod(_refuse_sharing)


def _turn_off_pools(torch: Any) -> None:
    """A pool is a part of PyTorch's own allocator. Programs that only group tensors run on."""

    class MemPool:
        def __init__(self, allocator: object = None, *args: object, **keywords: object) -> None:
            warn(_NO_POOLS)
            if allocator is not None:  # the program needs that allocator's kind of memory
                raise RuntimeError("arena-broker: a MemPool cannot have an allocator of its own")
            self.id = torch.cuda.graph_pool_handle()

        def use_count(self) -> int:
            return 1

        def snapshot(self, include_traces: bool = True) -> list[object]:
            return []

    @contextlib.contextmanager  # torch._dynamo expects the __wrapped__ attribute that this adds
    def use_mem_pool(pool: MemPool, device: object = None) -> Iterator[None]:
        yield

    for module in (torch.cuda, torch.cuda.memory):
        module.MemPool, module.use_mem_pool = MemPool, use_mem_pool


def _refuse_sharing(*args: object, **keywords: object) -> NoReturn:
    warn(_NO_SHARING)  # a queue pickles on a thread of its own, where an exception is easy to miss
    raise RuntimeError(f"arena-broker: {_NO_SHARING} ({_REMEDY})")


def turn_off_cudnn_autotuning(torch: Any, warning: str) -> None:
    """The autotuner asks for the largest free block, which fails unless the hook answers."""
    set_benchmark = torch._C._set_cudnn_benchmark

    def keep_off(wanted: bool) -> None:
        if wanted:
            warn(warning)
        set_benchmark(False)

    keep_off(torch.backends.cudnn.benchmark)
    torch._C._set_cudnn_benchmark = keep_off
    vars(type(torch.backends.cudnn))["benchmark"].setter = keep_off


def _turn_off_compiled_graphs(trees: Any) -> None:
    """These graphs checkpoint PyTorch's own allocator. The compiled kernels run without them."""

    def without_graph(model: Callable[[Any], Any], *args: object, **keywords: object) -> object:
        warn("torch.compile runs without CUDA graphs")
        return lambda inputs: model(inputs)

    trees.cudagraphify_impl = without_graph
    trees.get_manager = lambda *args, **keywords: _NoGraphManager()


class _NoGraphManager:
    """Accepts the one call that a backward pass always makes. Other callers test it for truth."""

    def set_to_running_backward(self) -> None:
        pass

    def __bool__(self) -> bool:
        return False
