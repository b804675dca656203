# Generated from common/parameters.py by `scripts/run sync`. Edit that file, not this one.
"""A kernel's arguments, described once with their types.

Triton would compile a kernel again whenever an integer became 1 or a multiple of 16. We state the types instead, so one
compilation serves all sizes. An argument is one of these:

- an `int`, a `float` or None, which is the same in every launch and has the type i32, fp32 or constexpr;
- an `int64(...)`, which is also the same in every launch;
- a `pointer(...)` or a `per_call(...)`, which names a keyword of the launch, or an attribute of one;
- a tuple or a NamedTuple of such arguments, which the kernel gets as that record.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

INT32_LIMIT = 2**31
# The most that a kernel gains from knowing an address's alignment: its widest loads have this many bytes.
ALIGNED = 16

# Triton has no e4m3 type below sm_89, so kernels take those codes as bytes.
TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "u8",
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


class HasDtype(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...


@dataclass(frozen=True)
class Type:
    """An argument's type in Triton's notation, and what divides its value, or its address in bytes."""

    name: str
    divisor: int = 1


INT32 = Type("i32")
INT64 = Type("i64")
FLOAT32 = Type("fp32")


@dataclass(frozen=True)
class Fixed:
    value: int
    type: Type


@dataclass(frozen=True)
class PerCall:
    path: str
    type: Any  # A `Type`, a record of them, or None for an argument that is always None.
    convert: Callable[[Any], Any] | None = None

    @property
    def is_pointer(self) -> bool:
        return isinstance(self.type, Type) and self.type.name.startswith("*")


def int64(value: int, divisor: int = 1) -> Any:
    return Fixed(value, Type("i64", divisor))


def per_call(path: str, kind: Any) -> Any:
    """Describe a value that each launch gives. `kind` is its `Type`, or a record of types."""
    return PerCall(path, kind)


def pointer(path: str, like: torch.dtype | HasDtype | None, alignment: int = 1) -> Any:
    """Describe a tensor that each launch gives, with the dtype of `like`. If that is None, the kernel gets None."""
    if like is None:
        return PerCall(path, None)
    dtype = like if isinstance(like, torch.dtype) else like.dtype
    return PerCall(path, Type(f"*{TYPE_NAMES[dtype]}", min(alignment, ALIGNED)))


def type_of(argument: Any) -> Any:
    """Return an argument's `Type`, the same record of types, or None."""
    if argument is None:
        return None
    if isinstance(argument, (Fixed, PerCall)):
        return argument.type
    if isinstance(argument, tuple):
        return same_record(argument, map(type_of, argument))
    if isinstance(argument, float):
        return FLOAT32
    if not -INT32_LIMIT <= argument < INT32_LIMIT:
        raise OverflowError(f"{argument} does not fit a kernel's 32-bit argument")
    return INT32


def leaves_of(argument: Any) -> Iterator[Any]:
    """Yield what an argument or a type holds, in order and without its records."""
    if isinstance(argument, tuple):
        for field in argument:
            yield from leaves_of(field)
    else:
        yield argument


def same_record(record: tuple[Any, ...], fields: Iterable[Any]) -> Any:
    """Return a tuple of the same class as `record`, with other fields."""
    return tuple.__new__(type(record), fields)
