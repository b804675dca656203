"""The backward pass's third kernel, which runs only for a bias that needs a gradient.

A block owns a tile of the bias, and computes the logits' gradient for every tile of scores that it was broadcast to.
So the sum has a fixed order, and takes no memory beyond the result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import LOG2E, narrow
from .cells import CELL
from .geometry import Mask, visible_keys
from .memory import ResultShape, View, address, aligned, heads_first_index, load_rows
from .scores import Positions, Scoring, biased, capped, hide, logit_gradients, products_of
from .sequences import Batch, sequence_at
from .tile_sources import visible


class Sizes(NamedTuple):
    """The four dims of the scores, or a place among them."""

    batch: tl.tensor
    heads: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


class Operands(NamedTuple):
    q: View
    k: View
    v: View
    grad_out: View
    stats: tl.tensor
    deltas: tl.tensor  # They are the second numbers of the pairs: see `query_gradients`.
    batch: Batch
    mask: Mask
    scoring: Scoring
    heads: tl.tensor


@triton.jit
def unravel(number: tl.tensor, counts: Sizes) -> Sizes:
    """Return the place that has this number, with the keys changing fastest."""
    rows = number // counts.keys
    streams = rows // counts.queries
    return Sizes(streams // counts.heads, streams % counts.heads, rows % counts.queries, number % counts.keys)


@triton.jit
def tile_gradients(
    given: Operands, row: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Return the gradient of the logits of these queries and keys, with zeros for the pairs that are hidden."""
    sequence = sequence_at(given.batch, row, V)
    scoring = given.scoring
    live = query < sequence.queries
    present = key < sequence.length
    start, stop = visible_keys(sequence, query, given.mask)
    positions = Positions(
        batch=row,
        head=head,
        query=(sequence.origin + query)[:, None],
        key=key[None, :],
        token=query[:, None],
        slot=key[None, :],
        visible=visible(key, present, start, stop, given.mask, V) & live[:, None],
    )
    q = load_rows(given.q, address(given.q, row, head, query), live, V.qk)
    k = load_rows(given.k, address(given.k, row, head // V.group, key), present, V.qk)
    scores = biased(capped(products_of(q, k, V), scoring.prescale, V), scoring, positions, V)
    grad_out = load_rows(given.grad_out, address(given.grad_out, row, head, query), live, V.v)
    v = load_rows(given.v, address(given.v, row, head // V.group, key), present, V.v)
    index = heads_first_index(row, head, query, ResultShape(heads=given.heads, tokens=given.batch.tokens))
    base = tl.load(given.stats + 2 * index, live, 0.0)[:, None]
    shift = tl.load(given.stats + 2 * index + 1, live, 0.0)[:, None]
    delta = tl.load(given.deltas + 2 * index, live, 0.0)[:, None]
    weights = tl.exp2((scores - base) * (scoring.score_scale * LOG2E) + shift)
    return hide(logit_gradients(weights, products_of(grad_out, v, V), delta, scoring, positions), positions, 0.0)


@triton.jit
def hydra_mask_gradients(
    q: View,
    k: View,
    v: View,
    grad_out: View,
    stats: tl.tensor,
    deltas: tl.tensor,
    grad_mask: tl.tensor,
    batch: Batch,
    mask: Mask,
    scoring: Scoring,
    kv_heads: tl.tensor,
    shape: Sizes,
    owned: Sizes,
    summed: Sizes,
    V: tl.constexpr,
) -> None:
    """Write a tile of the contiguous gradient, which has this `shape`.

    Along each dim, the blocks divide so many `owned` tiles, and each sums over so many `summed` ones. One of the two
    counts is 1.
    """
    tl.static_assert(V.page_size == 0 and not V.fp8, "the keys are read as they lie, without pages or codes")
    tl.static_assert(CELL % V.block_m == 0 and CELL % V.block_n == 0, "a tile must lie in one cell")
    given = Operands(
        q=aligned(q, V.q_aligned),
        k=aligned(k, V.kv_aligned),
        v=aligned(v, V.kv_aligned),
        grad_out=aligned(grad_out, V.q_aligned),
        stats=stats,
        deltas=deltas,
        batch=batch,
        mask=mask,
        scoring=scoring,
        heads=kv_heads * V.group,
    )
    own = unravel(tl.program_id(0), owned)
    query = own.queries * V.block_m + tl.arange(0, V.block_m)
    key = own.keys * V.block_n + tl.arange(0, V.block_n)
    sums = tl.zeros((V.block_m, V.block_n), tl.float32)
    cells = scoring.attn_mask.cells
    cell_row = address(cells, own.batch, own.heads, own.queries * V.block_m // CELL)
    seen = tl.load(cell_row + own.keys * V.block_n // CELL * cells.strides.dim).to(tl.int32)
    for turn in range(seen * summed.batch * summed.heads * summed.queries * summed.keys):
        step = unravel(turn, summed)
        sums += tile_gradients(
            given,
            row=own.batch + step.batch,
            head=own.heads + step.heads,
            query=query + step.queries * V.block_m,
            key=key + step.keys * V.block_n,
            V=V,
        )

    # Where the bias has one query or one key, the first row or column of the tile gets the sum of all.
    if shape.queries == 1:
        sums = tl.broadcast_to(tl.sum(sums, 0, keep_dims=True), sums.shape)
    if shape.keys == 1:
        sums = tl.broadcast_to(tl.sum(sums, 1, keep_dims=True), sums.shape)
    rows = heads_first_index(own.batch, own.heads, query, ResultShape(heads=shape.heads, tokens=shape.queries))
    inside = (query < shape.queries)[:, None] & (key < shape.keys)
    tl.store(grad_mask + rows[:, None] * shape.keys + key, narrow(sums, grad_mask.dtype.element_ty), inside)
