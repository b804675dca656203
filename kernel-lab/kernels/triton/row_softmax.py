"""out = exp(x - max) / sum(exp(x - max)) along each row.

No element can be written before the whole row has been read. One kernel holds whole rows in registers. The other reads
a row twice, in chunks, and counts on the cache for the second time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from reference.checks import check_matrix

from .common import narrow, readable

MIN_BLOCK, MAX_BLOCK = 2048, 16384  # elements that a program holds at once
NEG_INF = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
ALIGN = tl.constexpr(16)  # Triton moves 16 bytes at a time only if it can prove that offsets are such multiples.


@triton.jit
def whole_rows_kernel(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    index, inside = row * columns + column, (row < rows) & (column < columns)
    values = tl.load(x + index, inside, NEG_INF).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 1, keep_dims=True))
    scale = 1 / tl.sum(weights, 1, keep_dims=True)
    tl.store(out + index, narrow(weights * scale, out.dtype.element_ty), inside)


@triton.jit
def _absorb(top: tl.tensor, total: tl.tensor, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The online softmax: `total` is the sum of exp(x - top) so far, and shrinks when the maximum rises."""
    higher = tl.maximum(top, tl.max(values))
    return higher, total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))


@triton.jit
def chunked_kernel(x: tl.tensor, out: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr) -> None:
    # The row is an aligned body between two short edges, so an odd width is slow only at the edges.
    start = tl.program_id(0).to(tl.int64) * columns
    body, body_end = tl.cdiv(start, ALIGN) * ALIGN, (start + columns) // ALIGN * ALIGN
    edge = tl.arange(0, 2 * ALIGN) - ALIGN
    edge += tl.where(edge < 0, body, body_end)
    in_row = (edge >= start) & (edge < start + columns)
    edge_values = tl.load(x + edge, in_row, NEG_INF).to(tl.float32)

    top, total = tl.full((), LOWEST, tl.float32), 0.0  # finite, since -inf minus -inf is NaN
    chunks, offset = tl.cdiv(body_end - body, BLOCK), tl.arange(0, BLOCK)
    for chunk in range(chunks):
        index = body + chunk * BLOCK + offset
        values = tl.load(x + index, index < body_end, NEG_INF, eviction_policy="evict_last").to(tl.float32)
        top, total = _absorb(top, total, values)
    top, total = _absorb(top, total, edge_values)

    # Backwards, since the last chunks are the likeliest to be in the cache still.
    scale = 1 / total
    for chunk in range(chunks):
        index = body + (chunks - 1 - chunk) * BLOCK + offset
        values = tl.load(x + index, index < body_end, NEG_INF, eviction_policy="evict_first").to(tl.float32)
        tl.store(out + index, narrow(tl.exp(values - top) * scale, out.dtype.element_ty), index < body_end)
    tl.store(out + edge, narrow(tl.exp(edge_values - top) * scale, out.dtype.element_ty), in_row)


def triton_row_softmax(x: Tensor) -> Tensor:
    """The softmax of each row of a matrix, computed in fp32."""
    check_matrix(x)
    x = readable("x", x)
    rows, columns = x.shape
    out = x.new_empty(rows, columns)
    if out.numel() == 0:
        return out
    with torch.cuda.device_of(x):
        if columns <= (MIN_BLOCK if columns % ALIGN.value else MAX_BLOCK):
            block = triton.next_power_of_2(columns)
            together, warps = max(MIN_BLOCK // block, 1), min(max(block // 512, 4), 16)
            whole_rows_kernel[(triton.cdiv(rows, together),)](x, out, rows, columns, together, block, num_warps=warps)
        else:
            # From 2 to 4 chunks where that fits, so that a last one which is nearly empty wastes little.
            block = min(max(triton.next_power_of_2(columns + 1) // 4, MIN_BLOCK), MAX_BLOCK)
            chunked_kernel[(rows,)](x, out, columns, block, num_warps=max(block // 1024, 4))
    return out
