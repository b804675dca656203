"""Launching the warp-specialised forward kernel."""

from __future__ import annotations

from torch import Tensor

from ..._call.arguments import Inputs, Spec, full_axis
from ..._common.gpu import Gpu
from ..._common.hopper.rings import Queue
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, pointer
from ..._device.hopper.kernels import natten_hopper_forward
from ..._device.hopper.queries import Job
from ..layouts import count_boxes
from .maps import Mapped, box_map, group_sizes, without_padding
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
        inputs = without_padding(inputs, keys_too=False)
        batch, *_, heads, _ = inputs.q.shape
        axes = group_sizes(spec.axes, rows=inputs.q, columns=inputs.k, sides=config.rows.sides)
        items = batch * heads * count_boxes(axes)
        self.blocks = min(items, gpu.multiprocessors)
        # Each consumer loads its own half of a box of queries.
        half = [min(side, max(ROWS // pitch, 1)) for side, pitch in zip(config.rows.sides, config.rows.pitches)]
        q = box_map("inputs.q", inputs.q, spec.axes, half, config.qk.tile)
        k = box_map("inputs.k", inputs.k, spec.axes, config.columns.sides, config.qk.tile)
        v = box_map("inputs.v", inputs.v, spec.axes, config.columns.sides, config.v.tile)
        extra_k = _line_map("inputs.extra_k", inputs.extra_k, config.block_n, config.qk.tile)
        extra_v = _line_map("inputs.extra_v", inputs.extra_v, config.block_n, config.v.tile)
        self.launcher = Launcher(
            natten_hopper_forward,
            config,
            inputs.q.device,
            q_desc=q.desc,
            k_desc=k.desc,
            v_desc=v.desc,
            extra_k_desc=extra_k.desc,
            extra_v_desc=extra_v.desc,
            job=Job(
                axes=axes,
                heads=heads,
                q=q.outer,
                k=k.outer,
                v=v.outer,
                padding=pointer("inputs.padding", inputs.padding),
                extras=None if inputs.extra_k is None else inputs.extra_k.shape[1],
                extra_k=extra_k.outer,
                extra_v=extra_v.outer,
                extra_padding=pointer("inputs.extra_padding", inputs.extra_padding),
                out=pointer("out", inputs.q.dtype, ALIGNED),
                lse=pointer("lse", lse, ALIGNED),
                stats=pointer("stats", stats, ALIGNED),
                score_scale=float(spec.scale),
            ),
            queue=Queue(counter=None, items=items),
        )

    def run(self, inputs: Inputs, out: Tensor, lse: Tensor | None, stats: Tensor | None, stream: int) -> None:
        inputs = without_padding(inputs, keys_too=False)
        self.launcher.run(self.blocks, stream, inputs=inputs, out=out, lse=lse, stats=stats)


def _line_map(path: str, like: Tensor | None, keys: int, width: int) -> Mapped:
    """Describe the map over the additional keys or values. Without any, both of its arguments are None."""
    return Mapped(None, None) if like is None else box_map(path, like, [full_axis()], [keys], width)
