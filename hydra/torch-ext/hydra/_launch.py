"""The GPU backend. Its forward pass plans once per signature, then allocates and launches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _runtime, _scratch
from ._arguments import Extras, Options, Results, heads_first, lse_shape
from ._device.attention import hydra_attention
from ._device.splits import hydra_merge_splits
from ._launch_append import Append
from ._launch_backward import prepare_gradients as prepare_gradients
from ._launch_merge import merge as merge
from ._launch_packing import begin_packed
from ._launcher import ADDRESS, Launcher, launcher_for
from ._plan import Plan, plan
from ._plan_hopper import forward_variant
from ._problem import Layout, Problem
from ._runtime import (
    Strides,
    boxes,
    contiguous,
    dtypes_of,
    first_stride,
    layout_of,
    lost_strides,
    problem_of,
    wants_tf32,
)
from ._scales import scale_strides
from ._self_check import Deferred

READ_EXTRAS = Extras._fields.index("new_k")  # The others are for appending.
FIRST_MAP, FIRST_EXTRA = 8, 10  # among the kernel's arguments
ABSENT = (None,) * (2 + READ_EXTRAS)


class Route(NamedTuple):
    problem: Problem
    plan: Plan
    attention: Launcher
    merge: Launcher | None


class Launch(NamedTuple):
    """What follows from its first two fields."""

    placement: Any  # of q, k and v in memory
    size: int  # of the dim that grows
    strides: Strides
    route: Route
    splits: int
    floats: int  # of scratch
    numbers: tuple[object, ...]  # the kernel's arguments from the tensor maps on
    hopper: Deferred | None


class Attention:
    """The calls that share a signature. q, k and v may differ in their strides, addresses and growing dim."""

    def __init__(self, q: Tensor, k: Tensor, extras: Extras, options: Options) -> None:
        self.device, self.index, self.gpu = q.device, q.get_device(), _runtime.describe(q.device)
        self.options, self.dtype, self.fp32 = options, q.dtype, q.dtype is torch.float32
        problem = self.problem = problem_of(q, k, extras, options)
        self.out = contiguous(q.shape, q.dtype)
        self.lse = contiguous(lse_shape(q, options), torch.float32) if options.return_lse else None
        self.stats = contiguous((*lse_shape(q, options), 2), torch.float32) if options.train else None
        self.idle, self.packed = not (q.numel() and problem.batch), extras.q_starts is not None
        self.table = None if extras.table is None else extras.table.shape
        self.cache_rows = len(k)
        self.append = None if extras.new_k is None else Append(problem, self.gpu, q, k, extras)
        if self.append:
            extras = extras._replace(lost=torch.empty(q.shape[:2], dtype=torch.bool, device="meta"))
        self.given = [field for field in range(READ_EXTRAS) if extras[field] is not None]
        self.dtypes = dtypes_of((q, k, *extras[:READ_EXTRAS]))
        self.extra_strides = (
            *lost_strides(extras), first_stride(extras.lengths), first_stride(extras.table),
            *scale_strides(extras.k_scales), *scale_strides(extras.v_scales), first_stride(extras.sinks),
        )  # fmt: skip
        appended = 0 if extras.new_k is None else extras.new_k.shape[1]
        self.sizes = problem.batch, problem.kv_heads, problem.packed or problem.queries, problem.queries, appended
        self.routes: dict[tuple[tuple[Layout, ...], bool], Route] = {}
        # Most calls lie in memory like the one before, and a model's layers all have as many keys.
        self.last: Launch | None = None

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, size: int, addresses: tuple[int, int, int] | None = None
    ) -> Results:
        """A caller that has read the `addresses` of q, k and v saves time by passing them."""
        index, allocate = self.index, _runtime.allocate
        if index != _runtime.current_device():
            with torch.cuda.device(index):
                return self.run(q, k, v, extras, size)
        stream, out, lse = _runtime.current_stream(index), allocate(*self.out), self.lse and allocate(*self.lse)
        stats = self.stats and allocate(*self.stats)
        results = out, lse, stats
        if self.packed:
            extras = begin_packed(extras, (out, stats, None, lse), last_value=-torch.inf)
        if self.append:
            q, extras = self.append.run(q, k, v, extras, self._cache(size), stream)
            addresses = None
        if self.idle:
            return results

        q_at, k_at, v_at = addresses or (q.data_ptr(), k.data_ptr(), v.data_ptr())
        misaligned = (q_at | k_at | v_at) & 15 and (q_at & 15, k_at & 15, v_at & 15)
        placement = q.stride(), k.stride(), v.stride(), misaligned, self.fp32 and wants_tf32(self.dtype)
        last = self.last
        if last is None or last.size != size or last.placement != placement:
            last = self.last = self._launch(q, k, v, placement, size, last)
        _, _, strides, (_, planned, attention, merge), splits, floats, numbers, hopper = last
        if hopper and hopper(q, k, v, extras, results):
            return results

        at = attention.pointer
        arguments: list[object] = [q_at, k_at, v_at] if at is ADDRESS else [q, at(k), at(v)]
        arguments += at(out), None if lse is None else at(lse), None if stats is None else at(stats)
        if planned.counters:
            partials, zeros = _scratch.borrow(self.device, stream, floats, planned.counters)
            arguments += at(partials), at(zeros)
        elif merge:  # Another thread may launch on this stream between our two kernels, so they share no scratch.
            partials = allocate((floats,), (1,), torch.float32)
            arguments += at(partials), None
        else:
            arguments += None, None
        arguments += numbers
        for field in self.given:
            arguments[FIRST_EXTRA + field] = at(extras[field])  # type: ignore[arg-type]
        if planned.variant.tma:
            torch.cuda.is_current_stream_capturing()  # binds a context to a new thread, which tensor maps need
            shape, tile = heads_first(k, self.options).shape, (planned.variant.block_n, planned.variant.block_d)
            arguments[FIRST_MAP] = boxes(k, shape, strides[4:8], tile, out)
            arguments[FIRST_MAP + 1] = boxes(v, shape, strides[8:], tile, out)
        attention.launch(planned.items * splits, stream, arguments)
        if merge:
            merged = merge.pointers((*results, extras.sinks, partials))
            merged += self.extra_strides[-1], *self.sizes[:3], splits, planned.scalars[-1]
            if splits > 1:
                merge.launch(planned.merge_blocks, stream, merged)
            else:
                merge.compile(merged)  # now, not in the middle of a generation
        return results

    def _launch(self, q: Tensor, k: Tensor, v: Tensor, placement: Any, size: int, last: Launch | None) -> Launch:
        if last and last.placement == placement:
            strides, route = last.strides, last.route
        else:
            strides, route = self._route(q, k, v, placement[-1])
        planned, cache = route.plan, self._cache(size)
        splits = planned.splits(cache[0])
        floats = planned.split_floats * splits if splits > 1 else 1
        numbers = *ABSENT, *strides, *planned.scalars, splits, *self.sizes, *cache, *self.extra_strides
        variant = forward_variant(route.problem, self.gpu, size if self.cache_rows else 0, splits)
        hopper = Deferred(self.device, "Forward", route.problem, self.gpu, variant, strides) if variant else None
        return Launch(placement, size, strides, route, splits, floats, numbers, hopper)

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
        problem = self.problem._replace(tf32=tf32, q_layout=layouts[0], kv_layout=min(layouts[1:]))
        planned = plan(problem, self.gpu)
        variant = planned.variant
        given = self.device, self.dtypes, layouts, self.options.return_lse, self.options.train
        if not variant.split or variant.merge_in_place:
            return Route(problem, planned, launcher_for(hydra_attention, variant, *given), None)
        # The width of the merge changes with the length of a prompt, and must not compile the attention again.
        attention = launcher_for(hydra_attention, replace(variant, merge_rows=1, merge_splits=1), *given)
        return Route(problem, planned, attention, launcher_for(hydra_merge_splits, variant, *given))


def prepare(q: Tensor, k: Tensor, extras: Extras, options: Options) -> Callable[..., Results]:
    return Attention(q, k, extras, options).run
