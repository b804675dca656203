"""The tile sources: the loops that lead a tile of rows over the keys that it sees.

A tile source is `source(VISIT, state, operands, sweep, run, V)`. For each tile of keys, it replaces the state by
`VISIT(state, operands, tile, positions, WHOLE, V)`. It knows nothing of what that computes, so the forward pass and the
queries' gradients share the sources. Unless `run` is None, it visits only the tiles of that run of slots.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .cells import Run, edges_in, run_after, strip_of, tiles_in
from .geometry import KeyRange, Mask, Rows, key_at, visible_keys, whole_tiles
from .scores import AttnMask, Positions
from .sequences import Batch, Sequence, entry_at, page_of, quotient, remainder
from .tiles import Tile


class Turns(NamedTuple):
    """The edge tiles that this block takes. It takes the whole ones with the same step."""

    first: tl.tensor
    stop: tl.tensor
    step: tl.tensor


class Sweep(NamedTuple):
    """A tile of rows, and where the keys that they see lie."""

    batch: Batch
    sequence: Sequence
    kv_head: tl.tensor
    rows: Rows
    key_range: KeyRange
    mask: Mask
    attn_mask: AttnMask  # It may be None.
    turns: Turns


@triton.jit
def sweep_keys(VISIT: tl.constexpr, state: tl.tuple, operands: tl.tuple, sweep: Sweep, V: tl.constexpr) -> tl.tuple:
    """Visit the keys, but for the tiles that an `attn_mask` hides. Each run between those has a pipeline of its own."""
    if sweep.attn_mask is None:
        return from_source(VISIT, state, operands, sweep, None, V)
    else:
        first_head = sweep.kv_head * V.group
        first_token = tl.min(sweep.rows.token)
        token_stop = tl.minimum(tl.max(sweep.rows.token) + 1, sweep.attn_mask.queries)
        row = sweep.sequence.row
        strip = strip_of(sweep.attn_mask.cells, row, first_head, V.group, first_token, token_stop, ALONG_KEYS=True)
        key_range = sweep.key_range
        start = sweep.sequence.first_key + key_at(key_range.gap * 0, key_range, sweep.mask, V)
        stop = tl.where(key_range.slots > 0, sweep.sequence.first_key + key_range.gap + key_range.slots, start)
        run = run_after(strip, start, stop)
        while run.start < run.stop:
            slots = Run(slot_at(run.previous_stop, sweep, V), slot_at(run.start, sweep, V), slot_at(run.stop, sweep, V))
            state = from_source(VISIT, state, operands, sweep, slots, V)
            run = run_after(strip, run.stop, stop)
        return state


@triton.jit
def slot_at(column: tl.tensor, sweep: Sweep, V: tl.constexpr) -> tl.tensor:
    """Return the first slot from this column of the mask on."""
    key = column - sweep.sequence.first_key
    slot = key - sweep.key_range.gap
    if V.has_sink_tokens:
        slot = tl.maximum(slot, tl.minimum(key, sweep.mask.sink_tokens))
    return slot


@triton.jit
def among(turns: Turns, tiles: tl.tuple) -> Turns:
    """Return those of the turns that are from the first of these two tiles to before the second."""
    passed = tl.cdiv(tl.maximum(tiles[0] - turns.first, 0), turns.step)
    return Turns(first=turns.first + passed * turns.step, stop=tl.minimum(turns.stop, tiles[1]), step=turns.step)


@triton.jit
def from_source(
    VISIT: tl.constexpr, state: tl.tuple, operands: tl.tuple, sweep: Sweep, run: Run, V: tl.constexpr
) -> tl.tuple:
    """Run the tile source that the kernel is compiled for."""
    if V.page_size:
        return from_pages(VISIT, state, operands, sweep, run, V)
    else:
        return from_interval(VISIT, state, operands, sweep, run, V)


@triton.jit
def from_interval(
    VISIT: tl.constexpr, state: tl.tuple, operands: tl.tuple, sweep: Sweep, run: Run, V: tl.constexpr
) -> tl.tuple:
    """Visit keys that lie one after the other. Splits take tiles in turn, so memory is read almost in order."""
    tl.static_assert(V.block_n % V.edge_n == 0, "a whole tile must span a number of edge tiles")
    sequence = sweep.sequence
    key_range = sweep.key_range
    turns = sweep.turns
    start, stop = visible_keys(sequence, sweep.rows.number // V.group, sweep.mask)
    offset = tl.arange(0, V.edge_n)

    # Whole tiles are those that every row sees in full.
    before = 0
    skipped = 0
    if V.skip_masks:
        before, whole = whole_tiles(key_range.all_start, key_range.all_stop, V.edge_n, V.block_n)
        skipped = whole * (V.block_n // V.edge_n)
        wholes = Turns(first=turns.step - 1 - turns.first, stop=whole, step=turns.step)
        if run is not None:
            wholes = among(wholes, tiles_in(run, before * V.edge_n, V.block_n))
        for index in range(wholes.first, wholes.stop, wholes.step):
            first = sequence.first_key + key_range.gap + before * V.edge_n + index * V.block_n
            keys = Tile(
                outer=sequence.cache_row,
                head=sweep.kv_head,
                first=first,
                offset=tl.arange(0, V.block_n),
                present=tl.full((V.block_n,), True, tl.int1),
            )
            whole_tile = positions_of(sweep, first - sequence.first_key + keys.offset, keys.present, V)
            # A jit function cannot return None within a record, so the mask is dropped here.
            unmasked = Positions(
                batch=whole_tile.batch,
                head=whole_tile.head,
                query=whole_tile.query,
                key=whole_tile.key,
                token=whole_tile.token,
                slot=whole_tile.slot,
                visible=None,
            )
            state = VISIT(state, operands, keys, unmasked, True, V)

    # Edge tiles lie on either side of those.
    edges = Turns(first=turns.first, stop=turns.stop - skipped, step=turns.step)
    if run is not None:
        edges = among(edges, edges_in(run, 0, before, skipped, V.edge_n))
    for edge in tl.range(edges.first, edges.stop, edges.step, num_stages=V.edge_stages):
        slot = tl.where(edge < before, edge, edge + skipped) * V.edge_n
        key = key_at(slot + offset, key_range, sweep.mask, V)
        wanted = offset < key_range.slots - slot
        if V.has_sink_tokens:
            tile = Tile(sequence.cache_row, sweep.kv_head, first=sequence.first_key, offset=key, present=wanted)
        else:
            first_token = sequence.first_key + key_range.gap + slot
            tile = Tile(sequence.cache_row, sweep.kv_head, first=first_token, offset=offset, present=wanted)
        positions = positions_of(sweep, key, visible(key, wanted, start, stop, sweep.mask, V), V)
        state = VISIT(state, operands, tile, positions, False, V)
    return state


@triton.jit
def from_pages(
    VISIT: tl.constexpr, state: tl.tuple, operands: tl.tuple, sweep: Sweep, run: Run, V: tl.constexpr
) -> tl.tuple:
    """Visit keys in pages. Tiles start at multiples of their size, so a thread needs few pages, at fixed offsets."""
    tl.static_assert(not V.has_sink_tokens, "pages cannot skip the gap after the sink tokens")
    key_range = sweep.key_range
    turns = sweep.turns
    if run is not None:
        turns = among(turns, tiles_in(run, 0, V.edge_n))
    start, stop = visible_keys(sweep.sequence, sweep.rows.number // V.group, sweep.mask)
    offset = tl.arange(0, V.edge_n)
    first_tile = (sweep.sequence.first_key + key_range.gap) // V.edge_n
    entries = look_up(sweep, first_tile + turns.first, V)
    for turn in tl.range(turns.first, turns.stop, turns.step, num_stages=V.edge_stages):
        slot = turn * V.edge_n
        token = (first_tile + turn) * V.edge_n
        pages = pages_of(sweep.batch, entries, token, V)
        present = (pages >= 0) & (offset >= key_range.unwanted - slot) & (offset < key_range.slots - slot)
        if V.edge_n % V.page_size == 0:
            tile = Tile(pages, sweep.kv_head, first=token * 0, offset=offset % V.page_size, present=present)
        elif V.page_size % V.edge_n == 0:
            tile = Tile(pages, sweep.kv_head, first=remainder(token, V.page_size), offset=offset, present=present)
        else:  # Each tile lies across its pages in another way.
            within = remainder(token + offset, V.page_size)
            tile = Tile(pages, sweep.kv_head, first=token * 0, offset=within, present=present)
        # The table is read one tile early. Triton would otherwise spend half of its pipeline on it.
        entries = look_up(sweep, first_tile + turn + turns.step, V)
        key = key_range.gap + slot + offset
        positions = positions_of(sweep, key, visible(key, present, start, stop, sweep.mask, V), V)
        state = VISIT(state, operands, tile, positions, False, V)
    return state


@triton.jit
def look_up(sweep: Sweep, tile: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Start loading the block table's entries for a tile: a scalar for each of its pages, or else one vector.

    Triton passes a vector between the threads through shared memory, for each of its uses.
    """
    key_range = sweep.key_range
    stop = tl.where(key_range.slots > 0, sweep.sequence.first_key + key_range.gap + key_range.slots, 0)
    first = tile * V.edge_n
    entries: tl.tuple = ()
    if V.tile_pages:
        for PAGE in tl.static_range(V.tile_pages):
            column = quotient(first, V.page_size) + PAGE
            entries += (entry_at(sweep.batch, sweep.sequence.cache_row, column, column * V.page_size < stop),)
    else:
        column = quotient(first + tl.arange(0, V.edge_n), V.page_size)
        entries += (entry_at(sweep.batch, sweep.sequence.cache_row, column, column * V.page_size < stop),)
    return entries


@triton.jit
def pages_of(batch: Batch, entries: tl.tuple, first: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the page of each key of the tile from token `first` on, or one for all. A missing page is -1."""
    token = tl.arange(0, V.edge_n)
    if V.edge_n % V.page_size:
        token += remainder(first, V.page_size)
    pages = page_of(batch, entries[0])
    for PAGE in tl.static_range(1, len(entries)):
        pages = tl.where(token >= PAGE * V.page_size, page_of(batch, entries[PAGE]), pages)
    return pages


@triton.jit
def visible(
    key: tl.tensor, present: tl.tensor, start: tl.tensor, stop: tl.tensor, mask: Mask, V: tl.constexpr
) -> tl.tensor:
    """Return which keys each row sees, given the rows' windows."""
    seen = present[None, :]
    if not V.one_query:
        reached = key >= start[:, None]
        if V.has_sink_tokens:
            reached |= key < mask.sink_tokens
        if V.page_size:
            reached &= seen
        seen = reached & (key < stop[:, None])
    return seen


@triton.jit
def positions_of(sweep: Sweep, key: tl.tensor, seen: tl.tensor, V: tl.constexpr) -> Positions:
    if V.mask_aligned:  # The plan has ruled out all that could shift a tile.
        slot = tl.multiple_of(key, 16)
    else:
        slot = sweep.sequence.first_key + key
    return Positions(
        batch=sweep.sequence.row,
        head=sweep.rows.head[:, None],
        query=(sweep.sequence.origin + sweep.rows.number // V.group)[:, None],
        key=key[None, :],
        token=sweep.rows.token[:, None],
        slot=slot[None, :],
        visible=seen,
    )
