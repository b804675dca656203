"""Bringing the chosen pages from host memory into the GPU's frames.

Frames are replaced in turn, as by the hand of a clock, which passes over those whose page is chosen again.
"""

import triton
import triton.language as tl

from ..._common.device.ptx import follow_previous_kernel


@triton.jit
def hydra_resident_place(
    block_table: tl.tensor,
    kv_lengths: tl.tensor,
    page_frames: tl.tensor,
    frame_pages: tl.tensor,
    hands: tl.tensor,
    fetched: tl.tensor,
    in_use: tl.tensor,
    missed_entries: tl.tensor,
    frames_to_fill: tl.tensor,
    table_width: tl.tensor,
    frames: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Rewrite a KV row's block table from pages to frames, and list the frames that await their page.

    Pages and frames are numbered through all KV rows. `in_use` is zero before and after.
    """
    follow_previous_kernel(V)
    kv_row = tl.program_id(0)
    block_table += kv_row * table_width
    missed_entries += kv_row * table_width
    frames_to_fill += kv_row * table_width
    entries = tl.cdiv(tl.load(kv_lengths + kv_row), V.page_size)
    hand = tl.load(hands + kv_row)

    # The first pass marks the frames whose page is chosen again, and lists the entries whose page has no frame.
    misses = 0
    for start in tl.range(0, entries, V.chunk, num_stages=1):
        at = start + tl.arange(0, V.chunk)
        chosen_page = tl.load(block_table + at, at < entries, 0)
        frame = tl.load(page_frames + chosen_page, at < entries, -1)
        missing = ((at < entries) & (frame < 0)).to(tl.int32)
        place = misses + tl.cumsum(missing) - 1
        misses += tl.sum(missing)
        tl.store(in_use + frame, 1, frame >= 0)
        tl.store(block_table + at, frame, frame >= 0)
        tl.store(missed_entries + place, at, missing != 0)
    tl.store(fetched + kv_row, misses)
    tl.debug_barrier()

    # The second pass goes once around from the hand, and gives the nth unmarked frame to the nth miss.
    free_frames = 0
    for start in tl.range(0, frames, 2 * V.chunk, num_stages=1):
        turn = start + tl.arange(0, 2 * V.chunk)
        victim = kv_row * frames + (hand + turn) % frames
        free = tl.load(in_use + victim, turn < frames, 1) == 0
        miss = free_frames + tl.cumsum(free.to(tl.int32)) - 1
        free_frames += tl.sum(free.to(tl.int32))
        tl.store(in_use + victim, 0, turn < frames)
        taken = free & (miss < misses)
        entry = block_table + tl.load(missed_entries + miss, taken, 0)
        page = tl.load(entry, taken, 0)
        evicted = tl.load(frame_pages + victim, taken, -1)
        tl.debug_barrier()  # Several threads may read one entry.
        tl.store(page_frames + evicted, -1, evicted >= 0)
        tl.store(page_frames + page, victim, taken)
        tl.store(frame_pages + victim, page, taken)
        tl.store(entry, victim, taken)
        tl.store(frames_to_fill + miss, victim, taken)
        # The hand stops after the last frame that is taken. `turn * 0` gives its address the shape of the mask.
        tl.store(hands + kv_row + turn * 0, (hand + turn + 1) % frames, taken & (miss == misses - 1))


@triton.jit
def hydra_resident_fetch(
    keys: tl.tensor,
    values: tl.tensor,
    pool_keys: tl.tensor,
    pool_values: tl.tensor,
    frame_pages: tl.tensor,
    fetched: tl.tensor,
    frames_to_fill: tl.tensor,
    table_width: tl.tensor,
    parts: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Copy the missing pages into their frames. The `parts` programs of a KV row take its pages in turn."""
    PAGE_ELEMENTS: tl.constexpr = V.page_size * V.dim.size
    follow_previous_kernel(V)
    kv_row = tl.program_id(0) // parts
    part = tl.program_id(0) % parts
    for miss in tl.range(part, tl.load(fetched + kv_row), parts, num_stages=1):
        frame = tl.load(frames_to_fill + kv_row * table_width + miss)
        source = tl.load(frame_pages + frame).to(tl.int64) * PAGE_ELEMENTS
        target = frame.to(tl.int64) * PAGE_ELEMENTS
        for start in tl.range(0, PAGE_ELEMENTS, V.chunk, num_stages=1):
            at = start + tl.arange(0, V.chunk)
            k = tl.load(keys + source + at, at < PAGE_ELEMENTS)
            v = tl.load(values + source + at, at < PAGE_ELEMENTS)
            tl.store(pool_keys + target + at, k, at < PAGE_ELEMENTS)
            tl.store(pool_values + target + at, v, at < PAGE_ELEMENTS)
