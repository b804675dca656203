"""Tile shapes and split counts. The rules come from sweeps on H100s and an H200; other GPUs get them shrunk to fit."""

from __future__ import annotations

from typing import NamedTuple

from ..._common.gpu import Gpu
from ..._common.integers import ceil_div, next_power_of_two
from ..problem import Layout, Problem

# Up to this many rows per KV head, one tile holds them all and the kernel is bound by memory.
MAX_DECODE_ROWS = 64
# Up to this many rows, plain fp32 multiply-adds keep up with memory.
MAX_SCALAR_ROWS = 8
# Bytes of K per tile. Decoding is fastest with just enough loads in flight to fill the bus, for then all blocks advance
# evenly. On an H100, a block draws at most 14 GB/s with TINY tiles, 22 with SMALL, 32 with NARROW and 41 with WIDE.
TINY, SMALL, NARROW, WIDE = 4096, 8192, 16384, 32768
NARROW_BYTES_PER_SECOND = 32e9
# Starting on a sequence takes a block about as long as reading this many keys.
LEAD_KEYS = 128
# Within a window of this size, rows differ too little for sharing to pay.
MIN_SHARED_REACH = 1024
# Of partial states, for one block to merge. More are quicker in a second kernel, which cannot follow shares.
MAX_SHARED_MERGE_FLOATS = 2**15
INVARIANT_SPLIT_KEYS = 256
MAX_INVARIANT_STATES = 256  # for each sequence and KV head


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Schedule(NamedTuple):
    tiles: Tiles
    max_splits: int
    split_keys: int  # the fewest keys that are worth a block
    shares: bool = False  # The splits are shares of the whole batch's keys, not of each row's.


def precision(problem: Problem) -> str:
    """Three bf16 parts hold all 24 bits of an fp32, so "bf16x6" is as accurate as "ieee" and runs on tensor cores."""
    if problem.tf32:
        return "tf32"
    return "bf16x6" if problem.full_fp32 and problem.rows > MAX_SCALAR_ROWS else "ieee"


def schedule(problem: Problem, gpu: Gpu) -> Schedule:
    options = problem.options
    if problem.rows > (MAX_SCALAR_ROWS if problem.full_fp32 else MAX_DECODE_ROWS):
        tiles = _fit(_prefill_tiles(problem, gpu), problem, gpu)
        chosen = _in_waves(tiles, problem, gpu.multiprocessors * (2 if tiles.warps == 4 else 1))
        if options.batch_invariant:
            return Schedule(tiles, 1, tiles.keys)
    elif options.batch_invariant:
        splits = min(max(gpu.multiprocessors // problem.kv_heads, 4), 32, MAX_INVARIANT_STATES // problem.rows)
        chosen = Schedule(_decode_tiles(problem, gpu, NARROW, 4), splits, INVARIANT_SPLIT_KEYS)
    else:
        chosen = _shares(problem, gpu) or _decode(problem, gpu)
    if options.num_splits:
        chosen = chosen._replace(max_splits=options.num_splits)
    one_tile = problem.rows <= chosen.tiles.rows
    if (problem.packed and not chosen.shares) or (options.batch_invariant and not one_tile):
        return chosen._replace(max_splits=1)
    return chosen


def _decode_tiles(problem: Problem, gpu: Gpu, key_bytes: int, warps: int) -> Tiles:
    # Tensor cores take 16 rows at a time. Without them, padding is wasted work.
    rows = max(next_power_of_two(problem.rows), 1 if problem.full_fp32 else 16)
    row_bytes = problem.block_d if problem.fp8 else problem.row_bytes
    return _fit(Tiles(rows, min(max(key_bytes // row_bytes, 16), 128), warps, 3), problem, gpu)


def _fp8_tiles(problem: Problem, gpu: Gpu) -> tuple[Tiles, int]:
    """And blocks for each multiprocessor. A byte takes twice the instructions, so it takes eight warps to keep up."""
    if problem.rows > 16:
        return _decode_tiles(problem, gpu, SMALL, 4), 2
    return _decode_tiles(problem, gpu, SMALL if problem.page_size else TINY, 2), 4


def _shares(problem: Problem, gpu: Gpu) -> Schedule | None:
    """For rows whose lengths only the device knows."""
    if not problem.indirect or problem.options.num_splits:
        return None
    if problem.fp8:
        tiles, blocks = _fp8_tiles(problem, gpu)
    elif 0 < problem.page_size < 8:  # Finding so many pages takes time, which wide tiles have more of.
        tiles, blocks = _decode_tiles(problem, gpu, WIDE, 4), 1
    elif problem.page_size and problem.rows <= 16 and problem.row_bytes <= 256:  # Twice the warps hide the addressing.
        tiles, blocks = _decode_tiles(problem, gpu, SMALL, 4), 2
    elif problem.sequences > 2 * gpu.multiprocessors or 4 * problem.kv_heads > gpu.multiprocessors:
        # Two blocks on a multiprocessor hide each other's start on a sequence, but end less evenly than one.
        tiles, blocks = _decode_tiles(problem, gpu, NARROW, 4), 2
    else:
        tiles, blocks = _decode_tiles(problem, gpu, NARROW, 4), 1
    most = max(blocks * gpu.multiprocessors // problem.kv_heads, 1)
    # If it costs few blocks, rows of equal length get whole shares, or shares whole rows, which spares merging.
    even = (n for n in range(most, most - most // 16 - 1, -1) if n % problem.batch == 0 or problem.batch % n == 0)
    parts = next(even, most)
    merged = (parts // problem.batch + 1) * problem.rows * problem.block_d
    pays = problem.batch > 1 and problem.reach > MIN_SHARED_REACH and merged <= MAX_SHARED_MERGE_FLOATS
    fits = problem.rows <= tiles.rows
    return Schedule(tiles, parts, tiles.keys, shares=True) if fits and (pays or problem.packed) else None


def _decode(problem: Problem, gpu: Gpu) -> Schedule:
    def tiles(key_bytes: int, warps: int) -> Tiles:
        return _decode_tiles(problem, gpu, key_bytes, warps)

    units = gpu.multiprocessors
    splits, load = units // problem.sequences, problem.sequences / units
    if problem.fp8 and not problem.full_fp32:
        chosen, blocks = _fp8_tiles(problem, gpu)
        return _in_waves(chosen, problem, blocks * units)
    if problem.full_fp32:
        return _in_waves(tiles(WIDE, 4), problem, units)
    if problem.rows <= 16 and (0.58 < load < 0.8 or 1 < load <= 4):  # One block to a multiprocessor ends unevenly.
        doubled = 2 * units // problem.sequences  # the splits for two
        if doubled * load >= 1.75:
            return Schedule(tiles(NARROW, 4), doubled, 192)
        if problem.row_bytes <= 256 and problem.page_size and load <= 1.6:  # More warps hide the addressing.
            return Schedule(tiles(SMALL, 4), doubled + 1, 256)
        if problem.row_bytes <= 256:  # Blocks of one warp all run at once, and each at the same pace.
            return Schedule(tiles(TINY, 1), 4 * units // problem.sequences, 64)
    if splits:  # at most one block per multiprocessor
        blocks = problem.sequences * splits
        slowed = problem.rows > 16 and splits > 1 and blocks < 0.96 * units  # Such blocks draw a fifth less.
        fills_bus = blocks * NARROW_BYTES_PER_SECOND > gpu.bandwidth and not slowed
        single = tiles(NARROW if fills_bus and load < 0.95 and not problem.page_size else WIDE, 4)
        return Schedule(single, splits, single.keys)
    return _in_waves(tiles(WIDE if problem.rows <= 32 and load <= 4 else NARROW, 4), problem, units)


def _prefill_tiles(problem: Problem, gpu: Gpu) -> Tiles:
    if problem.full_fp32:
        return Tiles(32 if problem.block_d <= 128 and problem.rows > 16 else 16, 32, 4, 2)  # Larger ones spill.
    if problem.element_size == 4 or problem.kv_layout < Layout.ROWS_ALIGNED:
        return Tiles(64, 32, 4 if problem.block_d <= 128 else 8, 2)  # Both need twice the registers.
    if problem.block_d == 256:
        return Tiles(128, 64, 8, 2)
    if problem.rows <= 128:
        return Tiles(128, 64, 8, 3)
    # The large tile leaves room for one block per multiprocessor, so nothing hides its start and end.
    long_rows = min(problem.queries // 2, problem.options.window_left + 1) >= 3072  # keys, on average
    if problem.block_d == 128 and long_rows and not (problem.fp8 or problem.page_size) and gpu.is_hopper:
        return Tiles(128, 128, 8, 3)
    return Tiles(64, 64, 4, 3)


def _in_waves(tiles: Tiles, problem: Problem, slots: int) -> Schedule:
    """Split the keys so that the last wave of blocks is nearly full, if there are few waves."""
    items = problem.items(tiles.rows)
    if items >= 3 * slots:
        return Schedule(tiles, 1, tiles.keys)

    def cost(splits: int) -> float:
        waves = ceil_div(items * splits, slots)
        return waves / splits * 1.06**waves  # Each wave starts and drains its pipelines.

    splits = min(range(1, 4 * slots // items + 1), key=cost)
    return Schedule(tiles, splits, 1024 if items * splits > slots else max(tiles.keys, 2 * tiles.rows))


def gradient_tiles(problem: Problem, gpu: Gpu) -> tuple[Tiles, Tiles]:
    """For the queries' kernel, and for the keys'. In the second, a tile's `rows` are keys, and its `keys` queries."""
    if problem.element_size == 4 or min(problem.q_layout, problem.kv_layout) < Layout.ROWS_ALIGNED:
        both = (Tiles(32 if problem.block_d <= 128 else 16, 16, 4, 2),) * 2
    elif problem.block_d == 256 and gpu.has_tensor_memory:  # These keep more copies in shared memory.
        both = Tiles(64, 32, 4, 2), Tiles(64, 32, 8, 2)
    elif problem.block_d == 256:
        both = Tiles(128, 32, 8, 2), Tiles(64, 64, 8, 2)
    elif problem.block_d == 128:
        both = Tiles(64, 64, 4, 2), Tiles(64, 64 if gpu.is_hopper else 32, 4, 2)
    else:
        both = Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)
    return _fit(both[0], problem, gpu, resident=2), _fit(both[1], problem, gpu, resident=2)


def team_size(problem: Problem, gpu: Gpu, blocks: int) -> int:
    """How many query heads one block of the keys' kernel sums over, given its `blocks` when that is all of a group."""
    sizes = [size for size in range(1, problem.group + 1) if problem.group % size == 0]
    return max((size for size in sizes if blocks * (problem.group // size) >= 2 * gpu.multiprocessors), default=1)


def _fit(tiles: Tiles, problem: Problem, gpu: Gpu, resident: int = 1) -> Tiles:
    """`resident` tiles of rows stay in shared memory throughout."""
    while _shared_bytes(tiles, problem, gpu, resident) > gpu.shared_memory:
        if tiles.keys > 32:
            tiles = tiles._replace(keys=tiles.keys // 2)
        elif tiles.stages > 2:
            tiles = tiles._replace(stages=2)
        elif tiles.keys > 16:
            tiles = tiles._replace(keys=16)
        else:
            tiles = tiles._replace(rows=tiles.rows // 2)
    return tiles


def _shared_bytes(tiles: Tiles, problem: Problem, gpu: Gpu, resident: int) -> int:
    """An estimate that the tests check. Asynchronous tensor cores (sm_90, sm_100) hold one more buffer of K and V."""
    asynchronous = gpu.has_async_products and tiles.rows >= 64 and not problem.full_fp32
    buffers = tiles.stages if asynchronous else tiles.stages - 1
    weights = 0 if asynchronous and problem.element_size == 2 else tiles.rows * tiles.keys * 4
    return (resident * tiles.rows + 2 * buffers * tiles.keys) * problem.row_bytes + resident * weights + 2048
