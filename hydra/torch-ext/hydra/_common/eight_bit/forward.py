# Generated from common/eight_bit/forward.py by `scripts/run sync`. Edit that file, not this one.
"""The forward pass on codes. A producer warp loads tiles for three consumer warpgroups, which own 64 queries each.

A consumer does one thing at a time, and its softmax hides behind the other two's products. What a query sees, and
where the results go, is left to the `Geometry`.

Both sides count the work items that they have `taken`, and the tiles of keys, which is the `turn` of `k`.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..device.ptx import follow_previous_kernel
from ..hopper.pieces import only_slot
from ..hopper.rings import (
    CONSUMER_WARPS,
    PRODUCER_WARPS,
    ROWS,
    Queue,
    Ring,
    announce,
    async_load,
    await_item,
    claim,
    close,
    from_first_lane,
    next_item,
    release,
    ring_of,
    rows_like,
    send,
    slot_of,
    take,
    ticket_ring,
    tiles_for,
)
from .codes import CONSUMERS, TILE, Scales
from .sums import WIDTH, Sums, add_values, empty_sums, layout_of, max_and_sum
from .weights import RowScales, TileScales, irregular_weights, regular_weights

CONSUMER_REGISTERS = gl.constexpr(160)
PRODUCER_REGISTERS = gl.constexpr(32)
# The next item's queries arrive during this one.
QUERY_STAGES = gl.constexpr(2)


class Geometry(NamedTuple):
    """The jit functions that say what a work item is, as in `hopper.forward`."""

    work_at: Any  # (job, item, V) -> work
    first_tile: Any  # (job, work, V) -> cursor
    next_tile: Any  # (job, work, cursor, V) -> cursor
    tile_number: Any  # (job, work, cursor, V) -> where its codes lie
    first_row: Any  # (job, work, PART, V) -> where the codes of a consumer's queries begin
    bounds_of: Any  # (job, work, PART, V) -> bounds
    is_seen: Any  # (bounds, cursor, V) -> whether a consumer's queries may see any key of a tile
    masked: Any  # (integers, job, bounds, cursor, V) -> the same, with `weights.HIDDEN` for the keys that a row misses
    finish: Any  # (row_max, row_sum, job, work, PART, V) -> each row's final factor. `row_max` is a logit.
    store: Any  # (piece of the result, its first dim, job, work, PART, V)


class Maps(NamedTuple):
    q: tma.tensor_descriptor
    k: tma.tensor_descriptor
    v: tma.tensor_descriptor


class Rings(NamedTuple):
    tickets: Ring
    q: Ring
    k: Ring
    v: gl.shared_memory_descriptor  # A tile's values have the slot and the barriers of its keys.


@gluon.jit
def forward(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, scales: Scales, queue: Queue, V: gl.constexpr) -> None:
    """Run a block's work items."""
    rings = Rings(
        tickets=ticket_ring(CONSUMERS),
        q=ring_of(tiles_for(maps.q, CONSUMERS * QUERY_STAGES), WRITERS=1, READERS=1),
        k=ring_of(tiles_for(maps.k, V.stages), WRITERS=1, READERS=CONSUMERS),
        v=tiles_for(maps.v, V.stages),
    )
    fence_async_shared()
    follow_previous_kernel(V)
    gl.warp_specialize(
        [
            (consume, (GEOMETRY, job, scales, rings, 0, V)),
            (consume, (GEOMETRY, job, scales, rings, 1, V)),
            (consume, (GEOMETRY, job, scales, rings, 2, V)),
            (produce, (GEOMETRY, job, maps, queue, rings, V)),
        ],
        # The first consumer runs on the kernel's own warps, so these lists leave it out.
        [CONSUMER_WARPS, CONSUMER_WARPS, PRODUCER_WARPS],
        [CONSUMER_REGISTERS, CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
    close((rings.tickets, rings.q, rings.k))


@gluon.jit
def produce(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, queue: Queue, rings: Rings, V: gl.constexpr) -> None:
    item = gl.program_id(0)
    taken = 0
    turn = 0
    while item < queue.items:
        work = GEOMETRY.work_at(job, item, V)
        if work.steps > 0:
            announce(rings.tickets, taken, item)
            for PART in gl.static_range(CONSUMERS):
                send(rings.q, taken * CONSUMERS + PART, maps.q, (GEOMETRY.first_row(job, work, PART, V), 0))
            cursor = GEOMETRY.first_tile(job, work, V)
            for _ in range(work.steps):
                send_tile(rings, turn, maps, GEOMETRY.tile_number(job, work, cursor, V))
                cursor = GEOMETRY.next_tile(job, work, cursor, V)
                turn += 1
            taken += 1
        item = next_item(queue, item)
    announce(rings.tickets, taken, -1)


@gluon.jit
def send_tile(rings: Rings, turn: gl.tensor, maps: Maps, tile: gl.tensor) -> None:
    keys = claim(rings.k, turn)
    slot = slot_of(rings.k, turn)
    full = rings.k.full.index(slot)
    mbarrier.expect(full, maps.k.block_type.nbytes + maps.v.block_type.nbytes)
    async_load(maps.k, (tile * keys.shape[0], 0), full, keys)
    async_load(maps.v, (tile * rings.v.shape[1], 0), full, rings.v.index(slot))


@gluon.jit
def consume(
    GEOMETRY: gl.constexpr, job: gl.tuple, scales: Scales, rings: Rings, PART: gl.constexpr, V: gl.constexpr
) -> None:
    """Attend with consumer `PART`'s queries of each work item. No register is left for what loops would hoist."""
    taken = 0
    turn = 0
    item = await_item(rings.tickets, taken)
    while tl.condition(item >= 0, disable_licm=True):
        work = GEOMETRY.work_at(job, item, V)
        q_turn = taken * CONSUMERS + PART
        row = GEOMETRY.first_row(job, work, PART, V) + gl.arange(0, ROWS, gl.SliceLayout(1, layout_of(TILE)))
        rows = RowScales(q=gl.load(scales.of_queries + row), shift=gl.load(scales.shifts + row))
        take(rings.q, q_turn)
        sums = sweep(GEOMETRY, job, work, slot_of(rings.q, q_turn), rows, scales, rings, turn, PART, V)
        release(rings.q, q_turn)
        turn += work.steps
        # Finding the work anew frees its registers during the sweep.
        write(sums, GEOMETRY, job, GEOMETRY.work_at(job, from_first_lane(item), V), PART, V)
        taken += 1
        item = await_item(rings.tickets, taken)


@gluon.jit
def sweep(
    GEOMETRY: gl.constexpr,
    job: gl.tuple,
    work: gl.tuple,
    q_slot: gl.tensor,
    rows: RowScales,
    scales: Scales,
    rings: Rings,
    turn: gl.tensor,
    PART: gl.constexpr,
    V: gl.constexpr,
) -> Sums:
    """Attend over a work item's tiles. Regular ones have a loop of their own, so that only others spill registers."""
    bounds = GEOMETRY.bounds_of(job, work, PART, V)
    cursor = GEOMETRY.first_tile(job, work, V)
    shared = tile_scales(scales, GEOMETRY.tile_number(job, work, cursor, V), True)
    sums = empty_sums(TILE, V.v.size)
    end = turn + work.steps
    while tl.condition(turn < end, disable_licm=True):
        while tl.condition(is_regular(shared) & GEOMETRY.is_seen(bounds, cursor, V), disable_licm=True):
            coming = start_products(q_slot, rings, turn)
            following = GEOMETRY.next_tile(job, work, cursor, V)
            next_shared = tile_scales(scales, GEOMETRY.tile_number(job, work, following, V), turn + 1 < end)
            integers = GEOMETRY.masked(warpgroup_mma_wait(0, deps=[coming]), job, bounds, cursor, V)
            sums = add_values(sums, regular_weights(integers, rows, shared), values_of(rings, turn))
            release(rings.k, turn)
            cursor = following
            shared = next_shared
            turn += 1
        if turn < end:
            if GEOMETRY.is_seen(bounds, cursor, V):
                integers = warpgroup_mma_wait(0, deps=[start_products(q_slot, rings, turn)])
                integers = GEOMETRY.masked(integers, job, bounds, cursor, V)
                weights = irregular_weights(integers, rows, scales, GEOMETRY.tile_number(job, work, cursor, V))
                sums = add_values(sums, weights, values_of(rings, turn))
            else:
                take(rings.k, turn)
            release(rings.k, turn)
            cursor = GEOMETRY.next_tile(job, work, cursor, V)
            turn += 1
            shared = tile_scales(scales, GEOMETRY.tile_number(job, work, cursor, V), turn < end)
    return sums


@gluon.jit
def is_regular(shared: TileScales) -> gl.tensor:
    return gl.minimum(shared.k, shared.v) > 0


@gluon.jit
def values_of(rings: Rings, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return rings.v.index(slot_of(rings.k, turn))


@gluon.jit
def tile_scales(scales: Scales, tile: gl.tensor, exists: gl.tensor) -> TileScales:
    """Load a tile's scales. One past the last counts as irregular, which ends the inner loop."""
    pair = scales.of_tiles + 2 * tile
    return TileScales(k=gl.load(pair, exists, -1.0), v=gl.load(pair + 1, exists, -1.0))


@gluon.jit
def start_products(q_slot: gl.tensor, rings: Rings, turn: gl.tensor) -> gl.tensor:
    """Wait for a tile, and start the products of the queries' and the keys' codes."""
    # If the queries' descriptors were the same in both loops, ptxas 12.8 would compute them only in the inner one.
    q = rings.q.slots.index(q_slot + only_slot(turn))
    blank = gl.zeros([ROWS, TILE], gl.int32, layout_of(TILE))
    return warpgroup_mma(q, take(rings.k, turn).permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def write(
    sums: Sums, GEOMETRY: gl.constexpr, job: gl.tuple, work: gl.tuple, PART: gl.constexpr, V: gl.constexpr
) -> None:
    """Write a consumer's results."""
    row_max, row_sum = max_and_sum(sums)
    factor = GEOMETRY.finish(row_max, row_sum, job, work, PART, V)
    for INDEX in gl.static_range(len(sums.acc)):
        GEOMETRY.store(sums.acc[INDEX] * rows_like(factor, layout_of(WIDTH)), INDEX * WIDTH, job, work, PART, V)
