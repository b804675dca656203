"""Binding a kernel to tensors that lie in memory in one way: its plan, its compilation and its constant arguments."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Optional

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ._device.backward import natten_key_gradients, natten_query_gradients
from ._device.forward import natten_forward
from ._launcher import Type, launcher_for
from ._layouts import (
    INT32_LIMIT,
    TYPE_NAMES,
    alignment_of,
    count_blocks,
    mappable,
    pointer_type,
    reach,
    stride_types,
    strides_of,
    tensor_map,
)
from ._plan import STATS, SUMMARY, plan
from ._problem import Spec, ceil_div
from ._tiling import spans_axis
from ._tuning import Gpu, Problem, Role

Tensors = tuple[Optional[Tensor], ...]

KERNELS = {
    Role.FORWARD: natten_forward,
    Role.QUERIES: natten_query_gradients,
    Role.KEYS: natten_key_gradients,
    Role.EXTRA_KEYS: natten_key_gradients,
}
# The parameters that have no head dim, and how many of `[batch, *grid, head, dim]` they lack.
SCALARS = {"lse": 1, "grad_lse": 1, "padding": 2}
# The parameters that have a few floats for each query, and how many.
RECORDS = {"stats": STATS, "summary": SUMMARY}


class Binding:
    """`tensors` are the kernel's pointer parameters in order. They end with the bias and the offsets of sequences.

    Every kernel goes on with the tensor maps of what it sweeps over, the strides of each tensor, and the same scalars.
    """

    def __init__(self, role: Role, spec: Spec, gpu: Gpu, tensors: Tensors, tf32: bool, splits: int) -> None:
        kernel = KERNELS[role]
        names, offsets = [name for name in kernel.arg_names if f"{name}_strides" in kernel.arg_names], tensors[-1]
        pointers = {name: x for name, x in zip(kernel.arg_names, tensors) if x is not None}
        given = {name: x for name, x in pointers.items() if name in names}
        strides = {name: strides_of(x) + (0,) * SCALARS.get(name, 0) for name, x in given.items()}
        streamed = ("q", "grad_out", "summary") if role.transposed else ("k", "v")
        problem = problem_of(spec, given, streamed, tf32, offsets is not None)
        problem = problem._replace(biased="table" in pointers, bias_gradient="bins" in pointers)
        variant = plan(problem, role, gpu)
        if variant.table and problem.bias_gradient:
            variant = replace(variant, table=replace(variant.table, copies=pointers["bins"].shape[1]))
        self.table = variant.table
        if any(reach(given[name], strides[name]) >= INT32_LIMIT for name in given):
            variant = replace(variant, far=True)

        rows, columns = (given["k"], given["q"]) if role.transposed else (given["q"], given["k"])
        last = spec.axes[-1], rows.shape[-3], variant.rows.sides[-1], variant.columns.sides[-1]
        if variant.rank > 1 and spans_axis(*last, role.transposed):
            variant = replace(variant, columns=replace(variant.columns, spanning=True))
        sequences = 0 if offsets is None else len(offsets) - 1
        axes = tuple(
            (own, other, axis.window, axis.dilation, ceil_div(ceil_div(own, axis.dilation), side) + sequences)
            for own, other, axis, side in zip(rows.shape[1:-2], columns.shape[1:-2], spec.axes, variant.rows.sides)
        )
        heads, extras = rows.shape[-2], given["extra_k"].shape[1] if "extra_k" in given else 0
        boxes = math.prod(dilation * tiles for *_, dilation, tiles in axes)
        self.blocks = count_blocks(len(rows) * heads * boxes * variant.parts * splits, given["q"])
        self.maps = [
            (names.index(name), *tensor_map(given[name]), [1, *variant.columns.sides, dim.tile])
            for name, dim in zip(streamed, (variant.qk, variant.v, variant.summary))
            if variant.tma
        ]
        no_maps = () if variant.tma else (None,) * len(streamed)
        self.rest = *no_maps, *map(strides.get, names), axes, heads, splits, sequences, extras, spec.scale

        divisors = dict.fromkeys(given, problem.alignment) | dict.fromkeys(SCALARS, 1) | RECORDS
        integer = Type("i32")
        parameters = (
            *(
                Type("*fp32") if name == "table" and problem.biased else pointer_type(x, divisors.get(name, 1))
                for name, x in zip(kernel.arg_names, tensors)
            ),
            *(Type(f"tensordesc<{TYPE_NAMES[given[names[index]].dtype]}{box}>") for index, *_, box in self.maps),
            *no_maps,
            *(stride_types(strides[name], divisors[name]) if name in given else None for name in names),
            ((integer,) * 5,) * len(axes), integer, integer, integer, integer, Type("fp32"),
        )  # fmt: skip
        self.launcher = launcher_for(kernel, parameters, variant, rows.device)

    def with_tensor_maps(self, tensors: Tensors) -> tuple[object, ...]:
        torch.cuda.is_current_stream_capturing()  # binds a context to a new thread, which tensor maps need
        return *(TensorDescriptor(tensors[index], *layout) for index, *layout in self.maps), *self.rest


def problem_of(spec: Spec, given: dict[str, Tensor], streamed: tuple[str, ...], tf32: bool, packed: bool) -> Problem:
    q, k, v = given["q"], given["k"], given["v"]
    alignment = min(alignment_of(x, q.element_size()) for name, x in given.items() if name not in (*SCALARS, *RECORDS))
    # A tensor map neither wraps around nor leaves tokens out.
    by_address = any(axis.circular for axis in spec.axes) or ("padding" in given and "k" in streamed)
    return Problem(
        axes=spec.axes,
        dims=(k.shape[-1], v.shape[-1]),
        group=q.shape[-2] // k.shape[-2],
        element_size=q.element_size(),
        bf16=q.dtype is torch.bfloat16,
        tf32=tf32,
        alignment=alignment,
        mappable=alignment == 8 and not by_address and all(mappable(given[name]) for name in streamed),
        packed=packed,
        negative_scale=spec.scale < 0,
        padded="padding" in given,
    )
