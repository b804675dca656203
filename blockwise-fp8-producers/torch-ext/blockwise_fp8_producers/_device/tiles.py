"""Which rows and columns a work item has.

A *row tile* is up to `V.block_m` rows of one expert. The tiles that have rows are numbered from 0, expert by expert, so
an expert without rows has none. The rows of no expert are *idle*, and are cleared apart from the products.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import NAN
from .records import GROUP, Job


class RowTile(NamedTuple):
    """With counts, rows are numbered within their expert. A tile past the last has `stop <= first`."""

    expert: tl.tensor
    first: tl.tensor
    stop: tl.tensor  # The expert's rows end here, which may be past the tile.


class Routing(NamedTuple):
    """Each expert's rows, with empty experts up to a power of two."""

    starts: tl.tensor
    stops: tl.tensor
    is_valid: tl.tensor  # If the offsets decrease, no expert has rows.


@triton.jit
def place(item: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return an item's row tile and column tile.

    Items go down a band of `V.band` row tiles and then across, so that those which run together share operands.
    """
    first = item // column_tiles // V.band * V.band
    height = tl.minimum(row_tiles - first, V.band)
    within = item - first * column_tiles
    return first + within % height, within // height


@triton.jit
def load_bounds(job: Job, expert: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(job.bounds.pointer + expert.to(tl.int64) * job.bounds.stride, wanted, 0)


@triton.jit
def clamp_to_rows(bound: tl.tensor, job: Job) -> tl.tensor:
    return tl.minimum(tl.maximum(bound, 0), job.sizes.rows).to(tl.int32)


@triton.jit
def read_routing(job: Job, V: tl.constexpr) -> Routing:
    expert = tl.arange(0, V.expert_tile)
    exists = expert < job.sizes.experts
    stops = load_bounds(job, expert, exists)
    if V.by_offsets:
        starts = load_bounds(job, expert - 1, exists & (expert > 0))
        is_valid = tl.max((stops < starts).to(tl.int32)) == 0
        stops = tl.where(is_valid, stops, 0)
    else:
        starts = tl.zeros_like(stops)
        is_valid = tl.full([], 1, tl.int1)
    return Routing(starts=clamp_to_rows(starts, job), stops=clamp_to_rows(stops, job), is_valid=is_valid)


@triton.jit
def count_tiles(routing: Routing, V: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.maximum(routing.stops - routing.starts, 0), V.block_m)


@triton.jit
def find_row_tile(routing: Routing, number: tl.tensor, V: tl.constexpr) -> RowTile:
    tiles = count_tiles(routing, V)
    within = number - (tl.cumsum(tiles, 0) - tiles)
    has_it = (within >= 0) & (within < tiles)
    return RowTile(
        expert=tl.sum(tl.where(has_it, tl.arange(0, V.expert_tile), 0)),
        first=tl.sum(tl.where(has_it, routing.starts + within * V.block_m, 0)),
        stop=tl.sum(tl.where(has_it, routing.stops, 0)),
    )


@triton.jit
def weight_scales_of(job: Job, expert: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Return a pointer to the first scale of the weight for this column of the result, or for the last one."""
    band = tl.minimum(column, job.sizes.columns - 1) // GROUP
    scales = job.weight_scales
    return scales.pointer + expert.to(tl.int64) * scales.stride_expert + band.to(tl.int64) * scales.stride_row


@triton.jit
def result_rows(job: Job, expert: tl.tensor, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return pointers to the start of these rows of the result."""
    if V.by_counts:
        row += expert * job.sizes.rows
    return job.out + row.to(tl.int64) * job.sizes.columns


@triton.jit
def clear_idle_rows(job: Job, routing: Routing, number: tl.tensor, column: tl.tensor, V: tl.constexpr) -> None:
    """Clear these columns of the idle rows among the `number`th `V.block_m` rows of the result.

    They get zeros. If the offsets are not valid, all rows are idle, and get NaN.
    """
    row = number * V.block_m + tl.arange(0, V.block_m)
    if V.by_offsets:
        is_idle = (row >= tl.max(routing.stops)) & (row < job.sizes.rows)
    else:
        expert = row // job.sizes.rows
        exists = expert < job.sizes.experts
        is_idle = exists & (row % job.sizes.rows >= load_bounds(job, expert, exists))
    pointers = job.out + row.to(tl.int64)[:, None] * job.sizes.columns + column
    value = tl.where(routing.is_valid, 0.0, NAN).to(job.out.dtype.element_ty)
    tl.store(pointers, value, is_idle[:, None] & (column < job.sizes.columns))
