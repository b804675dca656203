"""The work list, which shares out any mix of prompts and decoding among the blocks. `planner` writes it.

An *item* is one tile of one KV head's rows, over one split of their keys. It is *thin* if its sequence has rows for at
most half a tile, so that memory limits it, and otherwise *wide*, so that the tensor cores do. Each kind has a queue,
with the longest items first:

    | header | wide items | thin items | unused | merges |

Some blocks begin with one queue and the rest with the other, so that reading and computing overlap. A block whose
queue is empty turns to the other. A *merge* is an entry for a few rows whose splits a last kernel combines.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.ptx import follow_previous_kernel
from .geometry import rows_of
from .sequences import Batch, sequence_at
from .softmax import Results
from .splits import Scratch, merge_splits

# The header and each entry have this many int32 fields.
ENTRY = tl.constexpr(8)
# These are the header's. The first two count the draws from each queue.
WIDE_DRAWS = tl.constexpr(0)
THIN_DRAWS = tl.constexpr(1)
WIDE_ITEMS = tl.constexpr(2)
THIN_ITEMS = tl.constexpr(3)
WIDE_BLOCKS = tl.constexpr(4)
MERGES = tl.constexpr(5)
QUEUES = tl.constexpr(2)


class WorkList(NamedTuple):
    entries: tl.tensor
    first_merge: tl.tensor  # The number of the entry at which the merges start.
    partials: tl.tensor
    cells: tl.tensor  # The number of cells in `partials`: see `splits`.


class Queues(NamedTuple):
    """What a block reads from the header."""

    wide_items: tl.tensor
    thin_items: tl.tensor
    thin_first: tl.tensor  # Whether it begins with the thin items.


class Item(NamedTuple):
    """An entry of the list."""

    row: tl.tensor  # The sequence's row of the batch.
    kv_head: tl.tensor
    first: tl.tensor  # The number of its first row among those of the sequence and KV head.
    split: tl.tensor
    splits: tl.tensor
    first_cell: tl.tensor  # Where the cells of the sequence and KV head start.


@triton.jit
def write_items(work_list: WorkList, number: tl.tensor, items: Item, wanted: tl.tensor) -> None:
    fields = work_list.entries + (number.to(tl.int64) + 1) * ENTRY
    for field in tl.static_range(len(items)):
        tl.store(fields + field, items[field], wanted)


@triton.jit
def item_at(work_list: WorkList, number: tl.tensor) -> Item:
    fields = work_list.entries + (number.to(tl.int64) + 1) * ENTRY
    return Item(
        row=tl.load(fields),
        kv_head=tl.load(fields + 1),
        first=tl.load(fields + 2),
        split=tl.load(fields + 3),
        splits=tl.load(fields + 4),
        first_cell=tl.load(fields + 5),
    )


@triton.jit
def queues_of(work_list: WorkList) -> Queues:
    header = work_list.entries
    return Queues(
        wide_items=tl.load(header + WIDE_ITEMS),
        thin_items=tl.load(header + THIN_ITEMS),
        thin_first=tl.program_id(0) >= tl.load(header + WIDE_BLOCKS),
    )


@triton.jit
def draw(work_list: WorkList, queues: Queues, emptied: tl.tensor) -> tl.tensor:
    """Return the number of an item from this block's next queue, or -1 if that is empty.

    `emptied` counts the queues that the block has found empty. A kernel must draw in one place only, at the top of its
    loop. With a draw before the loop too, ptxas never rejoins the drawing thread with its warp, and the block hangs.
    """
    wide_items, thin_items, thin_first = queues
    thin = thin_first == (emptied == 0)
    place = tl.atomic_add(work_list.entries + tl.where(thin, THIN_DRAWS, WIDE_DRAWS), 1, sem="relaxed")
    return tl.where(place < tl.where(thin, thin_items, wide_items), tl.where(thin, wide_items, 0) + place, -1)


@triton.jit
def scratch_of(work_list: WorkList, item: Item) -> Scratch:
    return Scratch(
        partials=work_list.partials,
        cells=work_list.cells,
        first=item.first_cell.to(tl.int64),
        per_row=item.splits,
        per_split=1,
        first_split_offset=0,
        splits=item.splits,
    )


@triton.jit
def hydra_merge_listed(work_list: WorkList, batch: Batch, results: Results, V: tl.constexpr) -> None:
    """Combine the splits of the rows that the list names, and write their results."""
    follow_previous_kernel(V)
    merges = tl.load(work_list.entries + MERGES)
    for number in tl.range(tl.program_id(0), merges, tl.num_programs(0), num_stages=1):
        item = item_at(work_list, work_list.first_merge + number)
        sequence = sequence_at(batch, item.row, V)
        rows = rows_of(sequence, item.kv_head, item.first, sequence.queries * V.group, V.merge_rows, V)
        merge_splits(scratch_of(work_list, item), results, rows, V)
