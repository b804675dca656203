"""The producer of the forward pass over a work list: a warpgroup that gathers tiles row by row.

Its threads copy 16 bytes at a time, each from an address of its own. Unlike a tensor map, that follows pages of any
size, packs any number of heads into the rows, and puts zeros for the keys that must not be read, which may hold NaN.

The block table is read two tiles ahead, one key for each thread, so that the copies seldom wait for it.
Prefetching the keys themselves to the L2 only slows the kernel.

An FP8 tile is copied to a *staging* buffer first, from which the producer widens it to fp16. If the queries are in
e4m3 too, only the values are staged, and the producer transposes them.

A key whose page is missing is a *hole*, which the consumers must hide. Each tile of keys comes with a bit for each.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from ..._common.eight_bit.quantise import transposed
from ..._common.hopper.rings import CONSUMERS, ROWS, Ring, claim, publish, slot_of
from ..e4m3 import Scale, decode
from ..geometry import Mask, key_range_of, rows_numbered
from ..memory import View, address
from ..sequences import Batch, Lost, entry_at, is_page, page_of, quotient, remainder, sequence_at
from ..softmax import Results
from ..work_list import QUEUES, WorkList, draw, item_at, queues_of
from .tickets import Work, announce_end, announce_work

WARPS = gl.constexpr(4)
THREADS = gl.constexpr(128)
# While one FP8 tile is widened, the next two are on their way.
STAGING_SLOTS = gl.constexpr(3)
# FP8 tiles are widened in parts of this many elements, which fit in the producer's registers.
WIDENED_AT_ONCE = gl.constexpr(4096)

# Later releases of Triton renamed this.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Job(NamedTuple):
    """The kernel's arguments."""

    q: View
    k: View
    v: View
    k_scale: Scale  # It includes the scores' `prescale`.
    v_scale: Scale
    batch: Batch
    mask: Mask
    results: Results
    lost: Lost
    work_list: WorkList
    score_scale: gl.tensor
    divided: gl.tensor  # Whether the decoding kernel comes just before. It is None unless the cache is FP8.


class Rings(NamedTuple):
    tickets: Ring
    q: Ring  # It has `V.query_stages` slots for each consumer.
    k: Ring
    v: Ring


class Places(NamedTuple):
    """Where each key of a tile lies in the cache."""

    outer: gl.tensor  # The index along the cache's first dim.
    token: gl.tensor
    present: gl.tensor  # Whether the item's rows may see it, and it is not a hole.


@gluon.constexpr_function
def one_each() -> gl.BlockedLayout:
    """Return a layout in which each thread has one key."""
    return gl.BlockedLayout([1], [32], [WARPS.value], [0])


@gluon.constexpr_function
def copy_layout(element_bits: int, width: int) -> gl.BlockedLayout:
    """Return a layout in which each thread has 16 bytes of a row, and its neighbours the rest of 128."""
    elements = 128 // element_bits
    across = min(width // elements, 8)
    return gl.BlockedLayout([1, elements], [32 // across, across], [WARPS.value, 1], [1, 0])


@gluon.constexpr_function
def transposing_layout(width: int) -> gl.SwizzledSharedLayout:
    """Return the layout of staged values, in which every 16th key lies in other banks: see `transpose`."""
    return gl.SwizzledSharedLayout(vec=16, per_phase=16, max_phase=width // 16, order=[1, 0])


@gluon.jit
def work_at(job: Job, number: gl.tensor, turn: gl.tensor, V: gl.constexpr) -> Work:
    item = item_at(job.work_list, number)
    sequence = sequence_at(job.batch, item.row, V)
    num_rows = sequence.queries * V.group
    key_range = key_range_of(sequence, item.first, gl.minimum(item.first + V.block_m, num_rows), job.mask, V)
    # A split without keys still takes one step, so that its results are written.
    steps = gl.maximum(gl.cdiv(gl.cdiv(key_range.slots, V.block_n) - item.split, item.splits), 1)
    return Work(item=item, sequence=sequence, key_range=key_range, num_rows=num_rows, steps=steps, turn=turn)


@gluon.jit
def first_slot(work: Work, step: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return (work.item.split + step * work.item.splits) * V.block_n


@gluon.jit
def keys_of(work: Work, step: gl.tensor, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return the numbers of a tile's keys in their row of the cache, and whether the item's rows may see each."""
    offset = gl.arange(0, V.block_n, LAYOUT)
    slot = first_slot(work, step, V)
    wanted = (offset >= work.key_range.unwanted - slot) & (offset < work.key_range.slots - slot)
    return work.sequence.first_key + work.key_range.gap + slot + offset, wanted


@gluon.jit
def look_up(job: Job, work: Work, step: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Start loading the block table's entry for each key of a tile. An unwanted key gets -1."""
    key, wanted = keys_of(work, step, one_each(), V)
    if V.page_size:
        return entry_at(job.batch, work.sequence.cache_row, quotient(key, V.page_size), wanted)
    else:
        return key * 0  # Nothing reads this placeholder.


@gluon.jit
def places_of(job: Job, work: Work, step: gl.tensor, entries: gl.tensor, V: gl.constexpr) -> Places:
    """Return where a tile's keys lie, to the threads that copy them. `entries` come from `look_up`."""
    LAYOUT: gl.constexpr = gl.SliceLayout(1, copy_layout(job.k.pointer.dtype.element_ty.primitive_bitwidth, V.qk.tile))
    key, wanted = keys_of(work, step, LAYOUT, V)
    if V.page_size:
        page = gl.convert_layout(page_of(job.batch, entries), LAYOUT)
        if V.block_n % V.page_size == 0:  # A tile starts at a multiple of its size, so the remainders are constants.
            key = gl.arange(0, V.block_n, LAYOUT)
        return Places(page, remainder(key, V.page_size), page >= 0)
    else:
        return Places(work.sequence.cache_row, key, wanted)


@gluon.jit
def copy_rows(tile: gl.shared_memory_descriptor, rows: gl.tensor, wanted: gl.tensor, DIM: gl.constexpr) -> None:
    """Start copying aligned rows into a tile. The unwanted ones become zeros."""
    column = gl.arange(0, DIM.tile, gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    pointers = gl.multiple_of(rows[:, None] + column, [16, 16])
    async_load(tile, pointers, wanted[:, None] & (column < DIM.size), cache_modifier=".cg")


@gluon.jit
def copy_keys(tile: gl.shared_memory_descriptor, cache: View, work: Work, places: Places, DIM: gl.constexpr) -> None:
    """Start copying a tile of keys or values."""
    pointer, strides = cache
    pointer = pointer.to(gl.pointer_type(tile.dtype))
    pointer += work.item.kv_head.to(gl.int64) * strides.head
    if len(places.outer.shape):
        rows = advance(advance(pointer, places.token, strides.token), places.outer, strides.batch)
    else:
        rows = advance(pointer + places.outer.to(gl.int64) * strides.batch, places.token, strides.token)
    copy_rows(tile, rows, places.present, DIM)


@gluon.jit
def advance(pointer: gl.tensor, count: gl.tensor, stride: gl.tensor) -> gl.tensor:
    """Return `pointer + count * stride` in one instruction, where the compiler would take six.

    The host has checked that the stride's bytes fit in 32 bits.
    """
    stride_bytes = stride.to(gl.uint32) * (pointer.dtype.element_ty.primitive_bitwidth // 8)
    operands = [count, stride_bytes, pointer.to(gl.int64)]
    moved = gl.inline_asm_elementwise(
        "mad.wide.u32 $0, $1, $2, $3;", "=l,r,r,l", operands, gl.int64, is_pure=True, pack=1
    )
    return moved.to(pointer.dtype)


@gluon.jit
def publish_on_arrival(ring: Ring, turn: gl.tensor) -> None:
    """Let each thread signal once its copies have landed."""
    async_copy.mbarrier_arrive(ring.full.index(slot_of(ring, turn)), increment_count=False)


@gluon.jit
def send_queries(job: Job, work: Work, ring: Ring, taken: gl.tensor, V: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.SliceLayout(1, copy_layout(16, V.qk.tile))
    # Beside an FP8 cache, the ring holds fp16. A consumer converts bf16 in place.
    q = View(job.q.pointer.to(gl.pointer_type(ring.slots.dtype)), job.q.strides)
    for PART in gl.static_range(CONSUMERS):
        number = work.item.first + PART * ROWS + gl.arange(0, ROWS, LAYOUT)
        rows = rows_numbered(work.sequence, work.item.kv_head, number, work.num_rows, V)
        tile = claim(ring, taken * CONSUMERS + PART)
        copy_rows(tile, address(q, rows.outer, rows.head, rows.token), rows.live, V.qk)
        publish_on_arrival(ring, taken * CONSUMERS + PART)


@gluon.jit
def holes_at(holes: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Return a tile's words of holes. There are two laps of them, since a consumer reads them after its release."""
    return holes.index((turn.to(gl.uint32) % holes.shape[0]).to(gl.int32))


@gluon.jit
def find_holes(job: Job, work: Work, step: gl.tensor, entries: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Return a word for each 32 keys of a tile, with a bit for each hole."""
    hole = keys_of(work, step, one_each(), V)[1] & ~is_page(job.batch, entries)
    bits = hole.to(gl.int32) << gl.arange(0, V.block_n, one_each()) % 32
    return gl.sum(bits.reshape([V.block_n // 32, 32]), 1)


@gluon.jit
def send_copied(
    job: Job, work: Work, rings: Rings, holes: gl.shared_memory_descriptor, taken: gl.tensor, V: gl.constexpr
) -> None:
    """Send an item's queries and its 16-bit tiles in the order of their use, with the keys one ahead of the values."""
    zero = taken * 0
    entries = look_up(job, work, zero, V)
    next_entries = look_up(job, work, zero + 1, V)
    # This must be a fresh value, since Triton's loops do not carry a variable that starts as an alias of another.
    previous_entries = gl.zeros_like(entries)
    if V.query_stages > 1:
        send_queries(job, work, rings.q, taken, V)
    for step in range(work.steps + 1):  # The last pass sends only values.
        turn = work.turn + step
        later_entries = look_up(job, work, step + 2, V)
        if step < work.steps:
            places = places_of(job, work, step, entries, V)
            if V.page_size:
                words = find_holes(job, work, step, entries, V)
            copy_keys(claim(rings.k, turn), job.k, work, places, V.qk)
            publish_on_arrival(rings.k, turn)
            if V.page_size:
                holes_at(holes, turn).store(words)
                publish(rings.k, turn)
        if step == 0:
            if V.query_stages == 1:  # The item before frees the queries' only slots later than a slot for keys.
                send_queries(job, work, rings.q, taken, V)
        else:
            places = places_of(job, work, step - 1, previous_entries, V)
            copy_keys(claim(rings.v, turn - 1), job.v, work, places, V.v)
            publish_on_arrival(rings.v, turn - 1)
        previous_entries = entries
        entries = next_entries
        next_entries = later_entries


@gluon.jit
def stage(
    staging: gl.shared_memory_descriptor, place: gl.tensor, cache: View, work: Work, places: Places, DIM: gl.constexpr
) -> None:
    copy_keys(staging.index(place % staging.shape[0]), cache, work, places, DIM)
    async_copy.commit_group()


@gluon.jit
def widen(staging: gl.shared_memory_descriptor, place: gl.tensor, ring: Ring, turn: gl.tensor, V: gl.constexpr) -> None:
    """Wait for the oldest staged tile, and write it to a ring's slot as fp16. The caller publishes that."""
    async_copy.wait_group(STAGING_SLOTS - 1)
    codes = staging.index(place % STAGING_SLOTS)
    tile = claim(ring, turn)
    PART: gl.constexpr = WIDENED_AT_ONCE // codes.shape[1]
    for FIRST in gl.static_range(0, V.block_n, PART):
        tile.slice(FIRST, PART).store(decode(codes.slice(FIRST, PART).load(copy_layout(16, codes.shape[1])), V))
    fence_async_shared()


@gluon.jit
def send_widened(
    job: Job,
    work: Work,
    rings: Rings,
    holes: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    taken: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Send an item's queries, and all its tiles of FP8 keys and values."""
    zero = taken * 0
    entries = look_up(job, work, zero, V)
    next_entries = look_up(job, work, zero + 1, V)
    places = places_of(job, work, zero, entries, V)
    stage(staging, zero, job.k, work, places, V.qk)
    stage(staging, zero + 1, job.v, work, places, V.v)
    send_queries(job, work, rings.q, taken, V)
    for step in range(work.steps):
        turn = work.turn + step
        later_entries = look_up(job, work, step + 2, V)
        places = places_of(job, work, step + 1, next_entries, V)  # After the last step, none of them is wanted.
        if V.page_size:
            words = find_holes(job, work, step, entries, V)
        stage(staging, 2 * step + 2, job.k, work, places, V.qk)
        widen(staging, 2 * step, rings.k, turn, V)
        if V.page_size:
            holes_at(holes, turn).store(words)
        publish(rings.k, turn)
        stage(staging, 2 * step + 3, job.v, work, places, V.v)
        widen(staging, 2 * step + 1, rings.v, turn, V)
        publish(rings.v, turn)
        entries = next_entries
        next_entries = later_entries
    async_copy.wait_group(0)  # The last zeros must not land on the next item's tiles.


@gluon.jit
def transpose(codes: gl.shared_memory_descriptor, tile: gl.shared_memory_descriptor) -> None:
    """Write staged values as `[dim, keys]`. A thread reads 4 dims of 16 keys, and writes 16 bytes for each dim."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([16, 4], [8, 4], [1, WARPS], [1, 0])
    tile.store(transposed(codes.load(LAYOUT)).to(gl.float8e4nv, bitcast=True))
    fence_async_shared()


@gluon.jit
def send_codes(
    job: Job,
    work: Work,
    rings: Rings,
    holes: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    taken: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Send an item's queries, its keys as they are, and its values transposed. Those are staged one tile ahead."""
    zero = taken * 0
    entries = look_up(job, work, zero, V)
    next_entries = look_up(job, work, zero + 1, V)
    stage(staging, zero, job.v, work, places_of(job, work, zero, entries, V), V.v)
    send_queries(job, work, rings.q, taken, V)
    for step in range(work.steps):
        turn = work.turn + step
        later_entries = look_up(job, work, step + 2, V)
        words = find_holes(job, work, step, entries, V)
        places = places_of(job, work, step, entries, V)
        copy_keys(claim(rings.k, turn), job.k, work, places, V.qk)
        publish_on_arrival(rings.k, turn)
        holes_at(holes, turn).store(words)
        publish(rings.k, turn)
        # After the last step, none of these is wanted.
        stage(staging, step + 1, job.v, work, places_of(job, work, step + 1, next_entries, V), V.v)
        async_copy.wait_group(1)
        transpose(staging.index(step % staging.shape[0]), claim(rings.v, turn))
        publish(rings.v, turn)
        entries = next_entries
        next_entries = later_entries
    async_copy.wait_group(0)  # The last zeros must not land on the next item's tiles.


@gluon.jit
def produce(
    job: Job, rings: Rings, holes: gl.shared_memory_descriptor, staging: gl.shared_memory_descriptor, V: gl.constexpr
) -> None:
    """Draw items, and send the consumers their tickets and their tiles."""
    gl.static_assert(V.qk.tile == V.v.tile, "keys and values share their places' layout, and the staging buffer")
    taken = 0
    turn = 0
    emptied = 0
    queues = queues_of(job.work_list)
    while emptied < QUEUES:
        number = draw(job.work_list, queues, emptied)
        if number < 0:
            emptied += 1
        else:
            work = work_at(job, number, turn, V)
            announce_work(rings.tickets, taken, work)
            if V.eight_bit:
                send_codes(job, work, rings, holes, staging, taken, V)
            elif V.fp8:
                send_widened(job, work, rings, holes, staging, taken, V)
            else:
                send_copied(job, work, rings, holes, taken, V)
            taken += 1
            turn += work.steps
    announce_end(rings.tickets, taken)
