"""The GPU backend: plan once per signature, then allocate and launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import _scratch
from ._checks import Options
from ._device.attention import hydra_attention
from ._device.splits import hydra_merge_splits
from ._device.states import hydra_merge_states
from ._launcher import ADDRESS, Launcher
from ._plan import Plan, Variant, plan
from ._problem import Gpu, Layout, Problem, ceil_div, power_of_two

# `hydra_merge_states` is unrolled over its states.
MAX_STATES_PER_LAUNCH = 16

# The public equivalents each add a microsecond or more to a call.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)
allocate = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

Strides = tuple[int, ...]


@cache
def describe(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise ValueError(
            f"q is on a {properties.name}, but hydra needs an NVIDIA GPU of compute capability 8.0 or newer"
        )
    capability = properties.major, properties.minor
    transfers, bits = 2e3 * getattr(properties, "memory_clock_rate", 0), getattr(properties, "memory_bus_width", 0)
    return Gpu(
        capability, properties.multi_processor_count, properties.shared_memory_per_block_optin, transfers * bits / 8
    )


class Route(NamedTuple):
    plan: Plan
    attention: Launcher
    merge: Launcher | None


class Attention:
    """The calls that share a signature. They may differ in their strides, addresses and number of keys."""

    def __init__(self, q: Tensor, k: Tensor, options: Options) -> None:
        self.device, self.index, self.gpu = q.device, q.get_device(), describe(q.device)
        self.options, self.dtype, self.kv_heads = options, q.dtype, k.shape[1]
        batch, heads, queries, head_dim = self.shape = tuple(q.shape)
        self.rows = batch * heads * queries
        self.out = self.shape, (heads * queries * head_dim, queries * head_dim, head_dim, 1), q.dtype
        self.lse = (self.shape[:3], (heads * queries, queries, 1), torch.float32) if options.return_lse else None
        self.routes: dict[tuple[tuple[Layout, ...], bool], Route] = {}
        # Most calls lie in memory like the one before, and a model's layers all have as many keys.
        self.last: tuple[Any, ...] = (None,)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, sinks: Tensor | None, keys: int
    ) -> tuple[Tensor, Tensor | None]:
        if self.index != current_device():
            with torch.cuda.device(self.index):
                return self.run(q, k, v, lengths, sinks, keys)
        out, lse = allocate(*self.out), allocate(*self.lse) if self.lse else None
        if not self.rows:
            return out, lse

        tf32 = self.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
        lengths_stride = 0 if lengths is None else lengths.stride(0)
        sinks_stride = 0 if sinks is None else sinks.stride(0)
        placement = (
            q.stride(),
            k.stride(),
            v.stride(),
            q_at & 15,
            k_at & 15,
            v_at & 15,
            lengths_stride,
            sinks_stride,
            tf32,
        )
        last = self.last
        if last[0] != placement or last[1] != keys:
            strides, route = last[2] if last[0] == placement else self._route(q, k, v, lengths, sinks, tf32)
            splits = route.plan.splits(keys)
            numbers = *strides, lengths_stride, sinks_stride, keys, splits, *route.plan.scalars
            last = self.last = placement, keys, (strides, route), splits, numbers
        _, _, (_, (planned, attention, merge)), splits, numbers = last

        variant, stream = planned.variant, current_stream(self.index)
        partials = counters = k_boxes = v_boxes = None
        if variant.split:
            floats = planned.split_floats * splits if splits > 1 else 1
            if variant.merge_in_place:
                partials, counters = _scratch.borrow(self.device, stream, floats, planned.items)
            else:  # Another thread may launch on this stream between our two kernels.
                partials = allocate((floats,), (1,), torch.float32)
        if variant.tma:
            torch.cuda.is_current_stream_capturing()  # binds a context to a new thread, which tensor maps need
            k_boxes, v_boxes = _boxes(k, numbers[4:8], variant, out), _boxes(v, numbers[8:12], variant, out)
        at = attention.pointer
        direct = at is ADDRESS
        pointers = (
            q_at if direct else q, k_at if direct else k, v_at if direct else v, at(out),
            None if lse is None else at(lse),
            None if lengths is None else at(lengths),
            None if sinks is None else at(sinks),
            None if partials is None else at(partials),
            None if counters is None else at(counters),
            k_boxes, v_boxes,
        )  # fmt: skip
        attention.launch(planned.items * splits, stream, pointers + numbers)
        if merge is not None:
            merged = [None if tensor is None else merge.pointer(tensor) for tensor in (out, lse, sinks, partials)]
            arguments = *merged, sinks_stride, *self.shape[1:3], self.rows, splits, planned.scalars[-1]
            if splits > 1:
                merge.launch(ceil_div(self.rows, variant.merge_rows), stream, arguments)
            else:
                merge.compile(arguments)  # now, not in the middle of a generation
        return out, lse

    def _route(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, sinks: Tensor | None, tf32: bool
    ) -> tuple[Strides, Route]:
        (q_strides, q_layout), (k_strides, k_layout), (v_strides, v_layout) = (
            _layout(q, 3),
            _layout(k, 2),
            _layout(v, 2),
        )
        key = (q_layout, k_layout, v_layout), tf32
        route = self.routes.get(key)
        if route is None:
            route = self.routes[key] = self._plan(*key, lengths, sinks)
        return q_strides + k_strides + v_strides, route

    def _plan(self, layouts: tuple[Layout, ...], tf32: bool, lengths: Tensor | None, sinks: Tensor | None) -> Route:
        batch, heads, queries, head_dim = self.shape
        problem = Problem(
            batch=batch,
            heads=heads,
            queries=queries,
            head_dim=head_dim,
            kv_heads=self.kv_heads,
            element_size=self.dtype.itemsize,
            tf32=tf32,
            q_layout=layouts[0],
            kv_layout=min(layouts[1:]),
            lengths=lengths is not None,
            sinks=sinks is not None,
            options=self.options,
        )
        planned = plan(problem, self.gpu)
        dtypes = self.dtype, getattr(lengths, "dtype", None), getattr(sinks, "dtype", None)
        return Route(planned, *_launchers(planned.variant, self.device, dtypes, layouts))


def prepare(q: Tensor, k: Tensor, options: Options) -> Callable[..., tuple[Tensor, Tensor | None]]:
    return Attention(q, k, options).run


def _layout(tensor: Tensor, fixed_dims: int) -> tuple[Strides, Layout]:
    """Any stride is valid for a dim of size 1, so it gets an aligned one, if the signature fixes that dim's size."""
    b, h, t, d = strides = tensor.stride()
    if (b | h | t) & 7 or not (b and h and t):
        b, h, t, d = (8 if dim < fixed_dims and tensor.shape[dim] == 1 else strides[dim] for dim in range(4))
    if tensor.data_ptr() & 15:
        layout = Layout.UNALIGNED
    elif (b | h | t) & 7 or d != 1:
        layout = Layout.BASE_ALIGNED
    else:
        layout = Layout.MAPPABLE if b and h and t else Layout.ROWS_ALIGNED
    return (b, h, t, d), layout


def _boxes(tensor: Tensor, strides: Strides, variant: Variant, spare: Tensor) -> TensorDescriptor:
    box = [1, 1, variant.block_n, variant.block_d]
    if tensor.numel() == 0:  # A tensor map cannot be empty. With no keys, nothing reads through it.
        return TensorDescriptor.from_tensor(spare, box)
    return TensorDescriptor(tensor, tensor.shape, strides, box)


@cache
def _launchers(variant: Variant, *specialisation: object) -> tuple[Launcher, Launcher | None]:
    """`specialisation` is the rest of what Triton compiles for, which keeps launchers apart."""

    def launcher(kernel: Any, variant: Variant) -> Launcher:
        constants = replace(variant, **{name: tl.constexpr(value) for name, value in vars(variant).items()})
        return Launcher(
            kernel, constants, num_warps=variant.warps, num_stages=variant.stages, launch_pdl=variant.dependent_launch
        )

    if not variant.split or variant.merge_in_place:
        return launcher(hydra_attention, variant), None
    # The width of the merge changes with the length of a prompt, and must not compile the attention again.
    return launcher(hydra_attention, replace(variant, merge_splits=1)), launcher(hydra_merge_splits, variant)


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    dtype = outputs[0].dtype
    with torch.cuda.device_of(outputs[0]):
        while len(outputs) > MAX_STATES_PER_LAUNCH:
            out, lse = _merge_once(outputs[:MAX_STATES_PER_LAUNCH], lses[:MAX_STATES_PER_LAUNCH], torch.float32)
            outputs, lses = [out, *outputs[MAX_STATES_PER_LAUNCH:]], [lse, *lses[MAX_STATES_PER_LAUNCH:]]
        return _merge_once(outputs, lses, dtype)


def _merge_once(outputs: list[Tensor], lses: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out, lse = outputs[0].new_empty(outputs[0].shape, dtype=dtype), lses[0].new_empty(lses[0].shape)
    if out.numel():
        heads, queries, width = (1, 1, *out.shape)[-3:]
        outputs = [output.reshape(-1, heads, queries, width) for output in outputs]
        lses = [state.reshape(-1, heads, queries) for state in lses]
        block_width = min(power_of_two(width), 1024)
        block_rows = 1024 // block_width
        hydra_merge_states[ceil_div(lse.numel(), block_rows), ceil_div(width, block_width)](
            tuple(outputs),
            tuple(output.stride() for output in outputs),
            tuple(lses),
            tuple(state.stride() for state in lses),
            out, lse, lse.numel(), heads, queries, width, block_rows, block_width,
        )  # fmt: skip
    return out, lse
