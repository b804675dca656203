"""The kernel for up to 32 rows. Its products are transposed, so that the rows need not be padded to 64.

One warpgroup computes `keys @ q.T` and `values.T @ weights`. In both results, each *column* belongs to a row of q.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...._common.device.numerics import LOG2E, NEG_INF, finite_or_zero
from ...._common.hopper.pieces import only_slot
from ...._common.hopper.rings import ROWS, barrier, close, product_layout, release, take
from ..records import Call
from ..results import finish_rows, out_rows, partial_rows
from ..schedule import Piece, Rows, jobs_of, piece_at, rows_of
from .produce import produce
from .start import start
from .tiles import HALVES, PRODUCER_WARPS, Tiles, allocate, make_tiles, slot_at


@gluon.jit
def hydra_hopper_latent_narrow(call: Call, V: gl.constexpr) -> None:
    gl.static_assert(V.block_n == ROWS, "the keys are the rows of one product")
    gl.static_assert(V.producers <= 2, "the registers have no room for a third producer")
    DTYPE: gl.constexpr = call.q.latent.dtype.element_ty
    tiles = make_tiles(DTYPE, V)
    weights = allocate(DTYPE, 1, V.block_n, V.block_m).index(0)
    start(call, V)
    if V.producers == 1:
        gl.warp_specialize(
            [(consume, (call, tiles, weights, V)), (produce, (call, tiles, 0, V))],
            [PRODUCER_WARPS],
            [V.producer_registers],
        )
    else:
        gl.warp_specialize(
            [(consume, (call, tiles, weights, V)), (produce, (call, tiles, 0, V)), (produce, (call, tiles, 1, V))],
            [PRODUCER_WARPS, PRODUCER_WARPS],
            [V.producer_registers, V.producer_registers],
        )
    close(tiles)


@gluon.jit
def consume(call: Call, tiles: Tiles, weights: gl.shared_memory_descriptor, V: gl.constexpr) -> None:
    taken = 0
    turn = 0
    first, stop, stride = jobs_of(call, V)
    for number in range(first, stop, stride):
        piece = piece_at(call, number, V)
        if piece.steps > 0:
            attend(call, piece, tiles, weights, taken, turn, V)
            taken += 1
            turn += piece.steps


@gluon.jit
def scores_of(tiles: Tiles, turn: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Multiply each part of a tile with the queries, as that part arrives."""
    scores = gl.zeros([V.block_n, V.block_m], gl.float32, product_layout(V.block_m))
    if V.rope_slots:
        q_rope = tiles.q_rope.slots.index(only_slot(turn)).permute((1, 0))
        scores = warpgroup_mma(take(tiles.rope, turn), q_rope, scores, use_acc=False, is_async=True)
    for HALF in gl.static_range(HALVES):
        q = tiles.q_halves.slots.index(only_slot(turn) + HALF).permute((1, 0))
        keys = take(tiles.halves, turn * HALVES + HALF)
        scores = warpgroup_mma(keys, q, scores, use_acc=V.rope_slots > 0 or HALF > 0, is_async=True)
    return warpgroup_mma_wait(0, deps=[scores])


@gluon.jit
def attend(
    call: Call,
    piece: Piece,
    tiles: Tiles,
    shared_weights: gl.shared_memory_descriptor,
    taken: gl.tensor,
    first_turn: gl.tensor,
    V: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = product_layout(V.block_m)
    offset = gl.arange(0, V.block_m, gl.SliceLayout(0, LAYOUT))
    last_key = rows_of(call, piece, offset, V).last_key
    log2_scale = call.scale * LOG2E
    left_sums = gl.zeros([V.row.value_dim // HALVES, V.block_m], gl.float32, LAYOUT)
    right_sums = gl.zeros([V.row.value_dim // HALVES, V.block_m], gl.float32, LAYOUT)
    row_max = gl.full([V.block_m], NEG_INF, gl.float32, gl.SliceLayout(0, LAYOUT))
    # Summing over the keys takes all the warps, so that is left to the end.
    summed_weights = gl.zeros([V.block_n, V.block_m], gl.float32, LAYOUT)
    last_turn = first_turn + piece.steps - 1
    if V.rope_slots:
        take(tiles.q_rope, taken)
    take(tiles.q_halves, taken)

    for turn in range(first_turn, last_turn + 1):
        position = take(tiles.positions, turn).load(gl.SliceLayout(1, LAYOUT))
        scores = gl.where(position[:, None] <= last_key[None, :], scores_of(tiles, turn, V), NEG_INF)
        if V.rope_slots:
            release(tiles.rope, turn)
        if turn == last_turn:
            release(tiles.q_halves, taken)
            if V.rope_slots:
                release(tiles.q_rope, taken)

        new_max = gl.maximum(row_max, gl.max(scores, 0))
        base = finite_or_zero(new_max)
        weights = gl.exp2((scores - base[None, :]) * log2_scale)
        rescale = gl.exp2((row_max - base) * log2_scale)[None, :]
        row_max = new_max
        summed_weights = summed_weights * rescale + weights
        shared_weights.store(weights.to(shared_weights.dtype))
        left_sums *= rescale
        right_sums *= rescale
        fence_async_shared()
        barrier()

        left = slot_at(tiles.halves, turn * HALVES).permute((1, 0))
        right = slot_at(tiles.halves, turn * HALVES + 1).permute((1, 0))
        coming_left = warpgroup_mma(left, shared_weights, left_sums, is_async=True)
        coming_right = warpgroup_mma(right, shared_weights, right_sums, is_async=True)
        left_sums = warpgroup_mma_wait(1, deps=[coming_left])
        release(tiles.halves, turn * HALVES)
        right_sums = warpgroup_mma_wait(0, deps=[coming_right])
        release(tiles.halves, turn * HALVES + 1)

    rows = rows_of(call, piece, offset, V)
    factor = finish_rows(call, piece, rows, row_max, gl.sum(summed_weights, 0), row_max, True, V)[None, :]
    results = (left_sums * factor, right_sums * factor)
    if V.planned and piece.slot >= 0:
        store_columns(partial_rows(call, piece, rows, V), rows, results)
    else:
        store_columns(out_rows(call, piece, rows, V), rows, results)


@gluon.jit
def store_columns(starts: gl.tensor, rows: Rows, results: gl.tuple) -> None:
    """Write each column of the halves' results as a row in memory."""
    WIDTH: gl.constexpr = results[0].shape[0]
    for HALF in gl.static_range(HALVES):
        dim = gl.arange(HALF * WIDTH, (HALF + 1) * WIDTH, gl.SliceLayout(1, results[HALF].type.layout))
        gl.store(starts[None, :] + dim[:, None], results[HALF].to(starts.dtype.element_ty), rows.live[None, :])
