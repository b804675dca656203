"""Addressing tensors. `DIM` is the `Dim` of a tensor's last axis: `V.qk` for queries and keys, and `V.v` for values."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.ptx import prefetch


class Strides(NamedTuple):
    """In elements, whatever the order of the caller's dims."""

    batch: tl.tensor
    head: tl.tensor
    token: tl.tensor
    dim: tl.tensor


class View(NamedTuple):
    """A tensor as `[batch, head, token, dim]`."""

    pointer: tl.tensor
    strides: Strides


class ResultShape(NamedTuple):
    """The sizes that place a row in a contiguous result."""

    heads: tl.tensor
    tokens: tl.tensor


@triton.jit
def aligned(x: View, ALIGNED: tl.constexpr) -> View:
    """Return the same view. If it is `ALIGNED`, the compiler can tell from its strides that 16-byte loads are safe."""
    if ALIGNED:
        N: tl.constexpr = 16 if x.pointer.dtype.element_ty.primitive_bitwidth == 8 else 8
        strides = Strides(
            batch=x.strides.batch // N * N,
            head=x.strides.head // N * N,
            token=x.strides.token // N * N,
            dim=1,
        )
        return View(x.pointer, strides)
    else:
        return x


@triton.jit
def address(x: View, outer: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (
        x.pointer
        + outer.to(tl.int64) * x.strides.batch
        + head.to(tl.int64) * x.strides.head
        + token.to(tl.int64) * x.strides.token
    )


@triton.jit
def load_rows(x: View, addresses: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Load a tile. Unwanted rows read as zeros, since they may hold NaN, which a weight of 0 would not remove."""
    tl.static_assert(DIM.size <= DIM.tile, "a head dim must fit in one tile")
    column = tl.arange(0, DIM.tile)
    return tl.load(addresses[:, None] + column.to(tl.int64) * x.strides.dim, wanted[:, None] & (column < DIM.size), 0)


@triton.jit
def heads_first_index(outer: tl.tensor, head: tl.tensor, token: tl.tensor, shape: ResultShape) -> tl.tensor:
    """Return the index into a contiguous `[batch, heads, tokens]`."""
    return (outer.to(tl.int64) * shape.heads + head) * shape.tokens + token


@triton.jit
def result_index(outer: tl.tensor, head: tl.tensor, token: tl.tensor, shape: ResultShape, V: tl.constexpr) -> tl.tensor:
    """Return the index among the rows of a contiguous tensor, whose dims are in the caller's order."""
    if V.tokens_first:
        return (outer.to(tl.int64) * shape.tokens + token) * shape.heads + head
    else:
        return heads_first_index(outer, head, token, shape)


@triton.jit
def row_pointers(base: tl.tensor, index: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Return the pointers to these rows of a contiguous tensor."""
    return base + index[:, None] * DIM.size + tl.arange(0, DIM.tile)


@triton.jit
def inside(live: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Return the mask of a tile's real elements."""
    return live[:, None] & (tl.arange(0, DIM.tile) < DIM.size)


@triton.jit
def prefetch_rows(addresses: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> None:
    """Start moving dense rows to the L2."""
    LINE: tl.constexpr = 1024 // addresses.dtype.element_ty.primitive_bitwidth
    column = tl.arange(0, (DIM.tile + LINE - 1) // LINE) * LINE
    prefetch(addresses[:, None] + column, wanted[:, None] & (column < DIM.size))
