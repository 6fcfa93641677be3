"""Follows unwritten memory from ``torch.empty`` through the operators that read it.

Only marked storages are scanned, and only the view that is read. A mark says where to look, and
the scan says what is there, so memory that NumPy, NCCL or a custom kernel has filled is clean.
Nothing here depends on which allocator the memory came from. ``verdicts`` says what is a bug.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from arena_client.frameworks.torch.checks import patterns
from arena_client.frameworks.torch.checks.dispatch import Arguments, Keywords
from arena_client.frameworks.torch.checks.operators import Operator, Role, tensors_in
from arena_client.frameworks.torch.checks.scans import Extent, Scan, Scanner
from arena_client.frameworks.torch.checks.verdicts import (
    Allocation,
    Event,
    Holds,
    Input,
    Mark,
    Verdicts,
)

storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address

_TRANSPARENT = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)

Finish = Callable[[Any], None]


class Unwritten:
    """Callers hold a lock, and hide these operators with ``dispatch.unobserved``.

    Attributes:
        marks: By ``storage_id``. An entry goes when its storage does.
    """

    def __init__(self, scanner: Scanner, verdicts: Verdicts, site: Callable[[], int]) -> None:
        self.marks: dict[int, Mark] = {}
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._scanner = scanner
        self._verdicts = verdicts
        self._site = site

    def clear(self) -> None:
        self.marks.clear()
        self._storages.clear()

    def allocated(self, tensor: torch.Tensor, start: int = 0) -> None:
        """Fill and mark a tensor's storage, which is new from byte ``start`` on."""
        # The compiler's example inputs are never initialised.
        if not _scannable(tensor) or torch._guards.CompileContext.try_get():
            return
        nbytes = tensor.untyped_storage().nbytes()
        earlier = self._mark_of(tensor) if start else None
        if nbytes <= start or (earlier and earlier.holds is not Holds.PATTERN):
            return
        if earlier:
            word = earlier.word
        else:
            word = patterns.word_for(tensor) if start else patterns.word_for_new(tensor)
        patterns.fill(tensor, word, start)
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._set(
            tensor, Mark(Holds.PATTERN, word, Allocation(self._site(), nbytes), stream=stream)
        )

    def listing(self, tensor: torch.Tensor) -> None:
        """A list of a partly written buffer is only a copy, but a list of results is their use."""
        if (mark := self._mark_of(tensor)) and _scannable(tensor):
            decisive = Extent.ALL if mark.holds is Holds.PATTERN else Extent.SOME
            found = Input(mark, self._scan(tensor, mark), False, decisive, False)
            self._verdicts.add(Event("tolist()", self._site(), [found]))

    def before(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Finish | None:
        """Scan an operator's marked inputs. Return a function that marks its results."""
        if operator.name == "copy_" and _is_same_view(*args[:2]):  # which ends x[i] += y
            return None
        inputs: list[Input] = []
        written: list[torch.Tensor] = []
        replaced: list[tuple[torch.Tensor, Mark, bool]] = []
        unmarked = in_place = False
        for parameter in operator.parameters:
            ignored = operator.ignores(parameter, kwargs)
            for tensor in parameter.tensors(args, kwargs):
                mark = self._mark_of(tensor)
                if parameter.written:
                    written.append(tensor)
                    in_place |= not ignored
                if not mark or not self._prepare(tensor, mark):
                    unmarked |= not ignored
                elif not ignored:
                    inputs.append(self._input(operator, parameter.role, tensor, mark))
                elif parameter.written and not operator.resizes:
                    replaced.append((tensor, mark, operator.overwrites(parameter)))
        for tensor, mark, every_element in replaced:
            if mark.read:
                mark.read.masked = True
            if mark.holds is Holds.HIDDEN or (every_element and patterns.covers_storage(tensor)):
                self._forget(storage_id(tensor))

        for each in inputs:
            each.mark.clean |= each.whole and each.scan.extent is Extent.NONE
        inputs = [each for each in inputs if each.scan.extent is not Extent.NONE]
        if not inputs:
            return None
        # This is judged first, since the operator may raise.
        reader, site = str(operator), self._site()
        unanswered = all(i.scan.extent is None and i.mark.holds is Holds.PATTERN for i in inputs)
        follow = not operator.decides and (not unanswered or self._verdicts.worth_following(site))
        if not follow or any(each.decisive for each in inputs):
            self._verdicts.add(Event(reader, site, inputs))
        if not follow:
            return None
        event = Event(reader, site, inputs, moves=operator.moves(args), in_place=in_place)
        event.by_library = _called_by_a_library()
        # Another operand may be a mask that removes the bad values, and nothing would show that.
        traceable = operator.unmaskable or not (unmarked or operator.selects)
        return functools.partial(self._after, operator, event, args, written, traceable)

    def _input(self, operator: Operator, role: Role, tensor: torch.Tensor, mark: Mark) -> Input:
        decisive = None
        if operator.decides or (role is Role.INDEX and mark.holds is Holds.PATTERN):
            decisive = Extent.SOME
        copied = mark.holds is Holds.PATTERN and (operator.copies or operator.selects)
        visible = mark.holds is not Holds.HIDDEN and (copied or patterns.carries_nan(tensor))
        hides = role is not Role.VALUE or not visible
        return Input(
            mark, self._scan(tensor, mark), patterns.covers_storage(tensor), decisive, hides
        )

    def _after(
        self,
        operator: Operator,
        event: Event,
        args: Arguments,
        written: list[torch.Tensor],
        traceable: bool,
        result: Any,
    ) -> None:
        distinct = {id(each): each for each in (*written, *tensors_in(result))}
        outputs = list(filter(_scannable, distinct.values()))
        event.hides = any(each.hides for each in event.inputs)
        only_patterns = all(each.mark.holds is Holds.PATTERN for each in event.inputs)
        copies, floats = event.moves and only_patterns, any(map(patterns.carries_nan, outputs))
        for n, each in enumerate(event.inputs):
            if each.hides or not (copies or floats):
                event.inputs[n] = each._replace(decisive=each.decisive or Extent.ALL)
        marked = []
        for tensor in outputs:
            scan = None
            if copies and not event.hides:
                mark = self._copied(operator, event.inputs[0].mark, args, tensor)
            elif not event.hides and patterns.carries_nan(tensor):
                mark = Mark(Holds.NANS)
                # A copy from a GPU may not have arrived yet, so it is scanned when it is read.
                if tensor.is_cuda or event.inputs[0].scan.extent is not None:
                    scan = self._scan(tensor, mark)
            elif traceable and not operator.name.startswith(("_foreach", "_fused")):
                mark = Mark(Holds.HIDDEN)
            else:
                mark = Mark(Holds.NANS)  # which is not stored, and so ends the trail
                event.outputs.append((mark, Scan(Extent.NONE)))
                continue
            event.masks |= event.moves and not patterns.covers_storage(tensor)
            event.outputs.append((mark, scan))
            marked.append((tensor, mark))
        self._verdicts.add(event)
        for tensor, mark in marked:
            # A mark that may yet prove clean must not replace what is known of the other elements.
            certain = mark.read or (not operator.selects and patterns.covers_storage(tensor))
            if not mark.obsolete and (certain or not self._mark_of(tensor)):
                self._set(tensor, mark)

    def _copied(self, operator: Operator, of: Mark, args: Arguments, copy: torch.Tensor) -> Mark:
        """Mark a copy of unwritten memory, and restore the pattern if a cast has changed it."""
        if operator.name not in ("_to_copy", "copy_"):
            return Mark(Holds.PATTERN, of.word)
        source, earlier = args[operator.name == "copy_"], self._mark_of(copy)
        word = of.word if source.dtype == copy.dtype else patterns.word_for(copy)
        if earlier and earlier.holds is Holds.PATTERN:
            word = earlier.word
        if source.dtype != copy.dtype or word != of.word:
            shown = patterns.shows_in_elements
            if not (shown(source, of.word) and shown(copy, word)):
                return Mark(Holds.HIDDEN)
            if copy.is_cuda or source.is_cpu:  # a mask could not reach the host without a wait
                where = patterns.unwritten_elements(source, of.word)
                patterns.fill_where(copy, word, where.to(copy.device, non_blocking=True))
        return Mark(Holds.PATTERN, word)

    def _scan(self, tensor: torch.Tensor, mark: Mark) -> Scan:
        if mark.holds is Holds.PATTERN:
            return self._scanner.scan(patterns.unwritten(tensor, mark.word))
        if mark.holds is Holds.HIDDEN:  # any part of it may be the good part
            return Scan(Extent.SOME if patterns.covers_storage(tensor) else Extent.NONE)
        if patterns.carries_nan(tensor):
            return self._scanner.scan(patterns.nans(tensor))
        return Scan(Extent.NONE)

    def _prepare(self, tensor: torch.Tensor, mark: Mark) -> bool:
        """Order the current stream after the tensor's fill, and return whether to scan it."""
        if not _scannable(tensor):
            if mark.holds is Holds.HIDDEN:
                self._forget(storage_id(tensor))
            return False
        if mark.stream and (stream := torch.cuda.current_stream(tensor.device)) != mark.stream:
            stream.wait_stream(mark.stream)
            mark.stream = None
        return True

    def _mark_of(self, tensor: torch.Tensor) -> Mark | None:
        mark = self.marks.get(key := storage_id(tensor))
        if mark and mark.obsolete:
            self._forget(key)
            return None
        return mark

    def _set(self, tensor: torch.Tensor, mark: Mark) -> None:
        key = storage_id(tensor)
        self._storages[key] = weakref.ref(tensor.untyped_storage(), lambda _: self._forget(key))
        self.marks[key] = mark

    def _forget(self, key: int) -> None:
        self.marks.pop(key, None)
        self._storages.pop(key, None)


def _scannable(tensor: torch.Tensor) -> bool:
    if not (patterns.is_dense(tensor) and tensor.numel() and tensor.untyped_storage().nbytes()):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_same_view(one: torch.Tensor, other: object) -> bool:
    return isinstance(other, torch.Tensor) and one.device == other.device and one.is_set_to(other)


def _called_by_a_library() -> bool:
    """Libraries compute on weights that they are about to load, and drop the results unused."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_TRANSPARENT):
        frame = frame.f_back
    return "-packages" + os.sep in frame.f_code.co_filename
