"""What the Hopper kernel needs done before it multiplies for experts."""

import triton
import triton.language as tl

from .._common.device.ptx import follow_previous_kernel
from .records import Job
from .tiles import RowTile, clear_idle_rows, count_tiles, find_row_tile, read_routing

# The table starts with the number of row tiles, and then has the fields of each one's `RowTile`.
FIELDS = tl.constexpr(3)


@triton.jit
def blockwise_fp8_producers_plan(job: Job, table: tl.tensor, V: tl.constexpr) -> None:
    """Write the table of row tiles, and clear the idle rows. A block takes one row tile and `V.columns` columns."""
    follow_previous_kernel(V)
    number = tl.program_id(0) % job.sizes.row_tiles
    first_column = tl.program_id(0) // job.sizes.row_tiles * V.columns
    routing = read_routing(job, V)
    if first_column == 0:
        tile = find_row_tile(routing, number, V)
        entry = table + 1 + number * FIELDS
        tl.store(entry, tile.expert)
        tl.store(entry + 1, tile.first)
        tl.store(entry + 2, tile.stop)
        tl.store(table, tl.sum(count_tiles(routing, V)), number == 0)
    for offset in tl.range(0, V.columns, V.block_n):
        clear_idle_rows(job, routing, number, first_column + offset + tl.arange(0, V.block_n), V)


@triton.jit
def listed_row_tile(table: tl.tensor, number: tl.tensor) -> RowTile:
    entry = table + 1 + number * FIELDS
    return RowTile(expert=tl.load(entry), first=tl.load(entry + 1), stop=tl.load(entry + 2))
