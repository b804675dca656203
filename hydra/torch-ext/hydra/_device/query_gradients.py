"""The backward pass's first kernel. A block owns a tile of rows, as in the forward pass, and sums their gradients.

For each row, it leaves a pair of numbers for the second kernel: the `shift` of its stats, or NaN if they also have a
`base`, and `delta`, with `grad_score = weight * (grad_weight - delta)`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import LOG2E, dot, narrow
from .geometry import Mask, key_range_of, locate, rows_of
from .memory import (
    ResultShape,
    View,
    address,
    aligned,
    heads_first_index,
    inside,
    load_rows,
    result_index,
    row_pointers,
)
from .scores import (
    Positions,
    Scoring,
    biased,
    capped,
    gradient_scale,
    hide,
    logit_gradients,
    product_gradients,
    products_of,
)
from .sequences import Batch, sequence_at
from .tile_sources import Sweep, Turns, sweep_keys
from .tiles import Source, Tile, fetch


class Operands(NamedTuple):
    """The block's rows, and the tensors that they sweep over."""

    q: tl.tensor
    grad_out: tl.tensor
    base: tl.tensor
    shift: tl.tensor
    delta: tl.tensor
    k: Source
    v: Source
    scoring: Scoring


@triton.jit
def summarise(
    out_tile: tl.tensor,
    grad_out_tile: tl.tensor,
    stats: tl.tensor,
    grad_lse: tl.tensor,
    pairs: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    """Write the rows' pairs, and return their `base`, `shift` and `delta`."""
    base = tl.load(stats + 2 * index, live, 0.0)
    shift = tl.load(stats + 2 * index + 1, live, 0.0)
    delta = tl.sum(out_tile.to(tl.float32) * grad_out_tile.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + index, live, 0.0)
    tl.store(pairs + 2 * index, tl.where(base == 0, shift, float("nan")), live)
    tl.store(pairs + 2 * index + 1, delta, live)
    return base, shift, delta


@triton.jit
def accumulate(
    grad_q: tl.tensor, operands: Operands, keys: Tile, positions: Positions, WHOLE: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Add one tile of keys to the rows' gradients, which still lack their `gradient_scale`."""
    DTYPE: tl.constexpr = operands.q.dtype
    k = fetch(operands.k, keys, DTYPE, WHOLE, V.qk, V)
    products = capped(products_of(operands.q, k, V), operands.scoring.prescale, V)
    scores = biased(products, operands.scoring, positions, V)
    grad_weights = products_of(operands.grad_out, fetch(operands.v, keys, DTYPE, WHOLE, V.v, V), V)
    relative = scores - operands.base[:, None]
    weights = tl.exp2(relative * (operands.scoring.score_scale * LOG2E) + operands.shift[:, None])
    grad_logits = logit_gradients(weights, grad_weights, operands.delta[:, None], operands.scoring, positions)
    grad_scores = product_gradients(grad_logits, products, V)
    return dot(narrow(hide(grad_scores, positions, 0.0), DTYPE), k, grad_q, V.precision)


@triton.jit
def hydra_query_gradients(
    q: View,
    k: View,
    v: View,
    grad_out: View,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    out: tl.tensor,
    stats: tl.tensor,
    grad_lse: tl.tensor,
    pairs: tl.tensor,
    grad_q: tl.tensor,
    batch: Batch,
    mask: Mask,
    scoring: Scoring,
    kv_heads: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write the gradients of a tile of rows, and their pairs."""
    tl.static_assert(not V.fp8, "the scores here lack an FP8 cache's scales")
    shape = ResultShape(heads=kv_heads * V.group, tokens=batch.tokens)
    row, kv_head, tile = locate(tl.program_id(0), batch, kv_heads, V)
    sequence = sequence_at(batch, row, V)
    num_rows = sequence.queries * V.group
    first = tile * V.block_m
    if first < 0 or first >= num_rows:
        return
    key_range = key_range_of(sequence, first, tl.minimum(first + V.block_m, num_rows), mask, V)
    rows = rows_of(sequence, kv_head, first, num_rows, V.block_m, V)

    queries = aligned(q, V.q_aligned)
    grads = aligned(grad_out, V.q_aligned)
    q_tile = load_rows(queries, address(queries, rows.outer, rows.head, rows.token), rows.live, V.qk)
    grad_out_tile = load_rows(grads, address(grads, rows.outer, rows.head, rows.token), rows.live, V.v)
    place = result_index(rows.outer, rows.head, rows.token, shape, V)
    out_tile = tl.load(row_pointers(out, place, V.v), inside(rows.live, V.v), 0)
    index = heads_first_index(rows.outer, rows.head, rows.token, shape)
    base, shift, delta = summarise(out_tile, grad_out_tile, stats, grad_lse, pairs, index, rows.live)

    operands = Operands(
        q=q_tile,
        grad_out=grad_out_tile,
        base=base,
        shift=shift,
        delta=delta,
        k=Source(aligned(k, V.kv_aligned), k_desc),
        v=Source(aligned(v, V.kv_aligned), v_desc),
        scoring=scoring,
    )
    sweep = Sweep(
        batch=batch,
        sequence=sequence,
        kv_head=kv_head,
        rows=rows,
        key_range=key_range,
        mask=mask,
        attn_mask=scoring.attn_mask,
        turns=Turns(first=0, stop=tl.cdiv(key_range.slots, V.edge_n), step=1),
    )
    sums = sweep_keys(accumulate, tl.zeros((V.block_m, V.qk.tile), tl.float32), operands, sweep, V)
    target = row_pointers(grad_q, place, V.qk)
    scaled = sums * gradient_scale(scoring)
    tl.store(target, narrow(scaled, grad_q.dtype.element_ty), inside(rows.live, V.qk))
