"""The `Call` that the latent kernels take, as a launcher's argument.

A launch gives `tensors`, the results `out`, `lse` and `max_logits`, and the scratch memory `table` and `partials`.
"""

from __future__ import annotations

from typing import Any

import torch

from ..._call.arguments import MAX_TOKENS
from ..._common.parameters import ALIGNED, int64, pointer
from ..._common.runtime import TensorLayout
from ..._device.latent.records import Cache, Call, Lists, Plan, Queries, Results
from ..._device.sequences import Batch
from .division import Division
from .problem import LatentProblem


def call_of(problem: LatentProblem, division: Division) -> Call:
    return Call(
        q=_queries_of(problem),
        cache=_cache_of(problem, "cache", "cache_rope"),
        batch=_batch_of(problem),
        reach=0 if problem.options.causal else MAX_TOKENS,
        lists=_lists_of(problem, "indices", "list_lengths"),
        extra_cache=_cache_of(problem, "extra_cache", "cache_rope"),
        extra_lists=_lists_of(problem, "extra_indices", "extra_list_lengths"),
        scale=problem.options.softmax_scale,
        plan=_plan_of(problem, division),
        results=_results_of(problem, division),
    )


def only(record: Any, **fields: Any) -> Any:
    """Return a record of the same kind with only these fields, so that the others cause no compilation."""
    return type(record)(**dict.fromkeys(record._fields) | fields)


def _queries_of(problem: LatentProblem) -> Queries:
    latent, token_stride, head_stride = _rows_of(problem, "q")
    rope, rope_token_stride, rope_head_stride = _rows_of(problem, "q_rope")
    return Queries(
        latent=latent,
        token_stride=token_stride,
        head_stride=head_stride,
        rope=rope,
        rope_token_stride=rope_token_stride,
        rope_head_stride=rope_head_stride,
        heads=problem.heads,
    )


def _cache_of(problem: LatentProblem, field: str, rope_field: str) -> Any:
    layout = getattr(problem.layouts, field)
    if layout is None:
        return None
    pages, page_size, _ = layout.shape
    latent, page_stride, row_stride = _rows_of(problem, field)
    rope, rope_page_stride, rope_row_stride = _rows_of(problem, rope_field)
    return Cache(
        latent=latent,
        page_stride=page_stride,
        row_stride=int64(problem.row.bare_width, ALIGNED) if problem.row.bare_width else row_stride,
        rope=rope,
        rope_page_stride=rope_page_stride,
        rope_row_stride=rope_row_stride,
        size=pages * page_size if problem.listed else pages,
    )


def _rows_of(problem: LatentProblem, field: str) -> tuple[Any, Any, Any]:
    """Describe a tensor of three dims: its address and its first two strides."""
    layout: TensorLayout | None = getattr(problem.layouts, field)
    if layout is None:
        return None, None, None
    size = layout.dtype.itemsize
    alignment = ALIGNED if problem.aligned else 4 if size == 1 else size
    outer, inner = (int64(stride, alignment // size) for stride in layout.strides[:2])
    return pointer(f"tensors.{field}", layout, alignment), outer, inner


def _batch_of(problem: LatentProblem) -> Any:
    if problem.listed:
        return None
    layouts = problem.layouts
    table = layouts.block_table

    def starts(field: str) -> Any:  # `begin_packed` makes them int32.
        return pointer(f"tensors.{field}", getattr(layouts, field) and torch.int32)

    return Batch(
        size=problem.sequences,
        tokens=problem.queries,
        keys=problem.keys,
        cache_batch=(table or layouts.cache).shape[0],
        num_pages=layouts.cache.shape[0],
        appended=0,
        kv_lengths=_given(problem, "kv_lengths"),
        lengths_stride=layouts.kv_lengths and int64(layouts.kv_lengths.strides[0]),
        block_table=_given(problem, "block_table"),
        table_stride=table and int64(table.strides[0]),
        cache_batch_idx=_given(problem, "cache_batch_idx"),
        cache_leftpad=_given(problem, "cache_leftpad"),
        cu_seqlens_q=starts("cu_seqlens_q"),
        cu_seqlens_k=starts("cu_seqlens_k"),
    )


def _lists_of(problem: LatentProblem, field: str, lengths_field: str) -> Any:
    layout = getattr(problem.layouts, field)
    if layout is None:
        return None
    return Lists(
        indices=_given(problem, field),
        stride=int64(layout.strides[0]),
        size=layout.shape[1],
        lengths=_given(problem, lengths_field),
        tokens_per_length=problem.queries,
    )


def _plan_of(problem: LatentProblem, division: Division) -> Plan:
    return Plan(
        table=pointer("table", torch.int32 if division.planned else None, ALIGNED),
        jobs=division.jobs,
        jobs_per_sequence=division.jobs_per_sequence,
        search_steps=(problem.sequences - 1).bit_length(),
        teams=division.teams,
        members=division.members,
        overhead=division.overhead,
        min_share=division.min_share,
    )


def _results_of(problem: LatentProblem, division: Division) -> Results:
    options = problem.options
    return Results(
        out=pointer("out", problem.dtype, ALIGNED),
        lse=pointer("lse", torch.float32 if options.return_lse else None),
        max_logits=pointer("max_logits", torch.float32 if options.return_max_logits else None),
        lse_span=problem.queries,
        keys_only=int(options.keys_only_lse),
        sink_logits=_given(problem, "sink_logits"),
        partials=pointer("partials", torch.float32 if division.planned else None, ALIGNED),
    )


def _given(problem: LatentProblem, field: str) -> Any:
    return pointer(f"tensors.{field}", getattr(problem.layouts, field))
