"""Launching the warp-specialised backward kernel, and the small ones before and after it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._call.arguments import Extras, Gradients, Outcome
from ..._common import runtime
from ..._common.hopper.rings import Queue
from ..._common.hopper.tensor_maps import SwizzledMap
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, int64, pointer
from ..._device.hopper.kernels import hydra_begin_backward, hydra_end_backward, hydra_hopper_backward
from ..._device.hopper.keys import Job
from ..._device.memory import ResultShape
from .. import records, scratch
from ..layouts import BackwardCall
from ..packing import begin_packed
from .maps import clipped_map
from .plan import ROWS, TILE, HopperConfig, backward_section, count_items


class Backward:
    def __init__(self, call: BackwardCall, config: HopperConfig) -> None:
        problem = call.problem
        self.packed = bool(problem.packed)
        batch = 1 if self.packed else problem.batch
        q_shape = batch, problem.heads, problem.tokens
        k_shape = call.cache.cache_batch, problem.kv_heads, call.cache.keys
        rows = batch * problem.heads * problem.tokens
        items = count_items(problem, call.cache.keys) // config.members
        self.blocks = min(items, call.gpu.multiprocessors)
        self.passes = ceil_div(rows, config.pass_rows)

        # The sums for q lie like its gradient, after a margin of one tile: see `_device.hopper.keys.sums_coords`.
        width = config.qk.tile
        head_stride = width if config.tokens_first else problem.tokens * width
        token_stride = problem.heads * width if config.tokens_first else width
        self.margin = ROWS * token_stride
        sums_map = SwizzledMap(
            torch.float32,
            shape=(batch, problem.heads, problem.tokens + ROWS, width),
            strides=(problem.heads * problem.tokens * width, head_stride, token_stride, 1),
            block_shape=(1, 1, ROWS, ROWS),
        )
        self.margined_sums = runtime.contiguous((self.margin + rows * width,), torch.float32)
        self.grad_q = runtime.contiguous(call.q_shape, call.dtype)
        self.pairs = runtime.contiguous(call.stats_shape, torch.float32)
        # If a team is less than a group, several work items add to the same keys' gradients.
        self.adds_to_keys = config.members < config.group
        keys_dtype = torch.float32 if self.adds_to_keys else call.dtype
        self.grad_k = runtime.contiguous(call.k_shape, keys_dtype)
        self.grad_v = runtime.contiguous(call.v_shape, keys_dtype)

        self.begin = Launcher(
            hydra_begin_backward,
            config,
            call.device,
            out=pointer("outcome.out", call.dtype, ALIGNED if call.out_aligned else 1),
            stats=pointer("outcome.stats", torch.float32),
            grad_out=records.view_of("outcome.grad_out", call.dtype, call.grad_out),
            grad_lse=pointer("outcome.grad_lse", torch.float32 if call.has_grad_lse else None),
            pairs=pointer("pairs", torch.float32),
            sums=pointer("sums", None if self.packed else torch.float32, ALIGNED),  # `begin_packed` has cleared them.
            shape=ResultShape(heads=problem.heads, tokens=problem.tokens),
            rows=int64(rows),
        )
        grad_out_map = clipped_map(call.dtype, q_shape, config.v, call.grad_out.strides, ROWS)
        self.sweep = Launcher(
            hydra_hopper_backward,
            config,
            call.device,
            q_desc=clipped_map(call.dtype, q_shape, config.qk, call.q.strides, ROWS).argument("q"),
            k_desc=clipped_map(call.dtype, k_shape, config.qk, call.k.strides, TILE).argument("k"),
            v_desc=clipped_map(call.dtype, k_shape, config.v, call.v.strides, TILE).argument("v"),
            grad_out_desc=grad_out_map.argument("outcome.grad_out"),
            sums_desc=sums_map.argument("margined_sums"),
            job=Job(
                batch=records.batch_of(problem, call.extras, call.cache),
                mask=records.mask_of(problem.options),
                stats=pointer("outcome.stats", torch.float32),
                pairs=pointer("pairs", torch.float32),
                grad_k=pointer("grad_k", self.grad_k, ALIGNED),
                grad_v=pointer("grad_v", self.grad_v, ALIGNED),
                heads=problem.heads,
                section=backward_section(problem, config),
                prescale=problem.prescale,
                score_scale=problem.score_scale,
            ),
            queue=Queue(counter=pointer("counter", torch.int32), items=items),
        )
        self.end = Launcher(
            hydra_end_backward,
            config,
            call.device,
            sums=pointer("sums", torch.float32, ALIGNED),
            grad_q=pointer("grad_q", self.grad_q, ALIGNED),
            rows=int64(rows),
            scale=problem.prescale * problem.score_scale,
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, outcome: Outcome, stream: int) -> Gradients:
        grad_q = runtime.allocate(*self.grad_q)
        margined_sums = runtime.allocate(*self.margined_sums)
        pairs = runtime.allocate(*self.pairs)
        grad_k = runtime.allocate(*self.grad_k)
        grad_v = runtime.allocate(*self.grad_v)
        sums = margined_sums[self.margin :]
        _, counter = scratch.borrow(q.device, stream, floats=1, counters=1)
        if self.packed:
            extras = begin_packed(q, k, extras, (sums, grad_k, grad_v))
        elif self.adds_to_keys:
            runtime.zero_all([grad_k, grad_v])
        self.begin.run(self.passes, stream, outcome=outcome, pairs=pairs, sums=sums)
        self.sweep.run(
            self.blocks,
            stream,
            q=q,
            k=k,
            v=v,
            extras=extras,
            outcome=outcome,
            margined_sums=margined_sums,
            pairs=pairs,
            grad_k=grad_k,
            grad_v=grad_v,
            counter=counter,
        )
        self.end.run(self.passes, stream, sums=sums, grad_q=grad_q)
        return Gradients(q=grad_q, k=grad_k.to(q.dtype), v=grad_v.to(q.dtype), delta=pairs[..., 1])
