"""The backward pass's first kernel. A block owns a tile of rows, as in the forward pass, and sums their gradients.

For each row, it leaves a pair of numbers for the second kernel: the `shift` of its stats, or NaN if they also have a
`base`, and `delta`, with `d score = weight * (d weight - delta)`.
"""

import triton
import triton.language as tl

from .geometry import Mask, locate, reach_of, rows_of
from .memory import address, heads_first_index, inside, load_rows, result_rows, view
from .numerics import LOG2E, dot, narrow
from .sequences import Batch, sequence_at
from .softmax import score
from .specialisation import specialised_on
from .sweep import Source, Tile, Turns, fetch, sweep


@triton.jit
def summarise(
    out_tile: tl.tensor, d_out_tile: tl.tensor, stats: tl.tensor, d_lse: tl.tensor, pairs: tl.tensor,
    index: tl.tensor, live: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Writes the rows' pairs, and returns their `base`, `shift` and `delta`."""
    base = tl.load(stats + 2 * index, live, 0.0)
    shift = tl.load(stats + 2 * index + 1, live, 0.0)
    delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1)
    if d_lse is not None:
        delta -= tl.load(d_lse + index, live, 0.0)
    tl.store(pairs + 2 * index, tl.where(base == 0, shift, float("nan")), live)
    tl.store(pairs + 2 * index + 1, delta, live)
    return base, shift, delta


@triton.jit
def score_gradients(
    scores: tl.tensor, weights: tl.tensor, d_weights: tl.tensor, delta: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Of the scores before their cap."""
    d_scores = weights * (d_weights - delta)
    if V.softcap:
        d_scores *= 1 - scores * scores
    return d_scores


@triton.jit
def accumulate(
    dq: tl.tensor, operands: tl.tuple, keys: Tile, visible: tl.tensor, WHOLE: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    q, d_out, base, shift, delta, gain, unit = operands[0]
    k = fetch(operands[1], keys, q.dtype, WHOLE, V)
    scores = score(q, k, gain, V)
    d_weights = dot(d_out, fetch(operands[2], keys, q.dtype, WHOLE, V).T, None, V.precision)
    weights = tl.exp2((scores - base[:, None]) * (unit * LOG2E) + shift[:, None])
    d_scores = score_gradients(scores, weights, d_weights, delta[:, None], V)
    if visible is not None:
        d_scores = tl.where(visible, d_scores, 0.0)
    return dot(narrow(d_scores, q.dtype), k, dq, V.precision)


@specialised_on("q", "k", "v", "d_out", "out", "dq", "k_boxes", "v_boxes")
def hydra_query_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, d_out: tl.tensor, stats: tl.tensor, pairs: tl.tensor,
    lengths: tl.tensor, q_starts: tl.tensor, k_starts: tl.tensor,
    out: tl.tensor, d_lse: tl.tensor, dq: tl.tensor,
    k_boxes: tl.tensor_descriptor, v_boxes: tl.tensor_descriptor,
    q_b: tl.int64, q_h: tl.int64, q_t: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_h: tl.int64, k_t: tl.int64, k_d: tl.int64,
    v_b: tl.int64, v_h: tl.int64, v_t: tl.int64, v_d: tl.int64,
    o_b: tl.int64, o_h: tl.int64, o_t: tl.int64, o_d: tl.int64,
    lengths_stride: tl.int64, keys: tl.int32, size: tl.int32, kv_heads: tl.int32, tokens: tl.int32,
    behind: tl.int32, ahead: tl.int32, pinned: tl.int32, pinned_ahead: tl.int32,
    gain: tl.float32, unit: tl.float32,
    V: tl.constexpr,
) -> None:  # fmt: skip
    batch = Batch(lengths, None, None, None, q_starts, k_starts, lengths_stride, 0, size, tokens, keys, 0, 0, 0)
    mask, shape = Mask(behind, ahead, pinned, pinned_ahead), (kv_heads * V.group, tokens)
    row, kv_head, tile = locate(tl.program_id(0), batch, kv_heads, V)
    sequence = sequence_at(batch, row, V)
    count, first = sequence.queries * V.group, tile * V.block_m
    if first < 0 or first >= count:
        return
    reach = reach_of(sequence, first, tl.minimum(first + V.block_m, count), mask, V)
    rows = rows_of(sequence, kv_head, first, count, V.block_m, V)

    queries, d_outs = view(q, q_b, q_h, q_t, q_d, V.q_aligned), view(d_out, o_b, o_h, o_t, o_d, V.q_aligned)
    q_tile = load_rows(queries, address(queries, rows.outer, rows.head, rows.token), rows.live, V)
    d_out_tile = load_rows(d_outs, address(d_outs, rows.outer, rows.head, rows.token), rows.live, V)
    out_tile = tl.load(result_rows(out, rows.outer, rows.head, rows.token, shape, V), inside(rows.live, V), 0)
    index = heads_first_index(rows.outer, rows.head, rows.token, shape)
    base, shift, delta = summarise(out_tile, d_out_tile, stats, d_lse, pairs, index, rows.live)

    operands = (
        (q_tile, d_out_tile, base, shift, delta, gain, unit),
        Source(view(k, k_b, k_h, k_t, k_d, V.kv_aligned), k_boxes),
        Source(view(v, v_b, v_h, v_t, v_d, V.kv_aligned), v_boxes),
    )
    total, turns = tl.zeros((V.block_m, V.block_d), tl.float32), Turns(0, tl.cdiv(reach.slots, V.edge_n), 1)
    total = sweep(accumulate, total, operands, batch, sequence, kv_head, rows, reach, mask, turns, V)
    target = result_rows(dq, rows.outer, rows.head, rows.token, shape, V)
    tl.store(target, narrow(total * (gain * unit), dq.dtype.element_ty), inside(rows.live, V))
