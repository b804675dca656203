"""What a backward pass needs to know of each streamed query. The producer leaves it in shared memory, beside the tile.

A query's weights are `exp2((score - base) * log2_scale + shift)`, and `delta` is subtracted from their gradients.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .rings import Ring, barrier, claim, slot_of


class Summaries(NamedTuple):
    """Each has a slot for every slot of the queries' ring, which is claimed and released with that one."""

    bases: gl.shared_memory_descriptor
    shifts: gl.shared_memory_descriptor
    any_base: gl.shared_memory_descriptor  # Whether one of a tile's bases is not 0, which is rare.
    offsets: gl.shared_memory_descriptor  # Each query's `delta`, negated.


@gluon.jit
def allocate_summaries(SLOTS: gl.constexpr, QUERIES: gl.constexpr) -> Summaries:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return Summaries(
        bases=gl.allocate_shared_memory(gl.float32, [SLOTS, QUERIES], PLAIN),
        shifts=gl.allocate_shared_memory(gl.float32, [SLOTS, QUERIES], PLAIN),
        any_base=gl.allocate_shared_memory(gl.int32, [SLOTS, 1], PLAIN),
        offsets=gl.allocate_shared_memory(gl.float32, [SLOTS, QUERIES], PLAIN),
    )


@gluon.jit
def claim_and_summarise(queries: Ring, summaries: Summaries, turn: gl.tensor, values: gl.tuple) -> None:
    """Claim a slot of the queries' ring, and store each query's base, shift and delta. The caller then fills it."""
    base, shift, delta = values
    any_base = gl.full([1], gl.max((base != 0).to(gl.int32), 0), gl.int32, base.type.layout)
    claim(queries, turn)
    slot = slot_of(queries, turn)
    summaries.bases.index(slot).store(base)
    summaries.shifts.index(slot).store(shift)
    summaries.any_base.index(slot).store(any_base)
    summaries.offsets.index(slot).store(-delta)
    barrier()  # The copy of the queries publishes these stores too, so all threads must have made them.


@gluon.jit
def has_base(summaries: Summaries, slot: gl.tensor) -> gl.tensor:
    return gl.sum(summaries.any_base.index(slot).load(gl.BlockedLayout([1], [32], [4], [0])), 0) != 0


@gluon.jit
def of_columns(buffer: gl.shared_memory_descriptor, slot: gl.tensor, SCORES: gl.constexpr) -> gl.tensor:
    """Return one summary of each query as a row, which broadcasts over the scores."""
    return buffer.index(slot).load(gl.SliceLayout(0, SCORES))[None, :]
