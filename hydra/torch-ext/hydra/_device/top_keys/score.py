"""The portable scoring kernel. A product has a key in each row, and a head of a group's queries in each column."""

import triton
import triton.language as tl

from ..._common.device.numerics import dot
from ..._common.device.ptx import follow_previous_kernel
from ..e4m3 import decode, fit_fp16
from .job import (
    TILE,
    ByQuery,
    Operands,
    Pass,
    is_page,
    key_pointers,
    look_up,
    pointers_at,
    query_at,
    range_of,
    rows_of,
    scale_pointers,
    store_ranks,
    weighted,
)
from .shares import Stretch, next_stretch, share_of


@triton.jit
def load_rows(rows: tl.tensor, stride: tl.tensor, live: tl.tensor, dim: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Load the dims of queries' heads or of keys. All arguments broadcast to the tile."""
    if V.dim.dense:
        pointers = rows + dim
    else:
        pointers = rows + dim.to(tl.int64) * stride
    return tl.load(pointers, live & (dim < V.dim.size), 0)


@triton.jit
def head_pointers(
    x: ByQuery, job: Pass, group: tl.tensor, column: tl.tensor, first_head: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Return where the heads of these columns lie, and whether each exists."""
    sequence, first_query = query_at(job, group, V.members)
    query = first_query + column // V.head_tile
    head = column % V.head_tile + first_head
    return pointers_at(x, sequence, query) + head.to(tl.int64) * x.stride_head, (query < job.queries) & (head < V.heads)


@triton.jit
def as_factor(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return a tile as the tensor cores take it."""
    if x.dtype != tl.uint8:
        return x
    elif V.fp8_products:
        return x.to(tl.float8e4nv, bitcast=True)
    else:
        return decode(x, V)


@triton.jit
def load_heads(operands: Operands, job: Pass, group: tl.tensor, first_head: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return a group's heads as the right factor, with their weights and whether each exists."""
    column = tl.arange(0, V.members * V.head_tile)
    pointers, live = head_pointers(operands.weights, job, group, column, first_head, V)
    weights = tl.load(pointers, live, 0).to(tl.float32)
    pointers, live = head_pointers(operands.q, job, group, column, first_head, V)
    dim = tl.arange(0, V.dim.tile)[None, :]
    q = as_factor(load_rows(pointers[:, None], operands.q.stride_dim, live[:, None], dim, V), V)
    if operands.k.pointer.dtype.element_ty == tl.uint8 and q.dtype == tl.bfloat16:
        q, restore = fit_fp16(q)
        weights *= tl.reshape(restore, weights.shape)
    return tl.trans(q), weights[None, :], live[None, :]


@triton.jit
def sum_heads(keys: tl.tensor, heads: tl.tuple, V: tl.constexpr) -> tl.tensor:
    q, weights, live = heads
    if V.fp8_products:
        products = tl.dot(keys, q)
    else:
        products = dot(keys.to(q.dtype), q, None, "ieee")
    return tl.sum(tl.reshape(weighted(products, weights, live, V), (TILE, V.members, V.head_tile)), 2)


@triton.jit
def score_stretch(operands: Operands, job: Pass, stretch: Stretch, V: tl.constexpr) -> None:
    sequence, first_query = query_at(job, stretch.group, V.members)
    member = tl.arange(0, V.members)[None, :]
    start, end = range_of(job, sequence, first_query + member, stretch.group < job.groups)
    rows = rows_of(job, stretch.group * V.members + member, start)
    offset = tl.arange(0, TILE)[:, None]
    dim = tl.arange(0, V.dim.tile)[None, :]
    if V.heads <= V.head_tile:
        heads = load_heads(operands, job, stretch.group, 0, V)
    for step in range(stretch.end - stretch.first):
        tile = stretch.first + step
        entry = look_up(job, sequence, tile, stretch.end, offset, V)
        present = is_page(job, entry, V)
        pointers = key_pointers(operands.k, entry, tile, offset, V)
        keys = as_factor(load_rows(pointers, operands.k.stride_dim, present, dim, V), V)
        if V.heads <= V.head_tile:
            scores = sum_heads(keys, heads, V)
        else:
            scores = tl.zeros((TILE, V.members), tl.float32)
            for first_head in tl.range(0, V.heads, V.head_tile, num_stages=1):
                scores += sum_heads(keys, load_heads(operands, job, stretch.group, first_head, V), V)
        if operands.scales.pointer is not None:
            scores *= tl.load(scale_pointers(operands.scales, entry, tile, offset, V), present, 0.0)
        store_ranks(rows, scores, present, tile, offset, start, end)


@triton.jit
def hydra_top_keys_score(operands: Operands, job: Pass, V: tl.constexpr) -> None:
    follow_previous_kernel(V)
    row, begin, end = share_of(job, tl.arange(0, V.max_groups), V)
    while end > 0:
        stretch, row, begin, end = next_stretch(job, row, begin, end, V)
        if stretch.first < stretch.end:
            score_stretch(operands, job, stretch, V)
