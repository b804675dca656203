"""The position bias: its table, its part in the scores, and its gradient.

Kernels read a copy of the table in fp32, with margins of zeros around each head's entries. A pair's entry is
then an offset for its key less one for its query, and needs no bounds check even if the two do not meet.

Blocks add to the gradient in any order. They add floats, or integers if the result must repeat bit for bit, since
integer sums do not depend on their order. No int64 spans fp32's range, so each entry then has `BINS` sums, and a number
goes to the one that the high four bits of its exponent name. `as_integers` has the details.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import dot, narrow
from .._common.device.ptx import load_in_place
from .geometry import Block, Box, divide
from .memory import in_order

# An fp32 is a sign, 8 bits of exponent and 23 of fraction. The exponent's high four bits name a bin.
BINS = tl.constexpr(16)
EXPONENTS_PER_BIN = tl.constexpr(16)
FRACTION_BITS = tl.constexpr(23)
EXPONENT_MASK = tl.constexpr(0xFF << 23)
BIN_SHIFT = tl.constexpr(27)
# With this exponent field or a larger one, the fraction's last bit is worth at least 1, so the number is an integer.
INTEGER_EXPONENT = tl.constexpr(127 + 23)
# Numbers are scaled down by this many bits, to leave the last bin to those that are not finite.
HEADROOM = tl.constexpr(14)
# One matrix product sums the diagonals of squares with this many tokens along the last axis of both boxes.
RUN = tl.constexpr(8)
# In a table with fewer entries, the gradient's sums may all cancel and be left with the rounding of their terms.
# So a second product adds that back.
FEW_ENTRIES = tl.constexpr(100)
# The entries that a block of `natten_bias_table` copies, and that one of `natten_bias_gradient` finishes.
COPIED = tl.constexpr(512)
FINISHED = tl.constexpr(16)


class Bias(NamedTuple):
    table: tl.tensor  # None for keys that get no bias.
    head: tl.tensor
    scale: tl.tensor  # The softmax scale, which applies to the products but not to the bias.


@triton.jit
def natten_bias_table(rpb: tl.tensor, table: tl.tensor, strides: tl.tuple, T: tl.constexpr) -> None:
    """Copy `rpb` into a contiguous fp32 table, with margins of zeros. `T` is a `Table`."""
    tl.static_assert(T.length == T.shape.size + 2 * T.margin, "a head's entries lie between two margins")
    head, chunk = divide(tl.program_id(0), (T.length + COPIED - 1) // COPIED)
    place = chunk * COPIED + tl.arange(0, COPIED)
    entry = place - T.margin
    source = rpb + head.to(tl.int64) * strides[0]
    for AXIS in tl.static_range(T.rank):
        source += entry // T.shape.pitches[AXIS] % T.shape.sides[AXIS] * tl.cast(strides[1 + AXIS], tl.int64)
    values = tl.load(source, (entry >= 0) & (entry < T.shape.size), 0.0).to(tl.float32)
    tl.store(table + head.to(tl.int64) * T.length + place, values, place < T.length)


@triton.jit
def logits(scores: tl.tensor, given: Bias, rows: Box, columns: Box, V: tl.constexpr) -> tl.tensor:
    """Return the scaled scores plus their bias, from one fma, so that nothing later can fuse and round differently."""
    bias = tl.zeros_like(scores)
    if given.table is not None:
        row_offsets = entry_offsets(V.rows.size, 1, V.rows, V)
        column_offsets = entry_offsets(V.columns.size, 1, V.columns, V)
        if not V.transposed:  # The key's offset is added, and the query's is subtracted.
            row_offsets = -row_offsets
            column_offsets = -column_offsets
        own_table = given.table + given.head.to(tl.int64) * V.table.length
        origin_entry = own_table + (V.table.margin + first_entry(rows, columns, V))
        entries = (origin_entry + row_offsets)[:, None] - column_offsets[None, :]
        bias = load_in_place(entries)
    return tl.fma(scores, tl.abs(given.scale), bias)


@triton.jit
def first_entry(rows: Box, columns: Box, V: tl.constexpr) -> tl.tensor:
    """Return the entry for the pair at the origins of two boxes. The table's centre is that of a token and itself."""
    distance = 0
    for AXIS in tl.static_range(V.rank):
        distance += (columns.origin[AXIS] - rows.origin[AXIS]) * V.table.shape.pitches[AXIS]
    return V.table.shape.size // 2 + (-distance if V.transposed else distance)


@triton.jit
def entry_offsets(COUNT: tl.constexpr, STEP: tl.constexpr, SHAPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Return how many entries of the table every `STEP`th token of a box is from the box's first token."""
    token = tl.arange(0, COUNT) * STEP
    total = tl.zeros((COUNT,), tl.int32)
    for AXIS in tl.static_range(V.rank):
        total += token // SHAPE.pitches[AXIS] % SHAPE.sides[AXIS] * V.table.shape.pitches[AXIS]
    return total


@triton.jit
def add_gradient(
    bins: tl.tensor, grad_scores: tl.tensor, block: Block, columns: Box, DTYPE: tl.constexpr, V: tl.constexpr
) -> None:
    """Add a tile of `grad_scores`, queries by keys, to the gradient of the bias.

    `bins` is one head's `[BINS, entries]` integers or `[1, entries]` floats. Cut the tile into squares of `RUN` queries
    by `RUN` keys, each consecutive along the last axis. All pairs on a diagonal of a square have the same entry. So the
    tensor cores sum the diagonals first, in a product with a matrix of zeros and ones, which leaves fewer atomic adds.
    """
    tl.static_assert(V.rows.sides[V.rank - 1] >= RUN, "a square's queries must lie along the last axis")
    tl.static_assert(V.columns.sides[V.rank - 1] >= RUN, "a square's keys must lie along the last axis")
    EXACT: tl.constexpr = bins.dtype.element_ty == tl.int64
    ROW_RUNS: tl.constexpr = V.rows.size // RUN
    COLUMN_RUNS: tl.constexpr = V.columns.size // RUN
    SQUARES: tl.constexpr = ROW_RUNS * COLUMN_RUNS

    # A cell of a square is on the diagonal whose `distance` is the cell's key less its query.
    cell = tl.arange(0, RUN * RUN)[:, None]
    distance = tl.arange(0, 2 * RUN)[None, :] - RUN
    on_diagonal = cell % RUN - cell // RUN == distance
    diagonals = narrow(tl.where(on_diagonal, 2.0**-HEADROOM if EXACT else 1.0, 0.0), DTYPE)
    rounded = narrow(grad_scores, DTYPE)
    sums = dot(squares(rounded), diagonals, tl.zeros((SQUARES, 2 * RUN), tl.float32), V.precision)
    if DTYPE != tl.float32 and V.table.shape.size < FEW_ENTRIES:
        rounding_error = narrow(grad_scores - rounded.to(tl.float32), DTYPE)
        sums = dot(squares(rounding_error), diagonals, sums, V.precision)

    key_offsets = entry_offsets(COLUMN_RUNS, RUN, V.columns, V)[None, :]
    square_offsets = key_offsets - entry_offsets(ROW_RUNS, RUN, V.rows, V)[:, None]
    entry = in_order(first_entry(block.box, columns, V) + square_offsets.reshape(SQUARES)[:, None] + distance)
    sums = in_order(sums)
    # As an unsigned number, a negative entry is past the end too. All parts have the same sums, so one adds them.
    wanted = (entry.to(tl.uint32) < V.table.shape.size) & (block.part == 0)
    if EXACT:
        bits = sums.to(tl.int32, bitcast=True)
        sums = as_integers(bits)
        level = (bits >> BIN_SHIFT) & (BINS - 1)
        entry += level * V.table.shape.size
        # Zeros and subnormal numbers lack the leading 1 that `as_integers` would give them, so they are left out.
        wanted &= (bits & EXPONENT_MASK) != 0
    tl.atomic_add(bins + entry, sums, wanted, sem="relaxed")


@triton.jit
def spoil_gradient(bins: tl.tensor, filler: tl.tensor, V: tl.constexpr) -> None:
    """Make one head's whole gradient NaN if `filler` is, since it then lacks a sample whose sizes are not valid."""
    if filler != filler:
        for first in range(0, V.table.shape.size, COPIED):
            entry = first + tl.arange(0, COPIED)
            wanted = entry < V.table.shape.size
            if bins.dtype.element_ty == tl.int64:
                tl.atomic_add(bins + (entry + (BINS - 1) * V.table.shape.size), 1, wanted, sem="relaxed")
            else:
                tl.atomic_add(bins + entry, filler, wanted, sem="relaxed")


@triton.jit
def as_integers(bits: tl.tensor) -> tl.tensor:
    """Return each fp32, given by its bits, as an exact multiple of its bin's unit, `2 ** (16 * level - 150)`.

    An exponent field of `16 * level + low` means `1.fraction * 2 ** (16 * level + low - 127)`. Clearing `level` and
    adding 150 to the field makes that `1.fraction * 2 ** (23 + low)`. This is an integer of at most 39 bits, so an
    int64 holds the sum of `2 ** 24` of them.
    """
    within_bin = bits & ~((BINS - 1) << BIN_SHIFT)
    return (within_bin + (INTEGER_EXPONENT << FRACTION_BITS)).to(tl.float32, bitcast=True).to(tl.int64)


@triton.jit
def squares(tile: tl.tensor) -> tl.tensor:
    """Return the tile with each square of `RUN` queries by `RUN` keys flattened into a row."""
    cut = tile.reshape(tile.shape[0] // RUN, RUN, tile.shape[1] // RUN, RUN).permute(0, 2, 1, 3)
    return cut.reshape(tile.numel // (RUN * RUN), RUN * RUN)


@triton.jit
def own_bins(bins: tl.tensor, block: Block, heads: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the block's copy within `bins`, `[heads, copies, levels, entries]`. Boxes take the copies in turn."""
    LEVELS: tl.constexpr = BINS if bins.dtype.element_ty == tl.int64 else 1
    box, _ = divide(tl.program_id(0), V.parts * (heads if V.heads_first else 1))
    return bins + (block.head.to(tl.int64) * V.table.copies + box % V.table.copies) * LEVELS * V.table.shape.size


@triton.jit
def natten_bias_gradient(bins: tl.tensor, grad: tl.tensor, T: tl.constexpr) -> None:
    """Add up each entry's copies and bins in fp64, in a fixed order, and round the sum to the gradient's dtype."""
    LEVELS: tl.constexpr = BINS if bins.dtype.element_ty == tl.int64 else 1
    head, chunk = divide(tl.program_id(0), (T.shape.size + FINISHED - 1) // FINISHED)
    entry = chunk * FINISHED + tl.arange(0, FINISHED)
    level = tl.arange(0, LEVELS)[:, None]
    inside = entry < T.shape.size
    first = bins + head.to(tl.int64) * T.copies * LEVELS * T.shape.size + entry
    sums = tl.zeros((LEVELS, FINISHED), tl.float64)
    for copy in tl.range(T.copies, loop_unroll_factor=8):
        sums += tl.load(first[None, :] + (copy * LEVELS + level) * T.shape.size, inside[None, :], 0).to(tl.float64)
    if LEVELS > 1:
        # Each bin's unit is built from its bits. An fp64's exponent is biased by 1023, and starts at bit 52.
        exponents = level * EXPONENTS_PER_BIN + 1023 - INTEGER_EXPONENT + HEADROOM
        units = (exponents.to(tl.int64) << 52).to(tl.float64, bitcast=True)
        # Anything in the last bin means that a term was not finite.
        sums = tl.where((level == BINS - 1) & (sums != 0), float("nan"), sums * units)
    total = tl.sum(sums, 0).to(tl.float32)
    tl.store(grad + head.to(tl.int64) * T.shape.size + entry, narrow(total, grad.dtype.element_ty), inside)
