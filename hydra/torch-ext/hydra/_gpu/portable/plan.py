"""Pure functions from a problem and a GPU to launch configurations.

A rule that names a sweep is timed against its alternatives by `python hydra/benchmarks/sweep.py NAME`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

from ..._common.dims import MIN_TILE, Dim
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div, next_power_of_two
from ..._common.splits.scratch import STREAM_COUNTERS
from ..problem import FULL_SWIZZLE, LONG_PROMPT, MAX_DECODE_ROWS, Layout, Problem
from .tuning import (
    LEAD_KEYS,
    MMA_ROWS,
    NARROW,
    WINDOW_SPLIT_KEYS,
    Tiles,
    gradient_tiles,
    mask_gradient_tiles,
    precision,
    prefill_residency,
    schedule,
    team_size,
)

# The partial states of split keys may take 16 MiB when decoding, and 64 MiB for a longer chunk of queries.
DECODE_SCRATCH_FLOATS = 2**22
CHUNK_SCRATCH_FLOATS = 2**24
MAX_DECODE_QUERIES = 64
# One warp of a merging block holds this many values at once.
MERGE_FLOATS_PER_WARP = 2048
# A block that needs more rounds to merge is slower than a second kernel, which spreads the rows over the GPU.
MAX_MERGE_ROUNDS = 2
# A block of the second kernel takes this many rows, if that leaves a block for each multiprocessor.
MERGE_KERNEL_ROWS = 16
# With this many rows for each multiprocessor, each kind of merge takes as long as a block needs for so many bytes of K.
MANY_MERGED_ROWS = 2
IN_PLACE_MERGE_BYTES = 72 * 1024
KERNEL_MERGE_BYTES = 40 * 1024
# A thread can have no more registers than these, and then a multiprocessor holds so many warps.
MAX_REGISTERS = 255
WARPS_AT_MAX_REGISTERS = 8
# To find its share, a block reads the lengths of a small batch at once, and those of a large one in steps.
SHORT_SCAN = 32
LONG_SCAN = 256
# Every thread reads all of a tile's entries of the block table, if there are at most so many.
MAX_TILE_PAGES = 8
# A block would spill if it kept more sums of weights than these.
MAX_LATE_SUMS = 2048


@dataclass(frozen=True)
class AttentionConfig:
    """Everything that the device code is compiled for, beside which tensors it is given."""

    qk: Dim
    v: Dim
    group: int  # This many query heads read each KV head.
    block_m: int  # A tile has this many rows.
    block_n: int  # A whole tile has this many keys.
    edge_n: int  # A masked tile has this many keys.
    warps: int
    stages: int
    edge_stages: int
    precision: str
    q_aligned: bool
    kv_aligned: bool
    tokens_first: bool
    indirect: bool
    page_size: int
    fp8: bool
    native_fp8: bool
    skip_masks: bool  # Key tiles that every row sees get a loop of their own.
    tma: bool
    has_sink_tokens: bool
    has_prescale: bool
    has_softcap: bool
    mask_aligned: bool = False  # An `attn_mask` can be read in pieces of 16 entries.
    one_query: bool = False
    one_tile: bool = False  # A tile holds all the rows of a KV head.
    dependent_launch: bool = False
    prefetch: bool = False  # The first tile is requested while the previous kernel ends and q arrives.
    split: bool = False
    fixed_split: int = 0  # Unless this is 0, a row gets a split for every so many of its own keys.
    shares: bool = False
    listed: bool = False  # Blocks draw their work from a list.
    lead: int = 0  # This is `LEAD_KEYS` in tiles.
    merge_cost: float = 0.0  # Merging one split of a share takes as long as reading this many tiles.
    scan: int = 0  # A block reads this many lengths at a time, to find its share.
    one_scan: bool = False  # One such read covers the batch.
    merge_in_place: bool = False  # The last block to finish merges. Otherwise a second kernel does.
    merge_rows: int = 1
    merge_rounds: int = 1  # Each round takes `merge_rows` rows.
    merge_splits: int = 1
    registers: int | None = None  # This limits each thread. None leaves the choice to ptxas.
    min_shared_memory: int = 0  # A block takes at least this many bytes, which keeps others off its multiprocessor.
    members: int = 0  # One block of the keys' gradients sums over this many query heads.
    paired: bool = False  # FP8 codes are loaded two at a time: see `fetch_paired`.
    late_sum: bool = False  # The weights are summed across a tile only after the last one.
    tile_pages: int = 0  # A tile touches up to this many pages. It is 0 if those are too many for scalars.


@dataclass(frozen=True)
class Plan:
    config: AttentionConfig
    items: int  # Each split has this many blocks.
    max_splits: int
    split_keys: int
    unsplit_keys: int  # Up to so many keys, merging would take longer than splitting saves.
    split_floats: int  # Each split takes this much scratch.
    merge_blocks: int  # The second kernel has this many blocks.
    counters: int  # This is 0 unless splits merge in place.
    lost_keys: int  # The first tile of rows sees this many fewer keys than the last.
    max_visible_keys: int

    def splits(self, keys: int) -> int:
        """Return into how many splits a call cuts this many keys."""
        if self.config.shares:
            return self.max_splits
        # This runs for each new length, and comparisons are faster than `min` and `max`.
        visible = keys - self.lost_keys
        if visible > self.max_visible_keys:
            visible = self.max_visible_keys
        if visible <= self.unsplit_keys:
            return 1
        worthwhile = (visible - 1) // self.split_keys + 1
        return worthwhile if worthwhile < self.max_splits else self.max_splits


class Merge(NamedTuple):
    """Where partial states are merged, and how many rows and splits a block holds at once."""

    in_place: bool
    rows: int
    rounds: int
    splits: int


class GradientPlan(NamedTuple):
    for_queries: AttentionConfig
    for_keys: AttentionConfig
    key_blocks: int


def plan(problem: Problem, gpu: Gpu) -> Plan:
    """Return the plan of a forward pass, which serves any number of keys."""
    batch_invariant = problem.options.batch_invariant
    tiles, max_splits, split_keys, shares, exclusive = schedule(problem, gpu)
    state_floats = problem.rows * (problem.value_dim + 2)  # Each row keeps its output, its maximum and its sum.
    if shares:
        items = problem.kv_heads
        split_floats = 2 * problem.kv_heads * state_floats  # Only a share's first and last sequences can be partial.
    else:
        items = problem.items(tiles.rows)
        split_floats = problem.sequences * state_floats
        if not batch_invariant:
            scratch_floats = DECODE_SCRATCH_FLOATS if problem.queries <= MAX_DECODE_QUERIES else CHUNK_SCRATCH_FLOATS
            max_splits = max(min(max_splits, scratch_floats // split_floats), 1)

    one_tile = problem.rows <= tiles.rows and not problem.prompt
    prefill = problem.rows > MAX_DECODE_ROWS or problem.prompt
    # A server's decoding keeps the kernel for splits at batch sizes that need none, which spares it a compilation.
    always_split = problem.served and one_tile and not (batch_invariant or problem.packed)
    split = shares or always_split or max_splits > 1
    in_place = split and (shares or batch_invariant or in_place_pays(problem, tiles, items, max_splits))
    merge = _merge(problem, gpu, tiles, max_splits, split=split, in_place=in_place)
    scan = SHORT_SCAN if problem.batch <= SHORT_SCAN and not problem.served else LONG_SCAN
    dense_rows = not problem.page_size and problem.kv_layout >= Layout.ROWS_ALIGNED
    config = replace(
        _config(problem, gpu, tiles, prefill=prefill),
        # A packed batch's maximum is a hint. Only shares cut the longer sequences down to it.
        one_query=problem.queries == 1 and (shares or not problem.packed),
        one_tile=one_tile,
        tma=prefill and not one_tile and _can_map(problem, gpu, problem.kv_layout),
        dependent_launch=gpu.uses_dependent_launch,
        prefetch=gpu.is_hopper and not prefill and dense_rows,
        registers=register_limit(problem, gpu, tiles, blocks=items * max_splits),
        min_shared_memory=gpu.shared_memory // 2 if exclusive and gpu.uses_dependent_launch else 0,
        split=split,
        fixed_split=split_keys if batch_invariant and split else 0,
        shares=shares,
        lead=ceil_div(LEAD_KEYS, tiles.keys) if shares else 0,
        merge_cost=merge.rounds / merge.splits if shares else 0.0,  # A step of the merge takes about one tile's time.
        scan=scan if shares else 0,
        one_scan=shares and problem.batch <= scan and not problem.served,
        merge_in_place=merge.in_place,
        merge_rows=merge.rows,
        merge_rounds=merge.rounds,
        merge_splits=merge.splits,
    )
    if shares:
        counters = items * max_splits
    elif max_splits > 1:
        counters = items
    else:
        counters = 1  # The kernel takes a pointer, but a single split counts nothing.
    # A tile of rows sees this many more keys than one query, since it may straddle two chunks.
    tile_margin = problem.queries + tiles.keys + problem.options.attention_chunk
    return Plan(
        config=config,
        items=items,
        max_splits=max_splits,
        split_keys=split_keys,
        unsplit_keys=unsplit_keys(problem, gpu, tiles, max_splits, in_place),
        split_floats=split_floats,
        merge_blocks=problem.sequences * ceil_div(problem.rows, merge.rows),
        counters=counters if in_place else 0,
        # A batch-invariant row chooses its splits on the device, and must find enough of them.
        lost_keys=0 if batch_invariant else problem.queries - 1,
        max_visible_keys=problem.max_visible_keys + (tile_margin if batch_invariant else 0),
    )


def plan_listed(problem: Problem, gpu: Gpu) -> tuple[AttentionConfig, int]:
    """Return the config of a forward pass over a work list, which serves any batch, and how many blocks run at once."""
    problem = problem._replace(queries=LONG_PROMPT)
    tiles, blocks = prefill_residency(problem, gpu)
    config = replace(
        _config(problem, gpu, tiles, prefill=True),
        listed=True,
        dependent_launch=gpu.uses_dependent_launch,
        registers=MAX_REGISTERS,  # The blocks are few enough to have them all.
    )
    return config, blocks * gpu.multiprocessors


def in_place_pays(problem: Problem, tiles: Tiles, items: int, splits: int) -> bool:
    """Return whether the last block should merge, which spares a launch but leaves one block the work.

    Sweep: `merge`.
    """
    if problem.rows > tiles.rows:
        return False
    if problem.served:  # All batches with these tiles need one answer, so this takes the most splits of any.
        most_splits = ceil_div(problem.max_visible_keys, max(tiles.keys, WINDOW_SPLIT_KEYS))
        return problem.has_short_window and _merges_quickly(problem, tiles, most_splits)
    return items <= STREAM_COUNTERS and _merges_quickly(problem, tiles, splits)


def unsplit_keys(problem: Problem, gpu: Gpu, tiles: Tiles, splits: int, in_place: bool) -> int:
    """Return how many keys to leave to one block, where that is quick alone and has many rows. Sweep: `unsplit`."""
    options = problem.options
    plain = gpu.is_hopper and problem.element_size == 2 and not (problem.fp8 or problem.page_size)
    chosen_here = splits > 1 and problem.rows <= MAX_DECODE_ROWS and not (options.num_splits or options.batch_invariant)
    many_rows = problem.sequences * problem.rows >= MANY_MERGED_ROWS * gpu.multiprocessors
    if not (plain and chosen_here and many_rows and tiles.keys * problem.row_bytes >= NARROW):
        return 0
    merge_keys = (IN_PLACE_MERGE_BYTES if in_place else KERNEL_MERGE_BYTES) // problem.row_bytes
    return merge_keys * splits // (splits - 1)


def _merges_quickly(problem: Problem, tiles: Tiles, splits: int) -> bool:
    floats = next_power_of_two(problem.rows) * splits * problem.block_d
    return floats <= MAX_MERGE_ROUNDS * MERGE_FLOATS_PER_WARP * tiles.warps


def _merge(problem: Problem, gpu: Gpu, tiles: Tiles, max_splits: int, split: bool, in_place: bool) -> Merge:
    states_at_once = MERGE_FLOATS_PER_WARP * tiles.warps // problem.block_d
    padded_rows = next_power_of_two(problem.rows)
    if in_place:
        wanted_rows = padded_rows
    elif split and problem.sequences * problem.rows >= MERGE_KERNEL_ROWS * gpu.multiprocessors:
        wanted_rows = min(MERGE_KERNEL_ROWS, padded_rows)
    elif split and not problem.served:  # Fewer rows still make a block or two for each multiprocessor.
        wanted_rows = min(
            next_power_of_two(problem.sequences * problem.rows // (2 * gpu.multiprocessors) + 1), padded_rows
        )
    else:
        wanted_rows = 1
    # A server's number of splits changes with its batch, which must not compile anything.
    any_splits = problem.served and not problem.options.batch_invariant
    wanted_splits = states_at_once if any_splits and split else next_power_of_two(max_splits)
    rows = min(wanted_rows, states_at_once // 2)  # This leaves room for two splits of each row.
    return Merge(
        in_place=in_place,
        rows=rows,
        rounds=padded_rows // rows if in_place else 1,
        splits=min(wanted_splits, states_at_once // rows),
    )


def register_limit(problem: Problem, gpu: Gpu, tiles: Tiles, blocks: int) -> int | None:
    """Return how many registers a thread may have, or None to leave that to ptxas.

    Left to itself, ptxas spills a narrow decoding kernel to stay within 128. More registers mean fewer blocks on a
    multiprocessor, which costs nothing if all blocks still run at once. Sweep: `decode-registers`.
    """
    if problem.rows > MAX_DECODE_ROWS or problem.prompt or problem.options.batch_invariant:
        return None
    if problem.served and problem.has_short_window and not problem.packed:  # Its many short blocks must run at once.
        return None
    all_resident = blocks * tiles.warps <= WARPS_AT_MAX_REGISTERS * gpu.multiprocessors
    return MAX_REGISTERS if _is_narrow(problem, tiles) and (all_resident or problem.served) else None


def plan_gradients(problem: Problem, gpu: Gpu, keys: int) -> GradientPlan:
    """Return the configs of the backward pass's two kernels, and the number of blocks for the keys' kernel."""
    query_tiles, key_tiles = gradient_tiles(problem, gpu)
    tile_count = problem.head_tiles(keys, key_tiles.rows)
    invariant = problem.options.batch_invariant
    members = problem.group if invariant else team_size(problem, gpu, tile_count * problem.kv_heads)
    for_queries = replace(
        _config(problem, gpu, query_tiles, prefill=True),
        tma=_can_map(problem, gpu, problem.kv_layout),
    )
    for_keys = replace(
        _config(problem, gpu, key_tiles, prefill=True),
        tma=_can_map(problem, gpu, problem.q_layout),
        edge_n=min(key_tiles.keys, 32),
        members=members,
    )
    return GradientPlan(for_queries, for_keys, key_blocks=tile_count * problem.heads // members)


def plan_mask_gradients(problem: Problem, gpu: Gpu) -> AttentionConfig:
    return _config(problem, gpu, mask_gradient_tiles(problem, gpu), prefill=False)


def _can_map(problem: Problem, gpu: Gpu, layout: Layout) -> bool:
    plain = problem.element_size == 2 and not (problem.fp8 or problem.page_size)
    return gpu.uses_tma and plain and layout == Layout.MAPPABLE


def _is_narrow(problem: Problem, tiles: Tiles) -> bool:
    return problem.fp8 or tiles.keys * problem.row_bytes <= NARROW


def _late_sum_pays(problem: Problem, tiles: Tiles) -> bool:
    """Return whether to spend registers on sparing each step a sum across the warps. Wide tiles take few steps."""
    has_room = tiles.rows <= 2 * MMA_ROWS and tiles.rows * tiles.keys <= MAX_LATE_SUMS
    return has_room and _is_narrow(problem, tiles) and not problem.full_fp32


def _tile_pages(keys: int, page_size: int) -> int:
    """Return how many pages a tile touches at most, or 0 if they are too many to look up one by one."""
    if not page_size:
        return 0
    latest_start = page_size - gcd(keys, page_size)  # Tiles start at multiples of their size.
    pages = ceil_div(latest_start + keys, page_size)
    return pages if pages <= MAX_TILE_PAGES else 0


def _config(problem: Problem, gpu: Gpu, tiles: Tiles, prefill: bool) -> AttentionConfig:
    # Masks and pointers take registers, which a masked tile of the full width would spill.
    max_edge_keys = 32 if problem.block_d >= 256 else 64
    edge_keys = min(tiles.keys, max_edge_keys) if prefill else tiles.keys
    kv_aligned = problem.kv_layout >= Layout.ROWS_ALIGNED
    # The halves of the two tiles must have one layout too: see `Problem`'s dims.
    least_half = MIN_TILE if problem.qk.tile == problem.v.tile else FULL_SWIZZLE
    halves_fit = min(problem.qk.tile, problem.v.tile) >= 2 * least_half
    paired = problem.fp8 and kv_aligned and not prefill and problem.element_size == 2 and halves_fit
    return AttentionConfig(
        qk=problem.qk,
        v=problem.v,
        group=problem.group,
        block_m=tiles.rows,
        block_n=tiles.keys,
        edge_n=edge_keys,
        warps=tiles.warps,
        stages=tiles.stages,
        edge_stages=min(tiles.stages, 2) if prefill and not problem.page_size else tiles.stages,
        precision=precision(problem),
        q_aligned=problem.q_layout >= Layout.ROWS_ALIGNED,
        kv_aligned=kv_aligned,
        tokens_first=problem.options.tokens_first,
        indirect=problem.indirect,
        page_size=problem.page_size,
        fp8=problem.fp8,
        native_fp8=problem.fp8 and gpu.has_fp8,
        skip_masks=prefill and not problem.full_fp32,
        tma=False,
        paired=paired,
        late_sum=not prefill and _late_sum_pays(problem, tiles),
        tile_pages=_tile_pages(edge_keys, problem.page_size),
        has_sink_tokens=problem.options.sink_tokens > 0,
        has_prescale=problem.has_prescale,
        has_softcap=bool(problem.options.softcap),
        mask_aligned=problem.mask_aligned,
    )
