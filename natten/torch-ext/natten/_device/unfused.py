"""Kernels between tokens and *weights*: one number for each query and each slot of its window.

Of the products of a box of rows with all the columns that it meets, few lie in any window. Weights are read and written
one by one, so the products are *folded* first, into a tile with little waste.

Along an axis, cut each row's interval into *pieces* as long as a box of columns. A piece begins in one box and ends in
the next, and has each place within a box once. With boxes of 4 columns and a window of 4:

    column    0 1 2 3 | 4 5 6 7      folded
    row 0     a b c d | . . . .      a b c d
    row 1     . b c d | e . . .      e b c d
    row 2     . . c d | e f . .      e f c d

So one tile holds a piece for every row, and two boxes along each axis fill it: `2 ** rank` boxes in all. Scores are
folded by choosing each place from one of the boxes' products. Weights are loaded folded, and unfolded by masking the
tile once for each box.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import dot, narrow
from .._common.device.ptx import follow_previous_kernel
from .geometry import Block, Box, Grid, coordinate, divide, find_block, partners, span_along
from .memory import Strided, View, in_order, load, store, view
from .products import Rows, hold, products


class Fold(NamedTuple):
    """Where each place of a folded tile comes from, for one piece. Every field has an entry for each axis.

    From `queries` on, they broadcast to queries by keys, whichever of those are the rows.
    """

    origin: tl.tuple  # Where the first box starts.
    later: tl.tuple  # Rows by columns: whether the column is in the second box.
    queries: tl.tuple  # The query's position.
    slots: tl.tuple  # The key's place in the query's window.
    distances: tl.tuple  # The key's position less the query's.
    exists: tl.tuple  # Whether the pair has a slot.
    met: tl.tuple  # Whether it has a slot that causality does not hide.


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
    """Write each query's products with its window's keys, plus the bias. Slots after a causal query get `hidden`."""
    tl.static_assert(not V.transposed and V.parts == 1, "a block owns queries, and sums over their whole head dim")
    follow_previous_kernel(V)
    block = find_block(grid, V)
    queries = hold(view(q, block.batch, block.head, block.rows), block, V.dim, V)
    keys = view(k, block.batch, block.head, block.columns)
    target = view(scores, block.batch, block.head, block.rows)
    counts, pieces = count_pieces(block, V)
    for piece in range(pieces):
        fold = fold_piece(block, piece, counts, V)
        tile = in_order(folded_products(queries, keys, block, fold, 0, 0, V))
        if rpb is not None:
            terms = ()
            for AXIS in tl.static_range(V.rank):
                terms += ((fold.distances[AXIS] + V.windows[AXIS] - 1) * V.table.pitches[AXIS],)
            entries, met = add_up(terms, fold.met)
            tile += tl.load(rpb + block.head.to(tl.int64) * V.table.size + entries, met, 0.0).to(tl.float32)
        if V.any_causal:
            _, visible = locate_weights(target, fold, fold.met, V)
            tile = tl.where(visible, tile, hidden)
        pointers, exists = locate_weights(target, fold, fold.exists, V)
        tl.store(pointers, narrow(tile, scores.pointer.dtype.element_ty), exists)


@triton.jit
def folded_products(
    queries: Rows, keys: View, block: Block, fold: Fold, AXIS: tl.constexpr, BOX: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Return the products, folded along `AXIS` and the later axes. `BOX` has the choice of box on the earlier ones."""
    if AXIS == V.rank:
        zeros = tl.zeros((V.rows.size, V.columns.size), tl.float32)
        box = piece_box(block, fold, BOX, V)
        tile, _ = products(queries, keys, None, box, 0, zeros, V.columns, V.dim, V)
        return tile
    else:
        first = folded_products(queries, keys, block, fold, AXIS + 1, BOX, V)
        second = folded_products(queries, keys, block, fold, AXIS + 1, BOX + (1 << AXIS), V)
        return tl.where(fold.later[AXIS], second, first)


@triton.jit
def natten_weighted_sums(
    weights: Strided,
    tokens: Strided,
    out: Strided,
    grid: Grid,
    V: tl.constexpr,
) -> None:
    """Write each query's weighted sum of the tokens in its window.

    If transposed, write each key's weighted sum of the tokens of the queries that see it.
    """
    tl.static_assert(V.parts == V.dim.parts, "each part of the head dim needs a block")
    follow_previous_kernel(V)
    block = find_block(grid, V)
    source = view(weights, block.batch, block.head, block.rows)
    columns = view(tokens, block.batch, block.head, block.columns)
    acc = tl.zeros((V.rows.size, V.dim.tile), tl.float32)
    counts, pieces = count_pieces(block, V)
    if V.peeled:
        acc = add_piece(acc, source, columns, block, fold_piece(block, 0, counts, V), V)
    for piece in range(1 if V.peeled else 0, pieces):
        acc = add_piece(acc, source, columns, block, fold_piece(block, piece, counts, V), V)
    store(view(out, block.batch, block.head, block.rows), block.box, block.part, acc, V.dim, V)


@triton.jit
def add_piece(acc: tl.tensor, source: View, columns: View, block: Block, fold: Fold, V: tl.constexpr) -> tl.tensor:
    """Return `acc` plus the weighted sums over one piece, whose weights are in `source`."""
    pointers, met = locate_weights(source, fold, fold.met, V)
    tile = tl.load(pointers, met, 0.0).reshape(fold.slots[0].shape)
    if V.transposed:
        tile = tile.T
    for BOX in tl.static_range(2**V.rank):
        summands = load(columns, None, piece_box(block, fold, BOX, V), block.part, V.columns, V.dim, V)
        acc = dot(unfold_weights(tile, fold, BOX, V), summands, acc, V.precision)
    return acc


@triton.jit
def piece_start(block: Block, AXIS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Return the place in the first box at which each row's pieces begin. The places before it are in the second."""
    span = span_along(block.spans, AXIS)
    return tl.minimum(span.own.start - span.joint.start, V.columns.sides[AXIS] - 1)


@triton.jit
def count_pieces(block: Block, V: tl.constexpr) -> tl.tuple:
    """Return the number of pieces along each axis, and their product."""
    counts = ()
    pieces = 1
    for AXIS in tl.static_range(V.rank):
        longest = V.windows[AXIS]
        if V.transposed:  # More queries see the keys near a border.
            span = span_along(block.spans, AXIS)
            longest = tl.maximum(tl.max(span.own.stop - span.joint.start - piece_start(block, AXIS, V)), 1)
        count = (longest + V.columns.sides[AXIS] - 1) // V.columns.sides[AXIS]
        counts = counts + (count,)
        pieces = pieces * count
    return counts, pieces


@triton.jit
def fold_piece(block: Block, piece: tl.tensor, counts: tl.tuple, V: tl.constexpr) -> Fold:
    """Return the fold for piece number `piece`. `counts` has the pieces along each axis."""
    ROWS: tl.constexpr = 0 if V.transposed else 1  # A row's values repeat along this dim.
    origin = ()
    later = ()
    queries = ()
    slots = ()
    distances = ()
    exists = ()
    met = ()
    piece = tl.cast(piece, tl.int32)
    for AXIS in tl.static_range(V.rank):
        tl.static_assert(V.strides[AXIS] == 1, "a slot counts from the start of a window that has no stride")
        span = span_along(block.spans, AXIS)
        start = tl.expand_dims(span.own.start, ROWS)
        stop = tl.expand_dims(span.own.stop, ROWS)
        length = block.box.limit[AXIS]
        piece, index = divide(piece, counts[AXIS])
        first = span.joint.start + index * V.columns.sides[AXIS]
        place = tl.expand_dims(coordinate(V.columns, AXIS), 1 - ROWS)
        in_second = place < tl.expand_dims(piece_start(block, AXIS, V), ROWS)
        row = tl.expand_dims(block.box.origin[AXIS] + coordinate(V.rows, AXIS), ROWS)
        column = first + place + tl.where(in_second, V.columns.sides[AXIS], 0)
        if V.transposed:
            query = column
            key = row
            slot = key - window_start(query, length, AXIS, V)
        else:
            query = row
            key = column
            slot = column - start
        origin += (first,)
        later += (coordinate(V.columns, AXIS)[None, :] < piece_start(block, AXIS, V)[:, None],)
        queries += (query,)
        slots += (slot,)
        distances += (key - query,)
        exists += ((row < length) & (slot < V.windows[AXIS]),)
        met += ((row < length) & (column >= start) & (column < stop),)
    return Fold(origin=origin, later=later, queries=queries, slots=slots, distances=distances, exists=exists, met=met)


@triton.jit
def window_start(query: tl.tensor, length: tl.tensor, AXIS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Return the key in the first slot of a query's window."""
    LAG: tl.constexpr = V.windows[AXIS] - 1 if V.causal[AXIS] else V.windows[AXIS] // 2
    return tl.maximum(tl.minimum(query - LAG, length - V.windows[AXIS]), 0)


@triton.jit
def piece_box(block: Block, fold: Fold, BOX: tl.constexpr, V: tl.constexpr) -> Box:
    """Return one of a piece's boxes. Bit `AXIS` of `BOX` is set for the second box along that axis."""
    origin = ()
    limit = ()
    for AXIS in tl.static_range(V.rank):
        origin += (fold.origin[AXIS] + ((BOX >> AXIS) & 1) * V.columns.sides[AXIS],)
        limit += (span_along(block.spans, AXIS).joint.stop,)
    return Box(origin, limit, True)


@triton.jit
def unfold_weights(tile: tl.tensor, fold: Fold, BOX: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Return the folded weights, with zeros in the places that belong to other boxes than `BOX`.

    Weights of 16 bits are masked in pairs, as the tensor cores take them, so one AND does the work of two selects.
    """
    if tile.dtype == tl.float32:
        for AXIS in tl.static_range(V.rank):
            tile = tl.where(fold.later[AXIS] if (BOX >> AXIS) & 1 else ~fold.later[AXIS], tile, 0.0)
        return tile
    else:
        words = pair_up(tile.to(tl.uint16, bitcast=True))
        for AXIS in tl.static_range(V.rank):
            later = pair_up(tl.where(fold.later[AXIS], 0xFFFF, 0))
            words &= later if (BOX >> AXIS) & 1 else ~later
        halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        return halves.reshape(tile.shape).to(tile.dtype, bitcast=True)


@triton.jit
def pair_up(halves: tl.tensor) -> tl.tensor:
    """Pack each two neighbouring columns of 16 bits into one of 32."""
    low, high = halves.to(tl.int32).reshape(halves.shape[0], halves.shape[1] // 2, 2).split()
    return low | (high << 16)


@triton.jit
def locate_weights(weights: View, fold: Fold, wanted: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """Return the flattened pointers to a piece's weights, and a mask of those that every axis wants."""
    INDEX: tl.constexpr = tl.int64 if V.far else tl.int32
    terms = ()
    for AXIS in tl.static_range(V.rank):
        slot_step = tl.cast(weights.dim_step, INDEX) * V.slot_pitches[AXIS]
        terms += (fold.queries[AXIS] * weights.steps[AXIS].to(INDEX) + fold.slots[AXIS] * slot_step,)
    offsets, inside = add_up(terms, wanted)
    return weights.base + offsets, inside


@triton.jit
def add_up(terms: tl.tuple, wanted: tl.tuple) -> tl.tuple:
    """Return the flattened sum of the axes' terms, and a mask of where every axis wants its term.

    An unwanted term becomes so negative that the whole sum is, because one sign costs less than a mask for each axis.
    Three such terms do not overflow, and the host asks for 64 bits if a real offset could outweigh one.
    """
    tl.static_assert(len(terms) <= 3, "more unwanted terms could overflow")
    BITS: tl.constexpr = terms[0].dtype.primitive_bitwidth
    UNWANTED: tl.constexpr = -(2 ** (BITS - 3))
    total = 0
    for AXIS in tl.static_range(len(terms)):
        total += tl.where(wanted[AXIS], terms[AXIS], UNWANTED)
    total = in_order(total)
    offsets = total.to(tl.uint32).to(tl.int64) if BITS == 32 else total
    return offsets, total >= 0


@triton.jit
def natten_table_sums(
    weights: Strided,
    table: tl.tensor,
    grid: Grid,
    V: tl.constexpr,
) -> None:
    """Write one entry of a contiguous bias table: the sum of its head's weights that belong to it, in one batch row.

    A *line* is the tokens along the last axis. The block takes `V.lines` lines by `V.run` tokens at a time.
    """
    follow_previous_kernel(V)
    head = tl.program_id(0)
    distances = ()
    lines = 1
    for AXIS in tl.static_range(V.rank - 1, -1, -1):
        head, entry = divide(head, 2 * V.windows[AXIS] - 1)
        distances = (entry - V.windows[AXIS] + 1,) + distances
        if AXIS < V.rank - 1:
            lines *= grid.axes[AXIS].rows
    LAST: tl.constexpr = V.rank - 1
    base = weights.pointer + head.to(tl.int64) * weights.strides[V.rank + 1]
    acc = tl.zeros((V.lines, V.run), tl.float32)
    for first_token in range(0, grid.axes[LAST].rows, V.run):
        token = first_token + tl.arange(0, V.run)
        along, inside = locate_slot(token, distances, weights.strides, grid.axes, LAST, V)
        for first_line in range(0, lines, V.lines):
            line = first_line + tl.arange(0, V.lines)
            across = tl.zeros((V.lines,), tl.int64)
            real = line < lines
            for AXIS in tl.static_range(LAST):
                line, place = divide(line, grid.axes[AXIS].rows)
                offset, met = locate_slot(place, distances, weights.strides, grid.axes, AXIS, V)
                across = across + offset
                real = real & met
            acc += tl.load(base + across[:, None] + along[None, :], real[:, None] & inside[None, :], 0.0).to(tl.float32)
    tl.store(table + tl.program_id(0), tl.sum(acc))


@triton.jit
def locate_slot(
    token: tl.tensor, distances: tl.tuple, strides: tl.tuple, axes: tl.tuple, AXIS: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Return, along one axis, where each token's weight for the key at that distance is, and whether it sees it."""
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
