# Generated from common/hopper/rings.py by `scripts/run sync`. Edit that file, not this one.
"""How a block's producer warp hands tiles and work to its consumer warpgroups, through shared memory.

A *ring* is a circular buffer of slots. Each slot has two barriers, `full` and `empty`, and goes through these steps:

    writer:  `claim` waits for `empty`, and then `publish` or `fill` signals `full`.
    reader:  `take` waits for `full`, and then `release` signals `empty`.

A ring has no head or tail in memory. Each side counts its own *turn*, the number of tiles that have passed through.
That gives the slot, and the *phase* of its barriers, a bit that flips with each lap.

Work items reach the consumers in the same way, through a ring of *tickets*. A ticket of -1 ends the block.
"""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# A work item has `TILE` rows, of which each consumer takes `ROWS`: the height of a warpgroup's matrix product.
TILE = gl.constexpr(128)
CONSUMERS = gl.constexpr(2)
ROWS = gl.constexpr(64)
# The three warpgroups share these registers for each thread of one. The producer leaves most to the consumers.
REGISTERS = gl.constexpr(504)
CONSUMER_WARPS = gl.constexpr(4)
CONSUMER_REGISTERS = gl.constexpr(232)
PRODUCER_WARPS = gl.constexpr(1)
PRODUCER_REGISTERS = gl.constexpr(40)

# Later releases of Triton renamed these two.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@builtin
def _async_add(desc: Any, coords: Any, tile: Any, _semantic: Any = None) -> None:
    """Start adding a tile to global memory. Triton 3.6 has this operation, but no function for it."""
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
    """Return the layout of a warpgroup's matrix product."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def row_layout() -> gl.BlockedLayout:
    """Return a layout for stores, in which each thread has 16 bytes of a row."""
    return gl.BlockedLayout(size_per_thread=[1, 8], threads_per_warp=[4, 8], warps_per_cta=[4, 1], order=[1, 0])


@gluon.jit
def ring_of(
    slots: gl.shared_memory_descriptor, WRITERS: gl.constexpr, READERS: gl.constexpr, PARTS: gl.constexpr = 1
) -> Ring:
    """Make a ring whose slots are full once `WRITERS` have published, and empty once `READERS` have released.

    A slot may be `PARTS` consecutive buffers, for a head dim in several parts. Such a ring is read through `pieces`.
    """
    COUNT: gl.constexpr = slots.shape[0] // PARTS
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
    """Allocate shared memory for `COUNT` blocks of a tensor map."""
    return gl.allocate_shared_memory(desc.dtype, [COUNT] + desc.block_type.shape, desc.layout)


@gluon.jit
def slot_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return (gl.cast(turn, gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def phase_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return (gl.cast(turn, gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def claim(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until a slot's readers are done, and return it for writing."""
    # This waits for the lap before. A new barrier counts that as complete, so the first lap does not wait.
    mbarrier.wait(ring.empty.index(slot_of(ring, turn)), phase_of(ring, turn) ^ 1)
    return ring.slots.index(slot_of(ring, turn))


@gluon.jit
def publish(ring: Ring, turn: gl.tensor) -> None:
    """Signal that this writer has stored its part of a slot."""
    barrier()  # One thread arrives for all.
    mbarrier.arrive(ring.full.index(slot_of(ring, turn)))


@gluon.jit
def fill(ring: Ring, turn: gl.tensor, desc: tma.tensor_descriptor, coords: gl.tuple) -> None:
    """Start copying a block of a tensor map into each part of a claimed slot. The copies publish it when they land.

    The blocks follow each other along the last dim.
    """
    PARTS: gl.constexpr = ring.slots.shape[0] // ring.full.shape[0]
    LAST: gl.constexpr = len(coords) - 1
    slot = slot_of(ring, turn)
    full = ring.full.index(slot)
    mbarrier.expect(full, desc.block_type.nbytes * PARTS)
    for PART in gl.static_range(PARTS):
        shifted = coords[:LAST] + (coords[LAST] + PART * ring.slots.shape[-1],)
        async_load(desc, shifted, full, ring.slots.index(slot * PARTS + PART))


@gluon.jit
def fill_either(
    ring: Ring, turn: gl.tensor, desc: tma.tensor_descriptor, line_desc: tma.tensor_descriptor, coords: gl.tuple
) -> None:
    """Fill a slot from one of two tensors. Without `line_desc`, this is `fill`.

    Otherwise `coords` has the coordinates for each map. `line_desc` is `[outer, token, dim]`, and is the one to copy
    from unless its token is negative. Its block has as many tokens as a slot, but in a single line.
    """
    if line_desc is None:
        fill(ring, turn, desc, coords)
    elif coords[1][1] < 0:
        fill(ring, turn, desc, coords[0])
    else:
        gl.static_assert(ring.slots.shape[0] == ring.full.shape[0], "the head dim must be in one part")
        slot = slot_of(ring, turn)
        full = ring.full.index(slot)
        mbarrier.expect(full, line_desc.block_type.nbytes)
        async_load(line_desc, coords[1], full, ring.slots.index(slot).reshape(line_desc.block_type.shape))


@gluon.jit
def send_either(
    ring: Ring, turn: gl.tensor, desc: tma.tensor_descriptor, line_desc: tma.tensor_descriptor, coords: gl.tuple
) -> None:
    claim(ring, turn)
    fill_either(ring, turn, desc, line_desc, coords)


@gluon.jit
def send(ring: Ring, turn: gl.tensor, desc: tma.tensor_descriptor, coords: gl.tuple) -> None:
    """Claim a slot and fill it."""
    claim(ring, turn)
    fill(ring, turn, desc, coords)


@gluon.jit
def take(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until a slot is full, and return it for reading."""
    mbarrier.wait(ring.full.index(slot_of(ring, turn)), phase_of(ring, turn))
    return ring.slots.index(slot_of(ring, turn))


@gluon.jit
def settle(x: gl.tensor, ring: Ring, turn: gl.tensor) -> gl.tensor:
    """Return `x`, computed before the next wait for a product. Left to itself, ptxas would put that wait first.

    The caller must have taken the slot of this turn, and not yet released it.
    """
    x = gl.inline_asm_elementwise("", "=f,0", [x], gl.float32, is_pure=False, pack=1)
    take(ring, turn)  # It passes at once, but nothing is moved across its loop.
    return x


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    """Signal that this reader is done with a slot."""
    barrier()
    mbarrier.arrive(ring.empty.index(slot_of(ring, turn)))


@gluon.jit
def ticket_ring(READERS: gl.constexpr = CONSUMERS) -> Ring:
    slots = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return ring_of(slots, WRITERS=1, READERS=READERS)


@gluon.jit
def next_item(queue: Queue, item: gl.tensor) -> gl.tensor:
    """Return this block's next work item, which may be past the end. Its first is its own number."""
    if queue.counter is not None:
        item = gl.atomic_add(queue.counter, 1, sem="relaxed")
        if item == queue.items - 1:  # There is one draw for each item, so this is the last.
            gl.store(queue.counter, 0)
    return item + gl.num_programs(0)


@gluon.jit
def announce(tickets: Ring, turn: gl.tensor, item: gl.tensor) -> None:
    """Send the consumers a ticket for a work item."""
    claim(tickets, turn).store(gl.full([1], item, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    publish(tickets, turn)


@gluon.jit
def await_item(tickets: Ring, turn: gl.tensor) -> gl.tensor:
    """Wait for the next ticket, and return its work item."""
    item = gl.sum(take(tickets, turn).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
    release(tickets, turn)
    return from_first_lane(item)


@gluon.jit
def from_first_lane(x: gl.tensor) -> gl.tensor:
    """Show ptxas that a warp agrees on a number, so that it keeps what follows from that in uniform registers."""
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def columns_of(product: gl.tensor) -> gl.tuple:
    """Return the numbers of a product's columns, as a part that differs between threads and a constant part.

    Of every 8 columns, a thread has one pair, which bits 1 and 2 select. The other bits take no registers.
    """
    column = gl.arange(0, product.shape[1], gl.SliceLayout(0, product.type.layout))[None, :]
    return column & 6, column & -7


@gluon.jit
def within(first: gl.tensor, start: gl.tensor, stop: gl.tensor, columns: gl.tuple) -> gl.tensor:
    """Return whether each column, counted from `first`, is in each row's interval."""
    varying, constant = columns
    distance = (varying + (first - start)[:, None]) + constant
    # A negative distance is huge when unsigned, so one comparison checks both ends.
    return distance.to(gl.uint32) < gl.maximum(stop - start, 0).to(gl.uint32)[:, None]


@gluon.jit
def rows_like(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return one value for each row as a column, which broadcasts over a product in `LAYOUT`."""
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
