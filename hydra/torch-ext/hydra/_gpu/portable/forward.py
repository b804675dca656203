"""Launching the portable forward kernel, and the kernel that merges its splits."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..._call.arguments import Extras
from ..._common import prepared, runtime
from ..._common.families import Accepted
from ..._common.gpu import Gpu
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, INT32, per_call, pointer
from ..._common.splits import scratch
from ..._common.tensor_maps import TensorMap
from ..._device.attention import hydra_attention
from ..._device.blocks import Grid
from ..._device.splits import hydra_merge_splits
from .. import records
from ..layouts import Extent, ForwardCall
from ..packing import begin_packed
from ..problem import Problem
from ..widening import widened
from .maps import tile_map
from .plan import AttentionConfig, Plan, plan
from .tuning import schedule


class Kernels(NamedTuple):
    """What serves a call at any extent."""

    plan: Plan
    attention: Launcher
    merge: Launcher | None


def prepare_forward(call: ForwardCall, extent: Extent) -> tuple[Accepted, int]:
    """Return the prepared call, and into how many splits it cuts the keys. This runs again for each new length."""
    if _is_prompt(call.problem, extent.cache.keys):
        call = call._replace(problem=call.problem._replace(prompt=True))
    planned, attention, merge = prepared.known.get(call) or prepared.remember(call, _kernels(call, extent))
    splits = planned.splits(extent.cache.keys)
    blocks = planned.items * splits
    floats = planned.split_floats * splits if splits > 1 else 1
    counter_count = planned.counters
    device = call.device
    fp8 = call.problem.fp8
    packed = call.problem.packed
    divided = call.problem.divided
    maps = _maps(call, planned.config, extent) if planned.config.tma else None
    has_keys = extent.cache.keys and extent.cache.cache_batch

    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        extras: Extras,
        out: Tensor,
        lse: Tensor | None,
        stats: Tensor | None,
        stream: int,
    ) -> None:
        partials = counters = k_desc = v_desc = None
        if counter_count:
            partials, counters = scratch.borrow(device, stream, floats, counter_count)
        elif merge:  # Another thread may launch on this stream between our two kernels, so they share no scratch.
            partials = runtime.allocate((floats,), (1,), torch.float32)
        if fp8:
            q = widened(q, out, in_place=not packed)
        if divided:  # The work list's planner blanks the results.
            extras = begin_packed(q, k, extras, ())
        elif packed:
            extras = begin_packed(q, k, extras, (out, stats), lse)
        if maps:
            k_map, v_map = maps
            k_desc = k_map.over(k if has_keys else out)
            v_desc = v_map.over(v if has_keys else out)
        attention.run(
            blocks,
            stream,
            q=q,
            k=k,
            v=v,
            k_desc=k_desc,
            v_desc=v_desc,
            extras=extras,
            extent=extent,
            out=out,
            lse=lse,
            stats=stats,
            splits=splits,
            partials=partials,
            counters=counters,
        )
        if merge and splits > 1:
            merge.run(
                planned.merge_blocks,
                stream,
                extras=extras,
                out=out,
                lse=lse,
                stats=stats,
                splits=splits,
                partials=partials,
            )
        elif merge:
            merge.load()  # Otherwise it would compile in the middle of a generation.

    return Accepted("portable", (planned.config,), run), splits


def forward_config(problem: Problem, gpu: Gpu) -> AttentionConfig:
    return plan(problem, gpu).config


def can_divide(problem: Problem, gpu: Gpu) -> bool:
    """Return whether the decoding kernel can pick out a packed batch's single queries. It needs shares for that."""
    return schedule(problem._replace(queries=1), gpu).shares


def _most_queries(problem: Problem) -> int | None:
    """Return the most queries of a packed sequence that this kernel takes. Only a divided batch has longer ones."""
    if not problem.packed:
        return None
    return 1 if problem.divided else problem.packed


def _is_prompt(problem: Problem, keys: int) -> bool:
    """Return whether a call attends within prompts. One kernel serves them all, whatever their number and length."""
    return problem.queries > 1 and keys <= problem.tokens and not problem.options.batch_invariant


def _maps(call: ForwardCall, config: AttentionConfig, extent: Extent) -> tuple[TensorMap, TensorMap]:
    shape = extent.cache.cache_batch, call.problem.kv_heads, extent.cache.keys
    k_map = tile_map(config, call.kv_dtype, config.qk, shape, extent.k_strides)
    v_map = tile_map(config, call.kv_dtype, config.v, shape, extent.v_strides)
    return k_map, v_map


def _kernels(call: ForwardCall, extent: Extent) -> Kernels:
    problem = call.problem
    planned = plan(problem, call.gpu)
    config = planned.config
    partials = pointer("partials", torch.float32 if config.split else None, ALIGNED)
    merge = None
    if config.split and not config.merge_in_place:
        merge = Launcher(
            hydra_merge_splits,
            replace(config, min_shared_memory=0),
            call.device,
            results=records.results_of(call),
            partials=partials,
            size=problem.batch,
            kv_heads=problem.kv_heads,
            splits=per_call("splits", INT32),
        )
        # The width of the merge changes with the length of a prompt, which must not compile the attention again.
        config = replace(config, merge_rows=1, merge_splits=1)
    k_type, v_type = (each.type for each in _maps(call, config, extent)) if config.tma else (None, None)
    attention = Launcher(
        hydra_attention,
        config,
        call.device,
        **records.operands_of(call),
        k_desc=per_call("k_desc", k_type),
        v_desc=per_call("v_desc", v_type),
        batch=records.batch_of(problem, call.extras, records.moving_cache("extent.cache")),
        scoring=records.scoring_of(problem, call.extras, records.moving_cache("extent.cache")),
        grid=Grid(
            kv_heads=problem.kv_heads,
            queries=problem.queries,
            most_queries=_most_queries(problem),
            splits=per_call("splits", INT32),
            partials=partials,
            counters=pointer("counters", torch.int32 if planned.counters else None),
        ),
    )
    return Kernels(planned, attention, merge)
