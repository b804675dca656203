"""The tiles in shared memory that the producer fills for either kind of consumer.

A tile of keys takes a third of the shared memory, so it is refilled in parts: the two *halves* of its values, which go
through one ring, and the rotary columns that follow them. `V` is a `_gpu.latent.hopper.HopperConfig`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._common.hopper.rings import Ring, ring_of, slot_of

HALVES = gl.constexpr(2)
# So many 16-bit columns are swizzled together, and a rotary part has as many.
CHUNK = gl.constexpr(64)
PRODUCER_WARPS = gl.constexpr(4)
# A producer is never this many tiles ahead, so nobody has to release a slot of positions.
POSITION_SLOTS = gl.constexpr(4)


class Tiles(NamedTuple):
    """Without rotary columns after the values, the two rings for them are never used."""

    q_halves: Ring  # One slot holds both.
    q_rope: Ring
    halves: Ring
    rope: Ring
    positions: Ring  # See `keys.Places`.


@gluon.constexpr_function
def swizzled(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(2 * columns, 128), element_bitwidth=16)


@gluon.jit
def allocate(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], swizzled(COLUMNS))


@gluon.jit
def allocate_vectors(DTYPE: gl.constexpr, COUNT: gl.constexpr, SIZE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_tiles(DTYPE: gl.constexpr, V: gl.constexpr) -> Tiles:
    gl.static_assert(V.half_slots <= HALVES * (POSITION_SLOTS - 1), "positions would be overwritten")
    # A barrier's phase is one bit, so no producer may wait for a slot while it is still two laps behind.
    gl.static_assert(HALVES * V.producers <= V.half_slots + 1, "a producer could mistake the lap of a slot")
    gl.static_assert(V.producers == 1 or V.half_slots < 3 * HALVES, "a producer could mistake the lap of the queries")
    gl.static_assert(V.rope_slots == 0 or V.producers <= V.rope_slots, "a producer could mistake a rotary part's lap")
    HALF: gl.constexpr = V.row.value_dim // HALVES
    THREADS: gl.constexpr = PRODUCER_WARPS * 32  # Each signals its own copies, and one signals for all stores.
    q_halves = allocate(DTYPE, HALVES, V.block_m, HALF)
    halves = allocate(DTYPE, V.half_slots, V.block_n, HALF)
    if V.rope_slots:
        q_rope = allocate(DTYPE, 1, V.block_m, CHUNK)
        rope = allocate(DTYPE, V.rope_slots, V.block_n, CHUNK)
    else:
        q_rope = q_halves
        rope = halves
    return Tiles(
        q_halves=ring_of(q_halves, WRITERS=THREADS, READERS=1, PARTS=HALVES),
        q_rope=ring_of(q_rope, WRITERS=THREADS, READERS=1),
        halves=ring_of(halves, WRITERS=1 if V.row.group else THREADS, READERS=1),
        rope=ring_of(rope, WRITERS=THREADS, READERS=1),
        positions=ring_of(allocate_vectors(gl.int32, POSITION_SLOTS, V.block_n), WRITERS=1, READERS=1),
    )


@gluon.jit
def slot_at(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Return a slot that is known to be full."""
    return ring.slots.index(slot_of(ring, turn))
