"""The GPU backend. Its forward pass plans once per signature, then allocates and launches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _runtime, _scratch
from ._arguments import Extras, Options, heads_first, lse_shape
from ._device.attention import hydra_attention
from ._device.splits import hydra_merge_splits
from ._launch_append import Append
from ._launch_backward import gradients as gradients
from ._launch_merge import merge as merge
from ._launcher import ADDRESS, Launcher, launcher_for
from ._plan import Plan, plan
from ._problem import Layout
from ._runtime import Strides, boxes, contiguous, dtypes_of, first_stride, layout_of, problem_of, wants_tf32
from ._scales import scale_strides

READ_EXTRAS = 9  # The others are for appending.


class Route(NamedTuple):
    plan: Plan
    attention: Launcher
    merge: Launcher | None


class Attention:
    """The calls that share a signature. q, k and v may differ in their strides, addresses and growing dim."""

    def __init__(self, q: Tensor, k: Tensor, extras: Extras, options: Options) -> None:
        self.device, self.index, self.gpu = q.device, q.get_device(), _runtime.describe(q.device)
        self.options, self.dtype, self.fp32 = options, q.dtype, q.dtype is torch.float32
        problem = self.problem = problem_of(q, k, extras, options)
        self.out = contiguous(q.shape, q.dtype)
        self.lse = contiguous(lse_shape(q, options), torch.float32) if options.return_lse else None
        self.idle, self.packed = not (q.numel() and problem.batch), extras.q_starts is not None
        self.table = None if extras.table is None else extras.table.shape
        self.cache_rows = len(k)
        self.given = [field for field in range(READ_EXTRAS) if extras[field] is not None]
        self.dtypes = dtypes_of((q, k, *extras[:READ_EXTRAS]))
        self.extra_strides = (
            first_stride(extras.lengths), first_stride(extras.table),
            *scale_strides(extras.k_scales), *scale_strides(extras.v_scales), first_stride(extras.sinks),
        )  # fmt: skip
        appended = 0 if extras.new_k is None else extras.new_k.shape[1]
        self.sizes = problem.batch, problem.kv_heads, problem.packed or problem.queries, problem.queries, appended
        self.append = None if extras.new_k is None else Append(problem, self.gpu, q, k, extras, self.extra_strides[:-1])
        self.routes: dict[tuple[tuple[Layout, ...], bool], Route] = {}
        # Most calls lie in memory like the one before, and a model's layers all have as many keys.
        self.last: tuple[Any, ...] = (None,)

    def run(self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, size: int) -> tuple[Tensor, Tensor | None]:
        if self.index != _runtime.current_device():
            with torch.cuda.device(self.index):
                return self.run(q, k, v, extras, size)
        allocate, stream = _runtime.allocate, _runtime.current_stream(self.index)
        out, lse = allocate(*self.out), allocate(*self.lse) if self.lse else None
        if self.packed:  # for tokens outside all sequences
            out.zero_()
            if lse is not None:
                lse.fill_(-torch.inf)
        if self.append:
            q = self.append.run(q, k, v, extras, self._cache(size), stream)
        if self.idle:
            return out, lse

        tf32 = self.fp32 and wants_tf32(self.dtype)
        q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
        placement = q.stride(), k.stride(), v.stride(), q_at & 15, k_at & 15, v_at & 15, tf32
        last = self.last
        if last[0] != placement or last[1] != size:
            strides, route = last[2] if last[0] == placement else self._route(q, k, v, tf32)
            cache = self._cache(size)
            splits = route.plan.splits(cache[0])
            numbers = *strides, *route.plan.scalars, splits, *self.sizes, *cache, *self.extra_strides
            last = self.last = placement, size, (strides, route), splits, numbers
        _, _, (_, (planned, attention, merge)), splits, numbers = last

        variant = planned.variant
        partials = counters = k_boxes = v_boxes = None
        if variant.split:
            floats = planned.split_floats * splits if splits > 1 else 1
            if variant.merge_in_place:
                partials, counters = _scratch.borrow(self.device, stream, floats, planned.counters)
            else:  # Another thread may launch on this stream between our two kernels.
                partials = allocate((floats,), (1,), torch.float32)
        if variant.tma:
            torch.cuda.is_current_stream_capturing()  # binds a context to a new thread, which tensor maps need
            k_boxes = boxes(heads_first(k, self.options), numbers[4:8], variant.block_n, variant.block_d, out)
            v_boxes = boxes(heads_first(v, self.options), numbers[8:12], variant.block_n, variant.block_d, out)
        at = attention.pointer
        direct = at is ADDRESS
        pointers: list[object] = [
            q_at if direct else q, k_at if direct else at(k), v_at if direct else at(v), at(out),
            None if lse is None else at(lse),
            None if partials is None else at(partials),
            None if counters is None else at(counters),
            k_boxes, v_boxes, None, None, None, None, None, None, None, None, None,
        ]  # fmt: skip
        for field in self.given:
            pointers[field - READ_EXTRAS] = at(extras[field])
        attention.launch(planned.items * splits, stream, tuple(pointers) + numbers)
        if merge is not None:
            merged = merge.pointers((out, lse, extras.sinks, partials))
            arguments = *merged, self.extra_strides[-1], *self.sizes[:3], splits, planned.scalars[-1]
            if splits > 1:
                merge.launch(self.problem.sequences * self.problem.rows, stream, arguments)
            else:
                merge.compile(arguments)  # now, not in the middle of a generation
        return out, lse

    def _cache(self, size: int) -> tuple[int, int, int]:
        """The kernels' `keys`, `cache_size` and `holders`."""
        if self.table is None:
            return size, self.cache_rows, self.cache_rows
        return self.table[1] * self.problem.page_size, self.table[0], size

    def _route(self, q: Tensor, k: Tensor, v: Tensor, tf32: bool) -> tuple[Strides, Route]:
        fixed = (0, 1) if self.table is None else (1, 2)
        q_strides, q_layout = layout_of(heads_first(q, self.options), (0, 1, 2))
        k_strides, k_layout = layout_of(heads_first(k, self.options), fixed)
        v_strides, v_layout = layout_of(heads_first(v, self.options), fixed)
        if self.table is not None and max(k_strides[0], v_strides[0]) >= 2**31:  # see `sweep.fetch`
            k_layout = min(k_layout, Layout.BASE_ALIGNED)
        key = (q_layout, k_layout, v_layout), tf32
        route = self.routes.get(key)
        if route is None:
            route = self.routes[key] = self._plan(*key)
        return q_strides + k_strides + v_strides, route

    def _plan(self, layouts: tuple[Layout, ...], tf32: bool) -> Route:
        planned = plan(self.problem._replace(tf32=tf32, q_layout=layouts[0], kv_layout=min(layouts[1:])), self.gpu)
        variant, given = planned.variant, (self.device, self.dtypes, layouts, self.options.return_lse)
        if not variant.split or variant.merge_in_place:
            return Route(planned, launcher_for(hydra_attention, variant, *given), None)
        # The width of the merge changes with the length of a prompt, and must not compile the attention again.
        attention = launcher_for(hydra_attention, replace(variant, merge_splits=1), *given)
        return Route(planned, attention, launcher_for(hydra_merge_splits, variant, *given))


def prepare(q: Tensor, k: Tensor, extras: Extras, options: Options) -> Callable[..., tuple[Tensor, Tensor | None]]:
    return Attention(q, k, extras, options).run
