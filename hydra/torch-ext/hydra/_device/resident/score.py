"""Scoring pages from the index: for each query row, the log2 of a page's sum of weights.

The codes are never converted. Masked out of its byte, code `j` is the bit pattern of the bf16 `code * 4^j * 2^-133`,
a subnormal that tensor cores take at full speed. A block's steps go into q, and its bases into one more product.
"""

import triton
import triton.language as tl

from ..._common.device.numerics import INTERPRETED, LOG2E, NEG_INF, dot, finite_or_zero, multiply, narrow
from ..._common.device.ptx import follow_previous_kernel, log2
from ..memory import View, address, aligned, load_rows
from .layout import RANKS, Budget, census

# On q, to keep its products with the codes within fp32's range. Products of q and a key then overflow from 2^67 on.
BOOST = tl.constexpr(2.0**60)


@triton.constexpr_function
def unpacking(mask: int) -> str:
    """PTX from four bytes to two pairs of 16 bits."""
    widen = "{ .reg .b32 a, b; prmt.b32 a, $2, 0, 0x4140; prmt.b32 b, $2, 0, 0x4342;"
    return f"{widen} and.b32 $0, a, {mask * 0x10001}; and.b32 $1, b, {mask * 0x10001}; }}"


@triton.jit
def code_scores(packed: tl.tensor, steps: tl.tensor, unit: tl.tensor, J: tl.constexpr) -> tl.tensor:
    MASK: tl.constexpr = 3 << 2 * J
    if INTERPRETED:  # It widens bf16 subnormals wrongly.
        codes = ((packed & MASK).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        steps = steps.to(tl.float32)
    else:  # The compiler would widen the bytes one by one.
        codes = tl.inline_asm_elementwise(unpacking(MASK), "=r,=r,r", [packed], tl.bfloat16, is_pure=True, pack=4)
    return dot(codes, steps, None, "ieee") * (unit * 2.0 ** (133 - 60 - 2 * J))


@triton.jit
def page_scores(
    packed: tl.tensor, base: tl.tensor, step: tl.tensor, q: tl.tensor, unit: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """`packed` has one row of each page in turn, so most of a page's sum stays within a thread."""
    BYTES: tl.constexpr = V.page_size // 4
    PAGES: tl.constexpr = V.block // V.page_size
    steps = multiply(q, step[None, :]).T
    a, b = code_scores(packed, steps, unit, 0), code_scores(packed, steps, unit, 1)
    c, d = code_scores(packed, steps, unit, 2), code_scores(packed, steps, unit, 3)
    bias = dot(tl.broadcast_to(base[None, :], V.block // 4, V.dim.tile), q.T, None, "ieee") * (unit / BOOST)
    top = tl.maximum(tl.maximum(a, b), tl.maximum(c, d))
    total = tl.exp2(a - top) + tl.exp2(b - top) + tl.exp2(c - top) + tl.exp2(d - top)
    top, total = (top + bias).reshape(BYTES, PAGES, V.rows), total.reshape(BYTES, PAGES, V.rows)
    best = tl.max(top, 0)
    return best + log2(tl.sum(total * tl.exp2(top - best[None]), 0))


@triton.jit
def log2_sum(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Of `weights * 2^x`, over the first dim."""
    top = finite_or_zero(tl.max(x, 0))
    return top + log2(tl.sum(weights * tl.exp2(x - top), 0))


@triton.jit
def hydra_resident_score(
    q: View,
    lengths: tl.tensor,
    codes: tl.tensor,
    levels: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    counts: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    blocks: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    room: tl.tensor,
    kv_heads: tl.tensor,
    budget: Budget,
    V: tl.constexpr,
) -> None:
    """A program takes a tile of a stream's `count` query rows over every `parts`th block, and leaves their totals.

    It also clears the `counts` of the next kernel.
    """
    PAGES: tl.constexpr = V.block // V.page_size
    BYTES: tl.constexpr = V.block // 4 * V.dim.size
    tiles = tl.cdiv(count, V.rows)
    item, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    stream, number = item // tiles, item % tiles * V.rows + tl.arange(0, V.rows)
    codes += stream.to(tl.int64) * blocks * BYTES
    levels += stream.to(tl.int64) * blocks * 2 * V.dim.size
    follow_previous_kernel(V)
    _, older, dropped = census(lengths, stream // kv_heads, budget, V)
    q_view = aligned(q, True)
    rows = address(q_view, stream // kv_heads, stream % kv_heads * group + number % group, number // group)
    queries = narrow(load_rows(q_view, rows, number < count, V.dim).to(tl.float32) * BOOST, tl.bfloat16)

    byte, page, column = tl.arange(0, V.block // 4), tl.arange(0, PAGES)[:, None], tl.arange(0, V.dim.tile)
    codes += (byte % PAGES * (V.page_size // 4) + byte // PAGES)[:, None] * V.dim.size + column
    scores += (item.to(tl.int64) * room + page) * V.rows + tl.arange(0, V.rows)
    top, total = tl.full((PAGES, V.rows), NEG_INF, tl.float32), tl.zeros((PAGES, V.rows), tl.float32)
    for block in tl.range(part, tl.where(dropped > 0, tl.cdiv(older, PAGES), 0), parts, num_stages=V.stages):
        at, real = tl.cast(block, tl.int64), column < V.dim.size
        packed = tl.load(codes + at * BYTES, real[None, :], 0)
        base = tl.load(levels + at * 2 * V.dim.size + column, real, 0)
        step = tl.load(levels + (at * 2 + 1) * V.dim.size + column, real, 0)
        found = page_scores(packed, base, step, queries, scale * LOG2E, V)
        found = tl.where(page < older - block * PAGES, found, NEG_INF)
        tl.store(scores + at * (PAGES * V.rows), found)
        shift = finite_or_zero(tl.maximum(top, found))
        top, total = tl.maximum(top, found), total * tl.exp2(top - shift) + tl.exp2(found - shift)
    tl.store(totals + tl.program_id(0).to(tl.int64) * V.rows + tl.arange(0, V.rows), log2_sum(top, total))
    if part == 0:
        tl.store(counts + stream.to(tl.int64) * RANKS + tl.arange(0, RANKS), 0)
