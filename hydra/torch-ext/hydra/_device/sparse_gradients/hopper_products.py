"""The Hopper kernel that turns the factors into gradients.

A slice has three pieces, one for each consumer. A consumer holds its piece of an item's queries and of their output's
gradient. The producer sends tiles of 64 keys: their factors, which all consumers read, and their three pieces.

The queries' gradient is summed with its dims as rows, so that a product may have as few as 16 heads.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..._common.hopper.rings import (
    CONSUMER_WARPS,
    ROWS,
    Ring,
    barrier,
    claim,
    close,
    product_layout,
    release,
    ring_of,
    row_layout,
    slot_of,
    take,
)
from ..hopper.gather import THREADS, WARPS, async_load, publish_on_arrival
from .hopper_copies import (
    PIECE,
    Item,
    allocate_tiles,
    copied_rows,
    copy_piece,
    factors_at,
    item_numbered,
    keys_at,
    rows_of_keys,
)
from .lists import Chunk, Targets, first_slot, heads_of, slice_of
from .products import add_terms

PIECES = gl.constexpr(3)
# The four warpgroups share 512 registers for each thread of one.
CONSUMER_REGISTERS = gl.constexpr(144)
PRODUCER_REGISTERS = gl.constexpr(80)


class Tiles(NamedTuple):
    """The block's shared memory. The barriers of `kv` also guard the same slot of the factors."""

    q: gl.shared_memory_descriptor
    grad_out: gl.shared_memory_descriptor
    grad_scores: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    kv: Ring


@gluon.constexpr_function
def term_layout(adjacent: int) -> gl.DistributedLinearLayout:
    """Return a layout in which one instruction of a warp covers 8, 16 or 32 adjacent columns of each of its rows.

    The first is a product's. Each of the others is one exchange between pairs of threads away from the one before.
    """
    registers, lanes = {
        8: ([[0, 8], [0, 16]], [[0, 2], [0, 4], [1, 0]]),
        16: ([[0, 2], [0, 16]], [[0, 8], [0, 4], [1, 0]]),
        32: ([[0, 2], [1, 0]], [[0, 8], [0, 4], [0, 16]]),
    }[adjacent]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], *registers, [0, 32], [8, 0]],
        lane_bases=[*lanes, [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[ROWS.value, PIECE.value],
    )


@gluon.jit
def regroup(terms: gl.tensor, ADJACENT: gl.constexpr) -> gl.tensor:
    """Return a product in `term_layout(ADJACENT)`. Single steps use shuffles, and need no shared memory."""
    if ADJACENT > 8:
        terms = regroup(terms, ADJACENT // 2)
    return gl.convert_layout(terms, term_layout(ADJACENT))


@gluon.jit
def produce(chunk: Chunk, item: Item, first_column: gl.tensor, tiles: Tiles, V: gl.constexpr) -> None:
    """The held tiles need no barrier, since a thread publishes its first keys only when all its copies have landed."""
    LAYOUT: gl.constexpr = copied_rows(PIECE)
    FACTORS: gl.constexpr = copied_rows(V.members)
    if item.end > 0:
        key = keys_at(item, 0, ROWS, LAYOUT)
        row, live = heads_of(chunk, item.number, gl.arange(0, V.members, LAYOUT), V)
        for piece in range(PIECES):
            first = first_column + piece * PIECE
            copy_piece(tiles.q.index(piece), chunk.q + row * V.dim, gl.where(live, V.dim, 0), first)
            grad_out_rows = chunk.grad_out + row * V.value_dim
            copy_piece(tiles.grad_out.index(piece), grad_out_rows, gl.where(live, V.value_dim, 0), first)
        member = gl.arange(0, V.members, gl.SliceLayout(0, FACTORS.parent))
        offset = gl.arange(0, ROWS, FACTORS)[:, None] * (2 * V.members) + member[None, :]
        for turn in range(item.end // ROWS):
            rows, widths = rows_of_keys(chunk, key, V)
            key = keys_at(item, (turn + 1) * ROWS, ROWS, LAYOUT)
            factors = factors_at(item, turn * ROWS, V) + offset
            claim(tiles.kv, turn)
            slot = slot_of(tiles.kv, turn)
            async_load(tiles.grad_scores.index(slot), factors, cache_modifier=".cg")
            async_load(tiles.weights.index(slot), factors + V.members, cache_modifier=".cg")
            for PART in gl.static_range(PIECES):
                copy_piece(tiles.kv.slots.index(slot * PIECES + PART), rows, widths, first_column + PART * PIECE)
            publish_on_arrival(tiles.kv, turn)


@gluon.jit
def multiply_tile(grad_q: gl.tensor, tiles: Tiles, turn: gl.tensor, scale: gl.tensor, PART: gl.constexpr) -> gl.tuple:
    """Return `grad_q` with a tile of keys added, and their terms."""
    blank = gl.zeros([ROWS, PIECE], gl.float32, product_layout(PIECE))
    take(tiles.kv, turn)
    slot = slot_of(tiles.kv, turn)
    grad_scores = tiles.grad_scores.index(slot)
    kv = tiles.kv.slots.index(slot * PIECES + PART)
    coming_terms = warpgroup_mma(grad_scores, tiles.q.index(PART), blank, use_acc=False, is_async=True)
    coming_grad_q = warpgroup_mma(kv.permute((1, 0)), grad_scores, grad_q, is_async=True)
    terms = warpgroup_mma_wait(1, deps=[coming_terms]) * scale
    coming_terms = warpgroup_mma(tiles.weights.index(slot), tiles.grad_out.index(PART), terms, is_async=True)
    grad_q, terms = warpgroup_mma_wait(0, deps=[coming_grad_q, coming_terms])
    release(tiles.kv, turn)
    return grad_q, terms


@gluon.jit
def consume(
    chunk: Chunk,
    targets: Targets,
    item: Item,
    first_column: gl.tensor,
    tiles: Tiles,
    PART: gl.constexpr,
    V: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = gl.SliceLayout(1, term_layout(V.adjacent))
    first_column = first_column + PART * PIECE
    column = first_column + gl.arange(0, PIECE, gl.SliceLayout(0, term_layout(V.adjacent)))[None, :]
    grad_q = gl.zeros([PIECE, V.members], gl.float32, product_layout(V.members))
    key = keys_at(item, 0, ROWS, KEYS)
    for turn in range(item.end // ROWS):
        grad_q, terms = multiply_tile(grad_q, tiles, turn, chunk.scale, PART)
        # This load goes first, or it would queue behind the additions.
        next_key = keys_at(item, (turn + 1) * ROWS, ROWS, KEYS)
        slot = first_slot(chunk, item.number) + turn * ROWS + gl.arange(0, ROWS, KEYS)
        add_terms(targets, regroup(terms, V.adjacent), key, slot, column, V)
        key = next_key

    # The gradient is transposed in this consumer's tile of queries, which nothing reads any more.
    staged = tiles.q.index(PART)
    staged.permute((1, 0)).store((grad_q * chunk.scale).to(staged.dtype))
    barrier()
    row, live = heads_of(chunk, item.number, gl.arange(0, V.members, gl.SliceLayout(1, row_layout())), V)
    dim = first_column + gl.arange(0, PIECE, gl.SliceLayout(0, row_layout()))[None, :]
    gl.store(targets.grad_q + row[:, None] * V.dim + dim, staged.load(row_layout()), live[:, None] & (dim < V.dim))


@gluon.jit
def hydra_hopper_sparse_products(chunk: Chunk, targets: Targets, V: gl.constexpr) -> None:
    gl.static_assert(V.block_n == ROWS and V.block_d == PIECES * PIECE)
    DTYPE: gl.constexpr = chunk.q.dtype.element_ty
    kv = allocate_tiles(DTYPE, V.stages * PIECES, ROWS, PIECE)
    tiles = Tiles(
        q=allocate_tiles(DTYPE, PIECES, V.members, PIECE),
        grad_out=allocate_tiles(DTYPE, PIECES, V.members, PIECE),
        grad_scores=allocate_tiles(DTYPE, V.stages, ROWS, V.members),
        weights=allocate_tiles(DTYPE, V.stages, ROWS, V.members),
        kv=ring_of(kv, WRITERS=THREADS, READERS=PIECES, PARTS=PIECES),
    )
    number, first_column = slice_of(chunk, targets, gl.program_id(0), V)
    item = item_numbered(chunk, number, V)
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (chunk, targets, item, first_column, tiles, 0, V)),
            (consume, (chunk, targets, item, first_column, tiles, 1, V)),
            (consume, (chunk, targets, item, first_column, tiles, 2, V)),
            (produce, (chunk, item, first_column, tiles, V)),
        ],
        # The first consumer runs on the kernel's own warps, so these lists leave it out.
        [CONSUMER_WARPS, CONSUMER_WARPS, WARPS],
        [CONSUMER_REGISTERS, CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
    close((tiles.kv,))
