"""The forward pass over a work list: any mix of prompts and decoding, from pages or not, in 16 bits or FP8.

`gather` is the producer. Each of two consumers takes half of an item's rows, in which a group's heads are packed, and
runs the loop that the forward pass on tensor maps has.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..._common.device.numerics import NEG_INF
from ..._common.device.ptx import follow_previous_kernel
from ..._common.eight_bit.sums import WIDTH, layout_of, max_and_sum
from ..._common.hopper import forward
from ..._common.hopper.pieces import await_sums, joined, pieces_at, pieces_of, scale_rows
from ..._common.hopper.rings import (
    CONSUMER_WARPS,
    CONSUMERS,
    REGISTERS,
    ROWS,
    TILE,
    barrier,
    close,
    columns_of,
    product_layout,
    release,
    ring_of,
    row_layout,
    rows_like,
    slot_of,
    take,
    within,
)
from ..e4m3 import fit_fp16, scale_at
from ..geometry import Rows, rows_numbered, visible_keys
from ..memory import heads_first_index, result_index
from ..sequences import nan_if_lost, spoil_if_overlong
from ..softmax import normalise, write_summaries
from ..splits import cell_of, save_summaries
from ..work_list import scratch_of
from . import e4m3_queries
from .gather import STAGING_SLOTS, THREADS, WARPS, Job, Rings, first_slot, holes_at, produce, transposing_layout
from .queries import store_rows
from .scores import capped
from .tickets import Work, await_work, work_ring


class Cursor(NamedTuple):
    """A tile of keys."""

    step: gl.tensor
    has_holes: gl.tensor


class Bounds(NamedTuple):
    """The interval that each of a consumer's rows sees, the one that all of them see, and their products' scale."""

    start: gl.tensor
    stop: gl.tensor
    all_start: gl.tensor
    all_stop: gl.tensor
    prescale: gl.tensor


class Reading(NamedTuple):
    """What the shared loop passes on as its `job`."""

    work: Work
    holes: gl.shared_memory_descriptor
    score_scale: gl.tensor


@gluon.constexpr_function
def swizzled(element_bits: int, width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(width * element_bits // 8, 128), element_bits)


@gluon.constexpr_function
def producer_registers(fp8: bool, page_size: int, keys: int) -> int:
    """Return the producer's share. Each share must be a multiple of 8.

    The producer needs least for 16-bit pages that divide a tile, where a thread's offsets within them are constants.
    """
    return 72 if fp8 or not page_size or keys % page_size else 56


@gluon.jit
def allocate_tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, HEIGHT, WIDTH], swizzled(DTYPE.primitive_bitwidth, WIDTH))


@gluon.jit
def hydra_hopper_listed(job: Job, V: gl.constexpr) -> None:
    gl.static_assert(V.block_m == TILE and V.edge_n == V.block_n, "the list must be made for these tiles")
    gl.static_assert(V.block_n <= THREADS, "each of the producer's threads looks for one hole")
    gl.static_assert(not V.has_sink_tokens, "the keys of an item must be one interval")
    WIDENS: gl.constexpr = V.fp8 and not V.eight_bit
    DTYPE: gl.constexpr = gl.float16 if WIDENS else job.q.pointer.dtype.element_ty
    # Each thread signals its own copies. One signals what the producer has stored: a converted tile, or the holes.
    VALUE_WRITERS: gl.constexpr = 1 if V.fp8 else THREADS
    KEY_WRITERS: gl.constexpr = 1 if WIDENS else THREADS + (V.page_size > 0)
    PRODUCER_REGISTERS: gl.constexpr = producer_registers(V.fp8, V.page_size, V.block_n)
    if V.eight_bit:
        keys = allocate_tiles(gl.float8e4nv, V.stages, V.block_n, V.qk.tile)
        values = allocate_tiles(gl.float8e4nv, V.stages, V.v.tile, V.block_n)
    else:
        keys = allocate_tiles(DTYPE, V.stages, V.block_n, V.qk.tile)
        values = allocate_tiles(DTYPE, V.stages, V.block_n, V.v.tile)
    rings = Rings(
        tickets=work_ring(),
        q=ring_of(allocate_tiles(DTYPE, CONSUMERS * V.query_stages, ROWS, V.qk.tile), WRITERS=THREADS, READERS=1),
        k=ring_of(keys, WRITERS=KEY_WRITERS, READERS=CONSUMERS),
        v=ring_of(values, WRITERS=VALUE_WRITERS, READERS=CONSUMERS),
    )
    holes = gl.allocate_shared_memory(gl.int32, [2 * V.stages, V.block_n // 32], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    if V.eight_bit:
        staging = gl.allocate_shared_memory(gl.uint8, [2, V.block_n, V.v.tile], transposing_layout(V.v.tile))
    else:
        staging = allocate_tiles(gl.uint8, STAGING_SLOTS, V.block_n, V.qk.tile) if V.fp8 else holes
    fence_async_shared()
    if job.divided is None:
        follow_previous_kernel(V)
    else:
        begin_beside_decoding(job.divided, V)
    gl.warp_specialize(
        [
            (consume, (job, rings, holes, 0, V)),
            (consume, (job, rings, holes, 1, V)),
            (produce, (job, rings, holes, staging, V)),
        ],
        # The first consumer runs on the kernel's own warps, so these lists leave it out.
        [CONSUMER_WARPS, WARPS],
        [(REGISTERS - PRODUCER_REGISTERS) // CONSUMERS, PRODUCER_REGISTERS],
    )
    close(rings)
    if job.divided is not None and V.dependent_launch:
        gdc_wait()  # Later kernels wait only for this one, so it must not end before the decoding kernel.


@gluon.jit
def begin_beside_decoding(divided: gl.tensor, V: gl.constexpr) -> None:
    """Begin without waiting for the previous kernel, if that is a divided batch's decoding kernel.

    That kernel writes nothing that this one reads, and lets it start only once the planner and all before have ended.
    """
    if divided == 0:
        follow_previous_kernel(V)
    elif V.dependent_launch:
        # The fence drops what the L1 may still hold of an earlier call's list, as waiting would have done.
        gl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], gl.int32, is_pure=False, pack=1)
        gdc_launch_dependents()


@gluon.jit
def consume(job: Job, rings: Rings, holes: gl.shared_memory_descriptor, PART: gl.constexpr, V: gl.constexpr) -> None:
    """Attend with consumer `PART`'s rows of each item."""
    taken = 0
    work = await_work(rings.tickets, taken)
    while work.steps > 0:
        q_turn = taken * CONSUMERS + PART
        if PART == 0 or work.item.first + PART * ROWS < work.num_rows:
            if V.eight_bit:
                attend_in_eight_bits(job, work, rings, holes, q_turn, PART, V)
            else:
                attend(job, work, rings, holes, q_turn, PART, V)
        else:
            let_pass(work, rings, q_turn)
        taken += 1
        work = await_work(rings.tickets, taken)


@gluon.jit
def let_pass(work: Work, rings: Rings, q_turn: gl.tensor) -> None:
    """Release an item's tiles unread, for a consumer that has no rows in it."""
    take(rings.q, q_turn)
    release(rings.q, q_turn)
    for turn in range(work.turn, work.turn + work.steps):
        take(rings.k, turn)
        release(rings.k, turn)
        take(rings.v, turn)
        release(rings.v, turn)


@gluon.jit
def attend(
    job: Job,
    work: Work,
    rings: Rings,
    holes: gl.shared_memory_descriptor,
    q_turn: gl.tensor,
    PART: gl.constexpr,
    V: gl.constexpr,
) -> None:
    TILES: gl.constexpr = forward.Tiles(
        first_tile=first_tile, next_tile=next_tile, visible_scores=visible_scores, kept_weights=forward.all_weights
    )
    SCORES: gl.constexpr = product_layout(V.block_n)
    q = take(rings.q, q_turn)
    prescale = scale_at(job.k_scale, work.sequence.row, work.item.kv_head)
    if V.fp8 and job.q.pointer.dtype.element_ty == gl.bfloat16:
        prescale = prescale * convert_to_fp16(q, SCORES)

    bounds = bounds_of(job, work, prescale, PART, SCORES, V)
    reading = Reading(work=work, holes=holes, score_scale=job.score_scale)
    q_pieces = pieces_at(rings.q, slot_of(rings.q, q_turn), ROWS, pieces_of(V.qk))
    acc, weights, row_max, row_sum, turn = forward.sweep(TILES, reading, work, bounds, q_pieces, rings, work.turn, V)

    # The last tile's product with the values overlaps the writing of the lse.
    release(rings.q, q_turn)
    coming_acc = forward.start_values(acc, weights, rings, turn, V)
    factor = summarise(job, work, row_max, row_sum, PART, V)
    acc = await_sums(coming_acc, weights)
    release(rings.v, turn)
    store(job, work, joined(scale_rows(acc, factor), V.v.tile), 0, PART, V)


@gluon.jit
def attend_in_eight_bits(
    job: Job,
    work: Work,
    rings: Rings,
    holes: gl.shared_memory_descriptor,
    q_turn: gl.tensor,
    PART: gl.constexpr,
    V: gl.constexpr,
) -> None:
    scale = scale_at(job.k_scale, work.sequence.row, work.item.kv_head)
    q = e4m3_queries.codes_of(take(rings.q, q_turn), scale, V.block_n)
    release(rings.q, q_turn)
    bounds = bounds_of(job, work, scale, PART, layout_of(V.block_n), V)
    reading = Reading(work=work, holes=holes, score_scale=job.score_scale)
    sums = e4m3_queries.sweep(cursor_at, masked, reading, work, bounds, q, scale, rings, V)
    row_max, row_sum = max_and_sum(sums)
    factor = summarise(job, work, row_max, row_sum, PART, V)
    for INDEX in gl.static_range(len(sums.acc)):
        store(job, work, sums.acc[INDEX] * rows_like(factor, layout_of(WIDTH)), INDEX * WIDTH, PART, V)


@gluon.jit
def bounds_of(
    job: Job, work: Work, prescale: gl.tensor, PART: gl.constexpr, SCORES: gl.constexpr, V: gl.constexpr
) -> Bounds:
    sequence = work.sequence
    first = work.item.first + PART * ROWS
    last = gl.minimum(first + ROWS, work.num_rows) - 1
    start, stop = visible_keys(sequence, own_rows(work, PART, SCORES, V).number // V.group, job.mask)
    return Bounds(
        start=start,
        stop=stop,
        all_start=visible_keys(sequence, last // V.group, job.mask).start,
        all_stop=visible_keys(sequence, first // V.group, job.mask).stop,
        prescale=prescale,
    )


@gluon.jit
def convert_to_fp16(q: gl.shared_memory_descriptor, SCORES: gl.constexpr) -> gl.tensor:
    """Rewrite a tile that holds bf16 queries as fp16, and return the factor that restores each row of their scores."""
    fitted, restore = fit_fp16(q.load(product_layout(q.shape[1])).to(gl.bfloat16, bitcast=True))
    q.store(fitted)
    fence_async_shared()
    barrier()
    return rows_like(gl.max(restore, 1), SCORES)


@gluon.jit
def own_rows(work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Rows:
    """Return consumer `PART`'s rows, as a tile in `LAYOUT` has them."""
    number = work.item.first + PART * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows_numbered(work.sequence, work.item.kv_head, number, work.num_rows, V)


@gluon.jit
def words_of(reading: Reading, step: gl.tensor) -> gl.tensor:
    """Return a tile's words of holes. Every thread has them all."""
    return holes_at(reading.holes, reading.work.turn + step).load(
        gl.BlockedLayout([reading.holes.shape[1]], [32], [4], [0])
    )


@gluon.jit
def cursor_at(reading: Reading, step: gl.tensor, V: gl.constexpr) -> Cursor:
    if V.page_size:
        return Cursor(step, gl.reduce_or(words_of(reading, step), 0) != 0)
    else:
        return Cursor(step, step < 0)


@gluon.jit
def first_tile(reading: Reading, work: Work, V: gl.constexpr) -> Cursor:
    return cursor_at(reading, work.steps * 0, V)


@gluon.jit
def next_tile(reading: Reading, work: Work, cursor: Cursor, V: gl.constexpr) -> Cursor:
    return cursor_at(reading, cursor.step + 1, V)


@gluon.jit
def visible_scores(products: gl.tensor, reading: Reading, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    return masked(capped(products, bounds.prescale, V), reading, bounds, cursor, V)


@gluon.jit
def masked(scores: gl.tensor, reading: Reading, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Return the scores, with -inf for hidden keys. A tile that every row sees in full skips the mask."""
    first = reading.work.key_range.gap + first_slot(reading.work, cursor.step, V)
    if (first < bounds.all_start) | (first + V.block_n > bounds.all_stop) | cursor.has_holes:
        scores = gl.where(within(first, bounds.start, bounds.stop, columns_of(scores)), scores, NEG_INF)
        if V.page_size:
            if cursor.has_holes:
                scores = hide_holes(scores, words_of(reading, cursor.step))
    return scores


@gluon.jit
def hide_holes(scores: gl.tensor, words: gl.tensor) -> gl.tensor:
    varying, constant = columns_of(scores)
    word = varying * 0
    for INDEX in gl.static_range(scores.shape[1] // 32):
        own = gl.sum(gl.where(gl.arange(0, words.shape[0], words.type.layout) == INDEX, words, 0), 0)
        word = gl.where(constant // 32 == INDEX, own >> varying, word)
    return gl.where(word >> constant % 32 & 1 != 0, NEG_INF, scores)


@gluon.jit
def summarise(
    job: Job, work: Work, row_max: gl.tensor, row_sum: gl.tensor, PART: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """Write the lse and the stats, or a split's maximum and sum. Return the factor for each row's `acc`."""
    results = job.results
    item = work.item
    SCORES: gl.constexpr = row_max.type.layout.parent
    rows = own_rows(work, PART, SCORES, V)
    if job.lost.flags is not None:
        row_sum += nan_if_lost(job.lost, item.row, rows.token, rows.live)
    row_sum = spoil_if_overlong(row_sum, work.sequence, V)
    factor = gl.full_like(row_sum, 1.0)
    if item.splits == 1:
        sink_logit = None
        if results.sink_logits is not None:
            sink_logit = gl.load(results.sink_logits + rows.head * results.sinks_stride).to(gl.float32)
        factor, lse = normalise(row_max * results.score_scale, row_sum, sink_logit)
        index = heads_first_index(rows.outer, rows.head, rows.token, results.shape)
        write_summaries(results, index, rows.live, row_max, factor, lse)
    else:
        scratch = scratch_of(job.work_list, item)
        save_summaries(row_max, row_sum, scratch, cell_of(scratch, rows.number, item.split), rows.live, V)
    if V.fp8:
        factor *= scale_at(job.v_scale, item.row, item.kv_head)
    return factor


@gluon.jit
def store(
    job: Job, work: Work, result: gl.tensor, FIRST_DIM: gl.constexpr, PART: gl.constexpr, V: gl.constexpr
) -> None:
    """Write some dims of the rows' output, or of a split's sums."""
    SUMS: gl.constexpr = result.type.layout
    results = job.results
    if work.item.splits == 1:
        out = gl.convert_layout(result.to(results.out.dtype.element_ty), row_layout())
        out_rows = own_rows(work, PART, row_layout(), V)
        index = result_index(out_rows.outer, out_rows.head, out_rows.token, results.shape, V)
        store_rows(results.out, index, out_rows.live, FIRST_DIM, out, V.v)
    else:
        scratch = scratch_of(job.work_list, work.item)
        rows = own_rows(work, PART, SUMS, V)
        store_rows(scratch.partials, cell_of(scratch, rows.number, work.item.split), rows.live, FIRST_DIM, result, V.v)
