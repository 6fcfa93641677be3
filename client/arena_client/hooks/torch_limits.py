"""Turns off what PyTorch cannot do under any pluggable allocator, with one warning for each.

Left alone, these fail deep inside a training step with a message that names none of them.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any, NoReturn

_log = logging.getLogger("arena")

_NO_SHARING = (
    "CUDA tensors cannot be sent to another process; send tensor.cpu(), or use arena.publish()"
)
_NO_HISTORY = "memory snapshots and history are empty; `arena-broker run --record` makes a trace"


@functools.cache
def warn(message: str) -> None:
    _log.warning("under the PyTorch hook, %s", message)


def install(torch: Any) -> None:
    import wrapt

    _turn_off_cudnn_autotuning(torch)
    wrapt.register_post_import_hook(_turn_off_compiled_graphs, "torch._inductor.cudagraph_trees")
    torch.UntypedStorage._share_cuda_ = _refuse_sharing
    torch.UntypedStorage._new_shared_cuda = staticmethod(_refuse_sharing)

    native = torch._C
    native._cuda_memorySnapshot = _instead(_NO_HISTORY, _empty_snapshot)
    native._cuda_record_memory_history = _instead(_NO_HISTORY)
    native._cuda_record_memory_history_legacy = _instead(_NO_HISTORY)
    native._cuda_setMemoryFraction = _instead("a memory fraction is ignored; set a quota")
    native._cuda_getMemoryFraction = lambda gpu: 1.0


def _instead(message: str, result: Callable[[], object] = lambda: None) -> Callable[..., object]:
    def replacement(*args: object, **keywords: object) -> object:
        warn(message)
        return result()

    return replacement


def _empty_snapshot() -> dict[str, list[object]]:
    return {"segments": [], "device_traces": []}


def _refuse_sharing(*args: object, **keywords: object) -> NoReturn:
    warn(_NO_SHARING)  # a queue pickles on a thread of its own, where an exception is easy to miss
    raise RuntimeError(f"arena-broker: {_NO_SHARING}")


def _turn_off_cudnn_autotuning(torch: Any) -> None:
    """It asks the allocator for its largest free block, which a pluggable one cannot be asked."""
    set_benchmark = torch._C._set_cudnn_benchmark

    def keep_off(wanted: bool) -> None:
        if wanted:
            warn("cuDNN autotuning (torch.backends.cudnn.benchmark) stays off")
        set_benchmark(False)

    keep_off(torch.backends.cudnn.benchmark)
    torch._C._set_cudnn_benchmark = keep_off
    vars(type(torch.backends.cudnn))["benchmark"].setter = keep_off


def _turn_off_compiled_graphs(trees: Any) -> None:
    """They checkpoint the allocator's pools. The compiled kernels run all the same."""

    def without_graph(model: Callable[[Any], Any], *args: object, **keywords: object) -> object:
        warn("torch.compile runs without CUDA graphs")
        return lambda inputs: model(inputs)

    trees.cudagraphify_impl = without_graph
    trees.get_manager = lambda *args, **keywords: _NoGraphManager()


class _NoGraphManager:
    """A backward pass insists on telling the manager of its forward pass; others test for one."""

    def set_to_running_backward(self) -> None:
        pass

    def __bool__(self) -> bool:
        return False
