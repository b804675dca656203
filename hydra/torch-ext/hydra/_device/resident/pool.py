"""Bringing the chosen pages from host memory into the GPU's frames.

Frames are replaced in turn, from the hand on, passing over those whose page is chosen again.
"""

import triton
import triton.language as tl

from ..._common.device.ptx import follow_previous_kernel


@triton.jit
def hydra_resident_place(
    table: tl.tensor,
    ends: tl.tensor,
    frames: tl.tensor,
    holders: tl.tensor,
    hands: tl.tensor,
    fetched: tl.tensor,
    kept: tl.tensor,
    wanted: tl.tensor,
    moves: tl.tensor,
    width: tl.tensor,
    room: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Rewrites a stream's table from pages to frames, and lists in `moves` the frames that await their page.

    Pages and frames are numbered across streams. `kept` is zero before and after.
    """
    follow_previous_kernel(V)
    stream = tl.program_id(0)
    table, wanted, moves = table + stream * width, wanted + stream * width, moves + stream * width
    listed, hand = tl.cdiv(tl.load(ends + stream), V.page_size), tl.load(hands + stream)

    misses = 0
    for start in tl.range(0, listed, V.chunk, num_stages=1):
        at = start + tl.arange(0, V.chunk)
        frame = tl.load(frames + tl.load(table + at, at < listed, 0), at < listed, -1)
        missing = ((at < listed) & (frame < 0)).to(tl.int32)
        place = misses + tl.cumsum(missing) - 1
        misses += tl.sum(missing)
        tl.store(kept + frame, 1, frame >= 0)
        tl.store(table + at, frame, frame >= 0)
        tl.store(wanted + place, at, missing != 0)
    tl.store(fetched + stream, misses)
    tl.debug_barrier()

    found = 0
    for start in tl.range(0, room, 2 * V.chunk, num_stages=1):
        turn = start + tl.arange(0, 2 * V.chunk)
        victim = stream * room + (hand + turn) % room
        free = tl.load(kept + victim, turn < room, 1) == 0
        miss = found + tl.cumsum(free.to(tl.int32)) - 1
        found += tl.sum(free.to(tl.int32))
        tl.store(kept + victim, 0, turn < room)
        taken = free & (miss < misses)
        entry = table + tl.load(wanted + miss, taken, 0)
        page, evicted = tl.load(entry, taken, 0), tl.load(holders + victim, taken, -1)
        tl.debug_barrier()  # Several threads may read one entry.
        tl.store(frames + evicted, -1, evicted >= 0)
        tl.store(frames + page, victim, taken)
        tl.store(holders + victim, page, taken)
        tl.store(entry, victim, taken)
        tl.store(moves + miss, victim, taken)
        tl.store(hands + stream + turn * 0, (hand + turn + 1) % room, taken & (miss == misses - 1))


@triton.jit
def hydra_resident_fetch(
    keys: tl.tensor,
    values: tl.tensor,
    pool_keys: tl.tensor,
    pool_values: tl.tensor,
    holders: tl.tensor,
    fetched: tl.tensor,
    moves: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    V: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = V.page_size * V.dim.size
    follow_previous_kernel(V)
    stream = tl.program_id(0) // parts
    for move in tl.range(tl.program_id(0) % parts, tl.load(fetched + stream), parts, num_stages=1):
        frame = tl.load(moves + stream * width + move)
        source, target = tl.load(holders + frame).to(tl.int64) * SIZE, frame.to(tl.int64) * SIZE
        for start in tl.range(0, SIZE, V.chunk, num_stages=1):
            at = start + tl.arange(0, V.chunk)
            k, v = tl.load(keys + source + at, at < SIZE), tl.load(values + source + at, at < SIZE)
            tl.store(pool_keys + target + at, k, at < SIZE)
            tl.store(pool_values + target + at, v, at < SIZE)
