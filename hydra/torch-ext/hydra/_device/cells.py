"""Which parts of an `attn_mask` show any key, so that the kernels can skip the rest.

A *cell* is a square of `CELL` queries and keys. Before each pass, `hydra_mark_cells` writes a byte for each cell, which
is 1 unless the mask hides all of it. A sweep reads the *strip* of cells that its rows pass through.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import NEG_INF
from .memory import View, address
from .scores import AttnMask, mask_entries

CELL = tl.constexpr(64)
# A block marks this many cells side by side, from so many rows of the mask at a time.
MARKED_CELLS = tl.constexpr(16)
MARKED_ROWS = tl.constexpr(4)
# A portable kernel searches this many cells of its strip at a time.
SCAN = tl.constexpr(256)


class Strip(NamedTuple):
    """The cells of some heads, in a few lines along the dim that a kernel sweeps over."""

    pointer: tl.tensor
    stride: tl.tensor
    heads: tl.tensor
    stride_head: tl.tensor
    lines: tl.tensor
    stride_line: tl.tensor


class Run(NamedTuple):
    """Consecutive positions whose cells are seen. The run before it ended at `previous_stop`."""

    previous_stop: tl.tensor
    start: tl.tensor
    stop: tl.tensor


@triton.jit
def hydra_mark_cells(mask: AttnMask, heads: tl.tensor, V: tl.constexpr) -> None:
    """Mark some cells. A mask that hides little is hardly read, since a block ends once it has seen all its cells."""
    cell_rows = tl.cdiv(mask.queries, CELL)
    cell_columns = tl.cdiv(mask.keys, CELL)
    blocks_in_row = tl.cdiv(cell_columns, MARKED_CELLS)
    first_cell = tl.program_id(0) % blocks_in_row * MARKED_CELLS
    line = tl.program_id(0) // blocks_in_row
    cell_row = line % cell_rows
    head = line // cell_rows % heads
    row = line // cell_rows // heads

    cell = first_cell + tl.arange(0, MARKED_CELLS)
    slot = (first_cell * CELL + tl.arange(0, MARKED_CELLS * CELL))[None, :]
    seen = (cell >= cell_columns).to(tl.int32)
    first = cell_row * CELL
    stop = tl.minimum(first + CELL, mask.queries)
    while (first < stop) & (tl.min(seen) == 0):
        token = (first + tl.arange(0, MARKED_ROWS))[:, None]
        entries = mask_entries(mask, row, head, token, slot, V)
        if entries.dtype.is_floating():
            shown = (entries.to(tl.float32) != NEG_INF) & (token < stop) & (slot < mask.keys)
        else:
            shown = entries != 0
        seen |= tl.max(tl.max(shown.to(tl.int32).reshape(MARKED_ROWS, MARKED_CELLS, CELL), 2), 0)
        first += MARKED_ROWS
    tl.store(address(mask.cells, row, head, cell_row) + cell, seen.to(tl.uint8), cell < cell_columns)


@triton.jit
def strip_of(
    cells: View,
    row: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    ALONG_KEYS: tl.constexpr,
) -> Strip:
    """Return the strip of `heads` heads from `head` on, and of the queries, or else keys, from `start` to `stop`."""
    stride = cells.strides.dim if ALONG_KEYS else cells.strides.token
    stride_line = cells.strides.token if ALONG_KEYS else cells.strides.dim
    return Strip(
        pointer=address(cells, row, head, row * 0) + start // CELL * stride_line,
        stride=stride,
        heads=tl.where(cells.strides.head == 0, 1, heads),
        stride_head=cells.strides.head,
        lines=tl.where(start < stop, tl.cdiv(stop, CELL) - start // CELL, 0),
        stride_line=stride_line,
    )


@triton.jit
def seen_at(strip: Strip, cell: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Return 1 for each wanted place along the strip at which some cell is seen, and otherwise 0."""
    seen = cell * 0
    for head in range(strip.heads):
        for line in range(strip.lines):
            first = strip.pointer + head * strip.stride_head + line * strip.stride_line
            seen |= tl.load(first + cell * strip.stride, wanted, 0).to(tl.int32)
    return seen


@triton.jit
def find(strip: Strip, start: tl.tensor, stop: tl.tensor, SEEN: tl.constexpr) -> tl.tensor:
    """Return the first position from `start` on whose cells are seen, or are all hidden. If none is, return `stop`."""
    found = stop
    first = start
    while first < found:
        cell = first // CELL + tl.arange(0, SCAN)
        matches = seen_at(strip, cell, cell * CELL < stop) == SEEN
        found = tl.minimum(tl.min(tl.where(matches, tl.maximum(cell * CELL, start), stop)), stop)
        first = (first // CELL + SCAN) * CELL
    return found


@triton.jit
def run_after(strip: Strip, previous_stop: tl.tensor, stop: tl.tensor) -> Run:
    """Return the next run that ends by `stop`. After the last one, it is empty."""
    start = find(strip, previous_stop, stop, SEEN=1)
    return Run(previous_stop=previous_stop, start=start, stop=find(strip, start, stop, SEEN=0))


@triton.jit
def tiles_in(run: Run, origin: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Return the first tile that touches this run and no earlier one, and the tile after the last.

    Tile 0 starts at `origin`, which must not be before the first run's `previous_stop`.
    """
    earliest = tl.maximum(run.start - SIZE + 1, run.previous_stop)
    return tl.cdiv(tl.maximum(earliest - origin, 0), SIZE), tl.cdiv(tl.maximum(run.stop - origin, 0), SIZE)


@triton.jit
def edges_in(run: Run, origin: tl.tensor, before: tl.tensor, skipped: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Return the same for edge tiles, whose numbers leave out `skipped` tiles after the first `before`."""
    first, stop = tiles_in(run, origin, SIZE)
    return tl.maximum(first - skipped, tl.minimum(first, before)), tl.maximum(stop - skipped, tl.minimum(stop, before))
