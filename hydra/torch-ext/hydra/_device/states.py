"""The kernel behind `merge_states`."""

import triton
import triton.language as tl

from .numerics import NEG_INF, finite_or_zero, narrow


@triton.jit
def offset(index: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2]


@triton.jit(do_not_specialize=["rows", "heads", "queries"])
def hydra_merge_states(
    outputs: tl.tuple,
    output_strides: tl.tuple,
    lses: tl.tuple,
    lse_strides: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.int64,
    heads: tl.int64,
    queries: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1).to(tl.int64) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    index, live = (row // queries // heads, row // queries % heads, row % queries), row < rows
    inside = live[:, None] & (column < WIDTH)

    top = tl.full((BLOCK_ROWS,), NEG_INF, tl.float32)
    for i in tl.static_range(len(lses)):
        top = tl.maximum(top, tl.load(lses[i] + offset(index, lse_strides[i]), live, NEG_INF))
    base = finite_or_zero(top)

    acc = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    total = tl.zeros((BLOCK_ROWS,), tl.float32)
    for i in tl.static_range(len(lses)):
        state_lse = tl.load(lses[i] + offset(index, lse_strides[i]), live, NEG_INF)
        pointers = outputs[i] + offset(index, output_strides[i])[:, None] + column * output_strides[i][3]
        output = tl.load(pointers, inside, 0.0).to(tl.float32)
        weight = tl.exp(state_lse - base)
        acc += tl.where(state_lse[:, None] == NEG_INF, 0.0, output * weight[:, None])
        total += weight

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    tl.store(out + row[:, None] * WIDTH + column, narrow(acc / total[:, None], out.dtype.element_ty), inside)
    if tl.program_id(1) == 0:
        tl.store(lse + row, tl.where(empty, NEG_INF, base + tl.log(total)), live)
