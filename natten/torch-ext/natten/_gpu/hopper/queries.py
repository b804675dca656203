"""Launching the warp-specialised kernels whose work items own queries: the forward pass, and a backward sweep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._call.arguments import Inputs, Spec, full_axis
from ..._common import runtime
from ..._common.gpu import Gpu
from ..._common.hopper.rings import Queue
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, pointer
from ..._device.hopper.kernels import natten_hopper_forward, natten_hopper_query_sweep
from ..._device.hopper.queries import Job
from ..layouts import count_boxes
from .maps import COUNTER, SUMMARIES, Mapped, box_map, grad_out_like, group_sizes, without_padding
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
        # Each consumer loads its own half of a box of queries.
        half = [min(side, max(ROWS // pitch, 1)) for side, pitch in zip(config.rows.sides, config.rows.pitches)]
        maps, job, items = _describe(spec, config, without_padding(inputs, keys_too=False), half)
        job = job._replace(
            out=pointer("out", inputs.q.dtype, ALIGNED),
            lse=pointer("lse", lse, ALIGNED),
            stats=pointer("stats", stats, ALIGNED),
        )
        queue = Queue(counter=None, items=items)
        self.blocks = min(items, gpu.multiprocessors)
        self.launcher = Launcher(natten_hopper_forward, config, inputs.q.device, **maps, job=job, queue=queue)

    def run(self, inputs: Inputs, out: Tensor, lse: Tensor | None, stats: Tensor | None, stream: int) -> None:
        inputs = without_padding(inputs, keys_too=False)
        self.launcher.run(self.blocks, stream, inputs=inputs, out=out, lse=lse, stats=stats)


class QuerySweep:
    """The queries' gradients, for head dims that the fused backward kernel does not take."""

    def __init__(self, spec: Spec, gpu: Gpu, config: HopperConfig, inputs: Inputs) -> None:
        q = inputs.q
        maps, job, items = _describe(spec, config, inputs, config.rows.sides)
        grad_out = box_map("outcome.grad_out", grad_out_like(q, config), spec.axes, config.rows.sides, config.v.tile)
        self.blocks = min(items, gpu.multiprocessors)
        self.grad_q = runtime.contiguous(q.shape, q.dtype)
        self.launcher = Launcher(
            natten_hopper_query_sweep,
            config,
            q.device,
            **maps,
            grad_out_desc=grad_out.desc,
            job=job._replace(grad_out=grad_out.outer, summaries=SUMMARIES, grad_q=pointer("grad_q", q.dtype, ALIGNED)),
            queue=Queue(counter=COUNTER, items=items),
        )

    def run(self, inputs: Inputs, stream: int, shared: dict[str, Any]) -> Tensor:
        grad_q = runtime.allocate(*self.grad_q)
        self.launcher.run(self.blocks, stream, inputs=inputs, grad_q=grad_q, **shared)
        return grad_q


def _describe(
    spec: Spec, config: HopperConfig, inputs: Inputs, query_sides: Sequence[int]
) -> tuple[dict[str, Any], Job, int]:
    """Return what both kernels share: the tensor maps by their parameters' names, the job, and its work items."""
    batch, *_, heads, _ = inputs.q.shape
    axes = group_sizes(spec.axes, rows=inputs.q, columns=inputs.k, sides=config.rows.sides)
    maps = {
        "q": box_map("inputs.q", inputs.q, spec.axes, query_sides, config.qk.tile),
        "k": box_map("inputs.k", inputs.k, spec.axes, config.columns.sides, config.qk.tile),
        "v": box_map("inputs.v", inputs.v, spec.axes, config.columns.sides, config.v.tile),
        "extra_k": _line_map("inputs.extra_k", inputs.extra_k, config.block_n, config.qk.tile),
        "extra_v": _line_map("inputs.extra_v", inputs.extra_v, config.block_n, config.v.tile),
    }
    job = Job(
        axes=axes,
        heads=heads,
        **{name: mapped.outer for name, mapped in maps.items()},
        padding=pointer("inputs.padding", inputs.padding),
        extras=None if inputs.extra_k is None else inputs.extra_k.shape[1],
        extra_padding=pointer("inputs.extra_padding", inputs.extra_padding),
        score_scale=float(spec.scale),
    )
    return {f"{name}_desc": mapped.desc for name, mapped in maps.items()}, job, batch * heads * count_boxes(axes)


def _line_map(path: str, like: Tensor | None, keys: int, width: int) -> Mapped:
    """Describe the map over the additional keys or values. Without any, both of its arguments are None."""
    return Mapped(None, None) if like is None else box_map(path, like, [full_axis()], [keys], width)
