"""The loop of a tile of rows over the keys that it sees, for the output and for the gradient of q."""

from typing import NamedTuple

import triton
import triton.language as tl

from .e4m3 import decode
from .geometry import Mask, Reach, Rows, key_at, query_sight, whole_tiles
from .memory import View, address, load_rows
from .sequences import Batch, Sequence, entry_at, is_page


class Source(NamedTuple):
    """A tensor that is read in tiles, and its tensor map if it has one."""

    view: View
    boxes: tl.tensor_descriptor


class Tile(NamedTuple):
    """Where a tile of one head's tokens lies. If the offsets are constants, so is most of the addressing."""

    holder: tl.tensor
    head: tl.tensor
    first: tl.tensor
    offset: tl.tensor  # of each token, from `first`
    present: tl.tensor


class Turns(NamedTuple):
    """The edge tiles that this block takes. It takes the whole ones with the same step."""

    first: tl.tensor
    stop: tl.tensor
    step: tl.tensor


@triton.jit
def fetch(source: Source, keys: Tile, DTYPE: tl.constexpr, WHOLE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    if WHOLE and V.tma:
        tile = source.boxes.load([keys.holder, keys.head, keys.first, 0]).reshape(V.block_n, V.block_d)
    else:
        x = source.view
        if V.page_size and V.kv_aligned:  # This product is for every page, and from 32 bits takes one instruction.
            start = address(x, keys.head * 0, keys.head, keys.first) + keys.offset.to(tl.int64) * x.t
            rows = start + keys.holder.to(tl.int32).to(tl.int64) * x.b.to(tl.int32).to(tl.int64)
        else:
            rows = address(x, keys.holder, keys.head, keys.first) + keys.offset.to(tl.int64) * x.t
        tile = load_rows(x, rows, keys.present, V)
    if V.fp8:
        tile = decode(tile, V).to(DTYPE)
    return tile


@triton.jit
def pages_of(batch: Batch, sequence: Sequence, tile: tl.tensor, reach: Reach, V: tl.constexpr) -> tl.tensor:
    """For each key of a tile, or for all if it lies in one page."""
    column = tile * V.edge_n // V.page_size
    if V.page_size < V.edge_n:
        column += tl.arange(0, V.edge_n) // V.page_size
    stop = tl.where(reach.slots > 0, sequence.first_key + reach.gap + reach.slots, 0)
    return entry_at(batch, sequence.cache_row, column, column * V.page_size < stop)


@triton.jit
def visible(key: tl.tensor, present: tl.tensor, bounds: tl.tuple, mask: Mask, V: tl.constexpr) -> tl.tensor:
    seen = present[None, :]
    if not V.one_query:
        reached = key >= bounds[0][:, None]
        if V.pinned:
            reached |= key < mask.pinned
        if V.page_size:
            reached &= seen
        seen = reached & (key < bounds[1][:, None])
    return seen


@triton.jit
def sweep(
    VISIT: tl.constexpr,
    state: tl.tuple,
    operands: tl.tuple,
    batch: Batch,
    sequence: Sequence,
    kv_head: tl.tensor,
    rows: Rows,
    reach: Reach,
    mask: Mask,
    turns: Turns,
    V: tl.constexpr,
) -> tl.tuple:
    """Folds `VISIT(state, operands, keys, visible, WHOLE, V)` over the tiles. `visible` is None if all keys are."""
    bounds = query_sight(sequence, rows.number // V.group, mask)
    offset = tl.arange(0, V.edge_n)
    if V.page_size:
        # Tiles start at multiples of their size, so that each thread needs few pages, at offsets that never change.
        first_tile = (sequence.first_key + reach.gap) // V.edge_n
        pages = pages_of(batch, sequence, first_tile + turns.first, reach, V)
        for turn in tl.range(turns.first, turns.stop, turns.step, num_stages=V.edge_stages):
            slot, token = turn * V.edge_n, (first_tile + turn) * V.edge_n
            present = is_page(batch, pages) & (offset >= reach.unwanted - slot) & (offset < reach.slots - slot)
            paged = Tile(pages, kv_head, token & (V.page_size - 1), offset % V.page_size, present)
            # One tile early. Triton would otherwise spend half of its pipeline on the table.
            pages = pages_of(batch, sequence, first_tile + turn + turns.step, reach, V)
            state = VISIT(
                state, operands, paged, visible(reach.gap + slot + offset, present, bounds, mask, V), False, V
            )
    else:
        # Whole tiles, which every row sees in full. Splits take tiles in turn, so memory is read almost in order.
        before, skipped = 0, 0
        if V.skip_masks:
            before, whole = whole_tiles(reach.all_start, reach.all_stop, V.edge_n, V.block_n)
            skipped = whole * (V.block_n // V.edge_n)
            for index in range(turns.step - 1 - turns.first, whole, turns.step):
                first = sequence.first_key + reach.gap + before * V.edge_n + index * V.block_n
                everyone = tl.full((V.block_n,), True, tl.int1)
                keys = Tile(sequence.cache_row, kv_head, first, tl.arange(0, V.block_n), everyone)
                state = VISIT(state, operands, keys, None, True, V)

        # Edge tiles, on either side of those.
        for edge in tl.range(turns.first, turns.stop - skipped, turns.step, num_stages=V.edge_stages):
            slot = tl.where(edge < before, edge, edge + skipped) * V.edge_n
            key, wanted = key_at(slot + offset, reach, mask, V), offset < reach.slots - slot
            if V.pinned:
                tile = Tile(sequence.cache_row, kv_head, sequence.first_key, key, wanted)
            else:
                tile = Tile(sequence.cache_row, kv_head, sequence.first_key + reach.gap + slot, offset, wanted)
            state = VISIT(state, operands, tile, visible(key, wanted, bounds, mask, V), False, V)
    return state
