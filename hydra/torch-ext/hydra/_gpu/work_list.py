"""Launching the kernels before and after a forward pass over a work list, for either family of kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.arguments import Extras
from .._common import runtime
from .._common.dims import Dim
from .._common.families import Run
from .._common.integers import ceil_div
from .._common.launcher import Launcher
from .._common.parameters import ALIGNED, int64, pointer
from .._device.planner import MAX_WAVES, TOLERANCE, Rules, hydra_plan
from .._device.sequences import Batch
from .._device.work_list import ENTRY, WorkList, hydra_merge_listed
from . import records
from .layouts import Extent, ForwardCall
from .problem import MAX_DECODE_ROWS, SECTION_BYTES, Problem
from .widening import widened

# The partial states of split keys may take 56 MiB.
SCRATCH_FLOATS = 14 * 2**20
# More splits would take longer to merge than they save.
MAX_SPLITS = 64
MIN_SPLIT_KEYS = 256
# These two set the planner's estimates of time: see `Rules`.
ITEM_KEYS = 384
THIN_COST = 0.6
# A batch-invariant call keeps at most this many partial states for each sequence and KV head.
INVARIANT_STATES = 24
# A merging block holds this many splits at once, of as many rows as then fit in this many values.
MERGE_SPLITS = 8
MERGE_FLOATS = 8192
# The planner and the merge have up to this many blocks for each multiprocessor.
SMALL_BLOCKS = 4


class ItemShape(NamedTuple):
    """What a family's attention kernel asks of the list."""

    rows: int
    keys: int
    blocks: int  # It runs this many at once.


@dataclass(frozen=True)
class ListConfig:
    v: Dim
    group: int
    block_m: int
    edge_n: int
    page_size: int
    tokens_first: bool
    indirect: bool
    merge_rows: int
    merge_splits: int
    invariant_states: int  # This is 0 unless the call is batch-invariant.
    dependent_launch: bool
    stages: int = 1


class Capacity(NamedTuple):
    """The most that any lengths can need."""

    items: int
    cells: int
    merges: int


class Listed(NamedTuple):
    """The memory of one call's list. Launches take it as `listed`."""

    entries: Tensor
    partials: Tensor


def may_be_mixed(call: ForwardCall, keys: int) -> bool:
    """Return whether a batch needs a work list, because its sequences may differ widely in both queries and keys."""
    problem = call.problem
    options = problem.options
    if not problem.packed:
        return False
    if options.batch_invariant:
        return True
    if problem.queries == 1 and problem.rows <= MAX_DECODE_ROWS and not options.num_splits:  # Shares serve these.
        return False
    # Packed keys that are about as many as the queries are their own, as in training. None has a long cache then.
    has_cache = problem.page_size or call.extras.cu_seqlens_k is None or keys > 2 * problem.packed
    return bool(has_cache)


def dividing_pays(problem: Problem) -> bool:
    """Return whether a mixed batch's single queries should run apart, in the decoding kernel. Sweep: `dividing`.

    That takes two more launches, which hardly overlap with the prompts. But only that kernel widens FP8 as fast as
    memory delivers it.
    """
    all_as_long = problem.batch * problem.queries == problem.packed
    return problem.fp8 and not all_as_long and not problem.options.batch_invariant


def rules_of(problem: Problem, shape: ItemShape) -> Rules:
    """Return the planner's settings. Sweep: `work-list`."""
    wave_floats = shape.blocks * (shape.rows + shape.rows // 2) * (problem.value_dim + 2)
    return Rules(
        fewest_queries=2 if problem.divided else 1,
        blocks=shape.blocks,
        waves=min(max(SCRATCH_FLOATS // wave_floats, 1), MAX_WAVES.value),
        max_splits=min(problem.options.num_splits or MAX_SPLITS, MAX_SPLITS),
        min_split_keys=MIN_SPLIT_KEYS,
        item_keys=ITEM_KEYS,
        thin_cost=THIN_COST,
        section_keys=SECTION_BYTES // (2 * problem.block_d * (1 if problem.fp8 else problem.element_size)),
    )


def capacity_of(problem: Problem, rules: Any, config: ListConfig) -> Capacity:
    if rules.max_splits == 1:
        return Capacity(items=problem.items(config.block_m), cells=0, merges=0)
    if config.invariant_states:
        cells = problem.sequences * config.invariant_states
        split_items = cells // problem.group
    else:
        # A sequence's number of splits is rounded down, so those of one kind never exceed their waves.
        each_kind = int(rules.waves * rules.blocks * TOLERANCE.value**2) + 1
        split_items = 2 * each_kind
        cells = each_kind * (config.block_m + config.block_m // 2)
    cells = min(cells, problem.all_rows * rules.max_splits)
    return Capacity(
        items=problem.items(config.block_m) + split_items,
        cells=cells,
        merges=ceil_div(cells, 2 * config.merge_rows) + split_items // 2,  # A merged row has at least two splits.
    )


class Planner:
    """The launches around the attention kernel, at any extent."""

    def __init__(self, call: ForwardCall, shape: ItemShape) -> None:
        problem = call.problem
        config = ListConfig(
            v=problem.v,
            group=problem.group,
            block_m=shape.rows,
            edge_n=shape.keys,
            page_size=problem.page_size,
            tokens_first=problem.options.tokens_first,
            indirect=problem.indirect,
            merge_rows=min(MERGE_FLOATS // MERGE_SPLITS // problem.v.tile, 8),
            merge_splits=MERGE_SPLITS,
            invariant_states=INVARIANT_STATES if problem.options.batch_invariant else 0,
            dependent_launch=call.gpu.uses_dependent_launch,
        )
        rules = rules_of(problem, shape)
        capacity = capacity_of(problem, rules, config)
        self._attention_blocks = min(shape.blocks, capacity.items)
        most_blocks = SMALL_BLOCKS * call.gpu.multiprocessors
        # Blocks without a sequence still help to blank the results.
        self._plan_blocks = min(max(problem.batch, call.gpu.multiprocessors), most_blocks)
        self._merge_blocks = min(capacity.merges, most_blocks)
        self._entries = runtime.contiguous((1 + capacity.items + capacity.merges, ENTRY.value), torch.int32)
        self._partials = runtime.contiguous((capacity.cells, problem.value_dim + 2), torch.float32)

        # The attention kernel takes these two records too.
        self.batch: Batch = records.batch_of(problem, call.extras, records.moving_cache("extent.cache"), ordered=False)
        self.work_list = WorkList(
            entries=pointer("listed.entries", torch.int32, ALIGNED),
            first_merge=capacity.items,
            partials=pointer("listed.partials", torch.float32, ALIGNED),
            cells=int64(capacity.cells),
        )
        shared = {"work_list": self.work_list, "batch": self.batch, "results": records.results_of(call)}
        mask = records.mask_of(problem.options)
        self._plan = Launcher(
            hydra_plan, config, call.device, mask=mask, rules=rules, kv_heads=problem.kv_heads, **shared
        )
        self._merge = Launcher(hydra_merge_listed, config, call.device, **shared)

    def run(
        self,
        attention: Launcher,
        extent: Extent,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        extras: Extras,
        out: Tensor,
        lse: Tensor | None,
        stats: Tensor | None,
        stream: int,
        decode: Run | None = None,
    ) -> None:
        """Plan, attend and merge. `decode` serves a divided batch's single queries.

        It runs after the planner, so that Hopper's attention kernel can start before the decoding kernel has ended.
        """
        listed = Listed(runtime.allocate(*self._entries), runtime.allocate(*self._partials))
        q = widened(q, out)
        shared = {"listed": listed, "extras": extras, "extent": extent, "out": out, "lse": lse, "stats": stats}
        self._plan.run(self._plan_blocks, stream, **shared)
        if decode:
            decode(q, k, v, extras, out, lse, stats, stream)
        attention.run(self._attention_blocks, stream, q=q, k=k, v=v, **shared)
        self._merge.run(self._merge_blocks, stream, **shared)
