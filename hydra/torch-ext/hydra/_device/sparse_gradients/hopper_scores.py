"""The Hopper kernel that writes the factors.

A block holds up to 64 heads of an item: their queries, and below them their output's gradient. One product then gives
both the scores and the weights' gradients. That leaves no room for a whole tile of keys, so the producer sends each
tile piece by piece, and each of the two consumers takes 64 of its keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..._common.hopper.pieces import only_slot
from ..._common.hopper.rings import (
    CONSUMER_WARPS,
    CONSUMERS,
    ROWS,
    TILE,
    Ring,
    claim,
    close,
    product_layout,
    release,
    ring_of,
    take,
)
from ..hopper.gather import THREADS, WARPS, publish_on_arrival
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
from .lists import NO_KEY, Chunk, heads_of
from .scores import weights_of

# The three warpgroups have equal shares of the registers.
REGISTERS = gl.constexpr(168)


@gluon.constexpr_function
def heads_in_a_row(heads: int) -> int:
    """Return how many adjacent heads a thread has, and stores at once."""
    return min(heads // 4, 8)


@gluon.constexpr_function
def factor_layout(heads: int) -> gl.DistributedLinearLayout:
    """Return the layout of a product whose columns have been put in the heads' order."""
    run = heads_in_a_row(heads)
    columns = [2**bit for bit in range(heads.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, column] for column in columns if column not in (run, 2 * run)] + [[8, 0]],
        lane_bases=[[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[ROWS.value, heads],
    )


@gluon.jit
def head_in_column(column: gl.tensor, HEADS: gl.constexpr) -> gl.tensor:
    """A thread has one pair of every 8 columns of a product. Return an order in which its heads are adjacent."""
    RUN: gl.constexpr = heads_in_a_row(HEADS)
    within = column % (4 * RUN)
    return column - within + within // 2 % 4 * RUN + within // 8 * 2 + within % 2


@gluon.jit
def in_head_order(x: gl.tensor) -> gl.tensor:
    """Undo `head_in_column`. No value changes threads."""
    HEADS: gl.constexpr = x.shape[1]
    RUN: gl.constexpr = heads_in_a_row(HEADS)
    ordered = x.reshape([ROWS * HEADS // (4 * RUN), RUN // 2, 4, 2]).permute(0, 2, 1, 3).reshape([ROWS, HEADS])
    return gl.convert_layout(ordered, factor_layout(HEADS), assert_trivial=True)


@gluon.jit
def produce(
    chunk: Chunk, item: Item, first_member: gl.tensor, held: gl.shared_memory_descriptor, ring: Ring, V: gl.constexpr
) -> None:
    """The held tiles need no barrier, since a thread publishes its first keys only when all its copies have landed."""
    PIECES: gl.constexpr = held.shape[0]
    LAYOUT: gl.constexpr = copied_rows(PIECE)
    if item.end > 0:
        key = keys_at(item, 0, TILE, LAYOUT)
        line = gl.arange(0, 2 * V.block_h, LAYOUT)
        row, live = heads_of(chunk, item.number, first_member + head_in_column(line % V.block_h, V.block_h), V)
        is_query = line < V.block_h
        held_rows = gl.where(is_query, chunk.q + row * V.dim, chunk.grad_out + row * V.value_dim)
        held_widths = gl.where(live, gl.where(is_query, V.dim, V.value_dim), 0)
        for piece in range(PIECES):
            copy_piece(held.index(piece), held_rows, held_widths, piece * PIECE)
        for step in range(item.end // TILE):
            rows, widths = rows_of_keys(chunk, key, V)
            key = keys_at(item, (step + 1) * TILE, TILE, LAYOUT)
            for NUMBER in gl.static_range(PIECES):
                turn = step * PIECES + NUMBER
                copy_piece(claim(ring, turn), rows, widths, NUMBER * PIECE)
                publish_on_arrival(ring, turn)


@gluon.jit
def multiply_tile(
    held: gl.shared_memory_descriptor, ring: Ring, step: gl.tensor, PART: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Return the scores of consumer `PART`'s keys in a tile, and their weights' gradients."""
    PIECES: gl.constexpr = held.shape[0]
    coming = gl.zeros([ROWS, 2 * V.block_h], gl.float32, product_layout(2 * V.block_h))
    for NUMBER in gl.static_range(PIECES):
        turn = step * PIECES + NUMBER
        keys = take(ring, turn).slice(PART * ROWS, ROWS)
        right = held.index(only_slot(step) + NUMBER).permute((1, 0))
        coming = warpgroup_mma(keys, right, coming, use_acc=NUMBER > 0, is_async=True)
        if NUMBER > 0:
            coming = warpgroup_mma_wait(1, deps=[coming])
            release(ring, turn - 1)
    both = warpgroup_mma_wait(0, deps=[coming])
    release(ring, step * PIECES + (PIECES - 1))
    scores, grad_weights = both.reshape([ROWS, 2, V.block_h]).permute(0, 2, 1).split()
    return in_head_order(scores), in_head_order(grad_weights)


@gluon.jit
def consume(
    chunk: Chunk,
    item: Item,
    first_member: gl.tensor,
    held: gl.shared_memory_descriptor,
    ring: Ring,
    PART: gl.constexpr,
    V: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = held.dtype
    KEYS: gl.constexpr = gl.SliceLayout(1, factor_layout(V.block_h))
    member = first_member + gl.arange(0, V.block_h, gl.SliceLayout(0, factor_layout(V.block_h)))
    row, live = heads_of(chunk, item.number, member, V)
    lse = gl.load(chunk.lse + row, live, 0)[None, :]
    delta = gl.load(chunk.delta + row, live, 0)[None, :]
    offset = gl.arange(0, ROWS, KEYS)[:, None] * (2 * V.members) + member[None, :]
    for step in range(item.end // TILE):
        start = step * TILE + PART * ROWS
        key = keys_at(item, start, ROWS, KEYS)
        scores, grad_weights = multiply_tile(held, ring, step, PART, V)
        present = (key != NO_KEY)[:, None]
        weights = weights_of(scores, chunk.scale, lse)
        pointers = factors_at(item, start, V) + offset
        gl.store(pointers, gl.where(present, (weights * (grad_weights - delta)).to(DTYPE), 0.0))
        gl.store(pointers + V.members, gl.where(present, weights.to(DTYPE), 0.0))


@gluon.jit
def hydra_hopper_sparse_scores(chunk: Chunk, V: gl.constexpr) -> None:
    gl.static_assert(V.block_n == TILE and V.block_d == PIECE)
    gl.static_assert(V.stages > 1, "a consumer takes a piece before it releases the one before")
    DTYPE: gl.constexpr = chunk.q.dtype.element_ty
    held = allocate_tiles(DTYPE, (V.dim + PIECE - 1) // PIECE, 2 * V.block_h, PIECE)
    ring = ring_of(allocate_tiles(DTYPE, V.stages, TILE, PIECE), WRITERS=THREADS, READERS=CONSUMERS)
    PARTS: gl.constexpr = V.members // V.block_h
    item = item_numbered(chunk, gl.program_id(0) // PARTS, V)
    first_member = gl.program_id(0) % PARTS * V.block_h
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (chunk, item, first_member, held, ring, 0, V)),
            (consume, (chunk, item, first_member, held, ring, 1, V)),
            (produce, (chunk, item, first_member, held, ring, V)),
        ],
        # The first consumer runs on the kernel's own warps, so these lists leave it out.
        [CONSUMER_WARPS, WARPS],
        [REGISTERS, REGISTERS],
    )
    close((ring,))
