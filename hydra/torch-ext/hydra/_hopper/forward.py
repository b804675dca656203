"""The forward pass. A producer warp loads tiles for two consumer warpgroups, which own 64 queries each.

A consumer starts the next tile's scores before this tile's product with the values. Consumers drift apart, so one's
softmax hides behind another's products. What a query sees, and where tensors lie, is left to `queries`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from .._device.memory import follow_previous_kernel
from .._device.numerics import LOG2E, NEG_INF
from . import queries
from .rings import (
    CONSUMERS,
    ROWS,
    Queue,
    Ring,
    announce,
    as_operand,
    await_item,
    close,
    next_item,
    product_layout,
    release,
    ring_of,
    row_layout,
    rows_like,
    send,
    take_tile,
    ticket_ring,
    tiles_for,
)
from .softmax import soften


class Rings(NamedTuple):
    tickets: Ring
    q: Ring  # with a slot for each consumer
    k: Ring
    v: Ring


@gluon.jit
def forward(job: queries.Job, maps: gl.tuple, queue: Queue, V: gl.constexpr) -> None:
    """`maps` are those of q, k and v."""
    rings = Rings(
        ticket_ring(),
        ring_of(tiles_for(maps[0], CONSUMERS), 1, 1),
        ring_of(tiles_for(maps[1], V.stages), 1, CONSUMERS),
        ring_of(tiles_for(maps[2], V.stages), 1, CONSUMERS),
    )
    fence_async_shared()
    follow_previous_kernel(V)
    gl.warp_specialize(
        [(consume, (job, rings, 0, V)), (consume, (job, rings, 1, V)), (produce, (job, maps, queue, rings, V))],
        [4, 1],
        [232, 40],
    )
    close(rings)


@gluon.jit
def produce(job: queries.Job, maps: gl.tuple, queue: Queue, rings: Rings, V: gl.constexpr) -> None:
    item, taken, turn = gl.program_id(0), 0, 0
    while item < queue.items:
        work = queries.work_at(job, item, V)
        if work.steps > 0:
            announce(rings.tickets, taken, item)
            cursor = queries.first_tile(job, work, V)
            send(rings.k, turn, maps[1], queries.key_corner(job, work, cursor, 1, V))
            for PART in gl.static_range(CONSUMERS):
                send(rings.q, taken * CONSUMERS + PART, maps[0], queries.query_corner(job, work, PART, V))
            for _ in range(work.steps - 1):  # in the order in which they are needed
                following = queries.next_tile(job, work, cursor, V)
                send(rings.k, turn + 1, maps[1], queries.key_corner(job, work, following, 1, V))
                send(rings.v, turn, maps[2], queries.key_corner(job, work, cursor, 2, V))
                cursor, turn = following, turn + 1
            send(rings.v, turn, maps[2], queries.key_corner(job, work, cursor, 2, V))
            taken, turn = taken + 1, turn + 1
        item = next_item(queue, item)
    announce(rings.tickets, taken, -1)


@gluon.jit
def consume(job: queries.Job, rings: Rings, PART: gl.constexpr, V: gl.constexpr) -> None:
    SCORES: gl.constexpr = product_layout(V.block_n)
    SUMS: gl.constexpr = product_layout(V.block_d)
    DTYPE: gl.constexpr = rings.v.slots.dtype
    blank, unit = gl.zeros([ROWS, V.block_n], gl.float32, SCORES), job.unit * LOG2E
    taken, turn = 0, 0
    item = await_item(rings.tickets, taken)
    while item >= 0:
        work = queries.work_at(job, item, V)
        cursor, sight = queries.first_tile(job, work, V), queries.sight_of(job, work, PART, SCORES, V)
        q = take_tile(rings.q, taken * CONSUMERS + PART, ROWS, V)
        scores = warpgroup_mma(q, take_tile(rings.k, turn, V.block_n, V).permute((1, 0)), blank, use_acc=False)
        release(rings.k, turn)
        top = gl.full([ROWS], NEG_INF, gl.float32, gl.SliceLayout(1, SCORES))
        scores = queries.visible_scores(scores, job, sight, cursor, V)
        weights, top, decay = soften(scores, top, unit)
        total, narrowed = gl.sum(weights, 1), as_operand(weights, DTYPE, V)
        acc = gl.zeros([ROWS, V.block_d], gl.float32, SUMS)

        for _ in range(work.steps - 1):
            k = take_tile(rings.k, turn + 1, V.block_n, V).permute((1, 0))
            coming_scores = warpgroup_mma(q, k, blank, use_acc=False, is_async=True)
            coming_acc = warpgroup_mma(narrowed, take_tile(rings.v, turn, V.block_n, V), acc, is_async=True)
            cursor = queries.next_tile(job, work, cursor, V)
            scores = warpgroup_mma_wait(1, deps=[coming_scores])
            release(rings.k, turn + 1)
            scores = queries.visible_scores(scores, job, sight, cursor, V)
            weights, top, decay = soften(scores, top, unit)
            total = total * decay + gl.sum(weights, 1)
            acc, narrowed = warpgroup_mma_wait(0, deps=[coming_acc, narrowed])
            release(rings.v, turn)
            acc, narrowed, turn = acc * rows_like(decay, SUMS), as_operand(weights, DTYPE, V), turn + 1

        release(rings.q, taken * CONSUMERS + PART)
        coming_acc = warpgroup_mma(narrowed, take_tile(rings.v, turn, V.block_n, V), acc, is_async=True)
        factor = queries.finish(top, total, job, work, PART, V)
        acc, narrowed = warpgroup_mma_wait(0, deps=[coming_acc, narrowed])
        release(rings.v, turn)
        result = gl.convert_layout((acc * rows_like(factor, SUMS)).to(DTYPE), row_layout())
        queries.store(result, job, work, PART, V)
        taken, turn = taken + 1, turn + 1
        item = await_item(rings.tickets, taken)
