# Generated from common/device/merge.py by `scripts/run sync`. Edit that file, not this one.
"""The kernel that merges attention over disjoint sets of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .numerics import NEG_INF, finite_or_zero, narrow


class State(NamedTuple):
    """The attention over one set of keys: an output `[outer, middle, inner, width]`, and its lse."""

    out: tl.tensor
    out_strides: tl.tuple
    lse: tl.tensor
    lse_strides: tl.tuple


@triton.jit
def offset(index: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2]


@triton.jit
def load_lse(state: State, index: tl.tuple, live: tl.tensor) -> tl.tensor:
    return tl.load(state.lse + offset(index, state.lse_strides), live, NEG_INF).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def merge_states(
    states: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.int64,
    middle: tl.int64,
    inner: tl.int64,
    FLAT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Merge a tile of rows and columns, weighing each state by its lse. If `FLAT`, only the inner stride is used."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1).to(tl.int64) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    if FLAT:  # This spares three divisions of 64 bits.
        index = 0, 0, row
    else:
        index = row // inner // middle, row // inner % middle, row % inner
    live = row < rows
    inside = live[:, None] & (column < WIDTH)

    row_max = tl.full((BLOCK_ROWS,), NEG_INF, tl.float32)
    for i in tl.static_range(len(states)):
        row_max = tl.maximum(row_max, load_lse(states[i], index, live))
    base = finite_or_zero(row_max)

    acc = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    row_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    for i in tl.static_range(len(states)):
        own_lse = load_lse(states[i], index, live)
        pointers = states[i].out + offset(index, states[i].out_strides)[:, None] + column * states[i].out_strides[3]
        own_out = tl.load(pointers, inside, 0.0).to(tl.float32)
        weight = tl.exp(own_lse - base)
        # A state without keys may hold anything.
        acc += tl.where(own_lse[:, None] == NEG_INF, 0.0, own_out * weight[:, None])
        row_sum += weight

    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    tl.store(out + row[:, None] * WIDTH + column, narrow(acc / row_sum[:, None], out.dtype.element_ty), inside)
    if tl.program_id(1) == 0:
        tl.store(lse + row, tl.where(empty, NEG_INF, base + tl.log(row_sum)), live)
