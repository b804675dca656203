"""The kernel that turns a batch's lengths into a work list. It runs on the device, so one graph serves any lengths.

Every block measures the whole batch, and so comes to the same decisions, in three steps:

1. `measure` adds up the work of each kind of item, which divides the attention's blocks between the two queues.
2. `choose_rates` decides how finely each kind's keys are split.
3. `place_of` finds where a sequence's entries go, after those of all sequences with longer items.

A block then lists its own sequences. Times are estimates, counted in keys that one block reads for a wide tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import NEG_INF
from .._common.device.packing import MAX_START, survey
from .._common.device.ptx import follow_previous_kernel
from .geometry import Mask, interleave, key_range_of
from .memory import heads_first_index, inside, row_pointers
from .sequences import Batch, read, sequence_at
from .softmax import Results
from .work_list import (
    MERGES,
    THIN_DRAWS,
    THIN_ITEMS,
    WIDE_BLOCKS,
    WIDE_DRAWS,
    WIDE_ITEMS,
    Item,
    WorkList,
    write_items,
)

# A block reads this many lengths, or writes this many entries, at a time.
SCAN = tl.constexpr(256)
# It blanks this many rows of the output at a time.
BLANK_ROWS = tl.constexpr(32)
# The splits of one kind of item fill at most this many waves of blocks.
MAX_WAVES = tl.constexpr(4)
# Rounding must not make a whole number of splits or waves miss by one. The host leaves room for this excess.
TOLERANCE = tl.constexpr(1.001)
# If this share of the blocks begins with the other queue, a kind's items neither run in waves nor have the L2 alone.
MIXING_SHARE = tl.constexpr(0.125)
# They then end about this share of the longest item after the average block.
OVERHANG = tl.constexpr(0.7)


class Rules(NamedTuple):
    """The host's part in the decisions."""

    fewest_queries: tl.tensor  # A sequence with fewer is left out.
    blocks: tl.tensor  # The attention runs this many at once.
    waves: tl.tensor  # The scratch has room for this many waves of splits, of each kind.
    max_splits: tl.tensor
    min_split_keys: tl.tensor
    item_keys: tl.tensor  # Starting and finishing an item takes as long as this many keys.
    thin_cost: tl.tensor  # A thin item's key takes this share of a wide one's time, if memory keeps up.
    section_keys: tl.tensor  # The splits that run side by side may have this many keys, which stay in the L2.


class Plan(NamedTuple):
    """What all steps need to know of the call."""

    batch: Batch
    mask: Mask
    rules: Rules
    kv_heads: tl.tensor
    size: tl.tensor  # The number of sequences, without those in the unused end of `cu_seqlens_q`.


class Shape(NamedTuple):
    """The work of a sequence, or of several, for one KV head."""

    rows: tl.tensor
    tiles: tl.tensor  # This is 0 for a row that is past the batch or left out.
    keys: tl.tensor  # About the most that one tile of rows sees, rounded up to tiles of keys.
    mean_keys: tl.tensor
    thin: tl.tensor


class Kinds(NamedTuple):
    """One number for each kind of item."""

    wide: tl.tensor
    thin: tl.tensor


class Place(NamedTuple):
    """How many items, cells and merges come before a sequence's own."""

    items: tl.tensor
    cells: tl.tensor
    merges: tl.tensor


@triton.jit
def hydra_plan(
    work_list: WorkList,
    batch: Batch,
    mask: Mask,
    results: Results,
    rules: Rules,
    kv_heads: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write the work list. In a packed batch, also write the results of the tokens outside all sequences."""
    follow_previous_kernel(V)
    size = batch.size
    if batch.cu_seqlens_q is not None:
        size = blank_outside(batch, results, V)
    plan = Plan(batch=batch, mask=mask, rules=rules, kv_heads=kv_heads, size=size)
    if tl.program_id(0) < tl.maximum(size, 1):
        keys, blocks = measure(plan, V)
        rates = choose_rates(plan, keys, blocks, V)
        for row in tl.range(tl.program_id(0), size, tl.num_programs(0), num_stages=1):
            list_sequence(work_list, plan, row, rates, blocks, V)
        if tl.program_id(0) == 0:
            write_header(work_list, plan, rates, blocks, V)


@triton.jit
def shape_of(plan: Plan, row: tl.tensor, V: tl.constexpr) -> Shape:
    """Return the work of a batch row. `row` may be a vector."""
    sequence = sequence_at(plan.batch, tl.minimum(row, plan.batch.size - 1), V)
    wanted = (row < plan.size) & (sequence.queries >= plan.rules.fewest_queries)
    rows = tl.where(wanted, sequence.queries * V.group, 0)
    first_keys = key_range_of(sequence, rows * 0, tl.minimum(rows, V.block_m), plan.mask, V).slots
    last_keys = key_range_of(sequence, tl.maximum(rows - V.block_m, 0), rows, plan.mask, V).slots
    return Shape(
        rows=rows,
        tiles=tl.cdiv(rows, V.block_m),
        keys=tl.cdiv(tl.maximum(first_keys, last_keys), V.edge_n) * V.edge_n,
        mean_keys=first_keys // 2 + last_keys // 2,
        thin=rows <= V.block_m // 2,
    )


@triton.jit
def sum_by_kind(sums: Kinds, terms: tl.tensor, thin: tl.tensor) -> Kinds:
    return Kinds(sums.wide + tl.sum(tl.where(thin, 0, terms)), sums.thin + tl.sum(tl.where(thin, terms, 0)))


@triton.jit
def measure(plan: Plan, V: tl.constexpr) -> tl.tuple:
    """Return the keys of all the items of each kind, and how many blocks begin with its queue."""
    rules = plan.rules
    zero = tl.zeros((), tl.float32)
    keys = Kinds(zero, zero)
    times = Kinds(zero, zero)
    for first in tl.range(0, plan.size, SCAN, num_stages=1):
        shape = shape_of(plan, first + tl.arange(0, SCAN), V)
        items = shape.tiles.to(tl.float32) * plan.kv_heads
        keys = sum_by_kind(keys, items * shape.keys, shape.thin)
        times = sum_by_kind(times, items * (shape.mean_keys + rules.item_keys), shape.thin)
    share = times.wide / tl.maximum(times.wide + times.thin * rules.thin_cost, 1.0)
    wide_blocks = tl.ceil(share * (rules.blocks - (times.thin > 0).to(tl.int32))).to(tl.int32)
    return keys, Kinds(wide_blocks, rules.blocks - wide_blocks)


@triton.jit
def splits_at(rate: tl.tensor, shape: Shape, rules: Rules, V: tl.constexpr) -> tl.tensor:
    """Return into how many splits a sequence's keys are cut, at `rate` splits for each key."""
    if V.invariant_states:  # The sequence's own shape alone decides, so the batch cannot change its result.
        wanted = tl.where(shape.thin, V.invariant_states // tl.maximum(shape.rows, 1), 1)
    else:
        wanted = (shape.keys * rate).to(tl.int32)
    return tl.maximum(tl.minimum(tl.minimum(wanted, shape.keys // rules.min_split_keys), rules.max_splits), 1)


@triton.jit
def choose_rates(plan: Plan, keys: Kinds, blocks: Kinds, V: tl.constexpr) -> Kinds:
    """Return each kind's splits per key: of the rates that fill 1 to `MAX_WAVES` waves, the one that ends soonest."""
    rules = plan.rules
    candidate = tl.arange(0, 2 * MAX_WAVES)
    thin = candidate >= MAX_WAVES
    total = tl.maximum(tl.where(thin, keys.thin, keys.wide), 1.0)
    rates = tl.minimum(candidate % MAX_WAVES + 1, rules.waves) * rules.blocks * TOLERANCE / total

    # An item's length counts in `typical` as often as it has keys, since the long items decide when a wave ends.
    typical = tl.zeros((2 * MAX_WAVES,), tl.float32)
    longest = tl.zeros((2 * MAX_WAVES,), tl.float32)
    for first in tl.range(0, plan.size, SCAN, num_stages=1):
        shape = shape_of(plan, first + tl.arange(0, SCAN)[None, :], V)
        own = (shape.thin == thin[:, None]) & (shape.tiles > 0)
        length = tl.where(own, shape.keys / splits_at(rates[:, None], shape, rules, V), 0.0)
        typical += tl.sum(length * shape.keys * shape.tiles, 1) * plan.kv_heads / total
        longest = tl.maximum(longest, tl.max(length, 1))
    waves = total / tl.maximum(typical, 1.0) / rules.blocks
    in_step = tl.maximum(tl.ceil(waves / TOLERANCE) * (typical + rules.item_keys), longest + rules.item_keys)
    # Blocks that come over from the other queue start at any time, so the last item ends well after the average.
    out_of_step = waves * (typical + rules.item_keys) + OVERHANG * longest
    mixing = tl.minimum(tl.where(thin, blocks.wide, blocks.thin) / (MIXING_SHARE * rules.blocks), 1.0)
    times = in_step + mixing * (out_of_step - in_step)
    return Kinds(best_rate(rates, times, ~thin), best_rate(rates, times, thin))


@triton.jit
def best_rate(rates: tl.tensor, times: tl.tensor, eligible: tl.tensor) -> tl.tensor:
    """Return the lowest of the eligible rates that take the least time."""
    least = tl.min(tl.where(eligible, times, -NEG_INF))
    return tl.min(tl.where(eligible & (times == least), rates, -NEG_INF))


@triton.jit
def splits_of(plan: Plan, shape: Shape, rates: Kinds, V: tl.constexpr) -> tl.tensor:
    return splits_at(tl.where(shape.thin, rates.thin, rates.wide), shape, plan.rules, V)


@triton.jit
def needs_of(plan: Plan, shape: Shape, splits: tl.tensor, V: tl.constexpr) -> Place:
    """Return how many items, cells and merges a sequence has."""
    split_rows = tl.where(splits > 1, shape.rows, 0)
    return Place(
        items=shape.tiles * splits * plan.kv_heads,
        cells=split_rows * splits * plan.kv_heads,
        merges=tl.cdiv(split_rows, V.merge_rows) * plan.kv_heads,
    )


@triton.jit
def rank_of(shape: Shape, splits: tl.tensor) -> tl.tensor:
    """Return a number that is lower for wide items than for thin ones, and otherwise for longer ones."""
    return tl.where(shape.thin, 2**30, 0) - shape.keys // splits


@triton.jit
def place_of(plan: Plan, row: tl.tensor, rank: tl.tensor, rates: Kinds, V: tl.constexpr) -> Place:
    zero = rank * 0
    place = Place(zero, zero, zero)
    for first in tl.range(0, plan.size, SCAN, num_stages=1):
        other = first + tl.arange(0, SCAN)
        shape = shape_of(plan, other, V)
        splits = splits_of(plan, shape, rates, V)
        other_rank = rank_of(shape, splits)
        earlier = (other_rank < rank) | ((other_rank == rank) & (other < row))
        needs = needs_of(plan, shape, splits, V)
        place = Place(
            items=place.items + tl.sum(tl.where(earlier, needs.items, 0)),
            cells=place.cells + tl.sum(tl.where(earlier, needs.cells, 0)),
            merges=place.merges + tl.sum(tl.where(earlier, needs.merges, 0)),
        )
    return place


@triton.jit
def list_sequence(
    work_list: WorkList, plan: Plan, row: tl.tensor, rates: Kinds, blocks: Kinds, V: tl.constexpr
) -> None:
    """Write a sequence's items and merges."""
    row += plan.size * 0  # The interpreter's loops count in Python's integers.
    shape = shape_of(plan, row, V)
    splits = splits_of(plan, shape, rates, V)
    needs = needs_of(plan, shape, splits, V)
    place = place_of(plan, row, rank_of(shape, splits), rates, V)
    head_cells = needs.cells // plan.kv_heads

    # Here a stream is one split of a KV head. Its tiles of rows read the same keys, so they should find them in the L2.
    streams = plan.kv_heads * splits
    section = tl.minimum(tl.maximum(plan.rules.section_keys // tl.maximum(shape.keys // splits, 1), 1), streams)
    # Thin items flush the L2 within a few steps, so beside them a stream's tiles must start together.
    section = tl.where(blocks.thin >= plan.rules.blocks * MIXING_SHARE, 1, section)
    for first in tl.range(0, needs.items, SCAN, num_stages=1):
        number = first + tl.arange(0, SCAN)
        stream, tile = interleave(tl.minimum(number, needs.items - 1), streams, shape.tiles, section)
        kv_head = stream % plan.kv_heads  # The heads of a thin sequence then run side by side, on the same pages.
        item = Item(
            row=row,
            kv_head=kv_head,
            first=(shape.tiles - 1 - tile) * V.block_m,  # Under a causal mask, the late tiles are longest.
            split=stream // plan.kv_heads,
            splits=splits,
            first_cell=place.cells + kv_head * head_cells,
        )
        write_items(work_list, place.items + number, item, number < needs.items)

    for first in tl.range(0, needs.merges, SCAN, num_stages=1):
        number = first + tl.arange(0, SCAN)
        merge = Item(
            row=row,
            kv_head=number % plan.kv_heads,
            first=number // plan.kv_heads * V.merge_rows,
            split=row * 0,
            splits=splits,
            first_cell=place.cells + number % plan.kv_heads * head_cells,
        )
        write_items(work_list, work_list.first_merge + place.merges + number, merge, number < needs.merges)


@triton.jit
def write_header(work_list: WorkList, plan: Plan, rates: Kinds, blocks: Kinds, V: tl.constexpr) -> None:
    zero = plan.size * 0
    items = Kinds(zero, zero)
    merges = zero
    for first in tl.range(0, plan.size, SCAN, num_stages=1):
        shape = shape_of(plan, first + tl.arange(0, SCAN), V)
        needs = needs_of(plan, shape, splits_of(plan, shape, rates, V), V)
        items = sum_by_kind(items, needs.items, shape.thin)
        merges += tl.sum(needs.merges)
    header = work_list.entries
    tl.store(header + WIDE_DRAWS, 0)
    tl.store(header + THIN_DRAWS, 0)
    tl.store(header + WIDE_ITEMS, items.wide)
    tl.store(header + THIN_ITEMS, items.thin)
    tl.store(header + WIDE_BLOCKS, blocks.wide)
    tl.store(header + MERGES, merges)


@triton.jit
def blank_outside(batch: Batch, results: Results, V: tl.constexpr) -> tl.tensor:
    """Write the results of the tokens outside all sequences, and return the number of sequences.

    The starts count as in `packing`: the batch ends where they fall, and all results are NaN if they are malformed.
    """
    size, malformed = survey(batch.cu_seqlens_q, batch.size + 1, batch.tokens)
    if batch.cu_seqlens_k is not None:
        limit = batch.keys if V.page_size == 0 and batch.kv_lengths is None else MAX_START
        malformed |= survey(batch.cu_seqlens_k, batch.size + 1, limit)[1]
    size = tl.where(malformed, 0, size)
    blank(results, size * 0, read(batch.cu_seqlens_q, 0, batch.tokens), malformed, V)
    blank(results, read(batch.cu_seqlens_q + size, 0, batch.tokens), batch.tokens, malformed, V)
    return size


@triton.jit
def blank(results: Results, start: tl.tensor, stop: tl.tensor, spoiled: tl.tensor, V: tl.constexpr) -> None:
    """Write this block's share of the results for the packed tokens from `start` to before `stop`."""
    heads = results.shape.heads
    value = tl.where(spoiled, float("nan"), 0.0)
    zeros = (tl.zeros((BLANK_ROWS, V.v.tile), tl.float32) + value).to(results.out.dtype.element_ty)
    begin = start.to(tl.int64) * heads + tl.program_id(0) * BLANK_ROWS
    end = stop.to(tl.int64) * heads
    for first in tl.range(begin, end, tl.num_programs(0) * BLANK_ROWS, num_stages=1):
        index = first + tl.arange(0, BLANK_ROWS).to(tl.int64)
        live = index < end
        tl.store(row_pointers(results.out, index, V.v), zeros, inside(live, V.v))
        summary = heads_first_index(index * 0, index % heads, index // heads, results.shape)
        if results.lse is not None:
            tl.store(results.lse + summary, value + NEG_INF, live)
        if results.stats is not None:
            tl.store(results.stats + 2 * summary, value, live)
            tl.store(results.stats + 2 * summary + 1, value, live)
