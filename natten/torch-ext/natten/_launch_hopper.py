"""Launching the warp-specialised kernels. A prepared call serves inputs that lie in memory alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import mangle_type

from ._hopper.kernels import natten_begin_backward, natten_end_backward, natten_hopper_backward, natten_hopper_forward
from ._launcher import Launcher, Parameter, Type, constants_of
from ._layouts import pointer_type, tensor_map
from ._plan_hopper import ROWS, Variant
from ._problem import Inputs, Outcome, Results, Spec, ceil_div
from ._tuning import Gpu

INTEGER, LONG, REAL = Type("i32"), Type("i64"), Type("fp32")


class Sweep:
    """A forward or backward kernel, bound to tensors like these. `boxes` has the box of each of `mapped`."""

    def __init__(
        self, spec: Spec, gpu: Gpu, variant: Variant, tensors: Sequence[Tensor | None], mapped: Sequence[Tensor],
        boxes: Sequence[Sequence[int]],
    ) -> None:  # fmt: skip
        rows, columns = (mapped[1], mapped[0]) if variant.transposed else mapped[:2]
        axes = tuple(
            (own, other, axis.window, ceil_div(own, side))
            for own, other, axis, side in zip(rows.shape[1:-2], columns.shape[1:-2], spec.axes, variant.rows.sides)
        )
        items = len(rows) * rows.shape[-2] * math.prod(tiles for *_, tiles in axes)
        head_strides = tuple(x.stride(-2) if x.shape[-2] > 1 else 0 for x in mapped)
        self.blocks, self.rest = (
            min(items, gpu.multiprocessors),
            (head_strides, axes, rows.shape[-2], items, spec.scale),
        )

        maps = [
            TensorDescriptor(x, *tensor_map(x), [1, *box], NVMMASharedLayout(128, 8 * x.element_size(), len(box) + 1))
            for x, box in zip(mapped, boxes)
        ]
        self.maps = [vars(each) | {"base": None} for each in maps]
        types = (
            *(Type(mangle_type(each)) for each in maps),
            (INTEGER,) * len(maps), ((INTEGER,) * 4,) * len(axes), INTEGER, INTEGER, REAL,
        )  # fmt: skip
        kernel = natten_hopper_backward if variant.transposed else natten_hopper_forward
        self.launcher = _launcher(kernel, variant, rows.device, (*_pointers(tensors), *types))

    def launch(self, stream: int, tensors: tuple[Tensor | None, ...], mapped: Sequence[Tensor]) -> None:
        torch.cuda.is_current_stream_capturing()  # binds a context to a new thread, which tensor maps need
        maps = [object.__new__(TensorDescriptor) for _ in mapped]  # The constructor's checks are slow, and were made.
        for each, fields, x in zip(maps, self.maps, mapped):
            vars(each).update(fields, base=x)
        self.launcher.launch(self.blocks, stream, tensors, (*maps, *self.rest))


class Forward:
    def __init__(self, spec: Spec, gpu: Gpu, variant: Variant) -> None:
        self.given, self.variant = (spec, gpu, variant), variant
        self.sweep: Sweep | None = None

    def run(self, qkv: Sequence[Tensor], results: Results, stream: int) -> None:
        if self.sweep is None:
            rows, width = self.variant.rows, self.variant.block_d
            half = [min(side, max(ROWS // pitch, 1)) for side, pitch in zip(rows.sides, rows.pitches)]
            columns = *self.variant.columns.sides, width
            self.sweep = Sweep(*self.given, results, qkv, ((*half, width), columns, columns))
        self.sweep.launch(stream, results, qkv)


class Backward:
    def __init__(self, spec: Spec, gpu: Gpu, variant: Variant) -> None:
        self.given, self.variant, self.scale = (spec, gpu, variant), variant, spec.scale
        self.kernels: tuple[Launcher, Sweep, Launcher] | None = None

    def run(self, inputs: Inputs, outcome: Outcome, grads: Sequence[Tensor], stream: int) -> None:
        q, variant = inputs.q, self.variant
        out, stats, grad_out = map(_aligned, outcome[:3])
        grad_lse = None if outcome.grad_lse is None else _aligned(outcome.grad_lse)
        rows = q.numel() // q.shape[-1]
        sums, summaries = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, 3 * rows))
        counter = q.new_empty(1, dtype=torch.int32)
        before, after = (out, stats, grad_out, grad_lse, summaries, sums, counter), (sums, grads[0])
        tensors, mapped = (summaries, *grads[1:], counter), (*inputs[:3], grad_out, sums)
        if self.kernels is None:
            keys, queries = (*variant.rows.sides, variant.block_d), (*variant.columns.sides, variant.block_d)
            self.kernels = (
                _launcher(natten_begin_backward, variant, q.device, (*_pointers(before), LONG, INTEGER, INTEGER)),
                Sweep(*self.given, tensors, mapped, (queries, keys, keys, queries, (*queries[:-1], ROWS))),
                _launcher(natten_end_backward, variant, q.device, (*_pointers(after), LONG, REAL)),
            )
        begin, sweep, end = self.kernels
        passes = ceil_div(rows, variant.pass_rows)
        begin.launch(passes, stream, before, (rows, math.prod(q.shape[1:-2]), q.shape[-2]))
        sweep.launch(stream, tensors, mapped)
        end.launch(passes, stream, after, (rows, self.scale))


def _aligned(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() & 15 else x.contiguous()


def _pointers(tensors: Sequence[Tensor | None]) -> list[Parameter]:
    return [pointer_type(x, 16) for x in tensors]


@cache
def _launcher(kernel: Any, variant: Variant, device: torch.device, parameters: tuple[Parameter, ...]) -> Launcher:
    return Launcher(kernel, parameters, constants_of(variant), launch_pdl=True, num_warps=4)
