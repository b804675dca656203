"""The backward pass in one kernel. A block owns 128 keys, 64 for each consumer, and sweeps over tiles of 64 queries.

The keys' and values' gradients stay in registers. For the queries', the consumers pool their scores' gradients in
shared memory, each multiplies them by half of the keys' dims, and the copy engine adds the result to fp32 sums in any
order. That product trails by one tile, so neither consumer waits for the other. Geometry is left to `keys`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from .._device.memory import follow_previous_kernel
from .._device.numerics import LOG2E
from . import keys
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


class Rings(NamedTuple):
    tickets: Ring
    k: Ring
    v: Ring
    q: Ring
    d_out: Ring  # Its slots are claimed and released with those of `q`.
    d_scores: Ring
    bases: gl.shared_memory_descriptor  # So are these four. The first two are each query's stats.
    shifts: gl.shared_memory_descriptor
    any_base: gl.shared_memory_descriptor  # whether one of the bases is not 0
    offsets: gl.shared_memory_descriptor  # each query's `delta`, negated
    staged: gl.shared_memory_descriptor  # each consumer's part of the queries' gradients


@gluon.jit
def backward(job: keys.Job, maps: gl.tuple, queue: Queue, V: gl.constexpr) -> None:
    """`maps` are those of q, k, v, the output's gradient, and the sums for q."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    pooled = gl.allocate_shared_memory(maps[0].dtype, [2, TILE, ROWS], gl.NVMMASharedLayout(128, 16))
    rings = Rings(
        ticket_ring(),
        ring_of(tiles_for(maps[1], 1), 1, CONSUMERS),
        ring_of(tiles_for(maps[2], 1), 1, CONSUMERS),
        ring_of(tiles_for(maps[0], V.stages), 1, CONSUMERS),
        ring_of(tiles_for(maps[3], V.stages), 1, CONSUMERS),
        ring_of(pooled, CONSUMERS, CONSUMERS),
        gl.allocate_shared_memory(gl.float32, [V.stages, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [V.stages, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [V.stages, 1], PLAIN),
        gl.allocate_shared_memory(gl.float32, [V.stages, ROWS], PLAIN),
        tiles_for(maps[4], CONSUMERS),
    )
    fence_async_shared()
    follow_previous_kernel(V)
    gl.warp_specialize(
        [(consume, (job, maps[4], rings, 0, V)), (consume, (job, maps[4], rings, 1, V)),
         (produce, (job, maps, queue, rings, V))],
        [4, 1], [232, 40],
    )  # fmt: skip
    close((rings.tickets, rings.k, rings.v, rings.q, rings.d_out, rings.d_scores))


@gluon.jit
def produce(job: keys.Job, maps: gl.tuple, queue: Queue, rings: Rings, V: gl.constexpr) -> None:
    WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    item, taken, turn = gl.program_id(0), 0, 0
    while item < queue.items:
        work = keys.work_at(job, item, V)
        if work.steps > 0:
            announce(rings.tickets, taken, item)
            send(rings.v, taken, maps[2], keys.key_corner(job, work, 2, V))
            send(rings.k, taken, maps[1], keys.key_corner(job, work, 1, V))
            cursor = keys.first_tile(work, V)
            for _ in range(work.steps):
                base, shift, delta = keys.summaries(job, work, cursor, WARP, V)
                any_base = gl.full([1], gl.max((base != 0).to(gl.int32), 0), gl.int32, WARP)
                claim(rings.q, turn)
                slot = slot_of(rings.q, turn)
                rings.bases.index(slot).store(base)
                rings.shifts.index(slot).store(shift)
                rings.any_base.index(slot).store(any_base)
                rings.offsets.index(slot).store(-delta)
                barrier()
                fill(rings.q, turn, maps[0], keys.query_corner(job, work, cursor, 0, V))
                fill(rings.d_out, turn, maps[3], keys.query_corner(job, work, cursor, 3, V))
                cursor, turn = keys.next_tile(work, cursor, V), turn + 1
            taken += 1
        item = next_item(queue, item)
    announce(rings.tickets, taken, -1)


@gluon.jit
def consume(job: keys.Job, sums: tma.tensor_descriptor, rings: Rings, PART: gl.constexpr, V: gl.constexpr) -> None:
    taken, turn = 0, 0
    item = await_item(rings.tickets, taken)
    while tl.condition(item >= 0, disable_licm=True):  # What it would hoist takes too many registers.
        work = keys.work_at(job, item, V)
        cursor, sight = keys.first_tile(work, V), keys.sight_of(job, work, PART, product_layout(ROWS), V)
        take(rings.k, taken)
        take(rings.v, taken)
        coming = start_tile(None, job, sight, cursor, rings, turn, PART, V)
        grads = end_tile(coming, rings, turn, 0)
        for _ in range(work.steps - 1):
            previous, cursor, turn = cursor, keys.next_tile(work, cursor, V), turn + 1
            coming = start_tile(grads, job, sight, cursor, rings, turn, PART, V)
            coming_dq = start_queries(rings, turn - 1, PART, V)
            grads = end_tile(coming, rings, turn, 1)
            end_queries(coming_dq, sums, work, previous, rings, turn - 1, PART, V)
        tma.store_wait(0)
        release(rings.v, taken)
        end_queries(start_queries(rings, turn, PART, V), sums, work, cursor, rings, turn, PART, V)
        release(rings.k, taken)
        keys.store(grads[0], grads[1], job, work, PART, V)
        taken, turn = taken + 1, turn + 1
        item = await_item(rings.tickets, taken)
    tma.store_wait(0)


@gluon.jit
def held(ring: Ring, turn: gl.tensor, V: gl.constexpr) -> gl.shared_memory_descriptor:
    """Its only slot. Given a plain 0, the compiler keeps each product's descriptors in registers, and spills."""
    return ring.slots.index(turn >> 31).reshape([TILE, V.block_d])


@gluon.jit
def start_tile(
    grads: gl.tuple, job: keys.Job, sight: keys.Sight, cursor: gl.tuple, rings: Rings, turn: gl.tensor,
    PART: gl.constexpr, V: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Starts adding to the values' and the keys' gradients, and pools the scores'. Keys are the rows here."""
    SCORES: gl.constexpr = product_layout(ROWS)
    DTYPE: gl.constexpr = rings.q.slots.dtype
    blank = gl.zeros([ROWS, ROWS], gl.float32, SCORES)
    k, v = held(rings.k, turn, V).slice(PART * ROWS, ROWS), held(rings.v, turn, V).slice(PART * ROWS, ROWS)
    q = take_tile(rings.q, turn, ROWS, V)
    coming_scores = warpgroup_mma(k, q.permute((1, 0)), blank, use_acc=False, is_async=True)
    slot = slot_of(rings.q, turn)
    offset = rings.offsets.index(slot).load(gl.SliceLayout(0, SCORES))
    d_out = take_tile(rings.d_out, turn, ROWS, V)
    coming_excess = warpgroup_mma(v, d_out.permute((1, 0)), gl.broadcast(offset[None, :], blank)[0], is_async=True)
    any_base = gl.sum(rings.any_base.index(slot).load(gl.BlockedLayout([1], [32], [4], [0])), 0)

    scores = keys.scores_of(warpgroup_mma_wait(1, deps=[coming_scores]), job, V)
    if keys.is_cut(sight, cursor, V) | (any_base != 0):  # Most tiles pass a single branch.
        scores = keys.masked(scores, sight, cursor, V)
        scores -= rings.bases.index(slot).load(gl.SliceLayout(0, SCORES))[None, :]
    shift = rings.shifts.index(slot).load(gl.SliceLayout(0, SCORES))
    weights = settle(gl.exp2(scores * (job.unit * LOG2E) + shift[None, :]), rings.q, turn)
    d_scores = (weights * warpgroup_mma_wait(0, deps=[coming_excess])).to(DTYPE)

    factors = as_operand(weights, DTYPE, V), as_operand(d_scores, DTYPE, V)
    LATER: gl.constexpr = grads is not None
    if not LATER:
        grads = gl.zeros([ROWS, V.block_d], gl.float32, product_layout(V.block_d))
        grads = grads, grads
    coming_dv = warpgroup_mma(factors[0], d_out, grads[1], use_acc=LATER, is_async=True)
    coming_dk = warpgroup_mma(factors[1], q, grads[0], use_acc=LATER, is_async=True)
    claim(rings.d_scores, turn).slice(PART * ROWS, ROWS).store(d_scores)
    fence_async_shared()
    publish(rings.d_scores, turn)
    return coming_dk, coming_dv, factors[0], factors[1]


@gluon.jit
def end_tile(coming: gl.tuple, rings: Rings, turn: gl.tensor, LATER: gl.constexpr) -> gl.tuple:
    """`LATER` products were started since."""
    dk, dv, _, _ = warpgroup_mma_wait(LATER, deps=coming)
    tma.store_wait(0)  # The barrier that follows tells all that the staged tile is free.
    release(rings.q, turn)
    return dk, dv


@gluon.jit
def start_queries(rings: Rings, turn: gl.tensor, PART: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    half = held(rings.k, turn, V).slice(PART * ROWS, ROWS, dim=1)
    blank = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS))
    return warpgroup_mma(take(rings.d_scores, turn).permute((1, 0)), half, blank, use_acc=False, is_async=True)


@gluon.jit
def end_queries(
    coming: gl.tensor, sums: tma.tensor_descriptor, work: keys.Work, cursor: gl.tuple, rings: Rings, turn: gl.tensor,
    PART: gl.constexpr, V: gl.constexpr,
) -> None:  # fmt: skip
    dq = keys.own_queries(warpgroup_mma_wait(0, deps=[coming]), work, cursor)
    staged = rings.staged.index(PART)
    staged.reshape([ROWS, ROWS]).store(shuffle_dims(dq))
    fence_async_shared()
    release(rings.d_scores, turn)
    async_add(sums, keys.sums_corner(work, cursor, PART * ROWS, V), staged)


@triton.jit
def shuffle_dims(x: tl.tensor) -> tl.tensor:
    """Its own inverse. It gives each thread 8 dims in a row, which it can stage without bank conflicts."""
    return x.reshape(x.numel // 32, 4, 4, 2).permute(0, 2, 1, 3).reshape(x.shape)
