"""How tensors `[batch, *grid, head, dim]` lie in memory, in the terms that kernels are compiled for."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._launcher import Parameter, Type

TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}
INT32_LIMIT = 2**31


def strides_of(x: Tensor) -> tuple[int, ...]:
    """The stride of a dim of size 1 is arbitrary, and must not spoil the alignment."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride()))


def alignment_of(x: Tensor, element_size: int) -> int:
    *outer, inner = strides_of(x)
    return math.gcd(16 // element_size, x.data_ptr() // x.element_size(), x.shape[-1], *outer) if inner == 1 else 1


def mappable(x: Tensor) -> bool:
    shape, strides = tensor_map(x)
    return x.numel() > 0 and max(shape) < INT32_LIMIT and all(strides)


def tensor_map(x: Tensor) -> tuple[list[int], list[int]]:
    """Shape and strides of `[batch, *grid, lane]`, where a lane runs through all the heads of a token."""
    lane = (x.shape[-2] - 1) * x.stride(-2) + x.shape[-1]
    return [*x.shape[:-2], lane], [*(stride if size > 1 else 8 for size, stride in zip(x.shape[:-2], x.stride())), 1]


def reach(x: Tensor, strides: tuple[int, ...]) -> int:
    """A bound on the offsets within one head of one batch row."""
    *grid, _, dim = strides[1:]
    return sum(length * stride for length, stride in zip(x.shape[1:], grid)) + x.shape[-1] * dim


def pointer_type(x: Tensor | None, alignment: int) -> Parameter:
    return None if x is None else Type(f"*{TYPE_NAMES[x.dtype]}", min(alignment * x.element_size(), 16))


def stride_types(strides: tuple[int, ...], alignment: int) -> Parameter:
    return *(Type("i64", alignment) for _ in strides[1:]), Type("i64")


def count_blocks(blocks: int, query: Tensor) -> int:
    if blocks >= INT32_LIMIT:
        raise ValueError(f"query of shape {list(query.shape)} needs more blocks than a GPU can launch")
    return blocks
