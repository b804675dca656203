"""The geometry of the forward pass on codes. It is that of `hopper.queries`, with tiles of keys that lie aligned.

A cursor is the first key of a tile.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.eight_bit import forward
from ..._common.eight_bit.codes import TILE, Scales
from ..._common.eight_bit.weights import HIDDEN
from ..._common.hopper.rings import ROWS, Queue, columns_of, row_layout, within
from ..geometry import Interval, visible_keys
from ..hopper import queries
from ..hopper.queries import Job, Work
from ..memory import heads_first_index
from ..sequences import Sequence
from .quantise import first_tile_of


class Bounds(NamedTuple):
    """The keys that any of a consumer's queries sees, and those that all of them see."""

    sequence: Sequence
    first: gl.tensor
    any: Interval
    all: Interval


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    work = queries.work_at(job, item, V)
    steps = gl.maximum(gl.cdiv(work.stop, TILE) - work.start // TILE, 1)
    return Work(
        sequence=work.sequence,
        head=work.head,
        first=work.first,
        first_dim=work.first_dim,
        start=work.start,
        stop=work.stop,
        sink_tokens=work.sink_tokens,
        steps=gl.where(work.steps > 0, steps, 0),
    )


@gluon.jit
def first_tile(job: Job, work: Work, V: gl.constexpr) -> gl.tensor:
    return gl.maximum(work.stop - 1, 0) // TILE * TILE


@gluon.jit
def next_tile(job: Job, work: Work, cursor: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return cursor - TILE


@gluon.jit
def tile_number(job: Job, work: Work, cursor: gl.tensor, V: gl.constexpr) -> gl.tensor:
    first = first_tile_of(job.batch, work.sequence, work.head // V.group, job.heads // V.group)
    return first + (cursor.to(gl.uint32) // TILE).to(gl.int32)


@gluon.jit
def first_row(job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    token = work.sequence.first_query + work.first + PART * ROWS
    return heads_first_index(work.sequence.outer, work.head, token, job.results.shape).to(gl.int32)


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> Bounds:
    sequence = work.sequence
    first = work.first + PART * ROWS
    earliest = visible_keys(sequence, first, job.mask)
    latest = visible_keys(sequence, gl.minimum(first + ROWS, sequence.queries) - 1, job.mask)
    has_keys = (first < sequence.queries) & (earliest.start < latest.stop)
    return Bounds(
        sequence=sequence,
        first=first,
        any=Interval(earliest.start, gl.where(has_keys, latest.stop, 0)),
        all=Interval(latest.start, earliest.stop),
    )


@gluon.jit
def is_seen(bounds: Bounds, cursor: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return (cursor < bounds.any.stop) & (cursor + TILE > bounds.any.start)


@gluon.jit
def masked(integers: gl.tensor, job: Job, bounds: Bounds, cursor: gl.tensor, V: gl.constexpr) -> gl.tensor:
    if (cursor < bounds.all.start) | (cursor + TILE > bounds.all.stop):
        query = bounds.first + gl.arange(0, ROWS, gl.SliceLayout(1, integers.type.layout))
        start, stop = visible_keys(bounds.sequence, query, job.mask)
        integers = gl.where(within(cursor, start, stop, columns_of(integers)), integers, HIDDEN)
    return integers


@gluon.jit
def store(piece: gl.tensor, FIRST_DIM: gl.constexpr, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    rows = gl.convert_layout(piece.to(job.results.out.dtype.element_ty), row_layout())
    queries.write(job.results.out, rows, job, work, PART, FIRST_DIM, V.v, V)


@gluon.jit
def hydra_eight_bit_forward(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    scales: Scales,
    job: Job,
    queue: Queue,
    V: gl.constexpr,
) -> None:
    gl.static_assert(not V.has_sink_tokens and V.page_size == 0, "the keys must be one interval of one tensor")
    GEOMETRY: gl.constexpr = forward.Geometry(
        work_at=work_at,
        first_tile=first_tile,
        next_tile=next_tile,
        tile_number=tile_number,
        first_row=first_row,
        bounds_of=bounds_of,
        is_seen=is_seen,
        masked=masked,
        finish=queries.finish,
        store=store,
    )
    forward.forward(GEOMETRY, job, forward.Maps(q=q_desc, k=k_desc, v=v_desc), scales, queue, V)
