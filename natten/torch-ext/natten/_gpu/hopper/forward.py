"""Launching the warp-specialised forward kernel."""

from __future__ import annotations

from torch import Tensor

from ..._call.arguments import Inputs, Spec
from ..._common.gpu import Gpu
from ..._common.hopper.rings import Queue
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, pointer
from ..._device.hopper.kernels import natten_hopper_forward
from ..._device.hopper.queries import Job
from ..layouts import axis_sizes, count_boxes
from .maps import box_map, head_strides
from .plan import ROWS, HopperConfig


class Forward:
    def __init__(
        self,
        spec: Spec,
        gpu: Gpu,
        config: HopperConfig,
        inputs: Inputs,
        lse: Tensor | None,
        stats: Tensor | None,
    ) -> None:
        q, k, v, *_ = inputs
        batch, *grid, heads, _ = q.shape
        axes = axis_sizes(spec.axes, rows=grid, columns=k.shape[1:-2], sides=config.rows.sides)
        items = batch * heads * count_boxes(axes)
        self.blocks = min(items, gpu.multiprocessors)
        # Each consumer loads its own half of a box of queries.
        half = [min(side, max(ROWS // pitch, 1)) for side, pitch in zip(config.rows.sides, config.rows.pitches)]
        self.launcher = Launcher(
            natten_hopper_forward,
            config,
            q.device,
            q_desc=box_map("inputs.q", q, half, config.qk.tile),
            k_desc=box_map("inputs.k", k, config.columns.sides, config.qk.tile),
            v_desc=box_map("inputs.v", v, config.columns.sides, config.v.tile),
            job=Job(
                axes=axes,
                heads=heads,
                head_strides=head_strides(q, k, v),
                out=pointer("out", q.dtype, ALIGNED),
                lse=pointer("lse", lse, ALIGNED),
                stats=pointer("stats", stats, ALIGNED),
                score_scale=float(spec.scale),
            ),
            queue=Queue(counter=None, items=items),
        )

    def run(self, inputs: Inputs, out: Tensor, lse: Tensor | None, stats: Tensor | None, stream: int) -> None:
        self.launcher.run(self.blocks, stream, inputs=inputs, out=out, lse=lse, stats=stats)
