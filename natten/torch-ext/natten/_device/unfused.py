"""Kernels between tokens and *weights*: one number for each query and each slot of its window.

Of the products of a box of rows with all the columns that it meets, few lie in any window. Weights are read and written
one by one, so the products are *folded* first. Along an axis, take a piece of a row's interval as long as a box of
columns. It begins in one box and ends in the next, and has each place within a box once. So one tile holds a piece for
every row, and two boxes along each axis fill it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .geometry import Block, Box, coordinate, divide, find_block, partners
from .memory import View, follow_previous_kernel, load, store, view
from .numerics import dot, narrow
from .products import hold, products


class Fold(NamedTuple):
    """One piece, along each axis. Its tiles are queries by keys, whichever of them are the rows."""

    origin: tl.tuple  # of the first box
    later: tl.tuple  # rows by columns: whether the column is in the second box
    queries: tl.tuple
    keys: tl.tuple
    slots: tl.tuple
    exists: tl.tensor  # whether a pair has a slot
    met: tl.tensor  # and is not hidden by causality


@triton.jit
def natten_scores(
    q: tl.tensor, k: tl.tensor, rpb: tl.tensor, scores: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, rpb_strides: tl.tuple, scores_strides: tl.tuple,
    axes: tl.tuple, heads: tl.tensor, hidden: tl.tensor,
    V: tl.constexpr,
) -> None:  # fmt: skip
    follow_previous_kernel(V)
    block = find_block(axes, heads, 1, 0, None, None, V)
    queries = hold(view(q, q_strides, block.batch, block.head, block.rows), block, V.dim, V)
    keys = view(k, k_strides, block.batch, block.head, block.columns)
    target = view(scores, scores_strides, block.batch, block.head, block.rows)
    counts, total = count_pieces(block, V)
    for piece in range(total):
        fold = fold_piece(block, piece, counts, V)
        zeros = tl.zeros((V.rows.size, V.columns.size), tl.float32)
        tile = zeros
        for CORNER in tl.static_range(2**V.rank):
            box, chosen = corner(block, fold, CORNER, V)
            tile = tl.where(chosen, products(queries, keys, None, box, 0, zeros, V.columns, V.dim, V)[0], tile)
        if rpb is not None:
            entries = rpb + block.head.to(tl.int64) * rpb_strides[0]
            for AXIS in tl.static_range(V.rank):
                entries += (fold.keys[AXIS] - fold.queries[AXIS] + V.windows[AXIS] - 1) * rpb_strides[1 + AXIS]
            tile += tl.load(entries, fold.met, 0.0).to(tl.float32)
        if V.any_causal:
            tile = tl.where(fold.met, tile, hidden)
        tl.store(locate_weights(target, fold, V), narrow(tile, scores.dtype.element_ty), fold.exists)


@triton.jit
def natten_weighted_sums(
    weights: tl.tensor, tokens: tl.tensor, out: tl.tensor,
    weights_strides: tl.tuple, tokens_strides: tl.tuple, out_strides: tl.tuple,
    axes: tl.tuple, heads: tl.tensor,
    V: tl.constexpr,
) -> None:  # fmt: skip
    """For each query, of the keys that it sees or, transposed, for each key, of the queries that see it."""
    follow_previous_kernel(V)
    block = find_block(axes, heads, 1, 0, None, None, V)
    source = view(weights, weights_strides, block.batch, block.head, block.rows)
    columns = view(tokens, tokens_strides, block.batch, block.head, block.columns)
    acc = tl.zeros((V.rows.size, V.dim.tile), tl.float32)
    counts, total = count_pieces(block, V)
    for piece in range(total):
        fold = fold_piece(block, piece, counts, V)
        if V.trick == 2:
            at = locate_weights(source, fold, V).to(tl.int64)
            tile = tl.inline_asm_elementwise("{.reg .pred p; setp.ne.b32 p, $2, 0; mov.b16 $0, 0; @p ld.global.nc.b16 $0, [$1];}", "=h,l,r", [at, fold.met.to(tl.int32)], weights.dtype.element_ty, True, 1)
        else:
            tile = tl.load(locate_weights(source, fold, V), fold.met, 0.0)
        if V.transposed:
            tile = tile.T
        if V.trick == 1:
            eye = tl.arange(0, V.columns.size)[:, None] == tl.arange(0, V.columns.size)[None, :]
            tile = dot(tile, eye.to(tile.dtype), tl.zeros(tile.shape, tl.float32), V).to(tile.dtype)
        for CORNER in tl.static_range(2**V.rank):
            box, chosen = corner(block, fold, CORNER, V)
            share = tl.where(chosen, tile, tl.zeros_like(tile))
            summands = load(columns, None, box, block.part, V.columns, V.dim, V)
            acc = dot(share, summands, acc, V)
    store(view(out, out_strides, block.batch, block.head, block.rows), block.box, block.part, acc, V.dim, V)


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
    origin, later, queries, keys, slots, exists, met = (), (), (), (), (), True, True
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
        exists &= (row < length) & (slot < V.windows[AXIS])
        met &= (row < length) & (column >= start) & (column < stop)
        origin += (first,)
        later += (coordinate(V.columns, AXIS)[None, :] < lead(block, AXIS, V)[:, None],)
        queries, keys, slots = queries + (query,), keys + (key,), slots + (slot,)
    return Fold(origin, later, queries, keys, slots, exists, met)


@triton.jit
def window_start(query: tl.tensor, length: tl.tensor, AXIS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    LAG: tl.constexpr = V.windows[AXIS] - 1 if V.causal[AXIS] else V.windows[AXIS] // 2
    return tl.maximum(tl.minimum(query - LAG, length - V.windows[AXIS]), 0)


@triton.jit
def corner(block: Block, fold: Fold, CORNER: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """One of a piece's boxes, with a bit of `CORNER` for each axis, and the pairs whose columns are in it."""
    origin, limit, chosen = (), (), True
    for AXIS in tl.static_range(V.rank):
        origin += (fold.origin[AXIS] + (CORNER >> AXIS & 1) * V.columns.sides[AXIS],)
        limit += (block.spans[AXIS][1][1],)
        chosen &= fold.later[AXIS] if CORNER >> AXIS & 1 else ~fold.later[AXIS]
    return Box(origin, limit, True), chosen


@triton.jit
def locate_weights(weights: View, fold: Fold, V: tl.constexpr) -> tl.tensor:
    INDEX: tl.constexpr = tl.int64 if V.far else tl.int32
    offset = tl.cast(0, INDEX)
    for AXIS in tl.static_range(V.rank):
        slot_step = tl.cast(weights.dim_step, INDEX) * V.slot_pitches[AXIS]
        offset += fold.queries[AXIS] * weights.steps[AXIS].to(INDEX) + fold.slots[AXIS] * slot_step
    return weights.base + offset


@triton.jit
def natten_table_sums(
    weights: tl.tensor, table: tl.tensor, weights_strides: tl.tuple, axes: tl.tuple, V: tl.constexpr
) -> None:
    """A block sums the weights of one batch row and head that belong to one entry of a contiguous bias table."""
    follow_previous_kernel(V)
    head, distances, lines = tl.program_id(0), (), 1
    for AXIS in tl.static_range(V.rank - 1, -1, -1):
        head, entry = divide(head, 2 * V.windows[AXIS] - 1)
        distances = (entry - V.windows[AXIS] + 1,) + distances
        if AXIS < V.rank - 1:
            lines *= axes[AXIS][0]
    LAST: tl.constexpr = V.rank - 1
    base, acc = weights + head.to(tl.int64) * weights_strides[V.rank + 1], tl.zeros((V.lines, V.run), tl.float32)
    for first_token in range(0, axes[LAST][0], V.run):
        token = first_token + tl.arange(0, V.run)
        along, inside = locate_slot(token, distances, weights_strides, axes, LAST, V)
        for first_line in range(0, lines, V.lines):
            line = first_line + tl.arange(0, V.lines)
            across, real = tl.zeros((V.lines,), tl.int64), line < lines
            for AXIS in tl.static_range(LAST):
                line, place = divide(line, axes[AXIS][0])
                offset, met = locate_slot(place, distances, weights_strides, axes, AXIS, V)
                across, real = across + offset, real & met
            acc += tl.load(base + across[:, None] + along[None, :], real[:, None] & inside[None, :], 0.0).to(tl.float32)
    tl.store(table + tl.program_id(0), tl.sum(acc))


@triton.jit
def locate_slot(
    token: tl.tensor, distances: tl.tuple, strides: tl.tuple, axes: tl.tuple, AXIS: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Along one axis, the offset of each token's weight for the key at that distance, and whether it sees that key."""
    tokens, _, window, dilation, _ = axes[AXIS]
    query, group = divide(token, dilation)
    length, _ = divide(tokens - group + dilation - 1, dilation)
    start, stop = partners(query, length, length, window, AXIS, V)
    key = query + distances[AXIS]
    slot_step = tl.cast(strides[V.rank + 2], tl.int64) * V.slot_pitches[AXIS]
    offset = token.to(tl.int64) * strides[1 + AXIS] + (key - start) * slot_step
    return offset, (token < tokens) & (key >= start) & (key < stop)
