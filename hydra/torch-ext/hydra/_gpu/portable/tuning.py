"""Tile shapes and split counts. The rules come from sweeps on H100s and an H200; other GPUs get them shrunk to fit.

Each rule names the sweep that times it against its alternatives: `python hydra/benchmarks/sweep.py NAME`.
"""

from __future__ import annotations

from typing import NamedTuple

from ..._common.gpu import Gpu
from ..._common.integers import ceil_div, next_power_of_two
from ..problem import LONG_PROMPT, MAX_DECODE_ROWS, Layout, Problem

# Up to this many rows, plain fp32 multiply-adds keep up with memory.
MAX_SCALAR_ROWS = 8
# Tensor cores take this many rows at a time.
MMA_ROWS = 16

# These are bytes of K per tile. Decoding is fastest with just enough loads in flight to fill the bus, for then all
# blocks advance evenly. Each comment gives the most that one block draws on an H100.
TINY = 4096  # 14 GB/s
SMALL = 8192  # 22 GB/s
NARROW = 16384  # 32 GB/s
WIDE = 32768  # 41 GB/s
NARROW_BYTES_PER_SECOND = 32e9
# On a *fast bus*, such as the H200's, that is less than a multiprocessor's part. Blocks that would fall short there get
# this many stages, which keep more bytes in flight.
FAST_BUS_STAGES = 4
# Only keys of at most this many bytes take the SMALL and TINY tiles of a 16-bit cache.
MAX_SMALL_KEY_BYTES = 256

# The `decode` sweep covers this group. The *load* is the number of sequences for each multiprocessor.
# Between these loads, whole blocks are too few for NARROW tiles to fill the bus, and end too unevenly with WIDE ones.
MIN_SPARSE_LOAD = 0.58
MAX_SPARSE_LOAD = 0.8
# From this load on, single blocks take WIDE tiles even if NARROW ones would fill the bus.
MIN_WIDE_LOAD = 0.95
# Up to this load, small blocks can all run at once, which leaves no tail. Beyond it, blocks run in waves.
MAX_RESIDENT_LOAD = 4
# Two blocks on each multiprocessor pay only if the splits come this close to two.
MIN_LOAD_FOR_TWO = 1.75
# Up to this load, a short window on pages gains more from warps that hide its addressing than from blocks of one warp.
MAX_PAGED_LOAD = 1.6
# NARROW tiles need this share of the multiprocessors on a fast bus, and in split blocks of many rows, which draw less.
MIN_BUSY_SHARE = 0.96
# A split of a short window on pages or in FP8 has this many keys. Shorter splits would take longer to merge.
WINDOW_SPLIT_KEYS = 64

# Starting on a sequence takes a block about as long as reading this many keys.
LEAD_KEYS = 128

# The `shares` sweep covers this group.
# One block merges this many floats of partial states. More are quicker in a second kernel, which cannot follow shares.
MAX_SHARED_MERGE_FLOATS = 2**15
# With pages smaller than this, finding them takes time, which wide tiles have more of.
MIN_QUICK_PAGE_SIZE = 8

# The `prefill` sweep covers this group.
# The large tile leaves room for one block per multiprocessor, so nothing hides its start and end. It takes rows that
# see this many keys on average to make up for that.
MIN_LARGE_TILE_KEYS = 3072
# From this many waves of blocks on, a partly empty last wave costs too little to split the keys for.
MANY_WAVES = 3
# Each wave starts and drains its pipelines, which the choice of splits counts as this factor.
WAVE_COST = 1.06
# A split that adds a wave must have this many keys.
EXTRA_WAVE_KEYS = 1024

# With less shared memory than this, tensor cores have no room for a pipeline of 512 dims in fp32.
MIN_SHARED_FOR_WIDEST = 160 * 1024

# A batch-invariant row gets a split for every so many of its keys.
INVARIANT_SPLIT_KEYS = 256
# Such a call keeps at most this many partial states for each sequence and KV head.
MAX_INVARIANT_STATES = 256


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Schedule(NamedTuple):
    tiles: Tiles
    max_splits: int
    split_keys: int  # Fewer keys than these are not worth a block.
    shares: bool = False  # The splits are shares of the whole batch's keys, not of each row's.
    # Each block has a multiprocessor to itself. Under dependent launch, the previous kernel still occupies some
    # multiprocessors, so blocks would pair up on the others, and the call would wait for the pairs. Sweep: `bandwidth`.
    exclusive: bool = False


class Residency(NamedTuple):
    """Tiles, and how many blocks of them each multiprocessor should run at once."""

    tiles: Tiles
    blocks: int


def precision(problem: Problem) -> str:
    """Return the precision of the matrix products.

    Three bf16 parts hold all 24 bits of an fp32, so "bf16x6" is as accurate as "ieee" and runs on tensor cores.
    """
    if problem.tf32:
        return "tf32"
    return "bf16x6" if problem.full_fp32 and problem.rows > MAX_SCALAR_ROWS else "ieee"


def schedule(problem: Problem, gpu: Gpu) -> Schedule:
    """Return the forward pass's tiles, and how it may split the keys among blocks."""
    options = problem.options
    if problem.prompt:
        tiles, _ = prefill_residency(problem._replace(queries=max(problem.queries, LONG_PROMPT)), gpu)
        return Schedule(tiles, max_splits=1, split_keys=tiles.keys)
    if problem.rows > (MAX_SCALAR_ROWS if problem.full_fp32 else MAX_DECODE_ROWS):
        tiles, blocks = prefill_residency(problem, gpu)
        if options.batch_invariant:
            return Schedule(tiles, max_splits=1, split_keys=tiles.keys)
        chosen = _in_waves(tiles, problem, slots=blocks * gpu.multiprocessors)
    elif options.batch_invariant:
        chosen = _invariant_decode(problem, gpu)
    else:
        chosen = _shares(problem, gpu) or _decode(problem, gpu)
    if options.num_splits:
        chosen = chosen._replace(max_splits=options.num_splits, exclusive=False)
    packed_without_shares = problem.packed and not chosen.shares
    invariant_over_tiles = options.batch_invariant and problem.rows > chosen.tiles.rows
    if packed_without_shares or invariant_over_tiles:
        return chosen._replace(max_splits=1)
    return chosen


def decode_tiles(problem: Problem, gpu: Gpu, key_bytes: int, warps: int = 4) -> Tiles:
    """Return tiles that hold all the rows of a KV head and about `key_bytes` of K, as far as they fit."""
    # Without tensor cores, padding is wasted work.
    rows = max(next_power_of_two(problem.rows), 1 if problem.full_fp32 else MMA_ROWS)
    bytes_per_key = problem.block_d if problem.fp8 else problem.row_bytes
    keys = min(max(key_bytes // bytes_per_key, 16), 128)
    if problem.block_d == 512:  # Fewer warps would spill the queries and their sums.
        warps = 4 if rows <= MMA_ROWS else 8
    return _fit(Tiles(rows=rows, keys=keys, warps=warps, stages=3), problem, gpu)


def _has_fast_bus(gpu: Gpu) -> bool:
    return gpu.bandwidth > gpu.multiprocessors * NARROW_BYTES_PER_SECOND


def _invariant_decode(problem: Problem, gpu: Gpu) -> Schedule:
    """Return a schedule that ignores the batch size. It has splits enough for a batch of one to fill the GPU."""
    to_fill_gpu = max(gpu.multiprocessors // problem.kv_heads, 4)
    splits = min(to_fill_gpu, 32, MAX_INVARIANT_STATES // problem.rows)
    return Schedule(decode_tiles(problem, gpu, NARROW), max_splits=splits, split_keys=INVARIANT_SPLIT_KEYS)


def _fp8_residency(problem: Problem, gpu: Gpu) -> Residency:
    """Give each multiprocessor eight warps, because a byte of FP8 takes twice the instructions. Sweep: `decode`."""
    if problem.rows > MMA_ROWS:
        return Residency(decode_tiles(problem, gpu, SMALL), blocks=2)
    return Residency(decode_tiles(problem, gpu, SMALL if problem.page_size else TINY, warps=2), blocks=4)


def _shares(problem: Problem, gpu: Gpu) -> Schedule | None:
    """Return a schedule that gives blocks equal shares of the batch's keys, or None if that does not pay.

    Shares even out rows whose lengths only the device knows, and cost a merge within one block. Sweep: `shares`.
    """
    if not problem.indirect or problem.options.num_splits:
        return None
    tiles, blocks = _shared_residency(problem, gpu)
    if problem.rows > tiles.rows:
        return None
    if _has_fast_bus(gpu) and _takes_small_tiles(problem, gpu):  # Sweep: `bandwidth`.
        tiles = _fit(tiles._replace(stages=FAST_BUS_STAGES), problem, gpu)
    shares = _even_shares(problem.batch, most=max(blocks * gpu.multiprocessors // problem.kv_heads, 1))
    merged_floats = (shares // problem.batch + 1) * problem.rows * problem.block_d
    pays = problem.batch > 1 and not problem.has_short_window and merged_floats <= MAX_SHARED_MERGE_FLOATS
    if pays or problem.packed:  # A packed batch has no other way to split its keys.
        exclusive = blocks == 1 and not problem.packed  # One kernel must serve packed batches of all sizes.
        return Schedule(tiles, max_splits=shares, split_keys=tiles.keys, shares=True, exclusive=exclusive)
    return None


def _shared_residency(problem: Problem, gpu: Gpu) -> Residency:
    if problem.fp8:
        return _fp8_residency(problem, gpu)
    if _takes_small_tiles(problem, gpu):
        return Residency(decode_tiles(problem, gpu, SMALL), blocks=2)
    if 0 < problem.page_size < MIN_QUICK_PAGE_SIZE:
        return Residency(decode_tiles(problem, gpu, WIDE), blocks=1)
    # Two blocks on a multiprocessor hide each other's start on a sequence, but end less evenly than one.
    many_starts = problem.sequences > 2 * gpu.multiprocessors
    few_shares = 4 * problem.kv_heads > gpu.multiprocessors
    return Residency(decode_tiles(problem, gpu, NARROW), blocks=2 if many_starts or few_shares else 1)


def _takes_small_tiles(problem: Problem, gpu: Gpu) -> bool:
    """Return whether a 16-bit cache gets two blocks of SMALL tiles on each multiprocessor.

    Twice the warps hide the addressing of pages, and on a fast bus the start on each sequence.
    """
    if problem.fp8 or problem.rows > MMA_ROWS or problem.row_bytes > MAX_SMALL_KEY_BYTES:
        return False
    return problem.page_size >= MIN_QUICK_PAGE_SIZE if problem.page_size else _has_fast_bus(gpu)


def _even_shares(batch: int, most: int) -> int:
    """Return a number of shares that divides the batch or is a multiple of it, or else `most`.

    Rows of equal length then get whole shares, or shares whole rows. That spares merging, and is worth up to a
    sixteenth of the blocks.
    """
    fewest = most - most // 16
    for shares in range(most, fewest - 1, -1):
        if shares % batch == 0 or batch % shares == 0:
            return shares
    return most


def _decode(problem: Problem, gpu: Gpu) -> Schedule:
    """Return a schedule that fills the bus with blocks that end together. Sweeps: `decode` and `bandwidth`."""
    if problem.full_fp32:
        return _in_waves(decode_tiles(problem, gpu, WIDE), problem, slots=gpu.multiprocessors)
    if problem.fp8 or problem.page_size:
        tiles, blocks = _shared_residency(problem, gpu)
        if problem.has_short_window:
            return _short_window(tiles, problem, gpu, blocks)
        exclusive = blocks == 1 and problem.items(tiles.rows) <= gpu.multiprocessors
        return _in_waves(tiles, problem, slots=blocks * gpu.multiprocessors)._replace(exclusive=exclusive)
    load = problem.sequences / gpu.multiprocessors
    if problem.rows <= MMA_ROWS and _ends_unevenly(load) and (chosen := _several_blocks_each(problem, gpu, load)):
        return chosen
    if problem.sequences <= gpu.multiprocessors:
        return _one_block_each(problem, gpu, load)
    # A block with WIDE tiles draws more than its share of the bus, which suits a few waves.
    wide = problem.rows <= 2 * MMA_ROWS and load <= MAX_RESIDENT_LOAD
    return _in_waves(decode_tiles(problem, gpu, WIDE if wide else NARROW), problem, slots=gpu.multiprocessors)


def _short_window(tiles: Tiles, problem: Problem, gpu: Gpu, blocks: int) -> Schedule:
    """Return a schedule whose blocks all run at once, since the keys are too few for waves. Sweep: `decode`."""
    load = problem.items(tiles.rows) / gpu.multiprocessors
    small = not problem.fp8 and problem.rows <= MMA_ROWS and problem.row_bytes <= MAX_SMALL_KEY_BYTES
    if small and load > MAX_PAGED_LOAD:
        tiles = decode_tiles(problem, gpu, TINY, warps=1)
        splits = int(MAX_RESIDENT_LOAD / load)
    elif small and load > 1:
        splits = 2
    else:
        splits = int(blocks / load)
    return Schedule(tiles, max_splits=max(splits, 1), split_keys=max(tiles.keys, WINDOW_SPLIT_KEYS))


def _ends_unevenly(load: float) -> bool:
    """Return whether no number of splits fills the GPU with one block on each multiprocessor."""
    leaves_many_idle = MIN_SPARSE_LOAD < load < MAX_SPARSE_LOAD
    leaves_a_tail = 1 < load <= MAX_RESIDENT_LOAD
    return leaves_many_idle or leaves_a_tail


def _several_blocks_each(problem: Problem, gpu: Gpu, load: float) -> Schedule | None:
    """Return a schedule of smaller blocks that all run at once, or None if the keys are too wide for such blocks."""
    splits_for_two = 2 * gpu.multiprocessors // problem.sequences
    if splits_for_two * load >= MIN_LOAD_FOR_TWO:
        return Schedule(decode_tiles(problem, gpu, NARROW), max_splits=splits_for_two, split_keys=192)
    if problem.row_bytes > MAX_SMALL_KEY_BYTES:
        return None
    # Blocks of one warp all run at once, and each at the same pace.
    splits_for_four = 4 * gpu.multiprocessors // problem.sequences
    return Schedule(decode_tiles(problem, gpu, TINY, warps=1), max_splits=splits_for_four, split_keys=64)


def _one_block_each(problem: Problem, gpu: Gpu, load: float) -> Schedule:
    """Return a schedule with at most one block on each multiprocessor.

    NARROW tiles keep the blocks in step, but WIDE ones draw more where the blocks cannot fill the bus otherwise.
    """
    splits = gpu.multiprocessors // problem.sequences
    blocks = problem.sequences * splits
    all_busy = blocks >= MIN_BUSY_SHARE * gpu.multiprocessors
    if _has_fast_bus(gpu) and all_busy and problem.rows <= MMA_ROWS:
        tiles = _fit(decode_tiles(problem, gpu, NARROW)._replace(stages=FAST_BUS_STAGES), problem, gpu)
        if problem.block_d == 512:  # A step's products take so long that it needs more keys, and warps to hide them.
            tiles = _fit(decode_tiles(problem, gpu, WIDE)._replace(warps=8), problem, gpu)
        return Schedule(tiles, max_splits=splits, split_keys=tiles.keys, exclusive=True)
    slowed = problem.rows > MMA_ROWS and splits > 1 and not all_busy
    fills_bus = blocks * NARROW_BYTES_PER_SECOND > gpu.bandwidth and not slowed
    narrow = fills_bus and load < MIN_WIDE_LOAD
    tiles = decode_tiles(problem, gpu, NARROW if narrow else WIDE)
    return Schedule(tiles, max_splits=splits, split_keys=tiles.keys, exclusive=True)


def prefill_residency(problem: Problem, gpu: Gpu) -> Residency:
    tiles = _fit(_prefill_tiles(problem, gpu), problem, gpu)
    return Residency(tiles, blocks=2 if tiles.warps == 4 else 1)


def _prefill_tiles(problem: Problem, gpu: Gpu) -> Tiles:
    """Return tiles that weigh fewer reads of the keys against registers and blocks in flight. Sweep: `prefill`."""
    if problem.full_fp32:
        rows = 32 if problem.block_d <= 128 and problem.rows > MMA_ROWS else 16  # Larger tiles spill.
        return Tiles(rows=rows, keys=32, warps=4, stages=2)
    if problem.element_size == 4 or problem.kv_layout < Layout.ROWS_ALIGNED:  # Both need twice the registers.
        rows = 32 if problem.block_d == 512 else 64
        return Tiles(rows=rows, keys=32, warps=4 if problem.block_d <= 128 else 8, stages=2)
    if problem.block_d == 512:
        return Tiles(rows=64, keys=32, warps=8, stages=2)
    if problem.block_d == 256:
        return Tiles(rows=128, keys=64, warps=8, stages=2)
    if problem.rows <= 128:  # One tile holds all the rows, so the keys are read once.
        return Tiles(rows=128, keys=64, warps=8, stages=3)
    if problem.attn_mask:  # A third stage would leave no room for a second block.
        return Tiles(rows=64, keys=64, warps=4, stages=2)
    mean_keys = min(problem.queries // 2, problem.options.window_left + 1, problem.max_visible_keys)
    plain_cache = not (problem.fp8 or problem.page_size)
    if gpu.is_hopper and problem.block_d == 128 and plain_cache and mean_keys >= MIN_LARGE_TILE_KEYS:
        return Tiles(rows=128, keys=128, warps=8, stages=3)
    return Tiles(rows=64, keys=64, warps=4, stages=3)


def _in_waves(tiles: Tiles, problem: Problem, slots: int) -> Schedule:
    """Split the keys so that the last wave of `slots` blocks is nearly full, if there are few waves.

    Sweeps: `decode` and `prefill`.
    """
    items = problem.items(tiles.rows)
    if items >= MANY_WAVES * slots:
        return Schedule(tiles, max_splits=1, split_keys=tiles.keys)

    def cost(splits: int) -> float:
        waves = ceil_div(items * splits, slots)
        return waves / splits * WAVE_COST**waves

    most_splits = (MANY_WAVES + 1) * slots // items
    splits = min(range(1, most_splits + 1), key=cost)
    one_wave = items * splits <= slots
    split_keys = max(tiles.keys, 2 * tiles.rows) if one_wave else EXTRA_WAVE_KEYS
    return Schedule(tiles, max_splits=splits, split_keys=split_keys)


def gradient_tiles(problem: Problem, gpu: Gpu) -> tuple[Tiles, Tiles]:
    """Return the tiles of the queries' kernel and of the keys'. In the second, `rows` are keys, and `keys` queries.

    Larger tiles read the other side less often, but take more registers and shared memory. Sweep: `gradient-tiles`.
    """
    if problem.element_size == 4 or min(problem.q_layout, problem.kv_layout) < Layout.ROWS_ALIGNED:
        for_queries = for_keys = Tiles(rows=32 if problem.block_d <= 128 else 16, keys=16, warps=4, stages=2)
    elif problem.block_d == 512:
        for_queries = Tiles(rows=32, keys=32, warps=4, stages=2)
        for_keys = Tiles(rows=32, keys=32, warps=8, stages=2)
        if gpu.is_hopper:  # Twice the queries in each step gain more than a pipeline would.
            for_keys = for_keys._replace(keys=64, stages=1)
    elif problem.block_d == 256 and problem.v.tile < 256 and gpu.is_hopper:  # Narrow values leave more registers.
        for_queries = Tiles(rows=128, keys=64, warps=8, stages=2)
        for_keys = Tiles(rows=128, keys=16, warps=8, stages=3)
    elif problem.block_d == 256 and gpu.has_tensor_memory:  # These GPUs keep more copies in shared memory.
        for_queries = Tiles(rows=64, keys=32, warps=4, stages=2)
        for_keys = Tiles(rows=64, keys=32, warps=8, stages=2)
    elif problem.block_d == 256:
        for_queries = Tiles(rows=128, keys=32, warps=8, stages=2)
        for_keys = Tiles(rows=64, keys=64, warps=8, stages=2)
    elif problem.block_d == 128:
        for_queries = Tiles(rows=64, keys=64, warps=4, stages=2)
        for_keys = Tiles(rows=64, keys=64 if gpu.is_hopper else 32, warps=4, stages=2)
    else:
        for_queries = for_keys = Tiles(rows=64, keys=64, warps=4, stages=3)
    return _fit(for_queries, problem, gpu, resident=2), _fit(for_keys, problem, gpu, resident=2)


def mask_gradient_tiles(problem: Problem, gpu: Gpu) -> Tiles:
    """Return the tiles of the kernel for a bias's gradient. Every step loads both sides anew, with no pipeline."""
    side = 64 if problem.row_bytes <= 256 and problem.element_size == 2 else 16
    return _fit(Tiles(rows=side, keys=side, warps=4, stages=2), problem, gpu, resident=2)._replace(stages=1)


def team_size(problem: Problem, gpu: Gpu, blocks: int) -> int:
    """Return how many query heads one block of the keys' kernel sums over. With whole groups, it has `blocks` blocks.

    Larger teams leave fewer fp32 sums to add up afterwards, so this takes the largest that still gives each
    multiprocessor two blocks. Sweep: `teams`.
    """
    for size in range(problem.group, 1, -1):
        teams, left_over = divmod(problem.group, size)
        if not left_over and blocks * teams >= 2 * gpu.multiprocessors:
            return size
    return 1


def _fit(tiles: Tiles, problem: Problem, gpu: Gpu, resident: int = 1) -> Tiles:
    """Shrink the tiles until they fit in shared memory, where `resident` tiles of rows stay throughout."""
    if problem.row_bytes == 2048 and gpu.shared_memory < MIN_SHARED_FOR_WIDEST and tiles.rows > MAX_SCALAR_ROWS:
        return Tiles(rows=MMA_ROWS // resident, keys=16, warps=4, stages=1)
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
    """Estimate a block's shared memory. The tests hold the estimate against compiled kernels."""
    asynchronous = gpu.has_async_products and tiles.rows >= 64 and not problem.full_fp32
    # Asynchronous tensor cores (sm_90, sm_100) hold one more buffer of K and V.
    buffers = tiles.stages if asynchronous else tiles.stages - 1
    token_bytes = (resident * tiles.rows + 2 * buffers * tiles.keys) * problem.row_bytes
    weight_bytes = 0 if asynchronous and problem.element_size == 2 else tiles.rows * tiles.keys * 4
    mask_bytes = tiles.stages * tiles.rows * tiles.keys * problem.attn_mask.element_size if problem.attn_mask else 0
    return token_bytes + resident * weight_bytes + mask_bytes + 2048
