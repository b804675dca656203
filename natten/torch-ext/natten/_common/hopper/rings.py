# Generated from common/hopper/rings.py by `scripts/run sync`. Edit that file, not this one.
"""How a block's producer warp hands tiles and work to its consumer warpgroups, through shared memory.

A ring's *turn* counts the tiles that have passed through it, and so gives a slot and the phase of its barriers.
"""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# A work item's rows, the warpgroups that share them, and each one's.
TILE, CONSUMERS, ROWS = gl.constexpr(128), gl.constexpr(2), gl.constexpr(64)

# Later releases of Triton renamed these two.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@builtin
def _async_add(desc: Any, coords: Any, tile: Any, _semantic: Any = None) -> None:
    """Triton 3.6 has this operation, but no function for it."""
    handles = [_semantic.to_tensor(x).handle for x in coords]
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, handles, tile.handle)


async_add = getattr(tma, "async_atomic_add", _async_add)


class Ring(NamedTuple):
    slots: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Queue(NamedTuple):
    """Blocks take the work items in order. With a counter, which they leave at 0, the first one free takes the next."""

    counter: gl.tensor
    items: gl.tensor


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def row_layout() -> gl.BlockedLayout:
    """Each thread has 16 bytes of a row, for stores."""
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def ring_of(slots: gl.shared_memory_descriptor, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    COUNT: gl.constexpr = slots.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(full.index(slot), count=WRITERS)
        mbarrier.init(empty.index(slot), count=READERS)
    return Ring(slots, full, empty)


@gluon.jit
def close(rings: gl.tuple) -> None:
    """Invalidate the barriers, which a kernel must do last, for every ring that it made.

    Triton reuses a buffer's memory after its last use. If a valid barrier lies there, switching to another process
    writes the barrier's state back over the new data.
    """
    for ring in gl.static_range(len(rings)):
        invalidate(rings[ring].full)
        invalidate(rings[ring].empty)


@gluon.jit
def invalidate(barriers: gl.shared_memory_descriptor) -> None:
    COUNT: gl.constexpr = barriers.shape[0]
    for slot in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(slot))


@gluon.jit
def tiles_for(desc: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(desc.dtype, [COUNT] + desc.block_type.shape, desc.layout)


@gluon.jit
def slot_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return (gl.cast(turn, gl.uint32) % ring.slots.shape[0]).to(gl.int32)


@gluon.jit
def phase_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return (gl.cast(turn, gl.uint32) // ring.slots.shape[0] & 1).to(gl.int32)


@gluon.jit
def claim(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """The slot to write, once its readers are done."""
    mbarrier.wait(ring.empty.index(slot_of(ring, turn)), phase_of(ring, turn) ^ 1)
    return ring.slots.index(slot_of(ring, turn))


@gluon.jit
def publish(ring: Ring, turn: gl.tensor) -> None:
    barrier()  # One thread arrives for all.
    mbarrier.arrive(ring.full.index(slot_of(ring, turn)))


@gluon.jit
def fill(ring: Ring, turn: gl.tensor, desc: tma.tensor_descriptor, coords: gl.tuple) -> None:
    """Copy a box into a claimed slot, which publishes it."""
    full = ring.full.index(slot_of(ring, turn))
    mbarrier.expect(full, desc.block_type.nbytes)
    async_load(desc, coords, full, ring.slots.index(slot_of(ring, turn)))


@gluon.jit
def send(ring: Ring, turn: gl.tensor, desc: tma.tensor_descriptor, coords: gl.tuple) -> None:
    claim(ring, turn)
    fill(ring, turn, desc, coords)


@gluon.jit
def take(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    mbarrier.wait(ring.full.index(slot_of(ring, turn)), phase_of(ring, turn))
    return ring.slots.index(slot_of(ring, turn))


@gluon.jit
def take_tile(ring: Ring, turn: gl.tensor, TOKENS: gl.constexpr, DIM: gl.constexpr) -> gl.shared_memory_descriptor:
    return take(ring, turn).reshape([TOKENS, DIM.tile])


@gluon.jit
def settle(x: gl.tensor, ring: Ring, turn: gl.tensor) -> gl.tensor:
    """Computes `x` before the next wait for a product, which ptxas would put first. The slot is one that was taken."""
    x = gl.inline_asm_elementwise("", "=f,0", [x], gl.float32, False, 1)
    take(ring, turn)  # It passes at once, but nothing is moved across its loop.
    return x


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    barrier()
    mbarrier.arrive(ring.empty.index(slot_of(ring, turn)))


@gluon.jit
def ticket_ring() -> Ring:
    return ring_of(gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])), 1, CONSUMERS)


@gluon.jit
def next_item(queue: Queue, item: gl.tensor) -> gl.tensor:
    if queue.counter is not None:
        item = gl.atomic_add(queue.counter, 1, sem="relaxed")
        if item == queue.items - 1:  # There is one draw for each item.
            gl.store(queue.counter, 0)
    return item + gl.num_programs(0)


@gluon.jit
def announce(tickets: Ring, turn: gl.tensor, item: gl.tensor) -> None:
    claim(tickets, turn).store(gl.full([1], item, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    publish(tickets, turn)


@gluon.jit
def await_item(tickets: Ring, turn: gl.tensor) -> gl.tensor:
    item = gl.sum(take(tickets, turn).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
    release(tickets, turn)
    # The shuffle shows ptxas that a warp agrees, so that it keeps what follows from the item in uniform registers.
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [item], gl.int32, False, 1)


@gluon.jit
def as_operand(x: gl.tensor, DTYPE: gl.constexpr, DIM: gl.constexpr) -> gl.tensor:
    """The left factor of a product that is a head wide. No value changes threads."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, product_layout(DIM.tile), 2), assert_trivial=True)


@gluon.jit
def columns_of(product: gl.tensor) -> gl.tuple:
    """Their numbers, as a sum of the bits that differ between threads, and of constants, which take no registers."""
    column = gl.arange(0, product.shape[1], gl.SliceLayout(0, product.type.layout))[None, :]
    return column & 6, column & -7


@gluon.jit
def within(first: gl.tensor, start: gl.tensor, stop: gl.tensor, columns: gl.tuple) -> gl.tensor:
    """Whether each column, counted from `first`, is in each row's interval."""
    distance = (columns[0] + (first - start)[:, None]) + columns[1]
    return distance.to(gl.uint32) < gl.maximum(stop - start, 0).to(gl.uint32)[:, None]


@gluon.jit
def rows_like(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """One value for each row, as a column beside a product."""
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
