"""The kernel for up to 32 rows. Its products are transposed, so that the rows need not be padded to 64.

One warpgroup computes `keys @ q.T` and `values.T @ weights`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...._common.hopper.pieces import only_slot
from ...._common.hopper.rings import ROWS, barrier, close, product_layout, release, take
from ..records import Call
from ..schedule import Piece, jobs_of, piece_at, rows_of
from .columns import empty_softmax, store_columns, weigh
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
    left_sums = gl.zeros([V.row.value_dim // HALVES, V.block_m], gl.float32, LAYOUT)
    right_sums = gl.zeros([V.row.value_dim // HALVES, V.block_m], gl.float32, LAYOUT)
    softmax = empty_softmax(V)
    last_turn = first_turn + piece.steps - 1
    if V.rope_slots:
        take(tiles.q_rope, taken)
    take(tiles.q_halves, taken)

    for turn in range(first_turn, last_turn + 1):
        position = take(tiles.positions, turn).load(gl.SliceLayout(1, LAYOUT))
        scores = scores_of(tiles, turn, V)
        if V.rope_slots:
            release(tiles.rope, turn)
        if turn == last_turn:
            release(tiles.q_halves, taken)
            if V.rope_slots:
                release(tiles.q_rope, taken)

        softmax, weights, rescale = weigh(call, softmax, scores, position, last_key)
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

    dim = gl.arange(0, V.row.value_dim // HALVES, gl.SliceLayout(1, LAYOUT))
    store_columns(call, piece, softmax, (left_sums, right_sums), (dim, dim + V.row.value_dim // HALVES), V)
