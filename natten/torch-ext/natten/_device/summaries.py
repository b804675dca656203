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

RECORD = tl.constexpr(4)
BASE = tl.constexpr(2)
SPARE = tl.constexpr(3)


class Summary(NamedTuple):
    """Of each query, in the order of its record."""

    shift: tl.tensor
    delta: tl.tensor
    base: tl.tensor


@triton.jit
def store_summary(records: View, summary: Summary, box: Box, part: tl.tensor, V: tl.constexpr) -> None:
    field = tl.arange(0, RECORD)[None, :]
    tile = tl.zeros((V.rows.size, RECORD), tl.float32)
    for FIELD in tl.static_range(SPARE):
        tile = tl.where(field == FIELD, summary[FIELD][:, None], tile)
    pointers, inside = locate_tile(records, box, 0, V.rows, V.summary, V)
    tl.store(pointers, tile, inside & (field != SPARE) & (part == 0))


@triton.jit
def load_summary(records: View, boxes: tl.tensor_descriptor, box: Box, V: tl.constexpr) -> Summary:
    even, odd = load(records, boxes, box, 0, V.columns, V.summary, V).reshape(V.columns.size, 2, 2).split()
    shift, base = even.split()
    return Summary(shift, odd.split()[0], base)


@triton.jit
def first_record(summary: Strided, batch: tl.tensor, kv_head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Of the query heads that share this KV head."""
    strides = summary.strides
    batch_row = summary.pointer + batch.to(tl.int64) * strides[0]
    return batch_row + kv_head.to(tl.int64) * V.group * strides[len(strides) - 2]


@triton.jit
def report_bases(first: tl.tensor, records: View, base: tl.tensor, box: Box, V: tl.constexpr) -> None:
    corner, offset, inside = locate(records, box, V.rows, V)
    place = (records.base.to(tl.int64) - first.to(tl.int64)) // (4 * RECORD) + (corner + offset) // RECORD
    witness = first + SPARE + tl.zeros_like(offset)
    tl.store(witness, place.to(tl.uint32).to(tl.float32, bitcast=True), inside & (base != 0))


@triton.jit
def any_base(first: tl.tensor, axes: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """It may be true in error for a packed batch, whose padding has no records. Care changes no other query's bits."""
    records = tl.cast(V.group, tl.int64)
    for AXIS in tl.static_range(V.rank):
        records *= axes[AXIS].columns
    place = tl.load(first + SPARE, records > 0, 0.0).to(tl.uint32, bitcast=True).to(tl.int64)
    return tl.load(first + place * RECORD + BASE, place < records, 0.0) != 0
