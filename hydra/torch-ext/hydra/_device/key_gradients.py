"""The backward pass's second kernel. A block owns a tile of keys, and sweeps over the queries that see them.

So every gradient is summed by one block, in a fixed order. Here the rows of a tile of scores are keys: `V.block_m`
counts keys, and `V.block_n` and `V.edge_n` queries. A block sums over a *team* of `V.members` query heads. Each loop
runs over tiles and members at once, with the member changing fastest.

Hardly any query has a `base` (see `softmax`), so a block first does without them. A query that has one makes the sums
NaN, and the block then starts again.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import LOG2E, dot, narrow
from .cells import Run, edges_in, run_after, strip_of, tiles_in
from .geometry import SECTION, Mask, seeing_queries, tile_at, whole_tiles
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
    dropped,
    gradient_scale,
    hide,
    logit_gradients,
    product_gradients,
    products_of,
    with_dropout_factor,
)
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
    pairs: tl.tensor  # Each query's `shift` and `delta`, as one int64.
    shape: ResultShape
    scoring: Scoring


class Sums(NamedTuple):
    """The block's gradients so far, in fp32. `grad_k` still lacks its scale, and `grad_v` dropout's factor."""

    grad_k: tl.tensor
    grad_v: tl.tensor


class QueryRange(NamedTuple):
    """The queries that see each of the block's keys, and those that see any. Tiles are counted from `any_start`."""

    start: tl.tensor
    stop: tl.tensor
    any_start: tl.tensor
    any_stop: tl.tensor


@triton.jit
def accumulate(
    sums: Sums,
    given: Operands,
    queries: Tile,
    visible: tl.tensor,
    WHOLE: tl.constexpr,
    BASES: tl.constexpr,
    V: tl.constexpr,
) -> Sums:
    """Add one tile of one head's queries to the sums. Only with `BASES` is it right for queries that have a base."""
    sequence = given.sequence
    positions = Positions(
        batch=sequence.row,
        head=queries.head,
        query=(sequence.origin + queries.first - sequence.first_query + queries.offset)[None, :],
        key=given.key[:, None],
        token=(queries.first + queries.offset)[None, :],
        slot=given.key[:, None],
        visible=visible,
    )
    index = heads_first_index(queries.outer, queries.head, queries.first, given.shape)
    q = fetch(given.q, queries, given.k.dtype, WHOLE, V.qk, V)
    if BASES and V.precision == "bf16x6":  # Huge scores need the forward pass's bits, and its parts add up in order.
        products = products_of(q, given.k, V).T
    else:
        products = products_of(given.k, q, V)
    products = capped(products, given.scoring.prescale, V)
    scores = biased(products, given.scoring, positions, V)
    grad_out = fetch(given.grad_out, queries, q.dtype, WHOLE, V.v, V)
    grad_weights = products_of(given.v, grad_out, V)
    pair = tl.load(given.pairs + index + queries.offset, queries.present, 0)  # One load costs half as much as two.
    shift = pair.to(tl.int32).to(tl.float32, bitcast=True)
    delta = (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    relative = scores
    if BASES:
        stats = given.stats + 2 * (index + queries.offset)
        relative -= tl.load(stats, queries.present, 0.0)[None, :]
        shift = tl.load(stats + 1, queries.present, 0.0)
    weights = tl.exp2(relative * (given.scoring.score_scale * LOG2E) + shift[None, :])
    grad_logits = logit_gradients(weights, grad_weights, delta[None, :], given.scoring, positions)
    grad_scores = product_gradients(grad_logits, products, V)
    weights = hide(dropped(weights, given.scoring, positions), positions, 0.0)
    grad_scores = hide(grad_scores, positions, 0.0)
    grad_v = dot(narrow(weights, q.dtype), grad_out, sums.grad_v, V.precision)
    grad_k = dot(narrow(grad_scores, q.dtype), q, sums.grad_k, V.precision)
    return Sums(grad_k, grad_v)


@triton.jit
def add_edge_tile(
    sums: Sums,
    given: Operands,
    query_range: QueryRange,
    head: tl.tensor,
    query: tl.tensor,
    BASES: tl.constexpr,
    V: tl.constexpr,
) -> Sums:
    """Add the masked tile that starts at `query`."""
    offset = tl.arange(0, V.edge_n)
    queries = Tile(
        outer=given.sequence.outer,
        head=head,
        first=given.sequence.first_query + query,
        offset=offset,
        present=offset < query_range.any_stop - query,
    )
    visible = (offset >= (query_range.start - query)[:, None]) & (offset < (query_range.stop - query)[:, None])
    return accumulate(sums, given, queries, visible, WHOLE=False, BASES=BASES, V=V)


@triton.jit
def member_head(team: tl.tensor, turn: tl.tensor, tile: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return `team * V.members + turn % V.members`, given that `tile` is `turn // V.members`."""
    return turn + (team - tile) * V.members


@triton.jit
def count_tiles(query_range: QueryRange, V: tl.constexpr) -> tl.tensor:
    """Return how many edge tiles would cover all the queries."""
    return tl.cdiv(tl.maximum(query_range.any_stop - query_range.any_start, 0), V.edge_n)


@triton.jit
def add_queries(
    sums: Sums, given: Operands, query_range: QueryRange, team: tl.tensor, run: Run, V: tl.constexpr
) -> Sums:
    """Add the tiles of a run of queries, or all tiles if that is None. A query with a base makes the sums NaN."""
    sequence = given.sequence
    low = query_range.any_start

    # Whole tiles are those whose queries all see every key. They take the place of `skipped` edge tiles.
    before = 0
    skipped = 0
    if V.skip_masks:
        all_start = tl.max(query_range.start)
        all_stop = tl.min(query_range.stop)
        before, whole = whole_tiles(all_start - low, all_stop - low, V.edge_n, V.block_n)
        skipped = whole * (V.block_n // V.edge_n)
        first_whole = 0
        if run is not None:
            first_whole, run_stop = tiles_in(run, low + before * V.edge_n, V.block_n)
            whole = tl.minimum(whole, run_stop)
        for index in range(first_whole * V.members, whole * V.members):
            step = index // V.members
            first = sequence.first_query + low + before * V.edge_n + step * V.block_n
            queries = Tile(
                outer=sequence.outer,
                head=member_head(team, index, step, V),
                first=first,
                offset=tl.arange(0, V.block_n),
                present=tl.full((V.block_n,), True, tl.int1),
            )
            sums = accumulate(sums, given, queries, visible=None, WHOLE=True, BASES=False, V=V)

    # Edge tiles lie on either side of those.
    first_edge = 0
    edges = count_tiles(query_range, V) - skipped
    if run is not None:
        first_edge, edges = edges_in(run, low, before, skipped, V.edge_n)
    for turn in tl.range(first_edge * V.members, edges * V.members, num_stages=V.edge_stages):
        edge = turn // V.members
        query = low + tl.where(edge < before, edge, edge + skipped) * V.edge_n
        sums = add_edge_tile(sums, given, query_range, member_head(team, turn, edge, V), query, BASES=False, V=V)
    return sums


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
    """Write the gradients of a tile of keys and values. The results have one head for each team."""
    tl.static_assert(V.group % V.members == 0, "teams must divide a group evenly")
    tl.static_assert(V.page_size == 0 and not V.fp8, "the keys are read as they lie, without pages or codes")
    tl.static_assert(V.block_n % V.edge_n == 0, "a whole tile must span a number of edge tiles")
    teams = kv_heads * (V.group // V.members)
    row, team, tile = tile_at(
        tl.program_id(0),
        starts=batch.cu_seqlens_k,
        size=batch.size,
        tokens=batch.keys,
        heads=teams,
        section=SECTION,
        PER_TOKEN=1,
        BLOCK=V.block_m,
        LATE_FIRST=False,
    )
    sequence = sequence_at(batch, row, V)
    kv_head = team * V.members // V.group
    owned = batch.keys  # Slots past a row's length get zeros.
    if batch.cu_seqlens_q is not None:
        owned = sequence.length
        if tile < 0 or tile * V.block_m >= owned:
            return

    key = tile * V.block_m + tl.arange(0, V.block_m)
    start, stop = seeing_queries(sequence, key, mask)
    token = sequence.first_key + key
    seen = start < stop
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
    sums = Sums(tl.zeros((V.block_m, V.qk.tile), tl.float32), tl.zeros((V.block_m, V.v.tile), tl.float32))
    query_range = QueryRange(start=start, stop=stop, any_start=tl.min(start), any_stop=tl.max(stop))
    low = query_range.any_start

    if scoring.attn_mask is None:
        sums = add_queries(sums, given, query_range, team, None, V)
    else:  # The tiles that it hides lie between the runs.
        first_key = tile * V.block_m
        key_stop = tl.minimum(first_key + V.block_m, sequence.length)
        strip = strip_of(
            scoring.attn_mask.cells, row, team * V.members, V.members, first_key, key_stop, ALONG_KEYS=False
        )
        run = run_after(strip, low, query_range.any_stop)
        while run.start < run.stop:
            sums = add_queries(sums, given, query_range, team, run, V)
            run = run_after(strip, run.stop, query_range.any_stop)

    # A NaN may come from a query with a base, so the block then starts again, with bases and only edge tiles.
    checksum = tl.sum(sums.grad_v)
    if scoring.dropout is not None:  # Dropping a weight removes its NaN from the values' sums, but not from the keys'.
        checksum += tl.sum(sums.grad_k)
    if checksum != checksum:
        sums = Sums(tl.zeros_like(sums.grad_k), tl.zeros_like(sums.grad_v))
        # The second try is rare, and a pipeline for it would cost every block registers.
        for retry_turn in tl.range(count_tiles(query_range, V) * V.members, num_stages=1):
            retry_edge = retry_turn // V.members
            retry_head = member_head(team, retry_turn, retry_edge, V)
            retry_query = low + retry_edge * V.edge_n
            sums = add_edge_tile(sums, given, query_range, retry_head, retry_query, BASES=True, V=V)

    k_wanted = inside(key < owned, V.qk)
    v_wanted = inside(key < owned, V.v)
    k_sum = narrow(sums.grad_k * gradient_scale(scoring), grad_k.dtype.element_ty)
    v_sum = narrow(with_dropout_factor(sums.grad_v, scoring), grad_v.dtype.element_ty)
    place = result_index(sequence.cache_row, team, token, ResultShape(heads=teams, tokens=batch.keys), V)
    tl.store(row_pointers(grad_k, place, V.qk), k_sum, k_wanted)
    tl.store(row_pointers(grad_v, place, V.v), v_sum, v_wanted)
