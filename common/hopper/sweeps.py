"""The backward pass as sweeps, for the head dims and options that leave the fused kernel too few registers.

A block holds a tile of one side, queries or keys, and a producer warp streams the other side past its two consumers.
Each side has a tensor with the dim `V.qk`, and one with `V.v`: q and the output's gradient, or k and v. A consumer
computes the scores anew, and keeps the sums for its rows in registers:

    `V.sums_qk`:  the scores' gradients times the streamed q or k, which is the gradient of the held k or q.
    `V.sums_v`:   the weights times the output's gradient, which is the gradient of the held v.

A consumer does one thing at a time, and leaves the tensor cores to the other while it computes its weights. If a block
holds only `ROWS` rows, both consumers compute the same scores, and each sums one part of the dim.

The producer and the consumers count the work items that they have `taken`, which is the turn of the held tiles.
They also count the streamed tiles, which is the `turn` of the other rings.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ..device.numerics import LOG2E, NEG_INF
from ..device.ptx import follow_previous_kernel
from .pieces import (
    as_factor,
    empty_sums,
    held_pieces,
    pieces_at,
    pieces_of,
    start_adding,
    start_dots,
    take_pieces,
)
from .rings import (
    CONSUMER_WARPS,
    CONSUMERS,
    PRODUCER_WARPS,
    REGISTERS,
    ROWS,
    Queue,
    Ring,
    announce,
    await_item,
    claim,
    close,
    fill_either,
    next_item,
    product_layout,
    release,
    ring_of,
    rows_like,
    send,
    send_either,
    slot_of,
    take,
    ticket_ring,
    tiles_for,
)
from .summaries import Summaries, allocate_summaries, claim_and_summarise, has_base, of_columns


class Geometry(NamedTuple):
    """The jit functions that say what a work item is, as in `forward`.

    `PART` says which `ROWS` of the held rows a consumer has, and `rows` is what it knows of them throughout an item.
    A `job` has a `score_scale`, and the targets `grad_q`, or `grad_k` and `grad_v`.
    """

    work_at: Any  # (job, item, V) -> work
    first_tile: Any  # (job, work, V) -> cursor
    next_tile: Any  # (job, work, cursor, V) -> cursor
    held_qk_coords: Any  # (job, work, V) -> the coordinates of a block in that tensor map
    held_v_coords: Any  # (job, work, V) -> the same
    qk_coords: Any  # (job, work, cursor, V) -> the same, or a pair of them if there is an extra map
    v_coords: Any  # (job, work, cursor, V) -> the same
    summaries: Any  # (job, work, the cursor or else PART, LAYOUT, V) -> each query's base, shift and delta
    rows_of: Any  # (job, work, PART, LAYOUT, V) -> rows
    capped: Any  # (products, job, V) -> the products under a soft cap
    scores_of: Any  # (capped products, job, rows, cursor, V) -> the scores, with -inf for hidden pairs
    kept: Any  # None without dropout, or (job, rows, cursor, V) -> which pairs it keeps, times `job.dropout.factor`
    product_gradients: Any  # (the scores' gradients, capped products, V) -> the products' gradients, but for a factor
    gradient_scale: Any  # (job) -> that factor
    write: Any  # (target, tile, job, work, PART, FIRST_DIM, DIM, V)


class Maps(NamedTuple):
    held_qk: tma.tensor_descriptor
    held_v: tma.tensor_descriptor
    qk: tma.tensor_descriptor
    v: tma.tensor_descriptor
    extra_qk: tma.tensor_descriptor  # None, or a second source of streamed keys: see `fill_either`.
    extra_v: tma.tensor_descriptor


class Rings(NamedTuple):
    """The block's shared memory."""

    tickets: Ring
    held_qk: Ring
    qk: Ring
    v: Ring
    held_v: Ring  # The values' gradient needs no values, so its sweep has `held_qk` here.
    summaries: Summaries


class Step(NamedTuple):
    """A consumer's rows, and the streamed tile that they have come to."""

    rows: gl.tuple
    summaries: gl.tuple  # The rows' bases, shifts and negated deltas. It is empty if the rows are keys.
    cursor: gl.tuple
    turn: gl.tensor


class Sums(NamedTuple):
    """A consumer's gradients so far, in pieces. Those that a sweep leaves to another have no pieces."""

    qk: gl.tuple
    v: gl.tuple


@gluon.constexpr_function
def summed_pieces(dim: Any, wanted: bool, shared_rows: bool, consumer: int) -> Any:
    """Return the pieces of a dim that a consumer sums."""
    if not wanted:
        return ()
    return pieces_of(dim, consumer if shared_rows else None)


@gluon.jit
def ring_for(desc: tma.tensor_descriptor, SLOTS: gl.constexpr, DIM: gl.constexpr) -> Ring:
    return ring_of(tiles_for(desc, SLOTS * DIM.parts), WRITERS=1, READERS=CONSUMERS, PARTS=DIM.parts)


@gluon.jit
def sweep(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, queue: Queue, V: gl.constexpr) -> None:
    """Run a block's work items."""
    gl.static_assert(V.holds_keys or not V.sums_v, "only the values have a gradient of their dim")
    gl.static_assert(V.block_m > ROWS or (V.qk.parts == CONSUMERS and V.v.parts == CONSUMERS), "each sums one part")
    held_qk = ring_for(maps.held_qk, 1, V.qk)
    rings = Rings(
        tickets=ticket_ring(),
        held_qk=held_qk,
        qk=ring_for(maps.qk, V.stages, V.qk),
        v=ring_for(maps.v, V.v_stages, V.v),
        held_v=ring_for(maps.held_v, 1, V.v) if V.sums_qk else held_qk,
        summaries=allocate_summaries(V.stages, V.block_n),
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
        [V.consumer_registers, REGISTERS - CONSUMERS * V.consumer_registers],
    )
    close((rings.tickets, rings.held_qk, rings.qk, rings.v))
    if V.sums_qk:
        close((rings.held_v,))


@gluon.jit
def produce(GEOMETRY: gl.constexpr, job: gl.tuple, maps: Maps, queue: Queue, rings: Rings, V: gl.constexpr) -> None:
    """Load each work item's held tiles, and then the streamed ones."""
    WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    item = gl.program_id(0)
    taken = 0
    turn = 0
    while item < queue.items:
        work = GEOMETRY.work_at(job, item, V)
        if work.steps > 0:
            announce(rings.tickets, taken, item)
            cursor = GEOMETRY.first_tile(job, work, V)
            send(rings.held_qk, taken, maps.held_qk, GEOMETRY.held_qk_coords(job, work, V))
            if V.sums_qk:
                send(rings.held_v, taken, maps.held_v, GEOMETRY.held_v_coords(job, work, V))
            for _ in range(work.steps):
                if V.holds_keys:
                    claim_and_summarise(rings.qk, rings.summaries, turn, GEOMETRY.summaries(job, work, cursor, WARP, V))
                else:
                    claim(rings.qk, turn)
                fill_either(rings.qk, turn, maps.qk, maps.extra_qk, GEOMETRY.qk_coords(job, work, cursor, V))
                send_either(rings.v, turn, maps.v, maps.extra_v, GEOMETRY.v_coords(job, work, cursor, V))
                cursor = GEOMETRY.next_tile(job, work, cursor, V)
                turn += 1
            taken += 1
        item = next_item(queue, item)
    announce(rings.tickets, taken, -1)


@gluon.jit
def consume(GEOMETRY: gl.constexpr, job: gl.tuple, rings: Rings, CONSUMER: gl.constexpr, V: gl.constexpr) -> None:
    """Sum and write this consumer's gradients in each work item."""
    SCORES: gl.constexpr = product_layout(V.block_n)
    SHARED_ROWS: gl.constexpr = V.block_m == ROWS
    PART: gl.constexpr = 0 if SHARED_ROWS else CONSUMER
    QK_PIECES: gl.constexpr = summed_pieces(V.qk, V.sums_qk, SHARED_ROWS, CONSUMER)
    V_PIECES: gl.constexpr = summed_pieces(V.v, V.sums_v, SHARED_ROWS, CONSUMER)
    taken = 0
    turn = 0
    item = await_item(rings.tickets, taken)
    while tl.condition(item >= 0, disable_licm=True):  # What it would hoist takes too many registers.
        work = GEOMETRY.work_at(job, item, V)
        cursor = GEOMETRY.first_tile(job, work, V)
        rows = GEOMETRY.rows_of(job, work, PART, SCORES, V)
        summaries: gl.tuple = ()
        if not V.holds_keys:
            base, shift, delta = GEOMETRY.summaries(job, work, PART, gl.SliceLayout(1, SCORES), V)
            summaries = base[:, None], shift[:, None], -delta[:, None]
        take(rings.held_qk, taken)
        if V.sums_qk:
            take(rings.held_v, taken)
        sums = Sums(qk=empty_sums(QK_PIECES), v=empty_sums(V_PIECES))
        for _ in range(work.steps):
            step = Step(rows=rows, summaries=summaries, cursor=cursor, turn=turn)
            if V.frugal:
                sums = add_tile_frugally(sums, GEOMETRY, job, step, rings, PART, V)
            else:
                sums = add_tile(sums, GEOMETRY, job, step, rings, PART, QK_PIECES, V_PIECES, V)
            cursor = GEOMETRY.next_tile(job, work, cursor, V)
            turn += 1
        release(rings.held_qk, taken)
        if V.sums_qk:
            release(rings.held_v, taken)

        for INDEX in gl.static_range(len(QK_PIECES)):
            target = job.grad_k if V.holds_keys else job.grad_q
            tile = sums.qk[INDEX] * GEOMETRY.gradient_scale(job)
            if not V.holds_keys:  # A query that sees no key gets zeros, whatever it holds.
                tile = gl.where(rows_like(shift, product_layout(tile.shape[1])) == NEG_INF, 0.0, tile)
            GEOMETRY.write(target, tile, job, work, PART, QK_PIECES[INDEX].first_dim, V.qk, V)
        for INDEX in gl.static_range(len(V_PIECES)):
            tile = sums.v[INDEX]
            if GEOMETRY.kept is not None:
                tile *= job.dropout.factor
            GEOMETRY.write(job.grad_v, tile, job, work, PART, V_PIECES[INDEX].first_dim, V.v, V)
        taken += 1
        item = await_item(rings.tickets, taken)


@gluon.jit
def offsets_of(step: Step, rings: Rings, V: gl.constexpr) -> gl.tensor:
    """Return each query's `delta`, negated. It broadcasts over the tile."""
    if V.holds_keys:
        return of_columns(rings.summaries.offsets, slot_of(rings.qk, step.turn), product_layout(V.block_n))
    else:
        return step.summaries[2]


@gluon.jit
def start_products(step: Step, rings: Rings, PART: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    held = held_pieces(rings.held_qk, step.turn, V.block_m, PART, pieces_of(V.qk))
    return start_dots(held, take_pieces(rings.qk, step.turn, V.block_n, pieces_of(V.qk)), None)


@gluon.jit
def start_excess(GEOMETRY: gl.constexpr, step: Step, rings: Rings, PART: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Start the weights' gradients, less `delta`. With dropout, which comes between the two, that is left out."""
    initial = None
    if GEOMETRY.kept is None:
        blank = gl.zeros([ROWS, V.block_n], gl.float32, product_layout(V.block_n))
        initial = gl.broadcast(offsets_of(step, rings, V), blank)[0]
    held = held_pieces(rings.held_v, step.turn, V.block_m, PART, pieces_of(V.v))
    return start_dots(held, take_pieces(rings.v, step.turn, V.block_n, pieces_of(V.v)), initial)


@gluon.jit
def weights_of(
    products: gl.tensor, GEOMETRY: gl.constexpr, job: gl.tuple, step: Step, rings: Rings, V: gl.constexpr
) -> gl.tensor:
    """Turn capped products into the weights before dropout."""
    scores = GEOMETRY.scores_of(products, job, step.rows, step.cursor, V)
    if V.holds_keys:
        slot = slot_of(rings.qk, step.turn)
        if has_base(rings.summaries, slot):
            scores -= of_columns(rings.summaries.bases, slot, product_layout(V.block_n))
        shift = of_columns(rings.summaries.shifts, slot, product_layout(V.block_n))
    else:
        scores -= step.summaries[0]
        shift = step.summaries[1]
    return gl.exp2(gl.fma(scores, job.score_scale * LOG2E, shift))


@gluon.jit
def add_tile(
    sums: Sums,
    GEOMETRY: gl.constexpr,
    job: gl.tuple,
    step: Step,
    rings: Rings,
    PART: gl.constexpr,
    QK_PIECES: gl.constexpr,
    V_PIECES: gl.constexpr,
    V: gl.constexpr,
) -> Sums:
    """Add a streamed tile to the sums, and release it. The sums lack the scores' scale and dropout's factor."""
    DTYPE: gl.constexpr = rings.qk.slots.dtype
    turn = step.turn
    coming_dots = start_products(step, rings, PART, V)
    if V.sums_qk:
        dots, excess = warpgroup_mma_wait(0, deps=[coming_dots, start_excess(GEOMETRY, step, rings, PART, V)])
    else:
        dots = warpgroup_mma_wait(0, deps=[coming_dots])
    if not V.sums_v:
        release(rings.v, turn)

    products = GEOMETRY.capped(dots, job, V)
    weights = weights_of(products, GEOMETRY, job, step, rings, V)
    kept_weights = weights
    if GEOMETRY.kept is not None:
        kept = GEOMETRY.kept(job, step.rows, step.cursor, V)
        kept_weights = gl.where(kept, weights, 0.0)
        if V.sums_qk:
            excess = gl.where(kept, excess, 0.0) * job.dropout.factor + offsets_of(step, rings, V)

    factors: gl.tuple = ()
    if V.sums_qk:
        grad_products = GEOMETRY.product_gradients(weights * excess, products, V)
        factors += (as_factor(grad_products, DTYPE, QK_PIECES[0].width),)
    if V.sums_v:
        factors += (as_factor(kept_weights, DTYPE, V_PIECES[0].width),)
    coming: gl.tuple = ()
    if V.sums_qk:
        coming += start_adding(sums.qk, factors[0], pieces_at(rings.qk, slot_of(rings.qk, turn), V.block_n, QK_PIECES))
    if V.sums_v:
        coming += start_adding(sums.v, factors[len(factors) - 1], take_pieces(rings.v, turn, V.block_n, V_PIECES))
    return end_tile(coming, factors, rings, turn, len(QK_PIECES), V)


@gluon.jit
def add_tile_frugally(
    sums: Sums, GEOMETRY: gl.constexpr, job: gl.tuple, step: Step, rings: Rings, PART: gl.constexpr, V: gl.constexpr
) -> Sums:
    """Do the same for both sums, with fewer registers: the weights are rounded before their gradients take any."""
    gl.static_assert(V.sums_qk and V.sums_v, "a sweep with one sum has registers enough")
    gl.static_assert(GEOMETRY.kept is None and not V.has_softcap, "only the weights are kept")
    DTYPE: gl.constexpr = rings.qk.slots.dtype
    turn = step.turn
    products = GEOMETRY.capped(warpgroup_mma_wait(0, deps=[start_products(step, rings, PART, V)]), job, V)
    weights = as_factor(weights_of(products, GEOMETRY, job, step, rings, V), DTYPE, sums.v[0].shape[1])

    coming_excess = start_excess(GEOMETRY, step, rings, PART, V)
    coming_grad_v = start_adding(sums.v, weights, pieces_at(rings.v, slot_of(rings.v, turn), V.block_n, pieces_of(V.v)))
    excess = warpgroup_mma_wait(len(coming_grad_v), deps=[coming_excess])

    rounded = gl.convert_layout(weights, product_layout(V.block_n), assert_trivial=True)
    factor = as_factor(widened(rounded) * excess, DTYPE, sums.qk[0].shape[1])
    q = pieces_at(rings.qk, slot_of(rings.qk, turn), V.block_n, pieces_of(V.qk))
    coming_grad_k = start_adding(sums.qk, factor, q)
    return end_tile(coming_grad_k + coming_grad_v, (factor, weights), rings, turn, len(q), V)


@gluon.jit
def widened(x: gl.tensor) -> gl.tensor:
    """Return 16-bit numbers in fp32. This reads them in pairs, or else the compiler would keep each in a register."""
    return gl.inline_asm_elementwise(widening(x.dtype), "=f,=f,r", [x], gl.float32, is_pure=False, pack=2)


@gluon.constexpr_function
def widening(dtype: gl.dtype) -> str:
    name = "bf16" if dtype.is_bf16() else "f16"
    return f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; cvt.f32.{name} $0, low; cvt.f32.{name} $1, high; }}"


@gluon.jit
def end_tile(
    coming: gl.tuple, factors: gl.tuple, rings: Rings, turn: gl.tensor, QK_COUNT: gl.constexpr, V: gl.constexpr
) -> Sums:
    """Wait for the products that add to the sums, of which the first `QK_COUNT` are for `qk`, and release the tile."""
    ended = warpgroup_mma_wait(0, deps=coming + factors)
    release(rings.qk, turn)
    if V.sums_v:
        release(rings.v, turn)
    return Sums(qk=ended[:QK_COUNT], v=ended[QK_COUNT : len(coming)])
