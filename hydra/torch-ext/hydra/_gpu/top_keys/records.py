"""Describing the tensors of `top_keys` to its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call.checks import FP8
from ..._call.top_keys import SCALE_BYTES, Indexer, has_scales_in_pages
from ..._common import runtime
from ..._common.dims import Dim
from ..._common.gpu import Gpu
from ..._common.parameters import ALIGNED, INT32, Type, int64, per_call, pointer
from ..._device.top_keys.job import ByKey, ByQuery, Operands, Pass, Table
from .plan import Problem

# The tensor cores sum over at least this many codes.
MIN_FP8_DIM = 32


class Call(NamedTuple):
    """All that the calls with one signature have in common. It holds no tensor."""

    problem: Problem
    gpu: Gpu
    device: torch.device
    operands: Operands
    job: Pass


class Sizes(NamedTuple):
    """What a launch tells the kernels of its pass."""

    pages: int
    positions: int
    max_keys: int
    first_group: int
    groups: int
    pitch: int


def call_of(indexer: Indexer, count: int) -> Call:
    q, k, *_, table = indexer
    paged = table is not None
    size = q.shape[-1]
    k_strides = _key_strides(indexer)
    dense = size == 1 or q.stride(-1) == k_strides[-1] == 1
    problem = Problem(
        sequences=q.shape[0] if paged else 1,
        queries=1 if paged and q.ndim == 3 else q.shape[-3],
        heads=q.shape[-2],
        dim=Dim(size, Dim.padded(size, least=MIN_FP8_DIM).tile, dense=dense),
        top_k=count,
        page_size=k.shape[1] if paged else 0,
        q_dtype=q.dtype,
        k_dtype=FP8 if has_scales_in_pages(k) else k.dtype,
        aligned=dense and _is_aligned(k, (*k_strides[:-1], size)),
    )
    operands = Operands(
        q=_by_query(indexer, "q", aligned=dense and _is_aligned(q, q.stride()[:-1])),
        weights=_by_query(indexer, "weights"),
        k=_by_key("k", k, k_strides, width=size, aligned=problem.aligned),
        scales=_scales(indexer),
    )
    table_strides = (0, 0) if table is None else table.stride()
    job = Pass(
        starts=_by_query(indexer, "starts"),
        ends=_by_query(indexer, "ends"),
        table=Table._make((*_strided("block_table", table, table_strides), per_call("sizes.pages", INT32))),
        queries=problem.queries,
        positions=per_call("sizes.positions", INT32),
        max_keys=per_call("sizes.max_keys", INT32),
        first_group=per_call("sizes.first_group", INT32),
        groups=per_call("sizes.groups", INT32),
        scratch=pointer("scratch", torch.int32, ALIGNED),
        pitch=per_call("sizes.pitch", Type("i32", divisor=ALIGNED)),
    )
    return Call(problem=problem, gpu=runtime.describe(q.device), device=q.device, operands=operands, job=job)


def _is_aligned(x: Tensor, steps: Sequence[int]) -> bool:
    return not x.data_ptr() % ALIGNED and not any(step * x.element_size() % ALIGNED for step in steps)


def _strided(name: str, x: Tensor | None, strides: Sequence[int], aligned: bool = False) -> tuple[Any, ...]:
    """Describe a tensor's pointer and its strides. If it is `aligned`, so are all strides but the last."""
    divisor = ALIGNED // x.element_size() if aligned and x is not None else 1
    address = pointer(f"indexer.{name}", x, ALIGNED if aligned else 1)
    return address, *(int64(stride, divisor) for stride in strides[:-1]), int64(strides[-1])


def _by_query(indexer: Indexer, name: str, aligned: bool = False) -> ByQuery:
    x = getattr(indexer, name)
    strides = [] if x is None else list(x.stride())
    if indexer.q.ndim == 3:  # It lacks the dim of the sequences, or on pages that of their queries.
        strides.insert(0 if indexer.block_table is None else 1, 0)
    return ByQuery(*_strided(name, x, [*strides, 0, 0, 0, 0][:4], aligned))


def _by_key(name: str, x: Tensor | None, strides: Sequence[int], width: int, aligned: bool = False) -> ByKey:
    record = ByKey(*_strided(name, x, strides, aligned))
    return record._replace(stride_token=None) if strides[1] == width else record


def _key_strides(indexer: Indexer) -> tuple[int, int, int]:
    k = indexer.k
    if has_scales_in_pages(k):
        return k.stride(0), indexer.q.shape[-1], 1
    return (0, k.stride(0), k.stride(1)) if indexer.block_table is None else (k.stride(0), k.stride(1), k.stride(-1))


def _scales(indexer: Indexer) -> ByKey:
    k = indexer.k
    if has_scales_in_pages(k):
        return _by_key("k", k, (k.stride(0), SCALE_BYTES, 0), width=SCALE_BYTES)
    scales = indexer.k_scales
    strides = () if scales is None else scales.stride()
    return _by_key("k_scales", scales, (0, 0, *strides, 0)[-3:], width=1)
