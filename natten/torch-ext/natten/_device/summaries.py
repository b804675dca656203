"""What the queries' backward kernel leaves for the keys': a record of four floats for each query, heads first.

The keys' kernel must also learn whether any query of a KV head has a `base`, and clearing a flag for that would take a
launch. So such a query writes its own place into the spare float of the group's first record, the *witness*. If none
does, that holds whatever the memory held. The reader looks at the record that it names, and finds no base there.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .geometry import Box
from .memory import Strided, View, load, locate, locate_tile

# The floats in a record, and the places of its base and its spare float.
RECORD = tl.constexpr(4)
BASE = tl.constexpr(2)
SPARE = tl.constexpr(3)


class Summary(NamedTuple):
    """What the gradients need of each query. The fields are in the order of its record."""

    shift: tl.tensor
    delta: tl.tensor
    base: tl.tensor


@triton.jit
def store_summary(records: View, summary: Summary, box: Box, part: tl.tensor, V: tl.constexpr) -> None:
    """Write the rows' records, but leave their spare floats alone: another block may write the witness."""
    tl.static_assert(V.summary.size == RECORD, "the host must allocate whole records")
    field = tl.arange(0, RECORD)[None, :]
    tile = tl.zeros((V.rows.size, RECORD), tl.float32)
    for FIELD in tl.static_range(SPARE):
        tile = tl.where(field == FIELD, summary[FIELD][:, None], tile)
    pointers, inside = locate_tile(records, box, 0, V.rows, V.summary, V)
    tl.store(pointers, tile, inside & (field != SPARE) & (part == 0))


@triton.jit
def load_summary(records: View, desc: tl.tensor_descriptor, box: Box, V: tl.constexpr) -> Summary:
    tl.static_assert(V.summary.size == RECORD, "the host must allocate whole records")
    tile = load(records, desc, box, 0, V.columns, V.summary, V)
    even_fields, odd_fields = tile.reshape(V.columns.size, 2, 2).split()
    shift, base = even_fields.split()
    delta, _ = odd_fields.split()
    return Summary(shift, delta, base)


@triton.jit
def first_record(summary: Strided, batch: tl.tensor, kv_head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the address of the first record of the query heads that share this KV head."""
    strides = summary.strides
    batch_row = summary.pointer + batch.to(tl.int64) * strides[0]
    return batch_row + kv_head.to(tl.int64) * V.group * strides[len(strides) - 2]


@triton.jit
def report_bases(first: tl.tensor, records: View, base: tl.tensor, box: Box, V: tl.constexpr) -> None:
    """Write the place of some query that has a base into the witness. A place counts records from `first`."""
    RECORD_BYTES: tl.constexpr = 4 * RECORD
    first_offset, offset, inside = locate(records, box, V.rows, V)
    view_place = (records.base.to(tl.int64) - first.to(tl.int64)) // RECORD_BYTES
    place = view_place + (first_offset + offset) // RECORD
    witness = first + SPARE + tl.zeros_like(offset)
    tl.store(witness, place.to(tl.uint32).to(tl.float32, bitcast=True), inside & (base != 0))


@triton.jit
def any_base(first: tl.tensor, axes: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """Return whether the record that the witness names has a base.

    It may be true in error for a packed batch or with `grid_sizes`, where padding has no records. That is harmless,
    since a careful try gives the same bits for queries without a base.
    """
    records = tl.cast(V.group, tl.int64)
    for AXIS in tl.static_range(V.rank):
        records *= axes[AXIS].columns
    place = tl.load(first + SPARE, records > 0, 0.0).to(tl.uint32, bitcast=True).to(tl.int64)
    return tl.load(first + place * RECORD + BASE, place < records, 0.0) != 0
