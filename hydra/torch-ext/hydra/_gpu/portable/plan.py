"""Pure functions from a problem and a GPU to launch configurations."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..._common.dims import Dim
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div, next_power_of_two
from ..problem import Layout, Problem
from ..scratch import STREAM_COUNTERS
from .tuning import LEAD_KEYS, MAX_DECODE_ROWS, NARROW, Tiles, gradient_tiles, precision, schedule, team_size

# Limits on the partial states of split keys: 16 MiB when decoding, 64 MiB for a longer chunk of queries.
DECODE_SCRATCH_FLOATS, CHUNK_SCRATCH_FLOATS = 2**22, 2**24
MAX_DECODE_QUERIES = 64
# Values that one warp of a merging block holds at once. A block that needs more than two rounds is slower than a
# second kernel, which spreads the rows over the GPU.
MERGE_FLOATS_PER_WARP = 2048


@dataclass(frozen=True)
class AttentionConfig:
    """Everything that the device code is compiled for, beside which tensors it is given."""

    qk: Dim
    v: Dim
    group: int  # query heads per KV head
    block_m: int  # rows per tile
    block_n: int  # keys per whole tile
    edge_n: int  # keys per masked tile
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
    skip_masks: bool  # key tiles that every row sees get a loop of their own
    tma: bool
    has_sink_tokens: bool
    has_prescale: bool
    has_softcap: bool
    one_query: bool = False
    one_tile: bool = False  # a tile holds all the rows of a KV head
    dependent_launch: bool = False
    prefetch: bool = False  # the first tile is requested while the previous kernel ends and q arrives
    split: bool = False
    fixed_split: int = 0  # unless 0, a row gets a split for every so many of its own keys
    shares: bool = False
    lead: int = 0  # in tiles: see LEAD_KEYS
    scan: int = 0  # lengths that a block reads at a time, to find its share
    one_scan: bool = False  # They are all there are.
    merge_in_place: bool = False  # the last block to finish merges; otherwise a second kernel does
    merge_rows: int = 1
    merge_rounds: int = 1  # of so many rows
    merge_splits: int = 1
    registers: int | None = None  # Left to itself, ptxas spills a narrow decoding kernel to stay within 128.
    members: int = 0  # for the keys' gradients: query heads that one block sums over


@dataclass(frozen=True)
class Plan:
    config: AttentionConfig
    items: int  # blocks, for each split
    max_splits: int
    split_keys: int
    split_floats: int  # of scratch, for each split
    merge_blocks: int  # of the second kernel
    counters: int  # 0 unless splits merge in place
    lost_keys: int  # The first tile of rows sees this many fewer keys than the last.
    reach: int

    def splits(self, keys: int) -> int:
        if self.config.shares:
            return self.max_splits
        shared = keys - self.lost_keys
        worthwhile = ((shared if shared < self.reach else self.reach) - 1) // self.split_keys + 1  # faster than `min`
        if worthwhile >= self.max_splits:
            return self.max_splits
        return worthwhile if worthwhile > 0 else 1


def plan(problem: Problem, gpu: Gpu) -> Plan:
    batch_invariant, rows = problem.options.batch_invariant, problem.rows
    tiles, max_splits, split_keys, shares = schedule(problem, gpu)
    items, split_floats = problem.items(tiles.rows), problem.sequences * rows * (problem.head_dim + 2)
    if shares:
        items, split_floats = problem.kv_heads, problem.kv_heads * 2 * rows * (problem.head_dim + 2)
    elif not batch_invariant:
        scratch_floats = DECODE_SCRATCH_FLOATS if problem.queries <= MAX_DECODE_QUERIES else CHUNK_SCRATCH_FLOATS
        max_splits = max(min(max_splits, scratch_floats // split_floats), 1)

    one_tile, prefill, split = rows <= tiles.rows, rows > MAX_DECODE_ROWS, shares or max_splits > 1
    merge_floats = MERGE_FLOATS_PER_WARP * tiles.warps
    small_merge = next_power_of_two(rows) * max_splits * problem.block_d <= 2 * merge_floats
    in_place = split and (shares or batch_invariant or (one_tile and small_merge and items <= STREAM_COUNTERS))
    together = (
        next_power_of_two(rows) if in_place else 16 if problem.sequences * rows >= 16 * gpu.multiprocessors else 1
    )
    merge_rows = min(together, next_power_of_two(rows), merge_floats // (2 * problem.block_d)) if split else 1
    hopper, scan = gpu.is_hopper, 32 if problem.batch <= 32 else 256
    resident = items * max_splits * tiles.warps <= 8 * gpu.multiprocessors  # even with 255 registers
    roomy = resident and not (prefill or batch_invariant) and (problem.fp8 or tiles.keys * problem.row_bytes <= NARROW)
    config = replace(
        _config(problem, gpu, tiles, prefill),
        # A packed batch's maximum is a hint. Only shares cut the longer sequences down to it.
        one_query=problem.queries == 1 and (shares or not problem.packed),
        one_tile=one_tile,
        tma=prefill and not one_tile and _can_map(problem, gpu, problem.kv_layout),
        dependent_launch=gpu.uses_dependent_launch,
        prefetch=hopper and not (prefill or problem.page_size) and problem.kv_layout >= Layout.ROWS_ALIGNED,
        registers=255 if roomy else None,
        split=split,
        fixed_split=split_keys if batch_invariant and split else 0,
        shares=shares,
        lead=ceil_div(LEAD_KEYS, tiles.keys) if shares else 0,
        scan=scan if shares else 0,
        one_scan=shares and problem.batch <= scan,
        merge_in_place=in_place,
        merge_rows=merge_rows,
        merge_rounds=next_power_of_two(rows) // merge_rows if in_place else 1,
        merge_splits=min(next_power_of_two(max_splits), merge_floats // (merge_rows * problem.block_d)),
    )
    return Plan(
        config=config,
        items=items,
        max_splits=max_splits,
        split_keys=split_keys,
        split_floats=split_floats,
        merge_blocks=problem.sequences * ceil_div(rows, merge_rows),
        counters=items * (max_splits if shares else 1) if in_place else 0,
        # A batch-invariant row chooses its splits on the device, and must find enough of them.
        lost_keys=0 if batch_invariant else problem.queries - 1,
        reach=problem.reach + (problem.queries + tiles.keys if batch_invariant else 0),
    )


def plan_gradients(problem: Problem, gpu: Gpu, keys: int) -> tuple[AttentionConfig, AttentionConfig, int]:
    """For the queries' kernel and the keys', and the latter's number of blocks."""
    query_tiles, key_tiles = gradient_tiles(problem, gpu)
    tiles = keys // key_tiles.rows + problem.batch if problem.packed else problem.batch * ceil_div(keys, key_tiles.rows)
    members = problem.group if problem.options.batch_invariant else team_size(problem, gpu, tiles * problem.kv_heads)
    for_queries = replace(_config(problem, gpu, query_tiles, True), tma=_can_map(problem, gpu, problem.kv_layout))
    for_keys = replace(_config(problem, gpu, key_tiles, True), tma=_can_map(problem, gpu, problem.q_layout))
    return (
        for_queries,
        replace(for_keys, edge_n=min(key_tiles.keys, 32), members=members),
        tiles * problem.heads // members,
    )


def _can_map(problem: Problem, gpu: Gpu, layout: Layout) -> bool:
    plain = problem.element_size == 2 and not (problem.fp8 or problem.page_size)
    return gpu.uses_tma and plain and layout == Layout.MAPPABLE


def _config(problem: Problem, gpu: Gpu, tiles: Tiles, prefill: bool) -> AttentionConfig:
    return AttentionConfig(
        qk=problem.qk,
        v=problem.v,
        group=problem.group,
        block_m=tiles.rows,
        block_n=tiles.keys,
        # Masks and pointers take registers, which a tile of the full width would spill.
        edge_n=min(tiles.keys, 32 if problem.block_d == 256 else 64) if prefill else tiles.keys,
        warps=tiles.warps,
        stages=tiles.stages,
        edge_stages=2 if prefill and not problem.page_size else tiles.stages,
        precision=precision(problem),
        q_aligned=problem.q_layout >= Layout.ROWS_ALIGNED,
        kv_aligned=problem.kv_layout >= Layout.ROWS_ALIGNED,
        tokens_first=problem.options.tokens_first,
        indirect=problem.indirect,
        page_size=problem.page_size,
        fp8=problem.fp8,
        native_fp8=problem.fp8 and gpu.has_fp8,
        skip_masks=prefill and not problem.full_fp32,
        tma=False,
        has_sink_tokens=problem.options.sink_tokens > 0,
        has_prescale=problem.has_prescale,
        has_softcap=bool(problem.options.softcap),
    )
