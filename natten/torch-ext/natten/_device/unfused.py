"""Kernels between tokens and *weights*: one number for each query and each slot of its window.

Of the products of a box of rows with all the columns that it meets, few lie in any window. Weights are read and written
one by one, so the products are *folded* first. Along an axis, take a piece of a row's interval as long as a box of
columns. It begins in one box and ends in the next, and has each place within a box once. So one tile holds a piece for
every row, and two boxes along each axis fill it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import dot, narrow
from .._common.device.ptx import follow_previous_kernel
from .geometry import Block, Box, Grid, coordinate, divide, find_block, partners
from .memory import Strided, View, in_order, load, store, view
from .products import Rows, hold, products


class Fold(NamedTuple):
    """One piece, with an entry for each axis."""

    origin: tl.tuple  # of the first box
    later: tl.tuple  # rows by columns: whether the column is in the second box
    queries: tl.tuple  # This and the rest are queries by keys, whichever of them are the rows.
    slots: tl.tuple
    distances: tl.tuple  # from the query to the key
    exists: tl.tuple  # whether a pair has a slot
    met: tl.tuple  # and is not hidden by causality


@triton.jit
def natten_scores(
    q: Strided,
    k: Strided,
    scores: Strided,
    rpb: tl.tensor,
    grid: Grid,
    hidden: tl.tensor,
    V: tl.constexpr,
) -> None:
    follow_previous_kernel(V)
    block = find_block(grid, V)
    queries = hold(view(q, block.batch, block.head, block.rows), block, V.dim, V)
    keys = view(k, block.batch, block.head, block.columns)
    target = view(scores, block.batch, block.head, block.rows)
    counts, total = count_pieces(block, V)
    for piece in range(total):
        fold = fold_piece(block, piece, counts, V)
        tile = in_order(folded_products(queries, keys, block, fold, 0, 0, V))
        if rpb is not None:
            terms = ()
            for AXIS in tl.static_range(V.rank):
                terms += ((fold.distances[AXIS] + V.windows[AXIS] - 1) * V.table.pitches[AXIS],)
            entries, met = add_up(terms, fold.met)
            tile += tl.load(rpb + block.head.to(tl.int64) * V.table.size + entries, met, 0.0).to(tl.float32)
        if V.any_causal:
            tile = tl.where(locate_weights(target, fold, fold.met, V)[1], tile, hidden)
        pointers, exists = locate_weights(target, fold, fold.exists, V)
        tl.store(pointers, narrow(tile, scores.pointer.dtype.element_ty), exists)


@triton.jit
def folded_products(
    queries: Rows, keys: View, block: Block, fold: Fold, AXIS: tl.constexpr, CORNER: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Folded along `AXIS` and those after it."""
    if AXIS == V.rank:
        zeros = tl.zeros((V.rows.size, V.columns.size), tl.float32)
        return products(queries, keys, None, corner_box(block, fold, CORNER, V), 0, zeros, V.columns, V.dim, V)[0]
    else:
        first = folded_products(queries, keys, block, fold, AXIS + 1, CORNER, V)
        second = folded_products(queries, keys, block, fold, AXIS + 1, CORNER + (1 << AXIS), V)
        return tl.where(fold.later[AXIS], second, first)


@triton.jit
def natten_weighted_sums(
    weights: Strided,
    tokens: Strided,
    out: Strided,
    grid: Grid,
    V: tl.constexpr,
) -> None:
    """For each query, of the keys that it sees or, transposed, for each key, of the queries that see it."""
    follow_previous_kernel(V)
    block = find_block(grid, V)
    source = view(weights, block.batch, block.head, block.rows)
    columns = view(tokens, block.batch, block.head, block.columns)
    acc = tl.zeros((V.rows.size, V.dim.tile), tl.float32)
    counts, total = count_pieces(block, V)
    if V.peeled:
        acc = add_piece(acc, source, columns, block, fold_piece(block, 0, counts, V), V)
    for piece in range(1 if V.peeled else 0, total):
        acc = add_piece(acc, source, columns, block, fold_piece(block, piece, counts, V), V)
    store(view(out, block.batch, block.head, block.rows), block.box, block.part, acc, V.dim, V)


@triton.jit
def add_piece(acc: tl.tensor, source: View, columns: View, block: Block, fold: Fold, V: tl.constexpr) -> tl.tensor:
    pointers, met = locate_weights(source, fold, fold.met, V)
    tile = tl.load(pointers, met, 0.0).reshape(fold.slots[0].shape)
    if V.transposed:
        tile = tile.T
    for CORNER in tl.static_range(2**V.rank):
        summands = load(columns, None, corner_box(block, fold, CORNER, V), block.part, V.columns, V.dim, V)
        acc = dot(corner_weights(tile, fold, CORNER, V), summands, acc, V.precision)
    return acc


@triton.jit
def lead(block: Block, AXIS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Where in the first box each row's first piece begins."""
    own, joint, _ = block.spans[AXIS]
    return tl.minimum(own[0] - joint[0], V.columns.sides[AXIS] - 1)


@triton.jit
def count_pieces(block: Block, V: tl.constexpr) -> tl.tuple:
    """Along each axis, and in all."""
    counts, total = (), 1
    for AXIS in tl.static_range(V.rank):
        longest = V.windows[AXIS]
        if V.transposed:  # More queries see the keys near a border.
            own, joint, _ = block.spans[AXIS]
            longest = tl.maximum(tl.max(own[1] - joint[0] - lead(block, AXIS, V)), 1)
        count = (longest + V.columns.sides[AXIS] - 1) // V.columns.sides[AXIS]
        counts, total = counts + (count,), total * count
    return counts, total


@triton.jit
def fold_piece(block: Block, piece: tl.tensor, counts: tl.tuple, V: tl.constexpr) -> Fold:
    ROWS: tl.constexpr = 0 if V.transposed else 1  # the dim along which a row's values repeat
    origin, later, queries, slots, distances, exists, met = (), (), (), (), (), (), ()
    piece = tl.cast(piece, tl.int32)
    for AXIS in tl.static_range(V.rank):
        own, joint, _ = block.spans[AXIS]
        start, stop, length = tl.expand_dims(own[0], ROWS), tl.expand_dims(own[1], ROWS), block.box.limit[AXIS]
        piece, index = divide(piece, counts[AXIS])
        first, place = joint[0] + index * V.columns.sides[AXIS], tl.expand_dims(coordinate(V.columns, AXIS), 1 - ROWS)
        second = place < tl.expand_dims(lead(block, AXIS, V), ROWS)
        row = tl.expand_dims(block.box.origin[AXIS] + coordinate(V.rows, AXIS), ROWS)
        column = first + place + tl.where(second, V.columns.sides[AXIS], 0)
        if V.transposed:
            query, key = column, row
            slot = key - window_start(query, length, AXIS, V)
        else:
            query, key, slot = row, column, column - start
        origin += (first,)
        later += (coordinate(V.columns, AXIS)[None, :] < lead(block, AXIS, V)[:, None],)
        queries, slots, distances = queries + (query,), slots + (slot,), distances + (key - query,)
        exists += ((row < length) & (slot < V.windows[AXIS]),)
        met += ((row < length) & (column >= start) & (column < stop),)
    return Fold(origin, later, queries, slots, distances, exists, met)


@triton.jit
def window_start(query: tl.tensor, length: tl.tensor, AXIS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    LAG: tl.constexpr = V.windows[AXIS] - 1 if V.causal[AXIS] else V.windows[AXIS] // 2
    return tl.maximum(tl.minimum(query - LAG, length - V.windows[AXIS]), 0)


@triton.jit
def corner_box(block: Block, fold: Fold, CORNER: tl.constexpr, V: tl.constexpr) -> Box:
    """One of a piece's boxes. `CORNER` has a bit for each axis."""
    origin, limit = (), ()
    for AXIS in tl.static_range(V.rank):
        origin += (fold.origin[AXIS] + (CORNER >> AXIS & 1) * V.columns.sides[AXIS],)
        limit += (block.spans[AXIS][1][1],)
    return Box(origin, limit, True)


@triton.jit
def corner_weights(tile: tl.tensor, fold: Fold, CORNER: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """`tile`, with zeros for the other boxes. Weights of 16 bits are masked in pairs, as the tensor cores take them."""
    if tile.dtype == tl.float32:
        for AXIS in tl.static_range(V.rank):
            tile = tl.where(fold.later[AXIS] if CORNER >> AXIS & 1 else ~fold.later[AXIS], tile, 0.0)
        return tile
    else:
        words = pair_up(tile.to(tl.uint16, bitcast=True))
        for AXIS in tl.static_range(V.rank):
            later = pair_up(tl.where(fold.later[AXIS], 0xFFFF, 0))
            words &= later if CORNER >> AXIS & 1 else ~later
        halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        return halves.reshape(tile.shape).to(tile.dtype, bitcast=True)


@triton.jit
def pair_up(halves: tl.tensor) -> tl.tensor:
    low, high = halves.to(tl.int32).reshape(halves.shape[0], halves.shape[1] // 2, 2).split()
    return low | high << 16


@triton.jit
def locate_weights(weights: View, fold: Fold, wanted: tl.tuple, V: tl.constexpr) -> tl.tuple:
    INDEX: tl.constexpr = tl.int64 if V.far else tl.int32
    terms = ()
    for AXIS in tl.static_range(V.rank):
        slot_step = tl.cast(weights.dim_step, INDEX) * V.slot_pitches[AXIS]
        terms += (fold.queries[AXIS] * weights.steps[AXIS].to(INDEX) + fold.slots[AXIS] * slot_step,)
    offsets, inside = add_up(terms, wanted)
    return weights.base + offsets, inside


@triton.jit
def add_up(terms: tl.tuple, wanted: tl.tuple) -> tl.tuple:
    """Offsets from each axis's terms, and where all axes want them: a sign costs less than a mask for each axis."""
    BITS: tl.constexpr = terms[0].dtype.primitive_bitwidth
    total = 0
    for AXIS in tl.static_range(len(terms)):
        total += tl.where(wanted[AXIS], terms[AXIS], -(2 ** (BITS - 3)))
    total = in_order(total)
    return total.to(tl.uint32).to(tl.int64) if BITS == 32 else total, total >= 0


@triton.jit
def natten_table_sums(
    weights: Strided,
    table: tl.tensor,
    grid: Grid,
    V: tl.constexpr,
) -> None:
    """A block sums the weights of one batch row and head that belong to one entry of a contiguous bias table."""
    follow_previous_kernel(V)
    head, distances, lines = tl.program_id(0), (), 1
    for AXIS in tl.static_range(V.rank - 1, -1, -1):
        head, entry = divide(head, 2 * V.windows[AXIS] - 1)
        distances = (entry - V.windows[AXIS] + 1,) + distances
        if AXIS < V.rank - 1:
            lines *= grid.axes[AXIS].rows
    LAST: tl.constexpr = V.rank - 1
    base, acc = (
        weights.pointer + head.to(tl.int64) * weights.strides[V.rank + 1],
        tl.zeros((V.lines, V.run), tl.float32),
    )
    for first_token in range(0, grid.axes[LAST].rows, V.run):
        token = first_token + tl.arange(0, V.run)
        along, inside = locate_slot(token, distances, weights.strides, grid.axes, LAST, V)
        for first_line in range(0, lines, V.lines):
            line = first_line + tl.arange(0, V.lines)
            across, real = tl.zeros((V.lines,), tl.int64), line < lines
            for AXIS in tl.static_range(LAST):
                line, place = divide(line, grid.axes[AXIS].rows)
                offset, met = locate_slot(place, distances, weights.strides, grid.axes, AXIS, V)
                across, real = across + offset, real & met
            acc += tl.load(base + across[:, None] + along[None, :], real[:, None] & inside[None, :], 0.0).to(tl.float32)
    tl.store(table + tl.program_id(0), tl.sum(acc))


@triton.jit
def locate_slot(
    token: tl.tensor, distances: tl.tuple, strides: tl.tuple, axes: tl.tuple, AXIS: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Along one axis, the offset of each token's weight for the key at that distance, and whether it sees that key."""
    tokens = axes[AXIS].rows
    window = axes[AXIS].window
    dilation = axes[AXIS].dilation
    query, group = divide(token, dilation)
    length, _ = divide(tokens - group + dilation - 1, dilation)
    start, stop = partners(query, length, length, window, AXIS, V)
    key = query + distances[AXIS]
    slot_step = tl.cast(strides[V.rank + 2], tl.int64) * V.slot_pitches[AXIS]
    offset = token.to(tl.int64) * strides[1 + AXIS] + (key - start) * slot_step
    return offset, (token < tokens) & (key >= start) & (key < stop)
