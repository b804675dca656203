"""Launching the warp-specialised backward kernel, and the small ones before and after it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call.arguments import Inputs, Outcome, Spec, full_axis
from ..._common import runtime
from ..._common.gpu import Gpu
from ..._common.hopper.rings import Queue
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, int64, pointer
from ..._device.hopper.kernels import natten_begin_backward, natten_end_backward, natten_hopper_backward
from ..._device.hopper.keys import Job
from ..layouts import count_boxes, stand_in
from .maps import box_map, group_sizes, without_padding
from .plan import ROWS, TILE, HopperConfig, for_extra_keys

# A query's summary has its base, shift and delta.
SUMMARY_FLOATS = 3
# The additional keys' sweeps are split into about so many work items for each multiprocessor.
EXTRA_WAVES = 3

_SUMS = pointer("sums", torch.float32, ALIGNED)
_SUMMARIES = pointer("summaries", torch.float32, ALIGNED)
_COUNTER = pointer("counter", torch.int32, ALIGNED)


class Keys(NamedTuple):
    """The keys that one launch owns: those of the grid, or the additional ones."""

    k: Tensor
    v: Tensor
    padding: Tensor | None


class Backward:
    def __init__(self, spec: Spec, gpu: Gpu, config: HopperConfig, inputs: Inputs, grad_lse: Tensor | None) -> None:
        inputs = without_padding(inputs, keys_too=True)
        q = inputs.q
        batch, *grid, heads, _ = q.shape
        rows = batch * math.prod(grid) * heads
        self.passes = ceil_div(rows, config.pass_rows)
        self.grad_q = runtime.contiguous(q.shape, q.dtype)
        self.sums = _sums_layout(q, config)
        self.summaries = runtime.contiguous((SUMMARY_FLOATS * rows,), torch.float32)
        self.begin = Launcher(
            natten_begin_backward,
            config,
            q.device,
            out=pointer("outcome.out", q.dtype, ALIGNED),
            stats=pointer("outcome.stats", torch.float32, ALIGNED),
            grad_out=pointer("outcome.grad_out", q.dtype, ALIGNED),
            grad_lse=pointer("outcome.grad_lse", grad_lse, ALIGNED),
            summaries=_SUMMARIES,
            sums=_SUMS,
            counter=_COUNTER,
            rows=int64(rows),
            tokens=math.prod(grid),
            heads=heads,
        )
        self.keys = Sweep(spec, gpu, config, q, Keys(inputs.k, inputs.v, inputs.padding))
        self.extra_keys = None if inputs.extra_k is None else ExtraKeys(spec, gpu, config, inputs)
        self.end = Launcher(
            natten_end_backward,
            config,
            q.device,
            sums=_SUMS,
            grad_q=pointer("grad_q", q.dtype, ALIGNED),
            rows=int64(rows),
            scale=float(spec.scale),
        )

    def run(self, inputs: Inputs, outcome: Outcome, stream: int) -> list[Tensor]:
        inputs = without_padding(inputs, keys_too=True)
        grad_q = runtime.allocate(*self.grad_q)
        shared = {
            "outcome": Outcome._make(x if x is None else _dense_and_aligned(x) for x in outcome),
            "sums": runtime.allocate(*self.sums),
            "summaries": runtime.allocate(*self.summaries),
            "counter": runtime.allocate((1,), (1,), torch.int32),
        }
        self.begin.run(self.passes, stream, **shared)
        grads = self.keys.run(inputs.q, Keys(inputs.k, inputs.v, inputs.padding), stream, shared)
        if self.extra_keys:
            grads += self.extra_keys.run(inputs, stream, shared)
        self.end.run(self.passes, stream, sums=shared["sums"], grad_q=grad_q)
        return [grad_q, *grads]


class Sweep:
    """One launch of the backward kernel. With `splits`, it leaves so many fp32 sums for each batch row of a gradient."""

    def __init__(
        self, spec: Spec, gpu: Gpu, config: HopperConfig, q: Tensor, keys: Keys, splits: int | None = None
    ) -> None:
        k, v, padding = keys
        axes = group_sizes(spec.axes, rows=k, columns=q, sides=config.rows.sides)
        result_batch = len(q) * (splits or 1)
        dtype = q.dtype if splits is None else torch.float32
        items = result_batch * k.shape[-2] * count_boxes(axes)
        self.blocks = min(items, gpu.multiprocessors)
        self.grads = [runtime.contiguous((result_batch, *x.shape[1:]), dtype) for x in (k, v)]
        grad_out = stand_in(runtime.contiguous((*q.shape[:-1], v.shape[-1]), q.dtype))
        maps = {
            "q": box_map("q", q, spec.axes, config.columns.sides, config.qk.tile),
            "k": box_map("keys.k", k, spec.axes, config.rows.sides, config.qk.tile),
            "v": box_map("keys.v", v, spec.axes, config.rows.sides, config.v.tile),
            "grad_out": box_map("outcome.grad_out", grad_out, spec.axes, config.columns.sides, config.v.tile),
            "sums": box_map("sums", stand_in(_sums_layout(q, config)), spec.axes, config.columns.sides, ROWS),
        }
        self.launcher = Launcher(
            natten_hopper_backward,
            config,
            q.device,
            **{f"{name}_desc": mapped.desc for name, mapped in maps.items()},
            job=Job(
                axes=axes,
                heads=k.shape[-2],
                splits=splits,
                **{name: mapped.outer for name, mapped in maps.items()},
                padding=pointer("keys.padding", padding),
                summaries=_SUMMARIES,
                grad_k=pointer("grad_k", dtype, ALIGNED),
                grad_v=pointer("grad_v", dtype, ALIGNED),
                score_scale=float(spec.scale),
            ),
            queue=Queue(counter=_COUNTER, items=items),
        )

    def run(self, q: Tensor, keys: Keys, stream: int, shared: dict[str, Any]) -> list[Tensor]:
        grad_k, grad_v = (runtime.allocate(*layout) for layout in self.grads)
        self.launcher.run(self.blocks, stream, q=q, keys=keys, grad_k=grad_k, grad_v=grad_v, **shared)
        return [grad_k, grad_v]


class ExtraKeys:
    """The sweep of the additional keys, as a grid that is one line and whose windows are unbounded.

    Every query sees these few keys, so work items share out the queries, and their sums are added afterwards.
    """

    def __init__(self, spec: Spec, gpu: Gpu, config: HopperConfig, inputs: Any) -> None:
        batch, count, heads, _ = inputs.extra_k.shape
        config = for_extra_keys(config)
        boxes = ceil_div(inputs.q.shape[-3], config.columns.sides[-1])
        self.splits = min(ceil_div(EXTRA_WAVES * gpu.multiprocessors, batch * heads * ceil_div(count, TILE)), boxes)
        line = *config.rows.sides[:-1], count
        keys = Keys(inputs.extra_k.unflatten(1, line), inputs.extra_v.unflatten(1, line), inputs.extra_padding)
        unbounded = Spec((full_axis(),) * config.rank, spec.scale)
        self.sweep = Sweep(unbounded, gpu, config, inputs.q, keys, self.splits)

    def run(self, inputs: Any, stream: int, shared: dict[str, Any]) -> list[Tensor]:
        keys = Keys(inputs.extra_k, inputs.extra_v, inputs.extra_padding)
        sums = self.sweep.run(inputs.q, keys, stream, shared)
        return [x.view(len(like), self.splits, *like.shape[1:]).sum(1).to(like.dtype) for x, like in zip(sums, keys[:2])]


def _sums_layout(q: Tensor, config: HopperConfig) -> runtime.TensorLayout:
    return runtime.contiguous((*q.shape[:-1], config.sums_dim), torch.float32)


def _dense_and_aligned(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() & 15 else x.contiguous()
