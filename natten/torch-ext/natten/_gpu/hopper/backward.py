"""Launching the warp-specialised backward kernel, and the small ones before and after it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._call.arguments import Inputs, Outcome, Spec
from ..._common import runtime
from ..._common.gpu import Gpu
from ..._common.hopper.rings import Queue
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, int64, pointer
from ..._device.hopper.kernels import natten_begin_backward, natten_end_backward, natten_hopper_backward
from ..._device.hopper.keys import Job
from ..layouts import axis_sizes, count_boxes, stand_in
from .maps import box_map, head_strides
from .plan import ROWS, HopperConfig

# A query's summary has its base, shift and delta.
SUMMARY_FLOATS = 3


class Backward:
    def __init__(self, spec: Spec, gpu: Gpu, config: HopperConfig, inputs: Inputs, grad_lse: Tensor | None) -> None:
        q, k, v, *_ = inputs
        batch, *grid, heads, _ = q.shape
        rows = batch * math.prod(grid) * heads
        axes = axis_sizes(spec.axes, rows=k.shape[1:-2], columns=grid, sides=config.rows.sides)
        items = batch * k.shape[-2] * count_boxes(axes)
        self.blocks = min(items, gpu.multiprocessors)
        self.passes = ceil_div(rows, config.pass_rows)
        self.grads = [runtime.contiguous(x.shape, x.dtype) for x in (q, k, v)]
        self.sums = runtime.contiguous(q.shape, torch.float32)
        self.summaries = runtime.contiguous((SUMMARY_FLOATS * rows,), torch.float32)
        grad_out = stand_in(runtime.contiguous((*q.shape[:-1], v.shape[-1]), q.dtype))

        sums = pointer("sums", torch.float32, ALIGNED)
        summaries = pointer("summaries", torch.float32, ALIGNED)
        counter = pointer("counter", torch.int32, ALIGNED)
        self.begin = Launcher(
            natten_begin_backward,
            config,
            q.device,
            out=pointer("outcome.out", q.dtype, ALIGNED),
            stats=pointer("outcome.stats", torch.float32, ALIGNED),
            grad_out=pointer("outcome.grad_out", q.dtype, ALIGNED),
            grad_lse=pointer("outcome.grad_lse", grad_lse, ALIGNED),
            summaries=summaries,
            sums=sums,
            counter=counter,
            rows=int64(rows),
            tokens=math.prod(grid),
            heads=heads,
        )
        self.sweep = Launcher(
            natten_hopper_backward,
            config,
            q.device,
            q_desc=box_map("inputs.q", q, config.columns.sides, config.qk.tile),
            k_desc=box_map("inputs.k", k, config.rows.sides, config.qk.tile),
            v_desc=box_map("inputs.v", v, config.rows.sides, config.v.tile),
            grad_out_desc=box_map("outcome.grad_out", grad_out, config.columns.sides, config.v.tile),
            sums_desc=box_map("sums", stand_in(self.sums), config.columns.sides, ROWS),
            job=Job(
                axes=axes,
                heads=k.shape[-2],
                head_strides=head_strides(q, k, v, grad_out),
                summaries=summaries,
                grad_k=pointer("grad_k", k.dtype, ALIGNED),
                grad_v=pointer("grad_v", v.dtype, ALIGNED),
                score_scale=float(spec.scale),
            ),
            queue=Queue(counter=counter, items=items),
        )
        self.end = Launcher(
            natten_end_backward,
            config,
            q.device,
            sums=sums,
            grad_q=pointer("grad_q", q.dtype, ALIGNED),
            rows=int64(rows),
            scale=float(spec.scale),
        )

    def run(self, inputs: Inputs, outcome: Outcome, stream: int) -> list[Tensor]:
        outcome = Outcome._make(x if x is None else _dense_and_aligned(x) for x in outcome)
        grad_q, grad_k, grad_v = (runtime.allocate(*layout) for layout in self.grads)
        shared = {
            "outcome": outcome,
            "sums": runtime.allocate(*self.sums),
            "summaries": runtime.allocate(*self.summaries),
            "counter": runtime.allocate((1,), (1,), torch.int32),
        }
        self.begin.run(self.passes, stream, **shared)
        self.sweep.run(self.blocks, stream, inputs=inputs, grad_k=grad_k, grad_v=grad_v, **shared)
        self.end.run(self.passes, stream, sums=shared["sums"], grad_q=grad_q)
        return [grad_q, grad_k, grad_v]


def _dense_and_aligned(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() & 15 else x.contiguous()
