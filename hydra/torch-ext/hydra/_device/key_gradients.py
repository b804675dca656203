"""The backward pass's second kernel. A block owns a tile of keys, and sweeps over the queries that see them.

So every gradient is summed by one block, in a fixed order. Here the rows of a tile of scores are keys: `V.block_m`
counts keys, and `V.block_n` and `V.edge_n` queries.

Hardly any query has a `base`, so a block first does without them. One that has makes the sums NaN, and the block then
starts again.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import LOG2E, dot, narrow
from .geometry import SECTION, Mask, key_sight, tile_at, whole_tiles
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
from .scores import Positions, Scoring, hide, products_of, score, score_gradients
from .sequences import Batch, Sequence, sequence_at
from .tiles import Source, Tile, fetch


class Operands(NamedTuple):
    """The block's keys, and the tensors that they sweep over."""

    sequence: Sequence
    key: tl.tensor  # Each key's position in the sequence.
    k: tl.tensor
    v: tl.tensor
    q: Source
    grad_out: Source
    stats: tl.tensor
    pairs: tl.tensor
    shape: ResultShape
    scoring: Scoring


@triton.jit
def accumulate(
    sums: tl.tuple,
    given: Operands,
    queries: Tile,
    visible: tl.tensor,
    WHOLE: tl.constexpr,
    BASES: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    grad_k, grad_v = sums
    sequence = given.sequence
    positions = Positions(
        batch=sequence.row,
        head=queries.head,
        query=(sequence.origin + queries.first - sequence.first_query + queries.offset)[None, :],
        key=given.key[:, None],
        visible=visible,
    )
    index = heads_first_index(queries.outer, queries.head, queries.first, given.shape)
    q = fetch(given.q, queries, given.k.dtype, WHOLE, V.qk, V)
    if BASES and V.precision == "bf16x6":  # Huge scores need the forward pass's bits, and its parts add up in order.
        products = products_of(q, given.k, V).T
    else:
        products = products_of(given.k, q, V)
    scores = score(products, given.scoring, positions, False, V)
    grad_out = fetch(given.grad_out, queries, q.dtype, WHOLE, V.v, V)
    grad_weights = products_of(given.v, grad_out, V)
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
    weights = tl.exp2(relative * (given.scoring.score_scale * LOG2E) + shift[None, :])
    grad_scores = score_gradients(scores, weights, grad_weights, delta[None, :], V)
    weights = hide(weights, positions, 0.0)
    grad_scores = hide(grad_scores, positions, 0.0)
    grad_v = dot(narrow(weights, q.dtype), grad_out, grad_v, V.precision)
    return dot(narrow(grad_scores, q.dtype), q, grad_k, V.precision), grad_v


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


@triton.jit
def hydra_key_gradients(
    q: View,
    k: View,
    v: View,
    grad_out: View,
    q_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    stats: tl.tensor,
    pairs: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    batch: Batch,
    mask: Mask,
    scoring: Scoring,
    kv_heads: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A block sums over `V.members` of a KV head's query heads. With fewer than all, the results have more heads."""
    tl.static_assert(V.group % V.members == 0, "teams must divide a group evenly")
    teams = kv_heads * (V.group // V.members)
    row, team, tile = tile_at(
        tl.program_id(0), batch.cu_seqlens_k, batch.size, batch.keys, teams, SECTION, 1, V.block_m, False
    )
    sequence, kv_head = sequence_at(batch, row, V), team * V.members // V.group
    owned = batch.keys  # Slots past a row's length get zeros.
    if batch.cu_seqlens_q is not None:
        owned = sequence.length
        if tile < 0 or tile * V.block_m >= owned:
            return

    key = tile * V.block_m + tl.arange(0, V.block_m)
    start, stop = key_sight(sequence, key, mask)
    token, seen = sequence.first_key + key, start < stop
    k_view = aligned(k, V.kv_aligned)
    v_view = aligned(v, V.kv_aligned)
    given = Operands(
        sequence=sequence,
        key=key,
        k=load_rows(k_view, address(k_view, sequence.cache_row, kv_head, token), seen, V.qk),
        v=load_rows(v_view, address(v_view, sequence.cache_row, kv_head, token), seen, V.v),
        q=Source(aligned(q, V.q_aligned), q_desc),
        grad_out=Source(aligned(grad_out, V.q_aligned), grad_out_desc),
        stats=stats,
        pairs=pairs.to(tl.pointer_type(tl.int64)),
        shape=ResultShape(heads=kv_heads * V.group, tokens=batch.tokens),
        scoring=scoring,
    )
    sums = tl.zeros((V.block_m, V.qk.tile), tl.float32), tl.zeros((V.block_m, V.v.tile), tl.float32)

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

    k_wanted = inside(key < owned, V.qk)
    v_wanted = inside(key < owned, V.v)
    k_sum = narrow(sums[0] * (scoring.prescale * scoring.score_scale), grad_k.dtype.element_ty)
    v_sum = narrow(sums[1], grad_v.dtype.element_ty)
    place = result_index(sequence.cache_row, team, token, ResultShape(heads=teams, tokens=batch.keys), V)
    tl.store(row_pointers(grad_k, place, V.qk), k_sum, k_wanted)
    tl.store(row_pointers(grad_v, place, V.v), v_sum, v_wanted)
