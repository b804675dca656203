"""The product for many rows on Hopper. A producer warp loads tiles for two consumer warpgroups, of 64 rows each.

A work item is 128 rows and `V.parts` times 128 columns, and a slot of the ring holds one group of its rows and of each
part of the weight. A consumer multiplies one part at a time, waits, and adds the scaled product to its fp32 sums. The
tensor cores work for the other consumer meanwhile. Consumers load the scales themselves, so any layout will do.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .._common.device.ptx import follow_previous_kernel
from .._common.hopper.rings import (
    CONSUMER_WARPS,
    CONSUMERS,
    PRODUCER_WARPS,
    ROWS,
    TILE,
    Ring,
    async_load,
    barrier,
    claim,
    close,
    release,
    ring_of,
    slot_of,
    take,
    tiles_for,
)
from .formats import scale_column, scale_value
from .planner import listed_row_tile
from .records import GROUP, Job
from .tiles import RowTile, place, result_rows, weight_scales_of

# Later releases of Triton renamed this.
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

# A consumer's sums and one product take 192 registers. The producer gets the least that a warpgroup can have.
CONSUMER_REGISTERS = gl.constexpr(240)
PRODUCER_REGISTERS = gl.constexpr(24)

PRODUCT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 32]))


class Work(NamedTuple):
    tile: RowTile
    first_column: gl.tensor


class ScaleRows(NamedTuple):
    """For a consumer's rows and for each part of the weight, either pointers to their scales, or one group's."""

    rows: gl.tensor
    parts: gl.tuple


@gluon.jit
def blockwise_fp8_producers_hopper_product(
    codes_desc: tma.tensor_descriptor,
    weight_desc: tma.tensor_descriptor,
    out_desc: tma.tensor_descriptor,
    job: Job,
    table: gl.tensor,
    V: gl.constexpr,
) -> None:
    """The maps are `[expert, row, column]`. `table` is the planner's, or None for a dense product."""
    gl.static_assert(V.block_m == TILE and TILE == GROUP, "the tiles of both factors must fit the same slots")
    gl.static_assert(V.parts % V.staged_parts == 0, "the parts must take their buffers in turn")
    ring = ring_of(tiles_for(codes_desc, V.stages * (1 + V.parts)), WRITERS=1, READERS=CONSUMERS, PARTS=1 + V.parts)
    staged = tiles_for(out_desc, CONSUMERS * V.staged_parts)
    fence_async_shared()
    follow_previous_kernel(V)
    row_tiles = job.sizes.row_tiles if table is None else gl.load(table)
    gl.warp_specialize(
        [
            (consume, (job, table, row_tiles, ring, out_desc, staged, 0, V)),
            (consume, (job, table, row_tiles, ring, out_desc, staged, 1, V)),
            (produce, (job, table, row_tiles, ring, codes_desc, weight_desc, V)),
        ],
        # The first consumer runs on the kernel's own warps, so these lists leave it out.
        [CONSUMER_WARPS, PRODUCER_WARPS],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
    close((ring,))


@gluon.jit
def column_tiles(job: Job, V: gl.constexpr) -> gl.tensor:
    return gl.cdiv(job.sizes.columns, V.parts * GROUP)


@gluon.jit
def work_at(job: Job, table: gl.tensor, row_tiles: gl.tensor, item: gl.tensor, V: gl.constexpr) -> Work:
    number, column_tile = place(item, row_tiles, column_tiles(job, V), V)
    if table is None:
        tile = RowTile(expert=gl.to_tensor(0), first=number * TILE, stop=job.sizes.rows)
    else:
        tile = listed_row_tile(table, number)
    return Work(tile=tile, first_column=column_tile * (V.parts * GROUP))


@gluon.jit
def produce(
    job: Job,
    table: gl.tensor,
    row_tiles: gl.tensor,
    ring: Ring,
    codes_desc: tma.tensor_descriptor,
    weight_desc: tma.tensor_descriptor,
    V: gl.constexpr,
) -> None:
    """Load each work item's groups. A map gives zeros past its end. Rows of the next expert are never written."""
    turn = 0
    for item in range(gl.program_id(0), row_tiles * column_tiles(job, V), gl.num_programs(0)):
        work = work_at(job, table, row_tiles, item, V)
        outer = work.tile.expert if V.by_counts else 0
        for group in range(job.sizes.groups):
            claim(ring, turn)
            full = ring.full.index(slot_of(ring, turn))
            first = slot_of(ring, turn) * (1 + V.parts)
            mbarrier.expect(full, codes_desc.block_type.nbytes * (1 + V.parts))
            async_load(codes_desc, (outer, work.tile.first, group * GROUP), full, ring.slots.index(first))
            for PART in gl.static_range(V.parts):
                coords = work.tile.expert, work.first_column + PART * GROUP, group * GROUP
                async_load(weight_desc, coords, full, ring.slots.index(first + 1 + PART))
            turn += 1


@gluon.jit
def consume(
    job: Job,
    table: gl.tensor,
    row_tiles: gl.tensor,
    ring: Ring,
    out_desc: tma.tensor_descriptor,
    staged: gl.shared_memory_descriptor,
    CONSUMER: gl.constexpr,
    V: gl.constexpr,
) -> None:
    # This is false, but the compiler cannot know. So it must give all products the same registers, where it would
    # otherwise start one before it has added the last, and spill.
    adds_to_product = job.sizes.experts < 0
    turn = 0
    for item in range(gl.program_id(0), row_tiles * column_tiles(job, V), gl.num_programs(0)):
        work = work_at(job, table, row_tiles, item, V)
        first_row = work.tile.first + CONSUMER * ROWS
        pointers = scale_pointers(job, work, first_row, V)
        stored = load_scales(job, pointers, gl.to_tensor(0))
        product = gl.zeros([ROWS, GROUP], gl.float32, PRODUCT)
        sums = (product,) * V.parts
        for group in range(job.sizes.groups):
            # The scales are loaded a step before their use.
            coming = load_scales(job, pointers, gl.minimum(group + 1, job.sizes.groups - 1))
            sums, product = add_group(sums, product, adds_to_product, stored, group, ring, turn, CONSUMER, V)
            stored = coming
            turn += 1
        for PART in gl.static_range(V.parts):
            buffer = staged.index(CONSUMER * V.staged_parts + PART % V.staged_parts)
            write(sums[PART], job, work.tile, first_row, work.first_column + PART * GROUP, out_desc, buffer, V)
    tma.store_wait(0)


@gluon.jit
def scale_pointers(job: Job, work: Work, first_row: gl.tensor, V: gl.constexpr) -> ScaleRows:
    """Rows and parts past the end get the last one's scales."""
    expert = work.tile.expert.to(gl.int64)
    row = gl.minimum(first_row + gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCT)), work.tile.stop - 1)
    rows = job.scales.pointer + expert * job.scales.stride_expert + row.to(gl.int64) * job.scales.stride_row
    parts: gl.tuple = ()
    for PART in gl.static_range(V.parts):
        parts += (weight_scales_of(job, expert, work.first_column + PART * GROUP),)
    return ScaleRows(rows=rows, parts=parts)


@gluon.jit
def load_scales(job: Job, pointers: ScaleRows, group: gl.tensor) -> ScaleRows:
    rows = gl.load(pointers.rows + scale_column(pointers.rows, group) * job.scales.stride_column)
    parts: gl.tuple = ()
    for PART in gl.static_range(len(pointers.parts)):
        parts += (gl.load(pointers.parts[PART] + group * job.weight_scales.stride_column),)
    return ScaleRows(rows=rows, parts=parts)


@gluon.jit
def add_group(
    sums: gl.tuple,
    product: gl.tensor,
    adds_to_product: gl.tensor,
    stored: ScaleRows,
    group: gl.tensor,
    ring: Ring,
    turn: gl.tensor,
    CONSUMER: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """Return the sums with this turn's group added, and the last product, whose registers the next one takes."""
    take(ring, turn)
    first = slot_of(ring, turn) * (1 + V.parts)
    codes = ring.slots.index(first).reshape([TILE, GROUP]).slice(CONSUMER * ROWS, ROWS)
    added: gl.tuple = ()
    for PART in gl.static_range(V.parts):
        weight = ring.slots.index(first + 1 + PART).reshape([GROUP, GROUP])
        coming = warpgroup_mma(codes, weight.permute((1, 0)), product, use_acc=adds_to_product, is_async=True)
        factor = scale_value(stored.rows, group) * scale_value(stored.parts[PART], group)
        product = warpgroup_mma_wait(0, deps=[coming])
        if PART == V.parts - 1:
            release(ring, turn)
        added += (add_now(sums[PART], product, factor[:, None]),)
    return added, product


@gluon.jit
def add_now(acc: gl.tensor, product: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """Return `acc + product * factor`. The compiler would put that after the next product, and hold both at once."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $2, $3, $1;", "=f,f,f,f", [acc, product, factor], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def write(
    acc: gl.tensor,
    job: Job,
    tile: RowTile,
    first_row: gl.tensor,
    first_column: gl.tensor,
    out_desc: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    V: gl.constexpr,
) -> None:
    """Write one part of a consumer's rows. A copy through `buffer` goes on while the next item is multiplied."""
    column = first_column + gl.arange(0, GROUP, gl.SliceLayout(0, PRODUCT))
    exists = column < job.sizes.columns
    if job.bias.pointer is not None:
        acc += gl.load(job.bias.pointer + column.to(gl.int64) * job.bias.stride, exists).to(gl.float32)[None, :]
    result = acc.to(out_desc.dtype)
    # The map cuts a copy off at the end of the result, but not at the end of an expert's rows.
    if job.bounds.pointer is None or first_row + ROWS <= tile.stop:
        tma.store_wait(V.staged_parts - 1)
        barrier()  # Only the thread that started the last copy from this buffer knows that it has ended.
        buffer.reshape([ROWS, GROUP]).store(result)
        fence_async_shared()
        barrier()
        async_store(out_desc, (tile.expert if V.by_counts else 0, first_row, first_column), buffer)
    else:
        row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCT))
        pointers = result_rows(job, tile.expert, row, V)[:, None] + column[None, :]
        gl.store(pointers, result, (row < tile.stop)[:, None] & exists[None, :])
