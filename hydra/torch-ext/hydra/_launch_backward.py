"""The backward pass on the GPU: one kernel for the queries' gradients, then one for the keys' and values'."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from . import _runtime, _self_check
from ._arguments import Extras, Options, Outcome, heads_first
from ._device.key_gradients import hydra_key_gradients
from ._device.query_gradients import hydra_query_gradients
from ._launcher import launcher_for
from ._plan import Variant, gain_and_unit, plan_gradients
from ._plan_hopper import backward_variant
from ._problem import Layout
from ._runtime import boxes, dtypes_of, first_stride, layout_of, problem_of

_plan = lru_cache(maxsize=1024)(plan_gradients)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome
) -> tuple[Tensor, ...]:
    problem, (out, lse, d_out, d_lse) = problem_of(q, k, extras, options), outcome
    if not (q.numel() and problem.batch):
        return tuple(x.new_zeros(x.shape) for x in (q, k, v, lse))
    if layout_of(heads_first(d_out, options), (0, 1, 2))[1] < Layout.ROWS_ALIGNED:  # as from `out.sum()`
        d_out = d_out.clone(memory_format=torch.contiguous_format)
    views = [heads_first(x, options) for x in (q, k, v, d_out)]
    strides, layouts = zip(*(layout_of(x, (0, 1, 2)) for x in views))
    problem = problem._replace(q_layout=min(layouts[0], layouts[3]), kv_layout=min(layouts[1:3]))
    keys = views[1].shape[2]
    gpu = _runtime.describe(q.device)
    repeatable = options.deterministic or torch.are_deterministic_algorithms_enabled()
    fused = backward_variant(problem, gpu, keys)
    if fused and (backend := _self_check.backend()) and _self_check.allows(q.device, not repeatable):
        with torch.cuda.device_of(q):
            return backend.gradients(problem, fused, (q, k, v, d_out), strides, extras, outcome)
    for_queries, for_keys, key_blocks = _plan(problem, gpu, keys)

    def new(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = _runtime.allocate(*_runtime.contiguous(shape, dtype))
        return tensor.zero_() if problem.packed else tensor  # for tokens outside all sequences

    def maps(variant: Variant, *which: int) -> list[object]:
        tile = variant.block_n, variant.block_d
        return [boxes(views[at], strides[at], *tile, out) if variant.tma else None for at in which]

    # With too few blocks otherwise, each sums over only some of a KV head's query heads.
    teams, head_axis = problem.group // for_keys.members, k.ndim - 2 if options.tokens_first else 1
    summed = *k.shape[:head_axis], problem.kv_heads * teams, *k.shape[head_axis + 1 :]
    numbers = (
        *sum(strides, ()), first_stride(extras.lengths), keys, problem.batch, problem.kv_heads, views[0].shape[2],
        *options[:4], *gain_and_unit(problem),
    )  # fmt: skip
    with torch.cuda.device_of(q):
        torch.cuda.is_current_stream_capturing()  # binds a context to autograd's thread, which tensor maps need
        dq, pairs = new(q.shape, q.dtype), new((*lse.shape, 2), lse.dtype)
        dk, dv = (new(summed, q.dtype if teams == 1 else torch.float32) for _ in range(2))
        shared = q, k, v, d_out, pairs, extras.lengths, extras.q_starts, extras.k_starts
        for kernel, variant, blocks, own, mapped in (
            (hydra_query_gradients, for_queries, problem.items(for_queries.block_m), (out, lse, d_lse, dq), (1, 2)),
            (hydra_key_gradients, for_keys, key_blocks, (dk, dv), (0, 3)),
        ):
            if blocks:
                launcher = launcher_for(
                    kernel, variant, q.device, dtypes_of(shared + own), layouts, out.data_ptr() & 15
                )
                arguments = *launcher.pointers(shared + own), *maps(variant, *mapped), *numbers
                launcher.launch(blocks, _runtime.current_stream(q.get_device()), arguments)
    if teams > 1:
        dk, dv = (x.unflatten(head_axis, (problem.kv_heads, teams)).sum(head_axis + 1).to(q.dtype) for x in (dk, dv))
    return dq, dk, dv, pairs[..., 1]
