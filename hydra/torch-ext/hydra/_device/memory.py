"""Addressing tensors, and ordering reads after the previous kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class View(NamedTuple):
    """A tensor as `[batch, head, token, dim]`."""

    base: tl.tensor
    b: tl.tensor
    h: tl.tensor
    t: tl.tensor
    d: tl.tensor


@triton.jit
def follow_previous_kernel(V: tl.constexpr) -> None:
    """Under programmatic dependent launch a kernel starts early, and may load or store only after this."""
    if V.dependent_launch:
        gdc_wait()
        # At once: blocks that start as ours end crowd onto the first free multiprocessors, and run 4% slower.
        gdc_launch_dependents()


@triton.jit
def view(base: tl.tensor, b: tl.tensor, h: tl.tensor, t: tl.tensor, d: tl.tensor, ALIGNED: tl.constexpr) -> View:
    """With the strides in a form from which the compiler can tell that 16-byte loads are safe."""
    if ALIGNED:
        N: tl.constexpr = 16 if base.dtype.element_ty.primitive_bitwidth == 8 else 8
        return View(base, b // N * N, h // N * N, t // N * N, 1)
    else:
        return View(base, b, h, t, d)


@triton.jit
def address(x: View, outer: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    return x.base + outer.to(tl.int64) * x.b + head.to(tl.int64) * x.h + token.to(tl.int64) * x.t


@triton.jit
def load_rows(x: View, addresses: tl.tensor, wanted: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Unwanted rows read as zeros: they may hold NaN, which a zero weight would not remove."""
    column = tl.arange(0, V.block_d)
    return tl.load(addresses[:, None] + column.to(tl.int64) * x.d, wanted[:, None] & (column < V.head_dim), 0)


@triton.jit
def heads_first_index(outer: tl.tensor, head: tl.tensor, token: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """Into a contiguous `[batch, heads, tokens]`. `shape` has the last two."""
    return (outer.to(tl.int64) * shape[0] + head) * shape[1] + token


@triton.jit
def result_index(outer: tl.tensor, head: tl.tensor, token: tl.tensor, shape: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """Among the rows of a contiguous tensor in the caller's order of dims."""
    if V.tokens_first:
        return (outer.to(tl.int64) * shape[1] + token) * shape[0] + head
    else:
        return heads_first_index(outer, head, token, shape)


@triton.jit
def result_rows(
    base: tl.tensor, outer: tl.tensor, head: tl.tensor, token: tl.tensor, shape: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    return base + result_index(outer, head, token, shape, V)[:, None] * V.head_dim + tl.arange(0, V.block_d)


@triton.jit
def inside(live: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return live[:, None] & (tl.arange(0, V.block_d) < V.head_dim)


@triton.jit
def prefetch_rows(addresses: tl.tensor, wanted: tl.tensor, V: tl.constexpr) -> None:
    """The rows must be dense."""
    LINE: tl.constexpr = 1024 // addresses.dtype.element_ty.primitive_bitwidth
    column = tl.arange(0, (V.block_d + LINE - 1) // LINE) * LINE
    prefetch(addresses[:, None] + column, wanted[:, None] & (column < V.head_dim))


@triton.jit
def prefetch(addresses: tl.tensor, wanted: tl.tensor) -> None:
    """Start moving their lines to the L2. It is coherent, so earlier writes may be pending."""
    tl.inline_asm_elementwise(
        "{ .reg .pred wanted; setp.ne.s32 wanted, $2, 0; @wanted prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [addresses, wanted.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
