"""The backward pass's second kernel. A block owns a tile of keys, and sweeps over the queries that see them.

So every gradient is summed by one block, in a fixed order. Here the rows of a tile of scores are keys: `V.block_m`
counts keys, and `V.block_n` and `V.edge_n` queries.

Hardly any query has a `base`, so a block first does without them. One that has makes the sums NaN, and the block then
starts again.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .geometry import SECTION, Mask, key_sight, tile_at, whole_tiles
from .memory import address, heads_first_index, inside, load_rows, result_rows, view
from .numerics import LOG2E, dot, narrow
from .query_gradients import score_gradients
from .sequences import Batch, Sequence, sequence_at
from .softmax import score
from .specialisation import specialised_on
from .sweep import Source, Tile, fetch


class Operands(NamedTuple):
    k: tl.tensor
    v: tl.tensor
    q: Source
    d_out: Source
    stats: tl.tensor
    pairs: tl.tensor
    shape: tl.tuple
    gain: tl.tensor
    unit: tl.tensor


@triton.jit
def accumulate(
    sums: tl.tuple, given: Operands, queries: Tile, visible: tl.tensor, WHOLE: tl.constexpr, BASES: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    dk, dv = sums
    index = heads_first_index(queries.holder, queries.head, queries.first, given.shape)
    q = fetch(given.q, queries, given.k.dtype, WHOLE, V)
    if BASES and V.precision == "bf16x6":  # Huge scores need the forward pass's bits, and its parts add up in order.
        scores = score(q, given.k, given.gain, V).T
    else:
        scores = score(given.k, q, given.gain, V)
    d_out = fetch(given.d_out, queries, q.dtype, WHOLE, V)
    d_weights = dot(given.v, d_out.T, None, V.precision)
    pair = tl.load(given.pairs + index + queries.offset, queries.present, 0)  # One load costs half as much as two.
    shift, delta = (
        pair.to(tl.int32).to(tl.float32, bitcast=True),
        (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True),
    )
    relative = scores
    if BASES:
        stats = given.stats + 2 * (index + queries.offset)
        relative -= tl.load(stats, queries.present, 0.0)[None, :]
        shift = tl.load(stats + 1, queries.present, 0.0)
    weights = tl.exp2(relative * (given.unit * LOG2E) + shift[None, :])
    d_scores = score_gradients(scores, weights, d_weights, delta[None, :], V)
    if visible is not None:
        weights, d_scores = tl.where(visible, weights, 0.0), tl.where(visible, d_scores, 0.0)
    dv = dot(narrow(weights, q.dtype), d_out, dv, V.precision)
    return dot(narrow(d_scores, q.dtype), q, dk, V.precision), dv


@triton.jit
def add_edge(
    sums: tl.tuple, given: Operands, sequence: Sequence, head: tl.tensor, query: tl.tensor, sight: tl.tuple,
    BASES: tl.constexpr, V: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds the masked tile from `query` on. `sight` has each key's interval of queries, and the end of them all."""
    start, stop, high = sight
    offset = tl.arange(0, V.edge_n)
    queries = Tile(sequence.outer, head, sequence.first_query + query, offset, offset < high - query)
    visible = (offset >= (start - query)[:, None]) & (offset < (stop - query)[:, None])
    return accumulate(sums, given, queries, visible, False, BASES, V)


@specialised_on("q", "k", "v", "d_out", "dk", "dv", "q_boxes", "d_out_boxes")
def hydra_key_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, d_out: tl.tensor, stats: tl.tensor, pairs: tl.tensor,
    lengths: tl.tensor, q_starts: tl.tensor, k_starts: tl.tensor,
    dk: tl.tensor, dv: tl.tensor,
    q_boxes: tl.tensor_descriptor, d_out_boxes: tl.tensor_descriptor,
    q_b: tl.int64, q_h: tl.int64, q_t: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_h: tl.int64, k_t: tl.int64, k_d: tl.int64,
    v_b: tl.int64, v_h: tl.int64, v_t: tl.int64, v_d: tl.int64,
    o_b: tl.int64, o_h: tl.int64, o_t: tl.int64, o_d: tl.int64,
    lengths_stride: tl.int64, keys: tl.int32, size: tl.int32, kv_heads: tl.int32, tokens: tl.int32,
    behind: tl.int32, ahead: tl.int32, pinned: tl.int32, pinned_ahead: tl.int32,
    gain: tl.float32, unit: tl.float32,
    V: tl.constexpr,
) -> None:  # fmt: skip
    """A block sums over `V.members` of a KV head's query heads. With fewer than all, `dk` and `dv` have more heads."""
    batch = Batch(lengths, None, None, None, q_starts, k_starts, lengths_stride, 0, size, tokens, keys, 0, 0, 0)
    teams = kv_heads * (V.group // V.members)
    row, team, tile = tile_at(tl.program_id(0), k_starts, size, keys, teams, SECTION, 1, V.block_m, False)
    sequence, kv_head = sequence_at(batch, row, V), team * V.members // V.group
    owned = keys  # Slots past a row's length get zeros.
    if q_starts is not None:
        owned = sequence.length
        if tile < 0 or tile * V.block_m >= owned:
            return

    key = tile * V.block_m + tl.arange(0, V.block_m)
    start, stop = key_sight(sequence, key, Mask(behind, ahead, pinned, pinned_ahead))
    token, seen = sequence.first_key + key, start < stop
    k_view, v_view = view(k, k_b, k_h, k_t, k_d, V.kv_aligned), view(v, v_b, v_h, v_t, v_d, V.kv_aligned)
    given = Operands(
        load_rows(k_view, address(k_view, sequence.cache_row, kv_head, token), seen, V),
        load_rows(v_view, address(v_view, sequence.cache_row, kv_head, token), seen, V),
        Source(view(q, q_b, q_h, q_t, q_d, V.q_aligned), q_boxes),
        Source(view(d_out, o_b, o_h, o_t, o_d, V.q_aligned), d_out_boxes),
        stats, pairs.to(tl.pointer_type(tl.int64)), (kv_heads * V.group, tokens), gain, unit,
    )  # fmt: skip
    sums = tl.zeros((V.block_m, V.block_d), tl.float32), tl.zeros((V.block_m, V.block_d), tl.float32)

    low, high = tl.min(start), tl.max(stop)
    before, skipped = 0, 0
    if V.skip_masks:
        before, whole = whole_tiles(tl.max(start) - low, tl.min(stop) - low, V.edge_n, V.block_n)
        skipped = whole * (V.block_n // V.edge_n)
        for index in range(whole * V.members):
            step = index // V.members
            first = sequence.first_query + low + before * V.edge_n + step * V.block_n
            head, everyone = index + (team - step) * V.members, tl.full((V.block_n,), True, tl.int1)
            queries = Tile(sequence.outer, head, first, tl.arange(0, V.block_n), everyone)
            sums = accumulate(sums, given, queries, None, True, False, V)
    edges = tl.cdiv(tl.maximum(high - low, 0), V.edge_n) - skipped
    for turn in tl.range(edges * V.members, num_stages=V.edge_stages):
        edge = turn // V.members
        query = low + tl.where(edge < before, edge, edge + skipped) * V.edge_n
        sums = add_edge(sums, given, sequence, turn + (team - edge) * V.members, query, (start, stop, high), False, V)

    checksum = tl.sum(sums[1])
    if checksum != checksum:
        sums = tl.zeros_like(sums[0]), tl.zeros_like(sums[1])
        # The second try is rare, and a pipeline for it would cost every block registers.
        for again in tl.range((edges + skipped) * V.members, num_stages=1):
            own_edge = again // V.members
            own_head = again + (team - own_edge) * V.members
            own_query = low + own_edge * V.edge_n
            sums = add_edge(sums, given, sequence, own_head, own_query, (start, stop, high), True, V)

    shape, wanted = (teams, keys), inside(key < owned, V)
    k_sum, v_sum = narrow(sums[0] * (gain * unit), dk.dtype.element_ty), narrow(sums[1], dv.dtype.element_ty)
    tl.store(result_rows(dk, sequence.cache_row, team, token, shape, V), k_sum, wanted)
    tl.store(result_rows(dv, sequence.cache_row, team, token, shape, V), v_sum, wanted)
