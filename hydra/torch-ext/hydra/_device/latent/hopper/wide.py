"""The kernel for 64 rows, whose sums fill the registers of two warpgroups.

The *lead* computes a tile's weights and sums the left half of the values. The *follower* gets the weights through
shared memory and sums the right half. It gets them a tile late, so that its product runs during the lead's softmax.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...._common.device.numerics import LOG2E, NEG_INF, finite_or_zero
from ...._common.hopper.pieces import as_factor, only_slot
from ...._common.hopper.rings import (
    CONSUMER_WARPS,
    ROWS,
    Ring,
    barrier,
    claim,
    close,
    product_layout,
    publish,
    release,
    ring_of,
    row_layout,
    rows_like,
    take,
)
from ...._common.hopper.softmax import rarely
from ..records import Call
from ..results import finish_rows, out_rows, partial_rows
from ..schedule import Piece, jobs_of, piece_at, rows_of
from .produce import produce
from .start import start
from .tiles import HALVES, PRODUCER_WARPS, Tiles, allocate, allocate_vectors, make_tiles, slot_at

# A row's sums are rescaled only once its largest weight would pass 2 to this power, which fp16 still holds.
SLACK = gl.constexpr(8.0)


class Handover(NamedTuple):
    """What the lead gives the follower. After a piece's tiles, one more turn has only the final factors."""

    weights: Ring
    factors: gl.shared_memory_descriptor  # For each row's sums. The ring guards these too.


class Softmax(NamedTuple):
    """Each row's state between tiles. `results` explains the fields."""

    row_max: gl.tensor
    row_sum: gl.tensor
    peak: gl.tensor


@gluon.jit
def hydra_hopper_latent_wide(call: Call, V: gl.constexpr) -> None:
    gl.static_assert(V.block_m == ROWS and V.block_n == ROWS, "a half's slot must also hold a half of the output")
    gl.static_assert(V.half_slots % HALVES == 0, "a slot must always have the same reader")
    gl.static_assert(V.half_slots >= 2 * HALVES, "the lead starts a tile before it frees the one before")
    gl.static_assert(V.early_halves < HALVES, "the lead would never wait for its sums")
    gl.static_assert(V.producers == 1, "the registers have no room for another producer")
    DTYPE: gl.constexpr = call.q.latent.dtype.element_ty
    tiles = make_tiles(DTYPE, V)
    handover = Handover(
        weights=ring_of(allocate(DTYPE, 1, ROWS, V.block_n), WRITERS=1, READERS=1),
        factors=allocate_vectors(gl.float32, 1, ROWS).index(0),
    )
    start(call, V)
    gl.warp_specialize(
        [(lead, (call, tiles, handover, V)), (follow, (call, tiles, handover, V)), (produce, (call, tiles, 0, V))],
        [CONSUMER_WARPS, PRODUCER_WARPS],
        [V.follower_registers, V.producer_registers],
    )
    close(tiles)
    close((handover.weights,))


@gluon.jit
def start_scores(tiles: Tiles, turn: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Start the product of the queries with a tile's rotary part, if it has one."""
    scores = gl.zeros([ROWS, V.block_n], gl.float32, product_layout(V.block_n))
    if V.rope_slots:
        q_rope = tiles.q_rope.slots.index(only_slot(turn))
        scores = warpgroup_mma(q_rope, take(tiles.rope, turn).permute((1, 0)), scores, use_acc=False, is_async=True)
    return scores


@gluon.jit
def add_half(scores: gl.tensor, tiles: Tiles, turn: gl.tensor, HALF: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    q = tiles.q_halves.slots.index(only_slot(turn) + HALF)
    keys = take(tiles.halves, turn * HALVES + HALF).permute((1, 0))
    return warpgroup_mma(q, keys, scores, use_acc=V.rope_slots > 0 or HALF > 0, is_async=True)


@gluon.jit
def finish_scores(
    coming: gl.tensor, piece: Piece, last_key: gl.tensor, tiles: Tiles, turn: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    """Wait for a tile's scores, and hide the keys that a row does not see."""
    IN_EACH_WARP: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
    positions = take(tiles.positions, turn)
    latest = gl.max(positions.load(IN_EACH_WARP), 0)
    scores = warpgroup_mma_wait(0, deps=[coming])
    if V.rope_slots:
        release(tiles.rope, turn)
    if latest > piece.last_key:
        position = positions.load(gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(position[None, :] <= last_key[:, None], scores, NEG_INF)
    return scores


@gluon.jit
def start_sums(
    sums: gl.tensor,
    scores: gl.tensor,
    softmax: Softmax,
    log2_scale: gl.tensor,
    left: gl.shared_memory_descriptor,
    handover: Handover,
    handover_turn: gl.tensor,
) -> gl.tuple:
    """Start adding a tile's left half to the sums, and store its weights for the follower, without publishing them.

    Return the coming sums, the weights that their product reads, and the new `Softmax`.
    """
    peak = gl.maximum(softmax.peak, gl.max(scores, 1))
    moves = (peak - softmax.row_max) * log2_scale > SLACK
    rescale = gl.where(moves, gl.exp2((softmax.row_max - peak) * log2_scale), 1.0)
    row_max = gl.where(moves, peak, softmax.row_max)
    weights = gl.exp2((scores - finite_or_zero(row_max)[:, None]) * log2_scale)
    narrowed = as_factor(weights, left.dtype, left.shape[1])
    coming_sums = warpgroup_mma(narrowed, left, rarely("mul", sums, rescale), is_async=True)

    row_sum = softmax.row_sum * rescale + gl.sum(weights, 1)
    claim(handover.weights, handover_turn).store(gl.convert_layout(narrowed, scores.type.layout, assert_trivial=True))
    handover.factors.store(rescale)
    fence_async_shared()
    return coming_sums, narrowed, Softmax(row_max=row_max, row_sum=row_sum, peak=peak)


@gluon.jit
def lead(call: Call, tiles: Tiles, handover: Handover, V: gl.constexpr) -> None:
    taken = 0
    turn = 0
    first, stop, stride = jobs_of(call, V)
    for number in range(first, stop, stride):
        piece = piece_at(call, number, V)
        if piece.steps > 0:
            lead_piece(call, piece, tiles, handover, taken, turn, V)
            taken += 1
            turn += piece.steps


@gluon.jit
def lead_piece(
    call: Call,
    piece: Piece,
    tiles: Tiles,
    handover: Handover,
    taken: gl.tensor,
    first_turn: gl.tensor,
    V: gl.constexpr,
) -> None:
    PER_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(V.block_n))
    HALF: gl.constexpr = V.row.value_dim // HALVES
    offset = gl.arange(0, ROWS, PER_ROW)
    last_key = rows_of(call, piece, offset, V).last_key
    log2_scale = call.scale * LOG2E
    sums = gl.zeros([ROWS, HALF], gl.float32, product_layout(HALF))
    softmax = Softmax(
        row_max=gl.full([ROWS], NEG_INF, gl.float32, PER_ROW),
        row_sum=gl.zeros([ROWS], gl.float32, PER_ROW),
        peak=gl.full([ROWS], NEG_INF, gl.float32, PER_ROW),
    )
    last_turn = first_turn + piece.steps - 1
    if V.rope_slots:
        take(tiles.q_rope, taken)
    take(tiles.q_halves, taken)
    first_scores = start_scores(tiles, first_turn, V)
    for SIDE in gl.static_range(HALVES):
        first_scores = add_half(first_scores, tiles, first_turn, SIDE, V)
    scores = finish_scores(first_scores, piece, last_key, tiles, first_turn, V)

    for turn in range(first_turn, last_turn):
        left = slot_at(tiles.halves, turn * HALVES)
        coming_sums, weights, softmax = start_sums(sums, scores, softmax, log2_scale, left, handover, taken + turn)
        # The next tile's rotary part and its early halves queue behind the sums, to keep the tensor cores busy.
        coming_scores = start_scores(tiles, turn + 1, V)
        for SIDE in gl.static_range(HALVES):
            if V.early_halves == SIDE:
                sums, weights = warpgroup_mma_wait(SIDE + (V.rope_slots > 0), deps=[coming_sums, weights])
                release(tiles.halves, turn * HALVES)
            coming_scores = add_half(coming_scores, tiles, turn + 1, SIDE, V)
        publish(handover.weights, taken + turn)
        scores = finish_scores(coming_scores, piece, last_key, tiles, turn + 1, V)

    release(tiles.q_halves, taken)
    if V.rope_slots:
        release(tiles.q_rope, taken)
    last_left = slot_at(tiles.halves, last_turn * HALVES)
    last_sums, last_weights, softmax = start_sums(
        sums, scores, softmax, log2_scale, left=last_left, handover=handover, handover_turn=taken + last_turn
    )
    publish(handover.weights, taken + last_turn)
    sums, last_weights = warpgroup_mma_wait(0, deps=[last_sums, last_weights])

    rows = rows_of(call, piece, offset, V)
    factor = finish_rows(call, piece, rows, softmax.row_max, softmax.row_sum, softmax.peak, True, V)
    claim(handover.weights, taken + last_turn + 1)
    handover.factors.store(factor)
    publish(handover.weights, taken + last_turn + 1)
    store_half(call, piece, sums * rows_like(factor, product_layout(HALF)), tiles.halves, last_turn, 0, V)


@gluon.jit
def follow(call: Call, tiles: Tiles, handover: Handover, V: gl.constexpr) -> None:
    """A tile's weights come after its values, so this waits only for the weights."""
    HALF: gl.constexpr = V.row.value_dim // HALVES
    SUMS: gl.constexpr = product_layout(HALF)
    taken = 0
    first_turn = 0
    first, stop, stride = jobs_of(call, V)
    for number in range(first, stop, stride):
        piece = piece_at(call, number, V)
        if piece.steps > 0:
            sums = gl.zeros([ROWS, HALF], gl.float32, SUMS)
            last_turn = first_turn + piece.steps - 1
            for turn in range(first_turn, last_turn + 1):
                weights = take(handover.weights, taken + turn)
                sums = rarely("mul", sums, handover.factors.load(gl.SliceLayout(1, SUMS)))
                sums = warpgroup_mma(weights, slot_at(tiles.halves, turn * HALVES + 1), sums)
                release(handover.weights, taken + turn)
                if turn < last_turn:
                    release(tiles.halves, turn * HALVES + 1)
            take(handover.weights, taken + last_turn + 1)
            sums *= handover.factors.load(gl.SliceLayout(1, SUMS))[:, None]
            release(handover.weights, taken + last_turn + 1)
            store_half(call, piece, sums, tiles.halves, last_turn, 1, V)
            taken += 1
            first_turn += piece.steps


@gluon.jit
def store_half(
    call: Call, piece: Piece, result: gl.tensor, halves: Ring, turn: gl.tensor, HALF: gl.constexpr, V: gl.constexpr
) -> None:
    """Write a half of the rows' results, and release that half of the last tile, in which an output is rearranged."""
    WIDTH: gl.constexpr = result.shape[1]
    if V.planned and piece.slot >= 0:
        release(halves, turn * HALVES + HALF)
        rows = rows_of(call, piece, gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout)), V)
        column = gl.arange(HALF * WIDTH, (HALF + 1) * WIDTH, gl.SliceLayout(0, result.type.layout))
        gl.store(partial_rows(call, piece, rows, V)[:, None] + column[None, :], result, rows.live[:, None])
    else:
        tile = slot_at(halves, turn * HALVES + HALF)
        barrier()  # Another warp's product may still be reading the tile.
        tile.store(result.to(tile.dtype))
        barrier()
        out = tile.load(row_layout())
        release(halves, turn * HALVES + HALF)
        out_offset = gl.arange(0, ROWS, gl.SliceLayout(1, row_layout()))
        own = rows_of(call, piece, out_offset, V)
        out_column = gl.arange(HALF * WIDTH, (HALF + 1) * WIDTH, gl.SliceLayout(0, row_layout()))
        gl.store(out_rows(call, piece, own, V)[:, None] + out_column[None, :], out, own.live[:, None])
