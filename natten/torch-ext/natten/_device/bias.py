"""The position bias: its table, its part in the scores, and its gradient.

Kernels read a copy of the table in fp32, with margins of zeros around each head's entries. A pair's entry is
then a term for its key less one for its query, and needs no bounds check even if the two do not meet.

Blocks add to the gradient in any order. They add floats, or integers if the result must repeat bit for bit: a number
then goes to one of `BINS` exact sums, by the high bits of its exponent.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import dot, narrow
from .._common.device.ptx import load_in_place
from .geometry import Block, Box, divide
from .memory import in_order

BINS = tl.constexpr(16)
HEADROOM = tl.constexpr(14)  # bits by which numbers are scaled down, to leave the last bin to those that are not finite
# One matrix product sums the diagonals of squares with this many tokens along the last axis of both boxes.
RUN = tl.constexpr(8)
# In a table with fewer entries, the gradient's sums may all cancel and be left with the rounding of their terms.
# So a second product adds that back.
FEW_ENTRIES = tl.constexpr(100)
COPIED, FINISHED = tl.constexpr(512), tl.constexpr(16)  # entries for a block of the small kernels


class Bias(NamedTuple):
    table: tl.tensor  # None for keys that get no bias
    head: tl.tensor
    scale: tl.tensor  # of the products


@triton.jit
def natten_bias_table(rpb: tl.tensor, table: tl.tensor, strides: tl.tuple, T: tl.constexpr) -> None:
    head, chunk = divide(tl.program_id(0), (T.length + COPIED - 1) // COPIED)
    place = chunk * COPIED + tl.arange(0, COPIED)
    entry, source = place - T.margin, rpb + head.to(tl.int64) * strides[0]
    for AXIS in tl.static_range(T.rank):
        source += entry // T.shape.pitches[AXIS] % T.shape.sides[AXIS] * tl.cast(strides[1 + AXIS], tl.int64)
    values = tl.load(source, (entry >= 0) & (entry < T.shape.size), 0.0).to(tl.float32)
    tl.store(table + head.to(tl.int64) * T.length + place, values, place < T.length)


@triton.jit
def logits(scores: tl.tensor, given: Bias, rows: Box, columns: Box, V: tl.constexpr) -> tl.tensor:
    """The scaled scores plus their bias. Nothing later can fuse with this and round differently."""
    bias = tl.zeros_like(scores)
    if given.table is not None:
        row_terms, column_terms = terms(V.rows.size, 1, V.rows, V), terms(V.columns.size, 1, V.columns, V)
        if not V.transposed:
            row_terms, column_terms = -row_terms, -column_terms
        own_table = given.table + given.head.to(tl.int64) * V.table.length
        corner = own_table + (V.table.margin + first_entry(rows, columns, V))
        entries = (corner + row_terms)[:, None] - column_terms[None, :]
        bias = load_in_place(entries)
    return tl.fma(scores, tl.abs(given.scale), bias)


@triton.jit
def first_entry(rows: Box, columns: Box, V: tl.constexpr) -> tl.tensor:
    """Of the pair at the origins of two boxes."""
    distance = 0
    for AXIS in tl.static_range(V.rank):
        distance += (columns.origin[AXIS] - rows.origin[AXIS]) * V.table.shape.pitches[AXIS]
    return V.table.shape.size // 2 + (-distance if V.transposed else distance)


@triton.jit
def terms(COUNT: tl.constexpr, STEP: tl.constexpr, SHAPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Of every `STEP`th token of a box: how many entries of the table it is from the first."""
    token, total = tl.arange(0, COUNT) * STEP, tl.zeros((COUNT,), tl.int32)
    for AXIS in tl.static_range(V.rank):
        total += token // SHAPE.pitches[AXIS] % SHAPE.sides[AXIS] * V.table.shape.pitches[AXIS]
    return total


@triton.jit
def add_gradient(
    bins: tl.tensor, grad_scores: tl.tensor, block: Block, columns: Box, DTYPE: tl.constexpr, V: tl.constexpr
) -> None:
    """`bins` is one head's `[BINS, entries]` integers or `[1, entries]` floats. `grad_scores` is queries by keys."""
    EXACT: tl.constexpr = bins.dtype.element_ty == tl.int64
    ROWS: tl.constexpr = V.rows.size // RUN
    COLUMNS: tl.constexpr = V.columns.size // RUN
    cell, distance = tl.arange(0, RUN * RUN)[:, None], tl.arange(0, 2 * RUN)[None, :] - RUN
    diagonals = narrow(tl.where(cell % RUN - cell // RUN == distance, 2.0**-HEADROOM if EXACT else 1.0, 0.0), DTYPE)
    rounded = narrow(grad_scores, DTYPE)
    sums = dot(squares(rounded), diagonals, tl.zeros((ROWS * COLUMNS, 2 * RUN), tl.float32), V.precision)
    if DTYPE != tl.float32 and V.table.shape.size < FEW_ENTRIES:
        sums = dot(squares(narrow(grad_scores - rounded.to(tl.float32), DTYPE)), diagonals, sums, V.precision)
    apart = terms(COLUMNS, RUN, V.columns, V)[None, :] - terms(ROWS, RUN, V.rows, V)[:, None]
    entry = in_order(first_entry(block.box, columns, V) + apart.reshape(ROWS * COLUMNS)[:, None] + distance)

    sums, wanted = in_order(sums), (entry.to(tl.uint32) < V.table.shape.size) & (block.part == 0)
    if EXACT:
        bits = sums.to(tl.int32, bitcast=True)
        sums = ((bits & ~((BINS - 1) << 27)) + (150 << 23)).to(tl.float32, bitcast=True).to(tl.int64)
        entry, wanted = entry + (bits >> 27 & (BINS - 1)) * V.table.shape.size, wanted & (bits & 255 << 23 != 0)
    tl.atomic_add(bins + entry, sums, wanted, sem="relaxed")


@triton.jit
def squares(tile: tl.tensor) -> tl.tensor:
    """A row for each square of `RUN` queries by `RUN` keys."""
    cut = tile.reshape(tile.shape[0] // RUN, RUN, tile.shape[1] // RUN, RUN).permute(0, 2, 1, 3)
    return cut.reshape(tile.numel // (RUN * RUN), RUN * RUN)


@triton.jit
def own_bins(bins: tl.tensor, block: Block, heads: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`bins` is `[heads, copies, levels, entries]`. A head's boxes take the copies in turn."""
    LEVELS: tl.constexpr = BINS if bins.dtype.element_ty == tl.int64 else 1
    box, _ = divide(tl.program_id(0), V.parts * (heads if V.heads_first else 1))
    return bins + (block.head.to(tl.int64) * V.table.copies + box % V.table.copies) * LEVELS * V.table.shape.size


@triton.jit
def natten_bias_gradient(bins: tl.tensor, grad: tl.tensor, T: tl.constexpr) -> None:
    LEVELS: tl.constexpr = BINS if bins.dtype.element_ty == tl.int64 else 1
    head, chunk = divide(tl.program_id(0), (T.shape.size + FINISHED - 1) // FINISHED)
    entry, level = chunk * FINISHED + tl.arange(0, FINISHED), tl.arange(0, LEVELS)[:, None]
    inside, first = entry < T.shape.size, bins + head.to(tl.int64) * T.copies * LEVELS * T.shape.size + entry
    sums = tl.zeros((LEVELS, FINISHED), tl.float64)
    for copy in tl.range(T.copies, loop_unroll_factor=8):
        sums += tl.load(first[None, :] + (copy * LEVELS + level) * T.shape.size, inside[None, :], 0).to(tl.float64)
    if LEVELS > 1:  # A unit of the first bin is 2 ** -150, and fp64's exponent is biased by 1023.
        units = ((16 * level + 1023 - 150 + HEADROOM).to(tl.int64) << 52).to(tl.float64, bitcast=True)
        sums = tl.where((level == BINS - 1) & (sums != 0), float("nan"), sums * units)
    total = tl.sum(sums, 0).to(tl.float32)
    tl.store(grad + head.to(tl.int64) * T.shape.size + entry, narrow(total, grad.dtype.element_ty), inside)
