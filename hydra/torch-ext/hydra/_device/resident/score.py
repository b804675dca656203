"""Scoring pages from the index: for each query row, the log2 of a page's sum of weights.

The codes are never converted. Masked out of its byte, code `j` is the bit pattern of the bf16 `code * 4^j * 2^-133`,
a subnormal that tensor cores take at full speed. A block's steps go into q, and its bases into one more product.
"""

import triton
import triton.language as tl

from ..._common.device.numerics import INTERPRETED, LOG2E, NEG_INF, dot, finite_or_zero, multiply, narrow
from ..._common.device.ptx import follow_previous_kernel, log2
from ..memory import View, address, aligned, load_rows
from .layout import RANKS, Budget, count_pages

# q is multiplied by this, to keep its products with the codes within fp32's range. Products of q and a key then
# overflow from 2^67 on.
BOOST = tl.constexpr(2.0**60)


@triton.constexpr_function
def unpacking_ptx(mask: int) -> str:
    """Return PTX that widens four bytes to two pairs of 16 bits, and keeps the bits of `mask` in each."""
    widen = "{ .reg .b32 a, b; prmt.b32 a, $2, 0, 0x4140; prmt.b32 b, $2, 0, 0x4342;"
    return f"{widen} and.b32 $0, a, {mask * 0x10001}; and.b32 $1, b, {mask * 0x10001}; }}"


@triton.jit
def code_scores(packed: tl.tensor, q_steps: tl.tensor, log2_scale: tl.tensor, J: tl.constexpr) -> tl.tensor:
    """Return the scores of the `J`th token of each byte, without what the bases add."""
    MASK: tl.constexpr = 3 << 2 * J
    if INTERPRETED:  # It widens bf16 subnormals wrongly.
        codes = ((packed & MASK).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        q_steps = q_steps.to(tl.float32)
    else:  # The compiler would widen the bytes one by one.
        codes = tl.inline_asm_elementwise(unpacking_ptx(MASK), "=r,=r,r", [packed], tl.bfloat16, is_pure=True, pack=4)
    # The power of two undoes the subnormal's 2^-133, `BOOST`, and the code's place in its byte.
    return dot(codes, q_steps, None, "ieee") * (log2_scale * 2.0 ** (133 - 60 - 2 * J))


@triton.jit
def page_scores(
    packed: tl.tensor, base: tl.tensor, step: tl.tensor, q: tl.tensor, log2_scale: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Return the log2 of the sum of weights for each page of a block and each query row.

    `packed` has one row of bytes of each page in turn, so most of a page's sum stays within a thread.
    """
    BYTES: tl.constexpr = V.page_size // 4
    PAGES: tl.constexpr = V.block // V.page_size
    q_steps = multiply(q, step[None, :]).T
    a = code_scores(packed, q_steps, log2_scale, 0)
    b = code_scores(packed, q_steps, log2_scale, 1)
    c = code_scores(packed, q_steps, log2_scale, 2)
    d = code_scores(packed, q_steps, log2_scale, 3)
    bases = tl.broadcast_to(base[None, :], V.block // 4, V.dim.tile)
    base_scores = dot(bases, q.T, None, "ieee") * (log2_scale / BOOST)
    byte_max = tl.maximum(tl.maximum(a, b), tl.maximum(c, d))
    byte_sum = tl.exp2(a - byte_max) + tl.exp2(b - byte_max) + tl.exp2(c - byte_max) + tl.exp2(d - byte_max)
    byte_max = (byte_max + base_scores).reshape(BYTES, PAGES, V.rows)
    byte_sum = byte_sum.reshape(BYTES, PAGES, V.rows)
    page_max = tl.max(byte_max, 0)
    return page_max + log2(tl.sum(byte_sum * tl.exp2(byte_max - page_max[None]), 0))


@triton.jit
def log2_sum(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Return the log2 of the sum of `weights * 2^x` over the first dim."""
    largest = finite_or_zero(tl.max(x, 0))
    return largest + log2(tl.sum(weights * tl.exp2(x - largest), 0))


@triton.jit
def hydra_resident_score(
    q: View,
    lengths: tl.tensor,
    codes: tl.tensor,
    levels: tl.tensor,
    scores: tl.tensor,
    partial_lse: tl.tensor,
    histogram: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    blocks: tl.tensor,
    query_rows: tl.tensor,
    parts: tl.tensor,
    padded_pages: tl.tensor,
    kv_heads: tl.tensor,
    budget: Budget,
    V: tl.constexpr,
) -> None:
    """Score the pages of every `parts`th block, for one tile of a KV row's query rows.

    A program also leaves the log2 of its sum over those pages in `partial_lse`, and clears the next kernel's histogram.
    """
    PAGES: tl.constexpr = V.block // V.page_size
    BYTES: tl.constexpr = V.block // 4 * V.dim.size
    tiles = tl.cdiv(query_rows, V.rows)
    item = tl.program_id(0) // parts
    part = tl.program_id(0) % parts
    kv_row = item // tiles
    query_row = item % tiles * V.rows + tl.arange(0, V.rows)
    codes += kv_row.to(tl.int64) * blocks * BYTES
    levels += kv_row.to(tl.int64) * blocks * 2 * V.dim.size
    follow_previous_kernel(V)
    _, older, dropped = count_pages(lengths, kv_row // kv_heads, budget, V)
    q_view = aligned(q, True)
    head = kv_row % kv_heads * group + query_row % group
    addresses = address(q_view, kv_row // kv_heads, head, query_row // group)
    queries = load_rows(q_view, addresses, query_row < query_rows, V.dim)
    queries = narrow(queries.to(tl.float32) * BOOST, tl.bfloat16)

    byte = tl.arange(0, V.block // 4)
    page = tl.arange(0, PAGES)[:, None]
    column = tl.arange(0, V.dim.tile)
    interleaved_byte = byte % PAGES * (V.page_size // 4) + byte // PAGES  # `page_scores` wants the pages in turn.
    codes += interleaved_byte[:, None] * V.dim.size + column
    scores += (item.to(tl.int64) * padded_pages + page) * V.rows + tl.arange(0, V.rows)
    row_max = tl.full((PAGES, V.rows), NEG_INF, tl.float32)
    row_sum = tl.zeros((PAGES, V.rows), tl.float32)
    scored_blocks = tl.where(dropped > 0, tl.cdiv(older, PAGES), 0)
    for block in tl.range(part, scored_blocks, parts, num_stages=V.stages):
        at = tl.cast(block, tl.int64)
        in_dim = column < V.dim.size
        packed = tl.load(codes + at * BYTES, in_dim[None, :], 0)
        base = tl.load(levels + at * 2 * V.dim.size + column, in_dim, 0)
        step = tl.load(levels + (at * 2 + 1) * V.dim.size + column, in_dim, 0)
        page_lse = page_scores(packed, base, step, queries, scale * LOG2E, V)
        page_lse = tl.where(page < older - block * PAGES, page_lse, NEG_INF)
        tl.store(scores + at * (PAGES * V.rows), page_lse)
        new_max = tl.maximum(row_max, page_lse)
        shift = finite_or_zero(new_max)
        row_sum = row_sum * tl.exp2(row_max - shift) + tl.exp2(page_lse - shift)
        row_max = new_max
    tl.store(partial_lse + tl.program_id(0).to(tl.int64) * V.rows + tl.arange(0, V.rows), log2_sum(row_max, row_sum))
    if part == 0:
        tl.store(histogram + kv_row.to(tl.int64) * RANKS + tl.arange(0, RANKS), 0)
