"""A pure function from a problem and a GPU to a launch configuration."""

from __future__ import annotations

from dataclasses import dataclass

from ._checks import FLOAT32_MIN, MAX_TOKENS
from ._problem import Gpu, Layout, Problem, ceil_div, power_of_two
from ._scratch import STREAM_COUNTERS
from ._tuning import MAX_DECODE_ROWS, precision, schedule

# Limits on the partial states of split keys: 16 MiB when decoding, 64 MiB for a longer chunk of queries.
DECODE_SCRATCH_FLOATS, CHUNK_SCRATCH_FLOATS = 2**22, 2**24
MAX_DECODE_QUERIES = 64
# Values that one warp of a merging block holds at once. A block that needs more than two rounds is slower than a
# second kernel, which spreads the rows over the GPU.
MERGE_FLOATS_PER_WARP = 2048
UNBOUNDED = 2 * MAX_TOKENS


@dataclass(frozen=True)
class Variant:
    """Everything that the device code is compiled for."""

    head_dim: int
    group: int  # query heads per KV head
    block_m: int  # rows per tile
    block_n: int  # keys per whole tile
    edge_n: int  # keys per masked tile
    block_d: int
    warps: int
    stages: int
    edge_stages: int
    precision: str
    q_aligned: bool
    kv_aligned: bool
    one_query: bool
    one_tile: bool  # a tile holds all the rows of a KV head
    skip_masks: bool  # key tiles that every row sees get a loop of their own
    tma: bool
    dependent_launch: bool
    split: bool
    merge_in_place: bool  # the last block to finish merges; otherwise a second kernel does
    merge_rows: int
    merge_splits: int
    lengths: bool
    sinks: bool
    pinned: bool
    gain: bool
    softcap: bool
    lse: bool
    prefetch: bool  # the first tile is requested while the previous kernel ends and q arrives


@dataclass(frozen=True)
class Plan:
    variant: Variant
    items: int  # row tiles over all batch rows and KV heads
    max_splits: int
    split_keys: int
    split_floats: int  # of scratch, for each split
    queries: int
    reach: int  # the most keys that a query can see
    scalars: tuple[float, ...]  # the kernel's run-time arguments from `sequences` on

    def splits(self, keys: int) -> int:
        shared = keys - self.queries + 1  # Every tile of rows has at least these to split.
        worthwhile = ((shared if shared < self.reach else self.reach) - 1) // self.split_keys + 1  # faster than `min`
        if worthwhile >= self.max_splits:
            return self.max_splits
        return worthwhile if worthwhile > 0 else 1


def plan(problem: Problem, gpu: Gpu) -> Plan:
    options = problem.options
    tiles, max_splits, split_keys = schedule(problem, gpu)
    split_floats = problem.sequences * problem.rows * (problem.head_dim + 2)
    scratch_floats = DECODE_SCRATCH_FLOATS if problem.queries <= MAX_DECODE_QUERIES else CHUNK_SCRATCH_FLOATS
    max_splits = max(min(max_splits, scratch_floats // split_floats), 1)

    one_tile, prefill = problem.rows <= tiles.rows, problem.rows > MAX_DECODE_ROWS
    merge_floats = MERGE_FLOATS_PER_WARP * tiles.warps
    merge_in_place = (
        max_splits > 1
        and one_tile
        and problem.sequences <= STREAM_COUNTERS
        and power_of_two(problem.rows) * max_splits * problem.block_d <= 2 * merge_floats
    )
    merge_rows = power_of_two(problem.rows) if merge_in_place else 1
    hopper = gpu.capability == (9, 0)
    variant = Variant(
        head_dim=problem.head_dim,
        group=problem.heads // problem.kv_heads,
        block_m=tiles.rows,
        block_n=tiles.keys,
        # Masks and pointers take registers, which a tile of the full width would spill.
        edge_n=min(tiles.keys, 32 if problem.block_d == 256 else 64) if prefill else tiles.keys,
        block_d=problem.block_d,
        warps=tiles.warps,
        stages=tiles.stages,
        edge_stages=2 if prefill else tiles.stages,
        precision=precision(problem),
        q_aligned=problem.q_layout >= Layout.ROWS_ALIGNED,
        kv_aligned=problem.kv_layout >= Layout.ROWS_ALIGNED,
        one_query=problem.queries == 1,
        one_tile=one_tile,
        skip_masks=prefill and not problem.full_fp32,
        tma=hopper and prefill and not one_tile and problem.element_size == 2 and problem.kv_layout == Layout.MAPPABLE,
        dependent_launch=hopper,
        prefetch=hopper and not prefill and problem.kv_layout >= Layout.ROWS_ALIGNED,
        split=max_splits > 1,
        merge_in_place=merge_in_place,
        merge_rows=merge_rows,
        merge_splits=min(power_of_two(max_splits), merge_floats // (merge_rows * problem.block_d)),
        lengths=problem.lengths,
        sinks=problem.sinks,
        pinned=options.pinned > 0,
        gain=bool(options.softcap) or options.scale < FLOAT32_MIN,
        softcap=bool(options.softcap),
        lse=options.return_lse,
    )

    behind = options.window - 1 if options.window else UNBOUNDED
    ahead, pinned_ahead = (0, 0) if options.causal else (behind, options.pinned)
    if options.softcap:
        gain, unit = options.scale / options.softcap, options.softcap
    else:
        gain, unit = (options.scale, 1.0) if variant.gain else (1.0, options.scale)
    shape = problem.sequences, problem.kv_heads, problem.queries
    return Plan(
        variant=variant,
        items=problem.sequences * ceil_div(problem.rows, tiles.rows),
        max_splits=max_splits,
        split_keys=split_keys,
        split_floats=split_floats,
        queries=problem.queries,
        reach=options.pinned + behind + 1 + ahead,
        scalars=(*shape, behind, ahead, options.pinned, pinned_ahead, gain, unit),
    )
