"""The scoring kernel for Hopper, in Gluon.

A block is one warpgroup, which copies its own tiles of keys several steps ahead. It multiplies a tile with all heads of
a group's queries, and then sums over the heads within each thread. Several blocks share a multiprocessor, so the tensor
cores work for one while another sums.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..._common.device.ptx import follow_previous_kernel
from ..._common.hopper.rings import barrier
from ..e4m3 import fit_fp16
from ..hopper.gather import async_load, copy_layout, copy_rows, one_each
from .job import (
    TILE,
    Operands,
    Pass,
    is_page,
    key_pointers,
    look_up,
    query_at,
    range_of,
    rows_of,
    scale_pointers,
    store_ranks,
    weighted,
)
from .score import as_factor, head_pointers, load_rows
from .shares import Stretch, next_stretch, share_of

# So many heads go through the registers at a time on their way to shared memory.
HEADS_AT_ONCE = gl.constexpr(32)
SHUFFLE = gl.constexpr("shfl.sync.idx.b32 $0, $1, 0, 31, -1;")


class Buffers(NamedTuple):
    q: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    keys: gl.shared_memory_descriptor  # This and the next have `V.slots` slots.
    scales: gl.shared_memory_descriptor


class Entries(NamedTuple):
    """The table's entries for a tile, for the threads that copy its keys and for those that get its scores."""

    copied: gl.tensor
    scored: gl.tensor


@gluon.constexpr_function
def product_layout(columns: int, factor_bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // factor_bits]
    )


@gluon.constexpr_function
def parts_layout(members: int) -> gl.DistributedLinearLayout:
    """Return a layout for `[keys, queries, 4]`, in which the four threads of a product's row take queries in turn."""
    queries = [[0, 1 << bit, 0] for bit in range(members.bit_length() - 1)]
    registers = [[0, 0, 1], [0, 0, 2], [8, 0, 0], *queries[2:]]
    lanes = [*[*queries, [0, 0, 0], [0, 0, 0]][:2], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0, 0], [32, 0, 0]], [], [TILE.value, members, 4])


@gluon.constexpr_function
def score_layout(members: int) -> gl.SliceLayout:
    return gl.SliceLayout(2, parts_layout(members))


@gluon.jit
def copied_offsets(buffers: Buffers, V: gl.constexpr) -> gl.tensor:
    return gl.arange(0, TILE, gl.SliceLayout(1, copy_layout(buffers.keys.dtype.primitive_bitwidth, V.dim.tile)))


@gluon.jit
def scored_offsets(V: gl.constexpr) -> gl.tensor:
    return gl.arange(0, TILE, gl.SliceLayout(1, score_layout(V.members)))


@gluon.jit
def entries_of(job: Pass, buffers: Buffers, stretch: Stretch, tile: gl.tensor, V: gl.constexpr) -> Entries:
    sequence, _ = query_at(job, stretch.group, V.members)
    return Entries(
        copied=look_up(job, sequence, tile, stretch.end, copied_offsets(buffers, V), V),
        scored=look_up(job, sequence, tile, stretch.end, scored_offsets(V), V),
    )


@gluon.jit
def slot_of(tile: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return (tile.to(gl.uint32) % V.slots).to(gl.int32)


@gluon.jit
def copy_tile(
    operands: Operands, job: Pass, buffers: Buffers, tile: gl.tensor, entries: Entries, V: gl.constexpr
) -> gl.tensor:
    """Start copying a tile to its slot as one group of copies. Return 1 for each key that is present, or else 0."""
    if V.tiles_in_pages:
        # ptxas would keep the entry in a uniform register, and wait for its load at once. The shuffle defers that.
        page = gl.where(is_page(job, entries.copied, V), entries.copied, -1).to(gl.int32)
        page = gl.inline_asm_elementwise(SHUFFLE, "=r,r", [page], gl.int32, is_pure=False, pack=1)
        copied = page
        scored = page
    else:
        copied, scored = entries
    offset = copied_offsets(buffers, V)
    rows = key_pointers(operands.k, copied, tile, offset, V).to(gl.pointer_type(buffers.keys.dtype))
    copy_rows(buffers.keys.index(slot_of(tile, V)), rows, is_page(job, copied, V) & (offset >= 0), V.dim)
    present = is_page(job, scored, V)
    if operands.scales.pointer is not None:
        pointers = scale_pointers(operands.scales, scored, tile, scored_offsets(V), V)
        async_load(buffers.scales.index(slot_of(tile, V)), gl.multiple_of(pointers, [4]), present)
    async_copy.commit_group()
    return present.to(gl.int32)


@gluon.jit
def in_operand_order(x: gl.tensor) -> gl.tensor:
    """Reorder each 16 dims, so that the four codes which a thread loads at once are its four of a 16-bit factor."""
    ROWS: gl.constexpr = x.shape[0]
    return x.reshape([ROWS, x.shape[1] // 16, 4, 2, 2]).permute([0, 1, 3, 2, 4]).reshape(x.shape)


@gluon.jit
def hold_heads(operands: Operands, job: Pass, buffers: Buffers, group: gl.tensor, V: gl.constexpr) -> None:
    """Put a group's heads and their weights in shared memory."""
    COLUMNS: gl.constexpr = V.members * V.head_tile
    PART: gl.constexpr = min(COLUMNS, HEADS_AT_ONCE)
    LAYOUT: gl.constexpr = copy_layout(8, V.dim.tile)
    WIDENS: gl.constexpr = buffers.keys.dtype != buffers.q.dtype
    dim = gl.arange(0, V.dim.tile, gl.SliceLayout(0, LAYOUT))[None, :]
    for FIRST in gl.static_range(0, COLUMNS, PART):
        column = gl.arange(0, PART, gl.SliceLayout(1, LAYOUT)) + FIRST
        pointers, live = head_pointers(operands.weights, job, group, column, 0, V)
        weights = gl.load(pointers, live, 0).to(gl.float32)
        rows, live = head_pointers(operands.q, job, group, column, 0, V)
        q = as_factor(load_rows(rows[:, None], operands.q.stride_dim, live[:, None], dim, V), V)
        if WIDENS and q.dtype == gl.bfloat16:
            q, restore = fit_fp16(q)
            weights *= gl.max(restore, 1)
        if WIDENS:
            q = in_operand_order(q)
        buffers.q.slice(FIRST, PART).store(q)
        buffers.weights.slice(FIRST, PART).store(weights)
    fence_async_shared()
    barrier()


@gluon.jit
def start_product(
    keys: gl.shared_memory_descriptor, q: gl.shared_memory_descriptor, PRODUCT: gl.constexpr
) -> gl.tensor:
    COLUMNS: gl.constexpr = q.shape[0]
    if keys.dtype == q.dtype:
        left = keys
    else:
        codes = in_operand_order(keys.load(gl.DotOperandLayout(0, product_layout(COLUMNS, 8), 4)))
        left = gl.convert_layout(codes, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True).to(gl.float16)
    zeros = gl.zeros([TILE, COLUMNS], gl.float32, PRODUCT)
    return warpgroup_mma(left, q.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def sum_heads(terms: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Return the scores `[keys, queries]` in `score_layout`."""
    # Of every 8 columns, each of four threads has a pair. They sum their own, and then exchange those parts.
    by_thread = terms.reshape([TILE, V.members, V.head_tile // 8, 4, 2]).permute([0, 1, 3, 2, 4])
    parts = gl.sum(by_thread.reshape([TILE, V.members, 4, V.head_tile // 4]), 3)
    return gl.sum(gl.convert_layout(parts, parts_layout(V.members)), 2)


@gluon.jit
def score_stretch(operands: Operands, job: Pass, buffers: Buffers, stretch: Stretch, V: gl.constexpr) -> None:
    PRODUCT: gl.constexpr = product_layout(V.members * V.head_tile, buffers.q.dtype.primitive_bitwidth)
    SCORES: gl.constexpr = score_layout(V.members)
    AHEAD: gl.constexpr = V.slots - 1
    offset = scored_offsets(V)
    present = offset * 0  # This has a bit for each tile in flight, with the latest lowest.
    for STEP in gl.static_range(AHEAD):
        entries = entries_of(job, buffers, stretch, stretch.first + STEP, V)
        present = present << 1 | copy_tile(operands, job, buffers, stretch.first + STEP, entries, V)
    entries = entries_of(job, buffers, stretch, stretch.first + AHEAD, V)

    sequence, first_query = query_at(job, stretch.group, V.members)
    member = gl.arange(0, V.members, gl.SliceLayout(0, SCORES))[None, :]
    start, end = range_of(job, sequence, first_query + member, stretch.group < job.groups)
    rows = rows_of(job, stretch.group * V.members + member, start)
    hold_heads(operands, job, buffers, stretch.group, V)
    weights = buffers.weights.load(gl.SliceLayout(0, PRODUCT))[None, :]
    live = (gl.arange(0, V.members * V.head_tile, gl.SliceLayout(0, PRODUCT)) % V.head_tile < V.heads)[None, :]
    for tile in range(stretch.first, stretch.end):
        async_copy.wait_group(AHEAD - 1)
        # Past this, every thread's copies of this tile have landed, and all are done with the slot of the one before.
        barrier()
        if operands.scales.pointer is not None:
            scales = buffers.scales.index(slot_of(tile, V)).load(offset.type.layout)
        coming_products = start_product(buffers.keys.index(slot_of(tile, V)), buffers.q, PRODUCT)
        present = present << 1 | copy_tile(operands, job, buffers, tile + AHEAD, entries, V)
        entries = entries_of(job, buffers, stretch, tile + V.slots, V)
        products = warpgroup_mma_wait(0, deps=[coming_products])
        scores = sum_heads(weighted(products, weights, live, V), V)
        if operands.scales.pointer is not None:
            scores *= scales[:, None]
        # Without pages, all keys of a range are present.
        has_page = (present >> AHEAD & 1 != 0) | (V.page_size == 0)
        store_ranks(rows, scores, has_page[:, None], tile, offset[:, None], start, end)
    async_copy.wait_group(0)  # The zeros for the tiles past the end must not land on those of the next stretch.
    barrier()


@gluon.jit
def hydra_top_keys_hopper_score(operands: Operands, job: Pass, V: gl.constexpr) -> None:
    STORED: gl.constexpr = operands.k.pointer.dtype.element_ty
    KEYS: gl.constexpr = gl.float8e4nv if STORED == gl.uint8 else STORED
    HEADS: gl.constexpr = gl.float16 if STORED == gl.uint8 and not V.fp8_products else KEYS
    gl.static_assert(V.heads <= V.head_tile and V.dim.tile == 128 and V.slots >= 2)
    follow_previous_kernel(V)
    row, begin, end = share_of(job, gl.arange(0, V.max_groups, one_each()), V)
    buffers = Buffers(
        q=gl.allocate_shared_memory(
            HEADS, [V.members * V.head_tile, V.dim.tile], gl.NVMMASharedLayout(128, HEADS.primitive_bitwidth, 2)
        ),
        weights=gl.allocate_shared_memory(gl.float32, [V.members * V.head_tile], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        keys=gl.allocate_shared_memory(
            KEYS, [V.slots, TILE, V.dim.tile], gl.NVMMASharedLayout(128, KEYS.primitive_bitwidth, 2)
        ),
        scales=gl.allocate_shared_memory(gl.float32, [V.slots, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    while end > 0:
        stretch, row, begin, end = next_stretch(job, row, begin, end, V)
        if stretch.first < stretch.end:
            score_stretch(operands, job, buffers, stretch, V)
