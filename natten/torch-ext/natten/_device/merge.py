"""The kernel behind `merge_attentions`. All tensors are contiguous."""

import triton
import triton.language as tl

from .numerics import NEG_INF, narrow


@triton.jit(do_not_specialize=["rows"])
def natten_merge(
    outputs: tl.tuple,
    lses: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.int64,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    dim = tl.program_id(1) * TILE + tl.arange(0, TILE)
    offset, inside = row[:, None] * DIM + dim[None, :], (row < rows)[:, None] & (dim < DIM)[None, :]
    top = tl.full((ROWS,), NEG_INF, tl.float32)
    for branch in tl.static_range(len(lses)):
        top = tl.maximum(top, tl.load(lses[branch] + row, row < rows, 0.0).to(tl.float32))
    top = tl.where(top == NEG_INF, 0.0, top)
    acc, total = tl.zeros((ROWS, TILE), tl.float32), tl.zeros((ROWS,), tl.float32)
    for branch in tl.static_range(len(lses)):
        own = tl.load(lses[branch] + row, row < rows, 0.0).to(tl.float32)
        values = tl.load(outputs[branch] + offset, inside, 0.0).to(tl.float32)
        weight = tl.exp(own - top)
        acc += tl.where((own == NEG_INF)[:, None], 0.0, values) * weight[:, None]
        total += weight
    tl.store(out + offset, narrow(acc / tl.where(total == 0, 1.0, total)[:, None], out.dtype.element_ty), inside)
    if tl.program_id(1) == 0:
        tl.store(lse + row, top + tl.log(total), row < rows)
