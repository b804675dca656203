"""The portable kernels that write the factors. The rows of a tile are keys, and its columns are heads."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.device.numerics import LOG2E, NEG_INF, dot, finite_or_zero, narrow
from .lists import NO_KEY, Chunk, first_slot, heads_of


class Heads(NamedTuple):
    """The `V.block_h` heads of an item that a block takes."""

    item: tl.tensor
    member: tl.tensor
    row: tl.tensor
    live: tl.tensor


class Products(NamedTuple):
    scores: tl.tensor
    grad_weights: tl.tensor
    present: tl.tensor  # Whether each row is a key.


@triton.jit
def weights_of(scores: tl.tensor, scale: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """Return the weights, which are right unless the lse is huge."""
    return tl.exp2((scores * scale - lse) * LOG2E)


@triton.jit
def heads_numbered(chunk: Chunk, number: tl.tensor, V: tl.constexpr) -> Heads:
    PARTS: tl.constexpr = V.members // V.block_h
    item = number // PARTS
    member = number % PARTS * V.block_h + tl.arange(0, V.block_h)
    row, live = heads_of(chunk, item, member, V)
    return Heads(item=item, member=member, row=row, live=live)


@triton.jit
def products_at(chunk: Chunk, heads: Heads, start: tl.tensor, V: tl.constexpr) -> Products:
    """Multiply the tile of keys from slot `start` by the queries, and by their output's gradient."""
    key = tl.load(chunk.keys + first_slot(chunk, heads.item) + start + tl.arange(0, V.block_n))
    present = (key != NO_KEY)[:, None]
    kv_rows = chunk.kv + key.to(tl.int64)[:, None] * V.dim
    q_rows = chunk.q + heads.row[:, None] * V.dim
    grad_out_rows = chunk.grad_out + heads.row[:, None] * V.value_dim
    scores = tl.zeros([V.block_n, V.block_h], tl.float32)
    grad_weights = tl.zeros([V.block_n, V.block_h], tl.float32)
    for first in range(0, V.dim, V.block_d):
        column = (first + tl.arange(0, V.block_d))[None, :]
        kv = tl.load(kv_rows + column, present & (column < V.dim), 0)
        q = tl.load(q_rows + column, heads.live[:, None] & (column < V.dim), 0)
        grad_out = tl.load(grad_out_rows + column, heads.live[:, None] & (column < V.value_dim), 0)
        scores = dot(kv, tl.trans(q), scores, V.precision)
        grad_weights = dot(kv, tl.trans(grad_out), grad_weights, V.precision)
    return Products(scores=scores, grad_weights=grad_weights, present=present)


@triton.jit
def store_factors(
    chunk: Chunk, heads: Heads, start: tl.tensor, products: Products, weights: tl.tensor, V: tl.constexpr
) -> None:
    DTYPE: tl.constexpr = chunk.factors.dtype.element_ty
    delta = tl.load(chunk.delta + heads.row, heads.live, 0)
    grad_scores = tl.where(products.present, weights * (products.grad_weights - delta[None, :]), 0.0)
    tile = chunk.factors + (first_slot(chunk, heads.item) + start) * (2 * V.members)
    pointers = tile + (tl.arange(0, V.block_n)[:, None] * (2 * V.members) + heads.member[None, :])
    tl.store(pointers, narrow(grad_scores, DTYPE))
    tl.store(pointers + V.members, narrow(tl.where(products.present, weights, 0.0), DTYPE))


@triton.jit
def hydra_sparse_scores(chunk: Chunk, V: tl.constexpr) -> None:
    """Write the factors of one tile."""
    tiles = chunk.slots // V.block_n
    heads = heads_numbered(chunk, tl.program_id(0) // tiles, V)
    start = tl.program_id(0) % tiles * V.block_n
    if start < tl.load(chunk.ends + heads.item):
        lse = tl.load(chunk.lse + heads.row, heads.live, 0)
        products = products_at(chunk, heads, start, V)
        store_factors(chunk, heads, start, products, weights_of(products.scores, chunk.scale, lse[None, :]), V)


@triton.jit
def logits_of(chunk: Chunk, products: Products) -> tl.tensor:
    return tl.where(products.present, products.scores * chunk.scale, NEG_INF)


@triton.jit
def hydra_huge_sparse_scores(chunk: Chunk, sink_logits: tl.tensor, V: tl.constexpr) -> None:
    """Write some heads' factors again if one has a huge lse, whose rounding would show in the weights.

    A first sweep finds the largest logit and the sum of the weights, as two numbers. Most blocks end at once.
    """
    heads = heads_numbered(chunk, tl.program_id(0), V)
    end = tl.load(chunk.ends + heads.item)
    size = tl.abs(tl.load(chunk.lse + heads.row, heads.live, 0))
    if tl.max((size >= V.huge).to(tl.int32)) > 0:
        row_max = tl.full([V.block_h], NEG_INF, tl.float32)
        if sink_logits is not None:
            row_max = tl.load(sink_logits + heads.row % chunk.heads).to(tl.float32)
        row_sum = tl.where(row_max == NEG_INF, 0.0, 1.0)
        for start in range(0, end, V.block_n):
            logits = logits_of(chunk, products_at(chunk, heads, start, V))
            new_max = tl.maximum(row_max, tl.max(logits, 0))
            base = finite_or_zero(new_max)
            kept = tl.where(row_max == base, 1.0, tl.exp(row_max - base))  # Both are +inf under such a sink.
            row_sum = row_sum * kept + tl.sum(tl.exp(logits - base[None, :]), 0)
            row_max = new_max
        for start in range(0, end, V.block_n):
            products = products_at(chunk, heads, start, V)
            weights = tl.exp(logits_of(chunk, products) - row_max[None, :]) / row_sum[None, :]
            store_factors(chunk, heads, start, products, weights, V)
