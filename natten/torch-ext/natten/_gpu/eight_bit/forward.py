"""Launching the three kernels of `precision="fp8"`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..._call.arguments import Inputs, Spec
from ..._common.eight_bit.buffers import Sizes, targets_argument
from ..._common.eight_bit.formats import CONSUMERS, ITEM_ROWS, ROTATION_PARTS, TILE
from ..._common.gpu import Gpu
from ..._common.hopper.rings import Queue
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, pointer
from ..._device.eight_bit.attention import Job, natten_eight_bit_forward
from ..._device.eight_bit.lattice import Lattice
from ..._device.eight_bit.quantise import Keys, natten_find_centres, natten_quantise
from ..layouts import alignment_of, axis_sizes, count_boxes, strided
from .plan import AttentionConfig, Boxes, QuantiseConfig


class Forward:
    def __init__(
        self,
        spec: Spec,
        gpu: Gpu,
        boxes: Boxes,
        configs: tuple[QuantiseConfig, AttentionConfig],
        inputs: Inputs,
        lse: Tensor | None,
    ) -> None:
        quantising, attending = configs
        q = inputs.q
        batch, *_, heads, _ = q.shape
        extras = 0 if inputs.extra_k is None else inputs.extra_k.shape[1]
        lattice = _lattice(spec, boxes, inputs, extras)
        items = batch * heads * lattice.items
        sequences = batch * inputs.k.shape[-2]
        self.sizes = Sizes(
            rows=items * ITEM_ROWS,
            tiles=sequences * lattice.tiles,
            sequences=sequences,
            qk_dim=q.shape[-1],
            v_dim=inputs.v.shape[-1],
        )
        key_blocks = batch * lattice.tiles * ceil_div(inputs.k.shape[-2], quantising.block_heads)
        query_blocks = batch * ceil_div(lattice.items * ITEM_ROWS, TILE) * ceil_div(heads, quantising.block_heads)
        self.quantising_blocks = 2 * key_blocks + query_blocks
        self.blocks = min(items, gpu.multiprocessors)

        targets = targets_argument()
        keys = _keys(inputs, "k", "v", "padding")
        self.find_centres = Launcher(
            natten_find_centres, quantising, q.device, keys=keys, lattice=lattice, basis=targets.basis
        )
        self.quantise = Launcher(
            natten_quantise,
            quantising,
            q.device,
            q=_strided(inputs, "q"),
            keys=keys,
            extra=_keys(inputs, "extra_k", "extra_v", "extra_padding") if extras else None,
            extras=extras or None,
            lattice=lattice,
            key_blocks=key_blocks,
            scale=float(spec.scale),
            targets=targets,
        )
        self.attend = Launcher(
            natten_eight_bit_forward,
            attending,
            q.device,
            **{f"{name}_desc": each.argument(f"buffers.{name}") for name, each in self.sizes.maps().items()},
            scales=targets.scales,
            job=Job(lattice=lattice, out=pointer("out", q.dtype, ALIGNED), lse=pointer("lse", lse, ALIGNED)),
            queue=Queue(counter=targets.basis.counter, items=items),
        )

    def run(self, inputs: Inputs, out: Tensor, lse: Tensor | None, stats: Tensor | None, stream: int) -> None:
        if not self.blocks:
            return
        buffers = self.sizes.allocate()
        self.find_centres.run(ROTATION_PARTS + self.sizes.sequences, stream, inputs=inputs, buffers=buffers)
        self.quantise.run(self.quantising_blocks, stream, inputs=inputs, buffers=buffers)
        self.attend.run(self.blocks, stream, buffers=buffers, out=out, lse=lse)


def _lattice(spec: Spec, boxes: Boxes, inputs: Inputs, extras: int) -> Any:
    item_sides = [side * (CONSUMERS if index == boxes.stacked else 1) for index, side in enumerate(boxes.rows)]
    axes: Any = axis_sizes(spec.axes, rows=inputs.q.shape[1:-2], columns=inputs.k.shape[1:-2], sides=item_sides)
    counts = tuple(
        ceil_div(ceil_div(axis.columns, axis.dilation) + phase, side)
        for axis, phase, side in zip(axes, boxes.phases, boxes.columns)
    )
    grid_tiles = math.prod(counts) * math.prod(axis.dilation for axis in spec.axes)
    return Lattice(
        axes=axes,
        boxes=counts,
        phases=boxes.phases,
        heads=inputs.q.shape[-2],
        grid_tiles=grid_tiles,
        tiles=grid_tiles + ceil_div(extras, TILE),
        items=count_boxes(axes),
    )


def _keys(inputs: Inputs, k: str, v: str, padding: str) -> Keys:
    return Keys(k=_strided(inputs, k), v=_strided(inputs, v), padding=_strided(inputs, padding))


def _strided(inputs: Inputs, name: str) -> Any:
    x = getattr(inputs, name)
    if x is None:
        return None
    return strided(f"inputs.{name}", x, 1 if x.dtype is torch.bool else alignment_of(x, x.element_size()))
