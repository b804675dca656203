# Generated from common/hopper/backward.py by `scripts/run sync`. Edit that file, not this one.
"""The backward pass in one kernel. A block owns 128 keys, 64 for each consumer, and sweeps over tiles of 64 queries.

The keys' and values' gradients stay in registers. For the queries', the consumers pool their scores' gradients in
shared memory, each multiplies them by half of the keys' dims, and the copy engine adds the result to fp32 sums in any
order. That product trails by one tile, so neither consumer waits for the other. The rest is the `Geometry`'s.

Both sides count the work items that they have `taken`, which is the turn of `k` and `v`, and the tiles of queries,
which is the `turn` of the other rings. A name that starts with `coming` holds products that must be waited for.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ..device.numerics import LOG2E
from ..device.ptx import follow_previous_kernel
from .pieces import (
    as_factor,
    empty_sums,
    held_pieces,
    joined,
    only_slot,
    pieces_of,
    start_adding,
    start_dots,
    take_pieces,
)
from .rings import (
    CONSUMER_REGISTERS,
    CONSUMER_WARPS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    PRODUCER_WARPS,
    ROWS,
    TILE,
    Queue,
    Ring,
    announce,
    async_add,
    await_item,
    claim,
    close,
    fill,
    next_item,
    product_layout,
    publish,
    release,
    ring_of,
    send,
    settle,
    slot_of,
    take,
    ticket_ring,
    tiles_for,
)
from .summaries import Summaries, allocate_summaries, claim_and_summarise, has_base, of_columns


class Geometry(NamedTuple):
    """The jit functions that say what a work item is. A work item is a tile of keys, with the queries that see them.

    The pipeline passes on what they return without looking inside: a `work` for an item, a `cursor` for a tile of
    queries, and `bounds` for who sees a consumer's keys. It reads only `work.steps`, the number of tiles of queries,
    which is 0 for an item to skip. `PART` is the consumer, and `V` the kernel's config.
    """

    work_at: Any  # (job, item, V) -> work
    first_tile: Any  # (job, work, V) -> cursor
    next_tile: Any  # (job, work, cursor, V) -> cursor
    k_coords: Any  # (job, work, V) -> the coordinates of a block in that tensor map
    v_coords: Any  # (job, work, V) -> the same
    q_coords: Any  # (job, work, cursor, V) -> the same
    grad_out_coords: Any  # (job, work, cursor, V) -> the same
    sums_coords: Any  # (work, cursor, FIRST_DIM, V) -> the same
    summaries: Any  # (job, work, cursor, LAYOUT, V) -> each query's base, shift and delta
    bounds_of: Any  # (job, work, PART, LAYOUT, V) -> bounds
    scores_of: Any  # (products, job, V) -> the scores before their mask
    is_cut: Any  # (bounds, cursor, V) -> whether some query of the tile does not see some key
    masked: Any  # (scores, bounds, cursor, V) -> the scores, with -inf for hidden pairs
    own_queries: Any  # (grad_q, work, cursor) -> the same, with zeros for rows that belong to another item
    store: Any  # (grad_k, grad_v, job, work, PART, V)


class Maps(NamedTuple):
    q: tma.tensor_descriptor
    k: tma.tensor_descriptor
    v: tma.tensor_descriptor
    grad_out: tma.tensor_descriptor
    sums: tma.tensor_descriptor  # The queries' gradients, in fp32.


class Rings(NamedTuple):
    """The block's shared memory. The slots of `grad_out` are claimed with those of `q`."""

    tickets: Ring
    k: Ring
    v: Ring
    q: Ring
    grad_out: Ring
    grad_scores: Ring  # Both consumers write their half of a slot, and both read all of it.
    summaries: Summaries
    staged: gl.shared_memory_descriptor  # Each consumer's part of the queries' gradients, on its way to the sums.


class Gradients(NamedTuple):
    """A consumer's sums for its keys and values, in pieces."""

    k: gl.tuple
    v: gl.tuple


class Coming(NamedTuple):
    """A tile's two running products, and their left factors, whose registers must stay untouched until they end."""

    grad_k: gl.tuple
    grad_v: gl.tuple
    weights: gl.tensor
    grad_scores: gl.tensor


@gluon.jit
def backward(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, queue: Queue, V: gl.constexpr) -> None:
    """Run a block's work items. `GEOMETRY` is a `Geometry`, and `job` is its own record, with a `score_scale`."""
    gl.static_assert(V.qk.tile == CONSUMERS * ROWS, "each consumer takes 64 dims of the queries' gradients")
    pooled = gl.allocate_shared_memory(maps.q.dtype, [2, TILE, ROWS], gl.NVMMASharedLayout(128, 16))
    rings = Rings(
        tickets=ticket_ring(),
        k=ring_of(tiles_for(maps.k, 1), WRITERS=1, READERS=CONSUMERS),
        v=ring_of(tiles_for(maps.v, 1), WRITERS=1, READERS=CONSUMERS),
        q=ring_of(tiles_for(maps.q, V.stages), WRITERS=1, READERS=CONSUMERS),
        grad_out=ring_of(tiles_for(maps.grad_out, V.stages), WRITERS=1, READERS=CONSUMERS),
        grad_scores=ring_of(pooled, WRITERS=CONSUMERS, READERS=CONSUMERS),
        summaries=allocate_summaries(V.stages, ROWS),
        staged=tiles_for(maps.sums, CONSUMERS),
    )
    fence_async_shared()
    follow_previous_kernel(V)
    gl.warp_specialize(
        [
            (consume, (GEOMETRY, job, maps.sums, rings, 0, V)),
            (consume, (GEOMETRY, job, maps.sums, rings, 1, V)),
            (produce, (GEOMETRY, job, maps, queue, rings, V)),
        ],
        # The first consumer runs on the kernel's own warps, so these lists leave it out.
        [CONSUMER_WARPS, PRODUCER_WARPS],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
    close((rings.tickets, rings.k, rings.v, rings.q, rings.grad_out, rings.grad_scores))


@gluon.jit
def produce(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, queue: Queue, rings: Rings, V: gl.constexpr) -> None:
    """Load each work item's keys and values, and then its tiles of queries with their summaries."""
    WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    item = gl.program_id(0)
    taken = 0
    turn = 0
    while item < queue.items:
        work = GEOMETRY.work_at(job, item, V)
        if work.steps > 0:
            announce(rings.tickets, taken, item)
            send(rings.v, taken, maps.v, GEOMETRY.v_coords(job, work, V))
            send(rings.k, taken, maps.k, GEOMETRY.k_coords(job, work, V))
            cursor = GEOMETRY.first_tile(job, work, V)
            for _ in range(work.steps):
                claim_and_summarise(rings.q, rings.summaries, turn, GEOMETRY.summaries(job, work, cursor, WARP, V))
                fill(rings.q, turn, maps.q, GEOMETRY.q_coords(job, work, cursor, V))
                fill(rings.grad_out, turn, maps.grad_out, GEOMETRY.grad_out_coords(job, work, cursor, V))
                cursor = GEOMETRY.next_tile(job, work, cursor, V)
                turn += 1
            taken += 1
        item = next_item(queue, item)
    announce(rings.tickets, taken, -1)


@gluon.jit
def consume(
    GEOMETRY: gl.constexpr,
    job: gl.tuple,
    sums: tma.tensor_descriptor,
    rings: Rings,
    PART: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """Sum the gradients of consumer `PART`'s keys in each work item, and add its dims of the queries' gradients."""
    taken = 0
    turn = 0
    item = await_item(rings.tickets, taken)
    while tl.condition(item >= 0, disable_licm=True):  # What it would hoist takes too many registers.
        work = GEOMETRY.work_at(job, item, V)
        cursor = GEOMETRY.first_tile(job, work, V)
        bounds = GEOMETRY.bounds_of(job, work, PART, product_layout(ROWS), V)
        take(rings.k, taken)
        take(rings.v, taken)
        coming = start_tile(None, GEOMETRY, job, bounds, cursor, rings, turn, PART, V)
        grads = end_tile(coming, rings, turn, PENDING=0)
        # Each step starts this tile's products, and then the queries' product of the tile before.
        for _ in range(work.steps - 1):
            previous = cursor
            cursor = GEOMETRY.next_tile(job, work, cursor, V)
            turn += 1
            coming = start_tile(grads, GEOMETRY, job, bounds, cursor, rings, turn, PART, V)
            coming_grad_q = start_queries(rings, turn - 1, PART, V)
            grads = end_tile(coming, rings, turn, PENDING=1)
            end_queries(coming_grad_q, GEOMETRY, sums, work, previous, rings, turn - 1, PART, V)
        # Only the last tile's product for the queries is left, which needs the keys but not the values.
        tma.store_wait(0)
        release(rings.v, taken)
        end_queries(start_queries(rings, turn, PART, V), GEOMETRY, sums, work, cursor, rings, turn, PART, V)
        release(rings.k, taken)
        GEOMETRY.store(joined(grads.k, V.qk.tile), joined(grads.v, V.v.tile), job, work, PART, V)
        taken += 1
        turn += 1
        item = await_item(rings.tickets, taken)
    tma.store_wait(0)


@gluon.jit
def start_tile(
    grads: Gradients,
    GEOMETRY: gl.constexpr,
    job: gl.tuple,
    bounds: gl.tuple,
    cursor: gl.tuple,
    rings: Rings,
    turn: gl.tensor,
    PART: gl.constexpr,
    V: gl.constexpr,
) -> Coming:
    """Start adding a tile of queries to `grads`, which is None at first, and pool the scores' gradients.

    The rows of the scores are keys here.
    """
    SCORES: gl.constexpr = product_layout(ROWS)
    DTYPE: gl.constexpr = rings.q.slots.dtype
    blank = gl.zeros([ROWS, ROWS], gl.float32, SCORES)
    k = held_pieces(rings.k, turn, TILE, PART, pieces_of(V.qk))
    v = held_pieces(rings.v, turn, TILE, PART, pieces_of(V.v))
    q = take_pieces(rings.q, turn, ROWS, pieces_of(V.qk))
    coming_scores = start_dots(k, q, None)
    slot = slot_of(rings.q, turn)
    offset = of_columns(rings.summaries.offsets, slot, SCORES)
    grad_out = take_pieces(rings.grad_out, turn, ROWS, pieces_of(V.v))
    # This product starts from `-delta`, so it gives `grad_weights - delta` without a subtraction.
    coming_excess = start_dots(v, grad_out, gl.broadcast(offset, blank)[0])
    any_base = has_base(rings.summaries, slot)

    scores = GEOMETRY.scores_of(warpgroup_mma_wait(len(v), deps=[coming_scores]), job, V)
    if GEOMETRY.is_cut(bounds, cursor, V) | any_base:  # Most tiles pass a single branch.
        scores = GEOMETRY.masked(scores, bounds, cursor, V)
        if any_base:  # Under a 3-D window nearly all tiles are cut, and they must not pay for this rare case.
            scores -= of_columns(rings.summaries.bases, slot, SCORES)
    shift = of_columns(rings.summaries.shifts, slot, SCORES)
    weights = settle(gl.exp2(scores * (job.score_scale * LOG2E) + shift), rings.q, turn)
    grad_scores = (weights * warpgroup_mma_wait(0, deps=[coming_excess])).to(DTYPE)

    weights_factor = as_factor(weights, DTYPE, grad_out[0].shape[1])
    grad_scores_factor = as_factor(grad_scores, DTYPE, q[0].shape[1])
    ACCUMULATE: gl.constexpr = grads is not None
    if not ACCUMULATE:
        grads = Gradients(k=empty_sums(pieces_of(V.qk)), v=empty_sums(pieces_of(V.v)))
    coming_grad_v = start_adding(grads.v, weights_factor, grad_out, ACCUMULATE)
    coming_grad_k = start_adding(grads.k, grad_scores_factor, q, ACCUMULATE)
    claim(rings.grad_scores, turn).slice(PART * ROWS, ROWS).store(grad_scores)
    fence_async_shared()
    publish(rings.grad_scores, turn)
    return Coming(grad_k=coming_grad_k, grad_v=coming_grad_v, weights=weights_factor, grad_scores=grad_scores_factor)


@gluon.jit
def end_tile(coming: Coming, rings: Rings, turn: gl.tensor, PENDING: gl.constexpr) -> Gradients:
    """Wait for a tile's products, and release its queries. `PENDING` later products may keep running."""
    ended = warpgroup_mma_wait(PENDING, deps=coming.grad_k + coming.grad_v + (coming.weights, coming.grad_scores))
    tma.store_wait(0)  # The barrier in `release` then tells all threads that the staged tile is free.
    release(rings.q, turn)
    V_START: gl.constexpr = len(coming.grad_k)
    return Gradients(k=ended[:V_START], v=ended[V_START : V_START + len(coming.grad_v)])


@gluon.jit
def start_queries(rings: Rings, turn: gl.tensor, PART: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Start the product of a tile's pooled gradients with this consumer's half of the dims of all the keys."""
    half = rings.k.slots.index(only_slot(turn)).reshape([TILE, V.qk.tile]).slice(PART * ROWS, ROWS, dim=1)
    blank = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS))
    return warpgroup_mma(take(rings.grad_scores, turn).permute((1, 0)), half, blank, use_acc=False, is_async=True)


@gluon.jit
def end_queries(
    coming: gl.tensor,
    GEOMETRY: gl.constexpr,
    sums: tma.tensor_descriptor,
    work: gl.tuple,
    cursor: gl.tuple,
    rings: Rings,
    turn: gl.tensor,
    PART: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """Wait for the product of `start_queries`, and have the copy engine add it to the sums."""
    grad_q = GEOMETRY.own_queries(warpgroup_mma_wait(0, deps=[coming]), work, cursor)
    staged = rings.staged.index(PART)
    staged.reshape([ROWS, ROWS]).store(shuffle_dims(grad_q))
    fence_async_shared()
    release(rings.grad_scores, turn)
    async_add(sums, GEOMETRY.sums_coords(work, cursor, PART * ROWS, V), staged)


@triton.jit
def shuffle_dims(x: tl.tensor) -> tl.tensor:
    """Reorder the dims so that each thread has 8 in a row, which it can stage without bank conflicts.

    The sums stay in that order. The function is its own inverse, so the kernel that reads them calls it again.
    """
    return x.reshape(x.numel // 32, 4, 4, 2).permute(0, 2, 1, 3).reshape(x.shape)
