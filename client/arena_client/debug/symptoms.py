"""Traces a printed NaN, an uncaught exception or a crash back to the memory that it came from.

Unwritten memory in an array is no bug until the program depends on it. Each of these events shows
that it may have, so the values that the program's line names are searched for tagged poison.
"""

from __future__ import annotations

import ast
import ctypes
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

from arena_client.debug.operands import expressions_at, operands, users_frame
from arena_client.runtime.bad_reads import note_bad_reads
from arena_client.runtime.lease import LeaseRuntime
from arena_core.findings import Place

# How poison prints: as a float, as an int64 or a sum of them, as their mean, and as an int32.
SYMPTOM = re.compile(r"\bnanj?\b|(?<![\d.])(?:\d{17,}|214[67]\d{6}\b)|e\+1[89]\b", re.IGNORECASE)

_ABOUT_VALUES = re.compile(r"nans|finite|converge|definite|singular", re.IGNORECASE)
_MOST_ELEMENTS = 1 << 24
_MOST_ITEMS = 1000  # of one container
_MOST_VALUES = 64  # distinct ones, of one array
_MOST_ADDED = 1 << 16  # to an unwritten int64 that is still recognised


class Symptoms:
    def __init__(self, runtimes: Callable[[], list[LeaseRuntime]]) -> None:
        """``runtimes`` returns the open host arenas that are in debug mode."""
        self._runtimes = runtimes
        self._prints: Counter[Place] = Counter()

    def printed(self, text: str, caller: FrameType) -> None:
        """Look into some output that matches ``SYMPTOM``."""
        stack = list(traceback.walk_stack(caller))
        is_warning = any(
            frame.f_globals.get("__name__") in ("warnings", "_py_warnings") for frame, _ in stack
        )
        if is_warning or not (found := users_frame(stack)):
            return
        frame, place = found
        self._prints[place] += 1
        if self._prints[place].bit_count() > 1:  # a line that keeps printing is searched less often
            return
        expressions = expressions_at(place[0])
        if not any(SYMPTOM.search(ast.unparse(each)) for each in expressions):
            values = _numbers(operands(expressions, frame), depth=2)
            self._report(values, text, place, only_cause=True)

    def raised(self, error: BaseException) -> None:
        """Look into an uncaught exception, if bad values could have caused it."""
        text = str(error)
        likely = SYMPTOM.search(text) or _ABOUT_VALUES.search(text)
        found = users_frame(reversed(list(traceback.walk_tb(error.__traceback__))))
        if found and (likely or isinstance(error, AssertionError)):
            frame, place = found
            values = _numbers(operands(expressions_at(place[0]), frame), depth=2)
            self._report(values, text, place)

    def crashed(self, frame: FrameType, place: Place) -> None:
        """Look for an unwritten index or pointer, also in objects such as sparse matrices."""
        named = list(operands(expressions_at(place[0]), frame))
        members = [vars(each) for each in named if type(each).__dictoffset__]
        values = _numbers([*named, *members], depth=1)
        self._report((each for each in values if each.dtype.kind in "iu"), None, place)

    def _report(
        self, arrays: Iterable[Any], text: str | None, place: Place, *, only_cause: bool = False
    ) -> None:
        """With ``only_cause``, an ordinary NaN among the values is taken to explain the text."""
        suspects = {bits for array in arrays for bits in _suspects(array, text)}
        for runtime in self._runtimes():
            checks = runtime.heap.checks
            tags = set(filter(checks.is_tag, suspects))
            if only_cause and any(map(_is_default_nan, suspects - tags)):
                continue
            for bits in tags:
                checks.report_tag(bits)
            note_bad_reads(runtime.heap, runtime.log, place)


def _is_default_nan(bits: int) -> bool:
    return bits & ~(1 << 63 | 1 << 31) in (0x7FF80000_00000000, 0x7FC00000_7FC00000)


def _numbers(values: Iterable[Any], depth: int) -> Iterator[Any]:
    """Yield each number or array among the values, or in their containers, as an array."""
    np = sys.modules["numpy"]
    for value in values:
        kind = type(value)
        if kind is np.ndarray and value.size <= _MOST_ELEMENTS:
            yield np.atleast_1d(value)
        elif kind in (float, complex, int) or issubclass(kind, np.number):
            yield np.array([value])
        elif depth and kind in (list, tuple, dict):
            items = value.values() if kind is dict else value
            yield from _numbers(islice(items, _MOST_ITEMS), depth - 1)
        elif kind.__module__.startswith("pandas") and kind.__name__ in ("Series", "DataFrame"):
            columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
            yield from _numbers((column.to_numpy() for column in columns), 0)
        elif kind is getattr(sys.modules.get("torch"), "Tensor", None) and _is_readable(value):
            # Tensor.numpy() would forbid resizing the tensor from then on.
            data = ctypes.string_at(value.data_ptr(), value.numel() * value.element_size())
            yield np.frombuffer(data, f"f{value.element_size()}")


def _is_readable(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided or not tensor.is_contiguous():
        return False
    is_float = tensor.dtype in (torch.float32, torch.float64)
    return bool(is_float and tensor.numel() <= _MOST_ELEMENTS and tensor.data_ptr())


def _suspects(array: Any, text: str | None) -> list[int]:
    """Return the elements that could be tags, each as 64 bits: a narrower one is given twice."""
    np = sys.modules["numpy"]
    kind, width = array.dtype.kind, array.dtype.itemsize
    if kind == "c":
        return [*_suspects(array.real, text), *_suspects(array.imag, text)]
    if kind not in "fiu" or width not in (4, 8) or not array.dtype.isnative:
        return []
    bits = array.view(f"u{width}")
    if kind == "f":
        bits = bits[np.isnan(array)]
    elif width == 8:
        high, low = (bits >> 32).astype(np.int64), bits.astype(np.uint32)
        bits = high[(high >> 19 == 0xFFF) & (abs(low - high) < _MOST_ADDED)]
    else:
        bits = bits[bits >> 19 == 0xFFF]
    values: list[int] = np.unique(bits)[:_MOST_VALUES].tolist()
    if kind != "f" and width == 4 and text is not None:  # 32 bits can match by chance
        values = [value for value in values if str(value) in text]
    return values if (kind, width) == ("f", 8) else [value << 32 | value for value in values]
