"""The forward pass's producer warp. Unlike the common pipeline's, it takes a work item's keys from two tensors."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..._common.hopper.forward import Rings
from ..._common.hopper.rings import CONSUMERS, ROWS, Queue, Ring, announce, async_load, claim, next_item, send, slot_of
from .boxes import Outer, Work, coordinate_of, map_coords, wrapped
from .queries import Cursor, Job, first_tile, next_tile, work_at


class Source(NamedTuple):
    """Where the keys, or the values, come from. The last two fields are None without additional keys."""

    grid_desc: tma.tensor_descriptor
    grid_outer: Outer
    extra_desc: tma.tensor_descriptor
    extra_outer: Outer


@gluon.jit
def send_queries(
    ring: Ring, taken: gl.tensor, desc: tma.tensor_descriptor, job: Job, work: Work, V: gl.constexpr
) -> None:
    for PART in gl.static_range(CONSUMERS):
        origin = ()
        for AXIS in gl.static_range(V.rank):
            origin += (work.origin[AXIS] + coordinate_of(PART * ROWS, V.rows, AXIS),)
        send(ring, taken * CONSUMERS + PART, desc, map_coords(job.q, work, work.head, origin, V))


@gluon.jit
def send_tile(
    ring: Ring, turn: gl.tensor, source: Source, job: Job, work: Work, cursor: Cursor, V: gl.constexpr
) -> None:
    kv_head = work.head // V.group
    coords = map_coords(source.grid_outer, work, kv_head, wrapped(cursor.origin, job.axes, V), V)
    if job.extras is None:
        send(ring, turn, source.grid_desc, coords)
    elif cursor.extra < 0:
        send(ring, turn, source.grid_desc, coords)
    else:  # The additional keys lie on one line, so the slot takes another shape.
        line = claim(ring, turn).reshape(source.extra_desc.block_type.shape)
        full = ring.full.index(slot_of(ring, turn))
        first = work.batch * source.extra_outer.batch + kv_head * source.extra_outer.head
        mbarrier.expect(full, source.extra_desc.block_type.nbytes)
        async_load(source.extra_desc, [first, cursor.extra, 0], full, line)


@gluon.jit
def produce(
    job: Job, q_desc: tma.tensor_descriptor, keys: Source, values: Source, queue: Queue, rings: Rings, V: gl.constexpr
) -> None:
    """Load each work item's tiles in the order of `_common.hopper.forward.produce`."""
    item = gl.program_id(0)
    taken = 0
    turn = 0
    while item < queue.items:
        work = work_at(job, item, V)
        announce(rings.tickets, taken, item)
        cursor = first_tile(job, work, V)
        send_tile(rings.k, turn, keys, job, work, cursor, V)
        send_queries(rings.q, taken, q_desc, job, work, V)
        for _ in range(work.steps - 1):
            following = next_tile(job, work, cursor, V)
            send_tile(rings.k, turn + 1, keys, job, work, following, V)
            send_tile(rings.v, turn, values, job, work, cursor, V)
            cursor = following
            turn += 1
        send_tile(rings.v, turn, values, job, work, cursor, V)
        taken += 1
        turn += 1
        item = next_item(queue, item)
    announce(rings.tickets, taken, -1)
