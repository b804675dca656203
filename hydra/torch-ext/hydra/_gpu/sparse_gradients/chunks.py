"""Running the pass a chunk of queries at a time, with either family's kernels of scores and of products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call.sparse_gradients import SparseGradients, SparseOperands
from ..._common import runtime
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, FLOAT32, INT32, INT64, Type, per_call, pointer
from ..._device.sparse_gradients.lists import STEP, Chunk, Indices, Targets, hydra_begin_sparse_backward
from ..._device.sparse_gradients.scores import hydra_huge_sparse_scores
from .ordered import SORTING_BYTES, OrderedSums
from .problem import Config, Problem

# A chunk of several queries takes at most this many bytes.
SCRATCH_BYTES = 2**29
# Larger sums do not stay in the L2. Each list is then sorted, so that blocks pass through the sums side by side.
CACHED_SUMS_BYTES = 2**24
# By element size, the lse whose rounding moves a weight by more than the dtype's own would.
HUGE_LSE = {2: 2048.0, 4: 256.0}


class Kernel(NamedTuple):
    function: Any
    config: Config


@dataclass(frozen=True)
class BeginConfig:
    value_dim: int
    members: int
    warps: int = 8
    stages: int = 1


@dataclass(frozen=True)
class HugeConfig:
    dim: int
    value_dim: int
    members: int
    block_h: int
    huge: float
    precision: str
    block_n: int = 64
    block_d: int = 32
    stages: int = 2


class Backward:
    def __init__(self, problem: Problem, gpu: Gpu, scores: Kernel, products: Kernel) -> None:
        self.problem = problem
        self.gpu = gpu
        self.members = members = products.config.members
        self.teams = ceil_div(problem.heads, members)
        self.ordered = OrderedSums(problem) if problem.deterministic else None
        dtype = problem.dtype
        device = problem.device
        # A chunk starts at any query, so its tensors are only as aligned as their rows.
        self.alignment = ALIGNED if (problem.dim | problem.value_dim) * dtype.itemsize % ALIGNED == 0 else 1
        chunk = Chunk(
            q=pointer("q", dtype, self.alignment),
            kv=pointer("kv", dtype, self.alignment),
            grad_out=pointer("grad_out", dtype, self.alignment),
            lse=pointer("lse", torch.float32),
            delta=pointer("delta", torch.float32),
            keys=pointer("keys", torch.int32, ALIGNED),
            ends=pointer("ends", torch.int32),
            factors=pointer("factors", dtype, ALIGNED),
            items=per_call("items", INT32),
            slots=per_call("slots", Type("i32", STEP.value)),
            heads=problem.heads,
            scale=per_call("scale", FLOAT32),
        )
        self.begin = Launcher(
            hydra_begin_sparse_backward,
            BeginConfig(problem.value_dim, members),
            device,
            chunk=chunk,
            indices=Indices(
                pointer=pointer("indices", problem.index_dtype),
                query_stride=per_call("query_stride", INT64),
                slot_stride=per_call("slot_stride", INT64),
                listed=per_call("listed", INT32),
                limit=per_call("limit", INT32),
                to_be_sorted=per_call("to_be_sorted", INT32),
            ),
            out=pointer("out", dtype, self.alignment),
            grad_lse=pointer("grad_lse", torch.float32 if problem.has_grad_lse else None),
        )
        self.scores = Launcher(scores.function, scores.config, device, chunk=chunk)
        huge_config = HugeConfig(
            dim=problem.dim,
            value_dim=problem.value_dim,
            members=members,
            block_h=min(members, 32),
            huge=HUGE_LSE[dtype.itemsize],
            precision=problem.precision,
        )
        sink_logits = pointer("sink_logits", torch.float32 if problem.has_sinks else None)
        self.huge_scores = Launcher(hydra_huge_sparse_scores, huge_config, device, chunk=chunk, sink_logits=sink_logits)
        targets = Targets(
            grad_q=pointer("grad_q", dtype, self.alignment),
            sums=pointer("sums", None if problem.deterministic else torch.float32, ALIGNED),
            terms=pointer("terms", dtype if problem.deterministic else None, ALIGNED),
            # A wave of blocks then adds to one slice of the sums, which is likelier to stay in the L2 than all of them.
            # Without sums, an item's slices run side by side instead, and share their reads of its factors.
            section=1 if problem.deterministic else gpu.multiprocessors,
        )
        self.products = Launcher(products.function, products.config, device, chunk=chunk, targets=targets)

    def run(self, operands: SparseOperands, scale: float, stream: int) -> SparseGradients:
        """There must be a query, a head and an index."""
        q, kv, indices, sink_logits, *_ = operands
        grads = SparseGradients(
            q=_allocate(q.shape, q.dtype),
            kv=_allocate(kv.shape, torch.float32).zero_(),
            delta=_allocate(q.shape[:2], torch.float32),
        )
        kv = self._dense(kv)
        sink_logits = None if sink_logits is None else sink_logits.float().contiguous()
        step = self._queries_per_chunk(operands)
        for first in range(0, len(q), step):
            part = slice(first, first + step)
            chunk = SparseOperands(
                q=self._dense(q[part]),
                kv=kv,
                indices=indices[part],
                sink_logits=sink_logits,
                out=self._dense(operands.out[part]),
                lse=operands.lse[part].contiguous(),
                grad_out=self._dense(operands.grad_out[part]),
                grad_lse=None if operands.grad_lse is None else operands.grad_lse[part].contiguous(),
            )
            self._run_chunk(chunk, grads._replace(q=grads.q[part], delta=grads.delta[part]), scale, stream)
        return grads._replace(kv=grads.kv.to(kv.dtype))

    def _is_dense(self, x: Tensor) -> bool:
        return x.is_contiguous() and not x.data_ptr() % self.alignment

    def _dense(self, x: Tensor) -> Tensor:
        return x if self._is_dense(x) else x.clone(memory_format=torch.contiguous_format)

    def _queries_per_chunk(self, operands: SparseOperands) -> int:
        size = self.problem.dtype.itemsize
        per_slot = 2 * self.members * size + 4 + (self.ordered.bytes_per_slot if self.ordered else SORTING_BYTES)
        per_query = self.teams * (_slots(operands.indices) * per_slot + 4)
        # The count must not depend on what is in fact copied, or the order of the sums would depend on addresses.
        per_query += self.problem.heads * ((self.problem.dim + 2 * self.problem.value_dim) * size + 8)
        fitting = max(SCRATCH_BYTES // per_query, 1)
        # The blocks then fill whole waves.
        return fitting // self.gpu.multiprocessors * self.gpu.multiprocessors or fitting

    def _run_chunk(self, operands: SparseOperands, grads: SparseGradients, scale: float, stream: int) -> None:
        """`grads.kv` are the fp32 sums."""
        q, kv, indices, *_ = operands
        items = len(q) * self.teams
        slots = _slots(indices)
        to_be_sorted = not self.ordered and grads.kv.nbytes > CACHED_SUMS_BYTES
        chunk: dict[str, Any] = {
            "q": q,
            "kv": kv,
            "grad_out": operands.grad_out,
            "lse": operands.lse,
            "delta": grads.delta,
            "keys": _allocate((items, slots), torch.int32),
            "ends": _allocate((items,), torch.int32),
            "factors": _allocate((items, slots, 2, self.members), q.dtype),
            "items": items,
            "slots": slots,
            "scale": scale,
        }
        self.begin.run(
            items,
            stream,
            indices=indices,
            query_stride=indices.stride(0),
            slot_stride=indices.stride(1),
            listed=indices.shape[1],
            limit=len(kv),
            to_be_sorted=int(to_be_sorted),
            out=operands.out,
            grad_lse=operands.grad_lse,
            **chunk,
        )
        if to_be_sorted:
            chunk["keys"] = chunk["keys"].sort().values
        config = self.scores.config
        tiles = 1 if config.sweeps else slots // config.block_n
        self.scores.run(items * (self.members // config.block_h) * tiles, stream, **chunk)
        parts = self.members // self.huge_scores.config.block_h
        self.huge_scores.run(items * parts, stream, sink_logits=operands.sink_logits, **chunk)
        terms = _allocate((items * slots, self.problem.dim), q.dtype) if self.ordered else None
        slices = ceil_div(self.problem.dim, self.products.config.block_d)
        self.products.run(items * slices, stream, grad_q=grads.q, sums=grads.kv, terms=terms, **chunk)
        if self.ordered and terms is not None:
            self.ordered.add(grads.kv, terms, chunk["keys"], stream)


def _slots(indices: Tensor) -> int:
    return ceil_div(indices.shape[1], STEP.value) * STEP.value


def _allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return runtime.allocate(*runtime.contiguous(shape, dtype))
