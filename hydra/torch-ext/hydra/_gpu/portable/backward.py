"""Launching the portable backward pass: kernels for the gradients of the queries, the keys and values, and a bias."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..._call.arguments import Extras, Gradients, Outcome
from ..._common import runtime
from ..._common.dims import Dim
from ..._common.families import Accepted, Run
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, per_call, pointer
from ..._device.key_gradients import hydra_key_gradients
from ..._device.mask_gradients import Sizes, hydra_mask_gradients
from ..._device.query_gradients import hydra_query_gradients
from .. import records
from ..layouts import BackwardCall, Placed
from ..packing import begin_packed
from .maps import tile_map
from .plan import AttentionConfig, plan_gradients, plan_mask_gradients


def _operands_of(call: BackwardCall) -> dict[str, Any]:
    """Describe what all three kernels take."""
    problem = call.problem
    return {
        "q": records.view_of("q", call.dtype, call.q),
        "k": records.view_of("k", call.dtype, call.k),
        "v": records.view_of("v", call.dtype, call.v),
        "grad_out": records.view_of("outcome.grad_out", call.dtype, call.grad_out),
        "stats": pointer("outcome.stats", torch.float32),
        "batch": records.batch_of(problem, call.extras, call.cache),
        "mask": records.mask_of(problem.options),
        "scoring": records.scoring_of(problem, call.extras, call.cache),
        "kv_heads": problem.kv_heads,
    }


class Backward:
    def __init__(self, call: BackwardCall) -> None:
        problem = call.problem
        self.problem = problem
        for_queries, for_keys, self.key_blocks = plan_gradients(problem, call.gpu, call.cache.keys)
        self.query_blocks = problem.items(for_queries.block_m)

        # With too few blocks otherwise, each sums over only some of a KV head's query heads, and we add up the teams.
        self.teams = problem.group // for_keys.members
        self.head_axis = len(call.k_shape) - 2 if problem.options.tokens_first else 1
        sums_rows = list(call.k_shape[:-1])
        sums_rows[self.head_axis] *= self.teams
        sums_dtype = call.dtype if self.teams == 1 else torch.float32
        self.k_sums = runtime.contiguous((*sums_rows, problem.head_dim), sums_dtype)
        self.v_sums = runtime.contiguous((*sums_rows, problem.value_dim), sums_dtype)
        self.grad_q = runtime.contiguous(call.q_shape, call.dtype)
        self.pairs = runtime.contiguous(call.stats_shape, torch.float32)

        q_shape = 1 if problem.packed else problem.batch, problem.heads, problem.tokens
        k_shape = call.cache.cache_batch, problem.kv_heads, call.cache.keys

        def descriptor(name: str, config: AttentionConfig, dim: Dim, shape: tuple[int, ...], placed: Placed) -> Any:
            if not config.tma:
                return per_call(name, None)
            # Only k and v can be empty. The queries' gradient then stands in, since it is aligned.
            return tile_map(config, call.dtype, dim, shape, placed.strides).argument("grad_q" if 0 in shape else name)

        shared = _operands_of(call) | {"pairs": pointer("pairs", torch.float32)}
        self.queries = Launcher(
            hydra_query_gradients,
            for_queries,
            call.device,
            k_desc=descriptor("k", for_queries, problem.qk, k_shape, call.k),
            v_desc=descriptor("v", for_queries, problem.v, k_shape, call.v),
            out=pointer("outcome.out", call.dtype, ALIGNED if call.out_aligned else 1),
            grad_lse=pointer("outcome.grad_lse", torch.float32 if call.has_grad_lse else None),
            grad_q=pointer("grad_q", self.grad_q, ALIGNED),
            **shared,
        )
        self.keys = Launcher(
            hydra_key_gradients,
            for_keys,
            call.device,
            q_desc=descriptor("q", for_keys, problem.qk, q_shape, call.q),
            grad_out_desc=descriptor("outcome.grad_out", for_keys, problem.v, q_shape, call.grad_out),
            grad_k=pointer("grad_k", self.k_sums, ALIGNED),
            grad_v=pointer("grad_v", self.v_sums, ALIGNED),
            **shared,
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, outcome: Outcome, stream: int) -> Gradients:
        grad_q = runtime.allocate(*self.grad_q)
        pairs = runtime.allocate(*self.pairs)
        grad_k = runtime.allocate(*self.k_sums)
        grad_v = runtime.allocate(*self.v_sums)
        if self.problem.packed:
            results = grad_q, pairs, grad_k, grad_v
            extras = begin_packed(q, k, extras, results)
        shared = {"q": q, "k": k, "v": v, "extras": extras, "outcome": outcome, "pairs": pairs}
        self.queries.run(self.query_blocks, stream, grad_q=grad_q, **shared)
        if self.key_blocks:
            self.keys.run(self.key_blocks, stream, grad_k=grad_k, grad_v=grad_v, **shared)
        if self.teams > 1:
            grad_k = self._sum_teams(grad_k).to(q.dtype)
            grad_v = self._sum_teams(grad_v).to(q.dtype)
        return Gradients(q=grad_q, k=grad_k, v=grad_v, delta=pairs[..., 1])

    def _sum_teams(self, sums: Tensor) -> Tensor:
        return sums.unflatten(self.head_axis, (self.problem.kv_heads, self.teams)).sum(self.head_axis + 1)


class MaskGradients:
    """The launch for a bias's gradient. It follows the other gradients' kernels, of any family."""

    def __init__(self, call: BackwardCall) -> None:
        problem = call.problem
        config = plan_mask_gradients(problem, call.gpu)
        bias = call.extras.attn_mask
        shape = Sizes._make((1, 1, 1, 1, *bias.shape)[-4:])
        tiles = Sizes(
            batch=problem.batch,
            heads=problem.heads,
            queries=ceil_div(problem.queries, config.block_m),
            keys=ceil_div(call.cache.keys, config.block_n),
        )
        owned = Sizes._make(1 if size == 1 else count for size, count in zip(shape, tiles))
        summed = Sizes._make(count if size == 1 else 1 for size, count in zip(shape, tiles))
        self.blocks = math.prod(owned)
        self.shape = bias.shape
        self.grad_mask = runtime.contiguous(shape, bias.dtype)
        self.launcher = Launcher(
            hydra_mask_gradients,
            config,
            call.device,
            grad_mask=pointer("grad_mask", self.grad_mask, ALIGNED),
            shape=shape,
            owned=owned,
            summed=summed,
            deltas=pointer("deltas", torch.float32),
            **_operands_of(call),
        )

    def run_after(
        self, run_others: Run, q: Tensor, k: Tensor, v: Tensor, extras: Extras, outcome: Outcome, stream: int
    ) -> Gradients:
        grads: Gradients = run_others(q, k, v, extras, outcome, stream)
        grad_mask = runtime.allocate(*self.grad_mask)
        if self.blocks:
            self.launcher.run(
                self.blocks,
                stream,
                q=q,
                k=k,
                v=v,
                extras=extras,
                outcome=outcome,
                deltas=grads.delta,
                grad_mask=grad_mask,
            )
        return grads._replace(attn_mask=grad_mask.view(self.shape))


def prepare_backward(call: BackwardCall) -> Accepted:
    backward = Backward(call)
    return Accepted("portable", (backward.queries.config, backward.keys.config), backward.run)
