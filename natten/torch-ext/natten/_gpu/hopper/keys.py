"""Launching the warp-specialised kernels whose work items own keys: the fused backward kernel, or two sweeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call.arguments import Spec, full_axis
from ..._common import runtime
from ..._common.gpu import Gpu
from ..._common.hopper.rings import Queue
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, pointer
from ..._device.hopper.kernels import natten_hopper_backward, natten_hopper_key_sweep
from ..._device.hopper.keys import Job
from ..layouts import add_splits, count_boxes, stand_in
from .maps import COUNTER, SUMMARIES, box_map, grad_out_like, group_sizes, sums_layout
from .plan import ROWS, TILE, HopperConfig, SweepConfig, for_extra_keys

# The additional keys' sweeps are split into about so many work items for each multiprocessor.
EXTRA_WAVES = 3


class Keys(NamedTuple):
    """The keys that a launch owns: those of the grid, or the additional ones."""

    k: Tensor
    v: Tensor
    padding: Tensor | None


class KeyGradients:
    """The launches for some keys. With `splits`, they leave so many fp32 sums for each batch row of a gradient."""

    def __init__(
        self, spec: Spec, gpu: Gpu, configs: Sequence[HopperConfig], q: Tensor, keys: Keys, splits: int | None = None
    ) -> None:
        k, v, padding = keys
        config = configs[0]  # They all have the same boxes.
        fused = not isinstance(config, SweepConfig)
        axes = group_sizes(spec.axes, rows=k, columns=q, sides=config.rows.sides)
        result_batch = len(q) * (splits or 1)
        dtype = q.dtype if splits is None else torch.float32
        items = result_batch * k.shape[-2] * count_boxes(axes)
        self.blocks = min(items, gpu.multiprocessors)
        self.grads = [runtime.contiguous((result_batch, *x.shape[1:]), dtype) for x in (k, v)]
        grad_out = grad_out_like(q, config)
        maps = {
            "q": box_map("q", q, spec.axes, config.columns.sides, config.qk.tile),
            "k": box_map("keys.k", k, spec.axes, config.rows.sides, config.qk.tile),
            "v": box_map("keys.v", v, spec.axes, config.rows.sides, config.v.tile),
            "grad_out": box_map("outcome.grad_out", grad_out, spec.axes, config.columns.sides, config.v.tile),
        }
        if fused:
            maps["sums"] = box_map("sums", stand_in(sums_layout(q, config)), spec.axes, config.columns.sides, ROWS)
        job = Job(
            axes=axes,
            heads=k.shape[-2],
            splits=splits,
            **{name: mapped.outer for name, mapped in maps.items()},
            padding=pointer("keys.padding", padding),
            summaries=SUMMARIES,
            grad_k=pointer("grad_k", dtype, ALIGNED),
            grad_v=pointer("grad_v", dtype, ALIGNED),
            score_scale=float(spec.scale),
        )
        kernel = natten_hopper_backward if fused else natten_hopper_key_sweep
        descs = {f"{name}_desc": mapped.desc for name, mapped in maps.items()}
        queue = Queue(counter=COUNTER, items=items)
        self.launchers = [Launcher(kernel, each, q.device, **descs, job=job, queue=queue) for each in configs]

    def run(self, q: Tensor, keys: Keys, stream: int, shared: dict[str, Any]) -> list[Tensor]:
        grad_k, grad_v = (runtime.allocate(*layout) for layout in self.grads)
        for launcher in self.launchers:
            launcher.run(self.blocks, stream, q=q, keys=keys, grad_k=grad_k, grad_v=grad_v, **shared)
        return [grad_k, grad_v]


class ExtraKeyGradients:
    """The launches for the additional keys, as a grid that is one line and whose windows are unbounded.

    Every query sees these few keys, so work items share out the queries, and their sums are added afterwards.
    """

    def __init__(self, spec: Spec, gpu: Gpu, configs: Sequence[HopperConfig], q: Tensor, keys: Keys) -> None:
        batch, count, heads, _ = keys.k.shape
        configs = [for_extra_keys(config) for config in configs]
        boxes = ceil_div(q.shape[-3], configs[0].columns.sides[-1])
        self.splits = min(ceil_div(EXTRA_WAVES * gpu.multiprocessors, batch * heads * ceil_div(count, TILE)), boxes)
        line = *(1 for _ in spec.axes[1:]), count
        keys = keys._replace(k=keys.k.unflatten(1, line), v=keys.v.unflatten(1, line))
        unbounded = Spec((full_axis(),) * len(spec.axes), spec.scale)
        self.sums = KeyGradients(unbounded, gpu, configs, q, keys, self.splits)

    def run(self, q: Tensor, keys: Keys, stream: int, shared: dict[str, Any]) -> list[Tensor]:
        k_sums, v_sums = self.sums.run(q, keys, stream, shared)
        return [add_splits(k_sums, self.splits, keys.k), add_splits(v_sums, self.splits, keys.v)]
