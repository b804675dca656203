"""The product on any GPU.

The tensor cores want 64 rows in the left factor, but only 16 columns in the right one. So for fewer than 64 rows of
input it computes the transposed result, with the weight on the left.
"""

import triton
import triton.language as tl

from .._common.device.numerics import INTERPRETED, dot, narrow
from .._common.device.ptx import follow_previous_kernel, prefetch
from .formats import SHRINKAGE, scale_column, scale_value, widen
from .records import GROUP, Codes, Job, Splits
from .tiles import RowTile, clear_idle_rows, find_row_tile, place, read_routing, result_rows, weight_scales_of


@triton.jit
def blockwise_fp8_producers_product(codes: Codes, weight: Codes, job: Job, splits: Splits, V: tl.constexpr) -> None:
    """A block takes a tile of the result, and `splits.groups` of its groups."""
    tl.static_assert(GROUP % V.block_n == 0, "a tile's columns must share their scales")
    sizes = job.sizes
    item = tl.program_id(0) // V.splits
    split = tl.program_id(0) % V.splits
    number, column_tile = place(item, sizes.row_tiles, tl.cdiv(sizes.columns, V.block_n), V)
    first_column = column_tile * V.block_n
    first_group = split * splits.groups
    groups = tl.minimum(sizes.groups - first_group, splits.groups)
    follow_previous_kernel(V)

    if job.bounds.pointer is None:
        tile = RowTile(expert=tl.zeros([], tl.int32), first=number * V.block_m, stop=sizes.rows)
    else:
        tl.static_assert(V.splits == 1, "only a dense product splits its groups")
        routing = read_routing(job, V)
        clear_idle_rows(job, routing, number, first_column + tl.arange(0, V.block_n), V)
        tile = find_row_tile(routing, number, V)
    if tile.first < tile.stop:
        acc = sum_groups(codes, weight, job, tile, first_column, first_group, groups, V)
        if V.splits == 1:
            finish(acc, job, tile, first_column, V)
        else:
            merge_if_last(acc, job, splits, item, split, tile, first_column, V)


@triton.jit
def row_pointers(codes: Codes, expert: tl.tensor, row: tl.tensor, first_group: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return pointers to one group of each row."""
    start = codes.pointer
    if V.native_fp8 and not INTERPRETED:
        start = start.to(tl.pointer_type(tl.float8e4nv))
    start += expert.to(tl.int64) * codes.stride_expert + first_group * GROUP
    return start + row.to(tl.int64)[:, None] * codes.stride_row + tl.arange(0, GROUP)


@triton.jit
def sum_groups(
    codes: Codes,
    weight: Codes,
    job: Job,
    tile: RowTile,
    first_column: tl.tensor,
    first_group: tl.tensor,
    groups: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Return the tile's sums over these groups, in fp32."""
    row = tile.first + tl.arange(0, V.block_m)
    is_live = row < tile.stop
    expert = tile.expert.to(tl.int64)
    # Columns past the end repeat the last one, which saves a mask.
    column = tl.minimum(first_column + tl.arange(0, V.block_n), job.sizes.columns - 1)
    weight_rows = row_pointers(weight, expert, column, first_group, V)
    codes_rows = row_pointers(codes, expert, row, first_group, V)
    scales = job.scales.pointer + expert * job.scales.stride_expert + row.to(tl.int64) * job.scales.stride_row
    weight_scales = weight_scales_of(job, expert, first_column)
    if not INTERPRETED:
        prefetch_scales(weight_scales, job, first_group, groups)

    # The compiler loads tensors some stages ahead by itself, but not the weight's scale, which is one number.
    coming = tl.load(weight_scales + first_group * job.weight_scales.stride_column)
    acc = tl.zeros([V.block_n, V.block_m] if V.transposed else [V.block_m, V.block_n], tl.float32)
    for step in tl.range(0, groups, num_stages=V.stages):
        group = first_group + step
        stored = tl.load(scales + scale_column(scales, group) * job.scales.stride_column, is_live)
        factor = scale_value(stored, group) * scale_value(coming, group)
        coming = tl.load(weight_scales + tl.minimum(group + 1, job.sizes.groups - 1) * job.weight_scales.stride_column)
        weight_tile = tl.load(weight_rows + step * GROUP)
        codes_tile = tl.load(codes_rows + step * GROUP, is_live[:, None])
        if weight_tile.dtype == tl.uint8:
            weight_tile = widen(weight_tile)
            codes_tile = widen(codes_tile)
            factor *= SHRINKAGE * SHRINKAGE
        if V.transposed:
            acc += dot(weight_tile, tl.trans(codes_tile), None, None) * factor[None, :]
        else:
            acc += dot(codes_tile, tl.trans(weight_tile), None, None) * factor[:, None]
    return tl.trans(acc) if V.transposed else acc


@triton.jit
def prefetch_scales(weight_scales: tl.tensor, job: Job, first_group: tl.tensor, groups: tl.tensor) -> None:
    """Start moving a block's first 128 scales of the weight to the L2. One step is too short to wait for memory."""
    step = tl.arange(0, 128)
    pointers = weight_scales + (first_group + step) * job.weight_scales.stride_column
    prefetch(pointers.to(tl.int64), step < groups)


@triton.jit
def finish(acc: tl.tensor, job: Job, tile: RowTile, first_column: tl.tensor, V: tl.constexpr) -> None:
    row = tile.first + tl.arange(0, V.block_m)[:, None]
    column = first_column + tl.arange(0, V.block_n)[None, :]
    exists = column < job.sizes.columns
    if job.bias.pointer is not None:
        acc += tl.load(job.bias.pointer + column.to(tl.int64) * job.bias.stride, exists).to(tl.float32)
    result = narrow(acc, job.out.dtype.element_ty)
    tl.store(result_rows(job, tile.expert, row, V) + column, result, exists & (row < tile.stop))


@triton.jit
def merge_if_last(
    acc: tl.tensor,
    job: Job,
    splits: Splits,
    item: tl.tensor,
    split: tl.tensor,
    tile: RowTile,
    first_column: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Publish this block's sums. The block that counts last adds up everyone's, in an order that is fixed."""
    row = tile.first + tl.arange(0, V.block_m)[:, None]
    column = first_column + tl.arange(0, V.block_n)[None, :]
    wanted = (row < tile.stop) & (column < job.sizes.columns)
    partials = splits.partials + row * job.sizes.columns + column
    per_split = job.sizes.rows * job.sizes.columns
    tl.store(partials + split * per_split, acc, wanted)
    tl.debug_barrier()
    if tl.atomic_add(splits.counters + item, 1, sem="acq_rel", scope="gpu") == V.splits - 1:
        tl.store(splits.counters + item, 0)
        total = tl.zeros_like(acc)
        for other in tl.static_range(V.splits):
            # ".cg" reads past the L1, which other blocks' stores do not update.
            total += tl.load(partials + other * per_split, wanted, cache_modifier=".cg")
        finish(total, job, tile, first_column, V)
