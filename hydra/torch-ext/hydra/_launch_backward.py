"""The backward pass on the GPU: Hopper's, or a kernel for the queries' gradients and one for the keys' and values'."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from . import _runtime
from ._arguments import Extras, Options, Outcome, heads_first
from ._device.key_gradients import hydra_key_gradients
from ._device.query_gradients import hydra_query_gradients
from ._launch_packing import begin_packed
from ._launcher import launcher_for
from ._plan import gain_and_unit, plan_gradients
from ._plan_hopper import backward_variant
from ._problem import Gpu, Layout, Problem
from ._runtime import Strides, boxes, contiguous, dtypes_of, first_stride, layout_of, problem_of
from ._self_check import Deferred

Gradients = Callable[[Tensor, Tensor, Tensor, Extras, Outcome], tuple[Tensor, ...]]


class Backward:
    """For the calls whose tensors lie in memory alike. `strides` are those of q, k, v and `d_out`, heads first."""

    def __init__(
        self, problem: Problem, gpu: Gpu, q: Tensor, k: Tensor, extras: Extras, outcome: Outcome,
        strides: tuple[Strides, ...], layouts: tuple[Layout, ...],
    ) -> None:  # fmt: skip
        options, (out, stats, _, d_lse) = problem.options, outcome
        q_shape, k_shape = (heads_first(x, options).shape for x in (q, k))
        for_queries, for_keys, key_blocks = plan_gradients(problem, gpu, k_shape[2])
        self.problem, self.shapes, self.strides = problem, (q_shape, k_shape, k_shape, q_shape), strides

        # With too few blocks otherwise, each sums over only some of a KV head's query heads.
        self.teams, self.head_axis = problem.group // for_keys.members, k.ndim - 2 if options.tokens_first else 1
        summed = *k.shape[: self.head_axis], problem.kv_heads * self.teams, *k.shape[self.head_axis + 1 :]
        sums = contiguous(summed, q.dtype if self.teams == 1 else torch.float32)
        self.results = contiguous(q.shape, q.dtype), contiguous(stats.shape, stats.dtype), sums, sums
        self.numbers = (
            *sum(strides, ()), first_stride(extras.lengths), k_shape[2], problem.batch, problem.kv_heads, q_shape[2],
            *options[:4], *gain_and_unit(problem),
        )  # fmt: skip
        given = q.device, dtypes_of((q, d_lse, *extras)), layouts, out.data_ptr() & 15
        self.launches = (
            (launcher_for(hydra_query_gradients, for_queries, *given), for_queries, problem.items(for_queries.block_m)),
            (launcher_for(hydra_key_gradients, for_keys, *given), for_keys, key_blocks),
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, outcome: Outcome) -> tuple[Tensor, ...]:
        out, stats, d_out, d_lse = outcome
        dq, pairs, dk, dv = results = [_runtime.allocate(*layout) for layout in self.results]
        if self.problem.packed:
            extras = begin_packed(extras, results)
        given = q, k, v, d_out
        shared = *given, stats, pairs, extras.lengths, extras.q_starts, extras.k_starts
        parts = ((out, d_lse, dq), (1, 2)), ((dk, dv), (0, 3))
        for (launcher, variant, blocks), (own, mapped) in zip(self.launches, parts):
            tile = variant.block_n, variant.block_d
            maps = [
                boxes(given[at], self.shapes[at], self.strides[at], tile, out) if variant.tma else None for at in mapped
            ]
            if blocks:
                arguments = *launcher.pointers(shared + own), *maps, *self.numbers
                launcher.launch(blocks, _runtime.current_stream(q.get_device()), arguments)
        if self.teams > 1:
            axis, split = self.head_axis, (self.problem.kv_heads, self.teams)
            dk, dv = (x.unflatten(axis, split).sum(axis + 1).to(q.dtype) for x in (dk, dv))
        return dq, dk, dv, pairs[..., 1]


def prepare_gradients(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Gradients:
    problem, gpu = problem_of(q, k, extras, options), _runtime.describe(q.device)
    if not (q.numel() and problem.batch):
        return lambda q, k, v, _, outcome: tuple(x.new_zeros(x.shape) for x in (q, k, v, outcome.stats[..., 0]))
    copied = layout_of(heads_first(outcome.d_out, options), (0, 1, 2))[1] < Layout.ROWS_ALIGNED  # as from `out.sum()`
    d_out = torch.empty(q.shape, dtype=q.dtype, device="meta") if copied else outcome.d_out
    strides, layouts = zip(*(layout_of(heads_first(x, options), (0, 1, 2)) for x in (q, k, v, d_out)))
    problem = problem._replace(q_layout=min(layouts[0], layouts[3]), kv_layout=min(layouts[1:3]))

    portable = Backward(problem, gpu, q, k, extras, outcome, strides, layouts)
    variant = None if options.deterministic else backward_variant(problem, gpu, heads_first(k, options).shape[2])
    fused = Deferred(q.device, "Backward", problem, gpu, variant, strides) if variant else None

    def run(q: Tensor, k: Tensor, v: Tensor, extras: Extras, outcome: Outcome) -> tuple[Tensor, ...]:
        if copied:
            outcome = outcome._replace(d_out=outcome.d_out.clone(memory_format=torch.contiguous_format))
        with torch.cuda.device_of(q):
            torch.cuda.is_current_stream_capturing()  # binds a context to autograd's thread, which tensor maps need
            grads = fused and not torch.are_deterministic_algorithms_enabled() and fused(q, k, v, extras, outcome)
            return grads or portable.run(q, k, v, extras, outcome)

    return run
