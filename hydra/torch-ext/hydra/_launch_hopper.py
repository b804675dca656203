"""Launching the warp-specialised kernels. `strides` are those of tensors that are heads first."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from . import _plan_hopper as planning
from . import _runtime, _scratch
from ._arguments import Extras, Outcome, Results, heads_first
from ._hopper.kernels import hydra_begin_backward, hydra_end_backward, hydra_hopper_backward, hydra_hopper_forward
from ._launch_packing import begin_packed
from ._launcher import launcher_for
from ._plan import gain_and_unit
from ._plan_hopper import ROWS, TILE, Variant
from ._problem import Gpu, Problem, ceil_div
from ._runtime import Strides, contiguous, dtypes_of, first_stride, lost_strides, tensor_map

# The fields of a tensor map, but for its tensor.
Fields = dict[str, Any]


class Forward:
    """For the calls whose tensors lie in memory alike."""

    def __init__(
        self, problem: Problem, gpu: Gpu, variant: Variant, strides: Strides,
        q: Tensor, k: Tensor, extras: Extras, results: Results,
    ) -> None:  # fmt: skip
        q_shape, k_shape = (heads_first(x, problem.options).shape for x in (q, k))
        self.launcher = launcher_for(hydra_hopper_forward, variant, q.device, dtypes_of((*results, *extras)))
        self.maps = (
            _boxes(q.dtype, q_shape, strides[:4], (ROWS, variant.block_d)),
            *(_clipped(q.dtype, k_shape, own, variant.block_n, variant) for own in (strides[4:8], strides[8:])),
        )
        items = planning.count_items(problem, q_shape[2])
        self.blocks = min(items, gpu.multiprocessors)
        self.numbers = (
            *_shared_numbers(problem, extras, q_shape[2], k_shape[2]),
            items,
            planning.forward_section(problem, k_shape[2]),
            0 if extras.new_k is None else extras.new_k.shape[1],
            k_shape[0],
            first_stride(extras.sinks),
            *lost_strides(extras),
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, results: Results) -> Results:
        torch.cuda.is_current_stream_capturing()  # binds a context to a new thread, which tensor maps need
        stream = _runtime.current_stream(q.get_device())
        counter = _scratch.borrow(q.device, stream, 1, 1)[1]
        indices = extras.lengths, extras.sinks, extras.cache_rows, extras.leftpad, extras.q_starts, extras.k_starts
        pointers = self.launcher.pointers((*results, counter, *indices, extras.lost))
        self.launcher.launch(self.blocks, stream, (*_bind(self.maps, (q, k, v)), *pointers, *self.numbers))
        return results


class Backward:
    """The same for the backward pass, whose fourth tensor is the output's gradient. Its caller binds a context."""

    def __init__(
        self, problem: Problem, gpu: Gpu, variant: Variant, strides: Sequence[Strides],
        q: Tensor, k: Tensor, extras: Extras, outcome: Outcome,
    ) -> None:  # fmt: skip
        q_shape, k_shape = (heads_first(x, problem.options).shape for x in (q, k))
        (batch, heads, tokens, _), keys, width = q_shape, k_shape[2], variant.block_d
        given = q.device, dtypes_of((q, outcome.d_lse, *extras)), outcome.out.data_ptr() & 15
        kernels = hydra_begin_backward, hydra_hopper_backward, hydra_end_backward
        self.launchers = [launcher_for(kernel, variant, *given) for kernel in kernels]

        # The sums for q lie like its gradient, after a margin of one tile: see `_hopper.keys.sums_corner`.
        head, token = (width, heads * width) if variant.tokens_first else (tokens * width, width)
        rows, self.margin = batch * heads * tokens, ROWS * token
        summed = variant.members < variant.group
        self.results = (
            contiguous(q.shape, q.dtype),
            contiguous((self.margin + rows * width,), torch.float32),
            contiguous(outcome.stats.shape, torch.float32),
            *[contiguous(k.shape, torch.float32 if summed else q.dtype)] * 2,
        )
        self.summed = summed
        tiles = (q_shape, ROWS), (k_shape, TILE), (k_shape, TILE), (q_shape, ROWS)
        self.maps = (
            *(_clipped(q.dtype, shape, own, tile, variant) for (shape, tile), own in zip(tiles, strides)),
            _boxes(
                torch.float32,
                (batch, heads, tokens + ROWS, width),
                (heads * tokens * width, head, token, 1),
                (ROWS, ROWS),
            ),
        )
        items, (gain, unit) = planning.count_items(problem, keys) // variant.members, gain_and_unit(problem)
        self.blocks, self.passes = min(items, gpu.multiprocessors), ceil_div(rows, variant.pass_rows)
        self.numbers = (
            (*strides[3], heads, tokens, rows),
            (*_shared_numbers(problem, extras, tokens, keys), items, planning.backward_section(problem, variant)),
            (rows, gain * unit),
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, outcome: Outcome) -> tuple[Tensor, ...]:
        (begin, sweep, end), stream = self.launchers, _runtime.current_stream(q.get_device())
        dq, margined, pairs, dk, dv = (_runtime.allocate(*layout) for layout in self.results)
        sums, counter = margined[self.margin :], _scratch.borrow(q.device, stream, 1, 1)[1]
        packed = extras.q_starts is not None
        if packed:
            extras = begin_packed(extras, (sums, dk, dv, None))
        elif self.summed:
            torch._foreach_zero_([dk, dv])
        first = begin.pointers((*outcome, pairs, None if packed else sums))
        begin.launch(self.passes, stream, (*first, *self.numbers[0]))
        maps = _bind(self.maps, (q, k, v, outcome.d_out, margined))
        indices = extras.lengths, extras.q_starts, extras.k_starts
        pointers = sweep.pointers((outcome.stats, pairs, dk, dv, counter, *indices))
        sweep.launch(self.blocks, stream, (*maps, *pointers, *self.numbers[1]))
        end.launch(self.passes, stream, (*end.pointers((sums, dq)), *self.numbers[2]))
        return dq, dk.to(q.dtype), dv.to(q.dtype), pairs[..., 1]


def _shared_numbers(problem: Problem, extras: Extras, tokens: int, keys: int) -> tuple[float, ...]:
    sizes = problem.batch, problem.heads, tokens, keys
    return *problem.options[:4], *gain_and_unit(problem), *sizes, first_stride(extras.lengths)


def _bind(maps: Sequence[Fields], tensors: Sequence[Tensor]) -> list[TensorDescriptor]:
    return [tensor_map(TensorDescriptor, fields, base=x) for fields, x in zip(maps, tensors)]


def _clipped(dtype: torch.dtype, shape: Sequence[int], strides: Strides, tokens: int, variant: Variant) -> Fields:
    """See `_hopper.queries.clipped_corner`."""
    return _boxes(dtype, (*shape[:3], tokens, shape[3]), strides[:3] + strides[2:], (1, tokens, variant.block_d))


def _boxes(dtype: torch.dtype, shape: Sequence[int], strides: Strides, box: tuple[int, ...]) -> Fields:
    """Of one head."""
    return _defaults(dtype, box) | {"shape": shape, "strides": strides}


@cache
def _defaults(dtype: torch.dtype, box: tuple[int, ...]) -> Fields:
    sample = torch.empty(1, 1, *box, dtype=dtype, device="meta")
    layout = NVMMASharedLayout(128, 8 * dtype.itemsize, rank=sample.ndim)
    return vars(TensorDescriptor.from_tensor(sample, list(sample.shape), layout))
