"""The forward pass. A producer warp loads tiles for two consumer warpgroups, which own 64 queries each.

A consumer starts the next tile's scores before this tile's product with the values. Consumers drift apart, so one's
softmax hides behind another's products. What a query sees, and where tensors lie, is left to the `Geometry`.

Both sides count the work items that they have `taken`, and the tiles of keys, which is the `turn` of `k` and `v`.
A name that starts with `coming_` is a product that has been started, and must be waited for.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ..device.numerics import LOG2E, NEG_INF
from ..device.ptx import follow_previous_kernel
from .pieces import (
    as_factor,
    await_sums,
    empty_sums,
    joined,
    pieces_of,
    scale_rows,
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
    Queue,
    Ring,
    announce,
    await_item,
    close,
    next_item,
    product_layout,
    release,
    ring_of,
    row_layout,
    send,
    send_either,
    ticket_ring,
    tiles_for,
)
from .softmax import softmax_step


class Geometry(NamedTuple):
    """The jit functions that say what a work item is. A work item is a tile of queries of one head.

    The pipeline passes on what they return without looking inside: a `work` for an item, a `cursor` for a tile of keys,
    and `bounds` for what a consumer's queries see. It reads only `work.steps`, the number of tiles of keys, which is 0
    for an item to skip. `PART` is the consumer, and `V` the kernel's config.
    """

    work_at: Any  # (job, item, V) -> work
    first_tile: Any  # (job, work, V) -> cursor
    next_tile: Any  # (job, work, cursor, V) -> cursor
    q_coords: Any  # (job, work, PART, V) -> the coordinates of a block in that tensor map
    k_coords: Any  # (job, work, cursor, V) -> the same, or a pair of them if there is an extra map
    v_coords: Any  # (job, work, cursor, V) -> the same
    bounds_of: Any  # (job, work, PART, LAYOUT, V) -> bounds
    visible_scores: Any  # (products, job, bounds, cursor, V) -> the scores, with -inf for hidden keys
    kept_weights: Any  # (weights, job, bounds, cursor, V) -> the weights that multiply the values, as `all_weights`
    finish: Any  # (row_max, row_sum, job, work, PART, V) -> each row's final factor, having written its lse
    store: Any  # (result, job, work, PART, V)


class Tiles(NamedTuple):
    """The part of a `Geometry` that `sweep` needs, for a kernel that has a producer of its own."""

    first_tile: Any
    next_tile: Any
    visible_scores: Any
    kept_weights: Any


class Maps(NamedTuple):
    q: tma.tensor_descriptor
    k: tma.tensor_descriptor
    v: tma.tensor_descriptor
    extra_k: tma.tensor_descriptor  # None, or a second source of keys: see `fill_either`.
    extra_v: tma.tensor_descriptor


class Rings(NamedTuple):
    tickets: Ring
    q: Ring  # It has a slot for each consumer.
    k: Ring
    v: Ring


@gluon.jit
def all_weights(weights: gl.tensor, job: gl.tuple, bounds: gl.tuple, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """The `kept_weights` of a kernel that has no dropout."""
    return weights


@gluon.jit
def forward(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, queue: Queue, V: gl.constexpr) -> None:
    """Run a block's work items. `GEOMETRY` is a `Geometry`, and `job` is its own record, with a `score_scale`."""
    gl.static_assert(V.block_n % 16 == 0 and V.block_n <= 256, "a product has up to 256 columns, in steps of 16")
    rings = Rings(
        tickets=ticket_ring(),
        q=ring_of(tiles_for(maps.q, CONSUMERS * V.qk.parts), WRITERS=1, READERS=1, PARTS=V.qk.parts),
        k=ring_of(tiles_for(maps.k, V.stages * V.qk.parts), WRITERS=1, READERS=CONSUMERS, PARTS=V.qk.parts),
        v=ring_of(tiles_for(maps.v, V.stages), WRITERS=1, READERS=CONSUMERS),
    )
    fence_async_shared()
    follow_previous_kernel(V)
    gl.warp_specialize(
        [
            (consume, (GEOMETRY, job, rings, 0, V)),
            (consume, (GEOMETRY, job, rings, 1, V)),
            (produce, (GEOMETRY, job, maps, queue, rings, V)),
        ],
        # The first consumer runs on the kernel's own warps, so these lists leave it out.
        [CONSUMER_WARPS, PRODUCER_WARPS],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
    close(rings)


@gluon.jit
def produce(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, queue: Queue, rings: Rings, V: gl.constexpr) -> None:
    """Load each work item's tiles in the order in which they are needed, so the keys run one ahead of the values."""
    item = gl.program_id(0)
    taken = 0
    turn = 0
    while item < queue.items:
        work = GEOMETRY.work_at(job, item, V)
        if work.steps > 0:
            announce(rings.tickets, taken, item)
            cursor = GEOMETRY.first_tile(job, work, V)
            send_either(rings.k, turn, maps.k, maps.extra_k, GEOMETRY.k_coords(job, work, cursor, V))
            for PART in gl.static_range(CONSUMERS):
                send(rings.q, taken * CONSUMERS + PART, maps.q, GEOMETRY.q_coords(job, work, PART, V))
            for _ in range(work.steps - 1):
                following = GEOMETRY.next_tile(job, work, cursor, V)
                send_either(rings.k, turn + 1, maps.k, maps.extra_k, GEOMETRY.k_coords(job, work, following, V))
                send_either(rings.v, turn, maps.v, maps.extra_v, GEOMETRY.v_coords(job, work, cursor, V))
                cursor = following
                turn += 1
            send_either(rings.v, turn, maps.v, maps.extra_v, GEOMETRY.v_coords(job, work, cursor, V))
            taken += 1
            turn += 1
        item = next_item(queue, item)
    announce(rings.tickets, taken, -1)


@gluon.jit
def consume(GEOMETRY: gl.constexpr, job: gl.tuple, rings: Rings, PART: gl.constexpr, V: gl.constexpr) -> None:
    """Attend with consumer `PART`'s queries of each work item."""
    SCORES: gl.constexpr = product_layout(V.block_n)
    DTYPE: gl.constexpr = rings.v.slots.dtype
    taken = 0
    turn = 0
    item = await_item(rings.tickets, taken)
    while item >= 0:
        work = GEOMETRY.work_at(job, item, V)
        bounds = GEOMETRY.bounds_of(job, work, PART, SCORES, V)
        q = take_pieces(rings.q, taken * CONSUMERS + PART, ROWS, pieces_of(V.qk))
        acc, narrowed, row_max, row_sum, turn = sweep(GEOMETRY, job, work, bounds, q, rings, turn, V)

        # The last tile's product with the values overlaps the writing of the lse.
        release(rings.q, taken * CONSUMERS + PART)
        coming_acc = start_values(acc, narrowed, rings, turn, V)
        factor = GEOMETRY.finish(row_max, row_sum, job, work, PART, V)
        acc = await_sums(coming_acc, narrowed)
        release(rings.v, turn)
        result = joined(scale_rows(acc, factor), V.v.tile).to(DTYPE)
        if V.qk.tile * V.qk.parts < 512:  # The widest queries leave no shared memory to rearrange the result in.
            result = gl.convert_layout(result, row_layout())
        GEOMETRY.store(result, job, work, PART, V)
        taken += 1
        turn += 1
        item = await_item(rings.tickets, taken)


@gluon.jit
def sweep(
    TILES: gl.constexpr,
    job: gl.tuple,
    work: gl.tuple,
    bounds: gl.tuple,
    q: gl.tuple,
    rings: Rings,
    turn: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """Attend over a work item's tiles of keys, all but the last one's product with its values.

    Return the sums so far, the weights for that product, each row's maximum and sum, and the last tile's turn. `TILES`
    is a `Tiles` or a `Geometry`. A tile's cursor is made once its keys have arrived. `q` and the sums are in pieces.
    """
    SCORES: gl.constexpr = product_layout(V.block_n)
    DTYPE: gl.constexpr = rings.v.slots.dtype
    VALUES: gl.constexpr = pieces_of(V.v, 0)
    log2_scale = job.score_scale * LOG2E

    # The first tile's scores have no product with values to overlap.
    scores = warpgroup_mma_wait(0, deps=[start_scores(q, rings, turn, V)])
    cursor = TILES.first_tile(job, work, V)
    release(rings.k, turn)
    row_max = gl.full([ROWS], NEG_INF, gl.float32, gl.SliceLayout(1, SCORES))
    scores = TILES.visible_scores(scores, job, bounds, cursor, V)
    weights, row_max, rescale = softmax_step(scores, row_max, log2_scale)
    row_sum = gl.sum(weights, 1)
    narrowed = as_factor(TILES.kept_weights(weights, job, bounds, cursor, V), DTYPE, VALUES[0].width)
    acc = empty_sums(VALUES)

    # The softmax of tile `turn + 1` runs while the tensor cores multiply the weights of tile `turn` by its values.
    for _ in range(work.steps - 1):
        coming_scores = start_scores(q, rings, turn + 1, V)
        coming_acc = start_values(acc, narrowed, rings, turn, V)
        cursor = TILES.next_tile(job, work, cursor, V)
        scores = warpgroup_mma_wait(len(VALUES), deps=[coming_scores])
        release(rings.k, turn + 1)
        scores = TILES.visible_scores(scores, job, bounds, cursor, V)
        weights, row_max, rescale = softmax_step(scores, row_max, log2_scale)
        row_sum = row_sum * rescale + gl.sum(weights, 1)
        weights = TILES.kept_weights(weights, job, bounds, cursor, V)
        acc = await_sums(coming_acc, narrowed)
        release(rings.v, turn)
        acc = scale_rows(acc, rescale)
        narrowed = as_factor(weights, DTYPE, VALUES[0].width)
        turn += 1
    return acc, narrowed, row_max, row_sum, turn


@gluon.jit
def start_scores(q: gl.tuple, rings: Rings, turn: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return start_dots(q, take_pieces(rings.k, turn, V.block_n, pieces_of(V.qk)), None)


@gluon.jit
def start_values(acc: gl.tuple, weights: gl.tensor, rings: Rings, turn: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Start adding the weighted values. A work item has one of their parts, and none is wider than the first."""
    return start_adding(acc, weights, take_pieces(rings.v, turn, V.block_n, pieces_of(V.v, 0)))
