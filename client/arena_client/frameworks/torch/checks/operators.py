"""What each of PyTorch's operators does with its arguments, from its schema and its name."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALLOCATORS = _names("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
_RESIZERS = _names("resize_ resize_as_")
# These read no elements and call nothing that does. Some take arguments that Python cannot hold.
_UNWATCHED = _names(
    "set_ set_data record_stream is_pinned is_set_to is_same_size is_coalesced dense_dim "
    "sparse_dim _nnz _unsafe_view _reshape_alias unsafe_split unsafe_split_with_sizes lift "
    "_lazy_clone _has_same_storage_numel _assert_tensor_metadata as_strided_ squeeze_ unsqueeze_ "
    "t_ transpose_ detach_ qscheme"
)
_READS_ONLY_SHAPES = re.compile(r"_?new_.*|.*_like|resize_|resize_as_|zero|fill")
_OVERWRITERS = _names(
    "copy_ copy fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ geometric_ cauchy_ "
    "log_normal_ _foreach_zero_ _foreach_copy_"
)
_PARTIAL_WRITERS = _names(
    "index_put_ _index_put_impl_ put_ index_copy_ index_fill_ masked_fill_ masked_scatter_ "
    "scatter_ tril_ triu_"
)
# Every element of the input reaches the result.
_COPIERS = _names(
    "clone _to_copy copy_ copy _foreach_copy_ cat stack _chunk_cat repeat roll flip rot90 "
    "_pin_memory lift_fresh_copy block_diag diag_embed pixel_shuffle pixel_unshuffle"
)
_SELECTORS = _PARTIAL_WRITERS | _names(
    "index _unsafe_index index_select gather take embedding where masked_select masked_fill "
    "masked_scatter index_put _unsafe_index_put put index_copy index_fill scatter slice_scatter "
    "select_scatter diagonal_scatter as_strided_scatter tril triu constant_pad_nd im2col "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d narrow_copy slice_copy select_copy split_with_sizes_copy view_copy"
)
# No value of one operand makes the other irrelevant, as a zero does in a product.
_UNMASKABLE = _names("add sub rsub eq ne lt le gt ge bitwise_xor index_add scatter_add")
_INDICES = _names("index indices offsets")
_CONDITIONS = _names("condition mask")


class Role(enum.Enum):
    VALUE = enum.auto()
    INDEX = enum.auto()
    CONDITION = enum.auto()
    UNREAD = enum.auto()


class Parameter(NamedTuple):
    """A parameter that takes a tensor or a list of tensors."""

    name: str
    position: int
    role: Role
    written: bool

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
        value = args[self.position] if self.position < len(args) else kwargs.get(self.name)
        return tensors_in(value)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def is_watched(qualified: str) -> bool:
    """Return whether an operator, such as ``aten::add.Tensor``, reads or makes elements itself."""
    space, _, name = qualified.partition("::")
    name, _, overload = name.partition(".")
    if space != "aten" or name in _UNWATCHED or name.startswith("sym_"):
        return False
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    if has_kernel(qualified, "CompositeImplicitAutograd") and not has_kernel(qualified, "CPU"):
        return False
    returns = _C._get_schema(f"aten::{name}", overload).returns
    return not any(each.alias_info and not each.alias_info.is_write for each in returns)


class Operator:
    """One overload. Most are never called, so the schema is read at the first call."""

    def __init__(self, qualified: str) -> None:
        self.name, _, self._overload = qualified.removeprefix("aten::").partition(".")
        self.allocates = self.name in _ALLOCATORS and self._overload != "out"
        self.resizes = self.name in _RESIZERS

    @cached_property
    def overload(self) -> Any:
        return getattr(getattr(torch.ops.aten, self.name), self._overload or "default")

    @cached_property
    def redispatch(self) -> Any:
        handle = _C._dispatch_find_schema_or_throw(f"aten::{self.name}", self._overload)
        return handle.redispatch_boxed

    @cached_property
    def _schema(self) -> Any:
        return _C._get_schema(f"aten::{self.name}", self._overload)

    @cached_property
    def takes_numbers(self) -> bool:
        return bool(_C._should_allow_numbers_as_tensors(self.name))

    @cached_property
    def operands(self) -> tuple[int, ...]:
        """The positions of the arguments that must be single tensors."""
        arguments = enumerate(self._schema.arguments)
        return tuple(n for n, a in arguments if str(a.type) == "Tensor" and not a.kwarg_only)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(
            Parameter(each.name, position, self._role(each, position), each.is_write)
            for position, each in enumerate(self._schema.arguments)
            if "Tensor" in str(each.type)
        )

    def _role(self, argument: Any, position: int) -> Role:
        if argument.is_out or argument.name == "noise":  # rrelu draws its noise into an argument
            return Role.UNREAD
        if position == 0 and self.name in _OVERWRITERS | _PARTIAL_WRITERS:
            return Role.UNREAD
        if _READS_ONLY_SHAPES.fullmatch(self.name):
            return Role.UNREAD
        if argument.name in _INDICES or (argument.name == "target" and "nll_loss" in self.name):
            return Role.INDEX
        return Role.CONDITION if argument.name in _CONDITIONS else Role.VALUE

    def ignores(self, parameter: Parameter, kwargs: dict[str, Any]) -> bool:
        """Return whether this call leaves an argument's elements unread."""
        return parameter.role is Role.UNREAD or (not parameter.position and kwargs.get("beta") == 0)

    def overwrites(self, parameter: Parameter) -> bool:
        """Return whether every element of an argument is replaced."""
        return parameter.name == "out" or (not parameter.position and self.name in _OVERWRITERS)

    def moves(self, args: tuple[Any, ...]) -> bool:
        """Return whether this call only copies elements, and computes nothing from them."""
        accumulates = "put" in self.name and len(args) > 3 and args[3] is True
        return (self.copies or self.selects) and not accumulates and "reduce" not in self._overload

    @cached_property
    def copies(self) -> bool:
        return self.name in _COPIERS

    @cached_property
    def selects(self) -> bool:
        return self.name in _SELECTORS

    @cached_property
    def unmaskable(self) -> bool:
        return self.copies or self.name.removesuffix("_") in _UNMASKABLE

    @cached_property
    def decides(self) -> bool:
        """Whether its result is a Python value, as with ``item`` and ``equal``."""
        returns = self._schema.returns
        return bool(returns) and not any("Tensor" in str(each.type) for each in returns)

    def __str__(self) -> str:
        return "item()" if self.name == "_local_scalar_dense" else f"aten::{self.name}"
