# Generated from common/hopper/backward.py by `scripts/run sync`. Edit that file, not this one.
"""The backward pass in one kernel. A block owns 128 keys, 64 for each consumer, and sweeps over tiles of 64 queries.

The keys' and values' gradients stay in registers. For the queries', the consumers pool their scores' gradients in
shared memory, each multiplies them by half of the keys' dims, and the copy engine adds the result to fp32 sums in any
order. That product trails by one tile, so neither consumer waits for the other. The rest is the `Geometry`'s.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ..device.numerics import LOG2E
from ..device.ptx import follow_previous_kernel
from .rings import (
    CONSUMERS,
    ROWS,
    TILE,
    Queue,
    Ring,
    announce,
    as_operand,
    async_add,
    await_item,
    barrier,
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
    take_tile,
    ticket_ring,
    tiles_for,
)


class Geometry(NamedTuple):
    """The jit functions that say what a work item is. A work item is a tile of keys, with the queries that see them.

    The pipeline passes on what they return without looking inside: a `work` for an item, a `cursor` for a tile of
    queries, and `bounds` for who sees a consumer's keys. It reads only `work.steps`, the number of tiles of queries,
    which is 0 for an item to skip. `PART` is the consumer, and `V` the kernel's config.
    """

    work_at: Any  # (job, item, V) -> work
    first_tile: Any  # (work, V) -> cursor
    next_tile: Any  # (work, cursor, V) -> cursor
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
    tickets: Ring
    k: Ring
    v: Ring
    q: Ring
    grad_out: Ring  # Its slots are claimed and released with those of `q`.
    grad_scores: Ring
    bases: gl.shared_memory_descriptor  # So are these four. The first two are each query's stats.
    shifts: gl.shared_memory_descriptor
    any_base: gl.shared_memory_descriptor  # whether one of the bases is not 0
    offsets: gl.shared_memory_descriptor  # each query's `delta`, negated
    staged: gl.shared_memory_descriptor  # each consumer's part of the queries' gradients


@gluon.jit
def backward(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, queue: Queue, V: gl.constexpr) -> None:
    """Run a block's work items. `GEOMETRY` is a `Geometry`, and `job` is its own record, with a `score_scale`."""
    gl.static_assert(V.qk.tile == CONSUMERS * ROWS, "each consumer takes 64 dims of the queries' gradients")
    gl.static_assert(V.v.tile == V.qk.tile, "the gradients of keys and values start from the same zeros")
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    pooled = gl.allocate_shared_memory(maps.q.dtype, [2, TILE, ROWS], gl.NVMMASharedLayout(128, 16))
    rings = Rings(
        ticket_ring(),
        ring_of(tiles_for(maps.k, 1), 1, CONSUMERS),
        ring_of(tiles_for(maps.v, 1), 1, CONSUMERS),
        ring_of(tiles_for(maps.q, V.stages), 1, CONSUMERS),
        ring_of(tiles_for(maps.grad_out, V.stages), 1, CONSUMERS),
        ring_of(pooled, CONSUMERS, CONSUMERS),
        gl.allocate_shared_memory(gl.float32, [V.stages, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [V.stages, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [V.stages, 1], PLAIN),
        gl.allocate_shared_memory(gl.float32, [V.stages, ROWS], PLAIN),
        tiles_for(maps.sums, CONSUMERS),
    )
    fence_async_shared()
    follow_previous_kernel(V)
    gl.warp_specialize(
        [
            (consume, (GEOMETRY, job, maps.sums, rings, 0, V)),
            (consume, (GEOMETRY, job, maps.sums, rings, 1, V)),
            (produce, (GEOMETRY, job, maps, queue, rings, V)),
        ],
        [4, 1],
        [232, 40],
    )
    close((rings.tickets, rings.k, rings.v, rings.q, rings.grad_out, rings.grad_scores))


@gluon.jit
def produce(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, queue: Queue, rings: Rings, V: gl.constexpr) -> None:
    WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    item, taken, turn = gl.program_id(0), 0, 0
    while item < queue.items:
        work = GEOMETRY.work_at(job, item, V)
        if work.steps > 0:
            announce(rings.tickets, taken, item)
            send(rings.v, taken, maps.v, GEOMETRY.v_coords(job, work, V))
            send(rings.k, taken, maps.k, GEOMETRY.k_coords(job, work, V))
            cursor = GEOMETRY.first_tile(work, V)
            for _ in range(work.steps):
                base, shift, delta = GEOMETRY.summaries(job, work, cursor, WARP, V)
                any_base = gl.full([1], gl.max((base != 0).to(gl.int32), 0), gl.int32, WARP)
                claim(rings.q, turn)
                slot = slot_of(rings.q, turn)
                rings.bases.index(slot).store(base)
                rings.shifts.index(slot).store(shift)
                rings.any_base.index(slot).store(any_base)
                rings.offsets.index(slot).store(-delta)
                barrier()
                fill(rings.q, turn, maps.q, GEOMETRY.q_coords(job, work, cursor, V))
                fill(rings.grad_out, turn, maps.grad_out, GEOMETRY.grad_out_coords(job, work, cursor, V))
                cursor, turn = GEOMETRY.next_tile(work, cursor, V), turn + 1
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
    taken, turn = 0, 0
    item = await_item(rings.tickets, taken)
    while tl.condition(item >= 0, disable_licm=True):  # What it would hoist takes too many registers.
        work = GEOMETRY.work_at(job, item, V)
        cursor, bounds = GEOMETRY.first_tile(work, V), GEOMETRY.bounds_of(job, work, PART, product_layout(ROWS), V)
        take(rings.k, taken)
        take(rings.v, taken)
        coming = start_tile(None, GEOMETRY, job, bounds, cursor, rings, turn, PART, V)
        grads = end_tile(coming, rings, turn, 0)
        for _ in range(work.steps - 1):
            previous, cursor, turn = cursor, GEOMETRY.next_tile(work, cursor, V), turn + 1
            coming = start_tile(grads, GEOMETRY, job, bounds, cursor, rings, turn, PART, V)
            coming_dq = start_queries(rings, turn - 1, PART, V)
            grads = end_tile(coming, rings, turn, 1)
            end_queries(coming_dq, GEOMETRY, sums, work, previous, rings, turn - 1, PART, V)
        tma.store_wait(0)
        release(rings.v, taken)
        end_queries(start_queries(rings, turn, PART, V), GEOMETRY, sums, work, cursor, rings, turn, PART, V)
        release(rings.k, taken)
        GEOMETRY.store(grads[0], grads[1], job, work, PART, V)
        taken, turn = taken + 1, turn + 1
        item = await_item(rings.tickets, taken)
    tma.store_wait(0)


@gluon.jit
def held(ring: Ring, turn: gl.tensor, DIM: gl.constexpr) -> gl.shared_memory_descriptor:
    """Its only slot. Given a plain 0, the compiler keeps each product's descriptors in registers, and spills."""
    return ring.slots.index(turn >> 31).reshape([TILE, DIM.tile])


@gluon.jit
def start_tile(
    grads: gl.tuple,
    GEOMETRY: gl.constexpr,
    job: gl.tuple,
    bounds: gl.tuple,
    cursor: gl.tuple,
    rings: Rings,
    turn: gl.tensor,
    PART: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """Starts adding to the values' and the keys' gradients, and pools the scores'. Keys are the rows here."""
    SCORES: gl.constexpr = product_layout(ROWS)
    DTYPE: gl.constexpr = rings.q.slots.dtype
    blank = gl.zeros([ROWS, ROWS], gl.float32, SCORES)
    k, v = held(rings.k, turn, V.qk).slice(PART * ROWS, ROWS), held(rings.v, turn, V.v).slice(PART * ROWS, ROWS)
    q = take_tile(rings.q, turn, ROWS, V.qk)
    coming_scores = warpgroup_mma(k, q.permute((1, 0)), blank, use_acc=False, is_async=True)
    slot = slot_of(rings.q, turn)
    offset = rings.offsets.index(slot).load(gl.SliceLayout(0, SCORES))
    grad_out = take_tile(rings.grad_out, turn, ROWS, V.v)
    coming_excess = warpgroup_mma(v, grad_out.permute((1, 0)), gl.broadcast(offset[None, :], blank)[0], is_async=True)
    any_base = gl.sum(rings.any_base.index(slot).load(gl.BlockedLayout([1], [32], [4], [0])), 0)

    scores = GEOMETRY.scores_of(warpgroup_mma_wait(1, deps=[coming_scores]), job, V)
    if GEOMETRY.is_cut(bounds, cursor, V) | (any_base != 0):  # Most tiles pass a single branch.
        scores = GEOMETRY.masked(scores, bounds, cursor, V)
        scores -= rings.bases.index(slot).load(gl.SliceLayout(0, SCORES))[None, :]
    shift = rings.shifts.index(slot).load(gl.SliceLayout(0, SCORES))
    weights = settle(gl.exp2(scores * (job.score_scale * LOG2E) + shift[None, :]), rings.q, turn)
    grad_scores = (weights * warpgroup_mma_wait(0, deps=[coming_excess])).to(DTYPE)

    factors = as_operand(weights, DTYPE, V.v), as_operand(grad_scores, DTYPE, V.qk)
    LATER: gl.constexpr = grads is not None
    if not LATER:
        grads = gl.zeros([ROWS, V.qk.tile], gl.float32, product_layout(V.qk.tile))
        grads = grads, grads
    coming_dv = warpgroup_mma(factors[0], grad_out, grads[1], use_acc=LATER, is_async=True)
    coming_dk = warpgroup_mma(factors[1], q, grads[0], use_acc=LATER, is_async=True)
    claim(rings.grad_scores, turn).slice(PART * ROWS, ROWS).store(grad_scores)
    fence_async_shared()
    publish(rings.grad_scores, turn)
    return coming_dk, coming_dv, factors[0], factors[1]


@gluon.jit
def end_tile(coming: gl.tuple, rings: Rings, turn: gl.tensor, LATER: gl.constexpr) -> gl.tuple:
    """`LATER` products were started since."""
    grad_k, grad_v, _, _ = warpgroup_mma_wait(LATER, deps=coming)
    tma.store_wait(0)  # The barrier that follows tells all that the staged tile is free.
    release(rings.q, turn)
    return grad_k, grad_v


@gluon.jit
def start_queries(rings: Rings, turn: gl.tensor, PART: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    half = held(rings.k, turn, V.qk).slice(PART * ROWS, ROWS, dim=1)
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
    grad_q = GEOMETRY.own_queries(warpgroup_mma_wait(0, deps=[coming]), work, cursor)
    staged = rings.staged.index(PART)
    staged.reshape([ROWS, ROWS]).store(shuffle_dims(grad_q))
    fence_async_shared()
    release(rings.grad_scores, turn)
    async_add(sums, GEOMETRY.sums_coords(work, cursor, PART * ROWS, V), staged)


@triton.jit
def shuffle_dims(x: tl.tensor) -> tl.tensor:
    """Its own inverse. It gives each thread 8 dims in a row, which it can stage without bank conflicts."""
    return x.reshape(x.numel // 32, 4, 4, 2).permute(0, 2, 1, 3).reshape(x.shape)
