"""Launching the warp-specialised kernels."""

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
from ._arguments import Extras, Outcome, heads_first
from ._hopper.kernels import hydra_begin_backward, hydra_end_backward, hydra_hopper_backward, hydra_hopper_forward
from ._launcher import launcher_for
from ._plan import gain_and_unit
from ._plan_hopper import KEYS, ROWS, Variant
from ._problem import Gpu, Problem, ceil_div
from ._runtime import Strides, contiguous, dtypes_of, first_stride


class Forward:
    """For the calls that share a signature."""

    def __init__(self, problem: Problem, gpu: Gpu, variant: Variant, *specialisation: object) -> None:
        self.problem, self.variant = problem, variant
        self.launcher = launcher_for(hydra_hopper_forward, variant, *specialisation)
        self.items = planning.forward_items(problem, variant)
        self.blocks = min(self.items, gpu.multiprocessors)
        self.numbers = *_scalars(problem), problem.batch, problem.heads, problem.packed or problem.queries

    def run(
        self, qkv: Sequence[Tensor], strides: Strides, extras: Extras, out: Tensor, lse: Tensor | None, stream: int
    ) -> None:
        problem, variant = self.problem, self.variant
        q, k, v = (heads_first(x, problem.options) for x in qkv)
        counter = _scratch.borrow(out.device, stream, 1, 1)[1]
        indices = extras.lengths, extras.sinks, extras.cache_rows, extras.leftpad, extras.q_starts, extras.k_starts
        torch.cuda.is_current_stream_capturing()  # binds a context to a new thread, which tensor maps need
        arguments = (
            _boxes(q, q.shape, strides[:4], (ROWS, variant.block_d)),
            _clipped(k, strides[4:8], variant.block_n, variant),
            _clipped(v, strides[8:], variant.block_n, variant),
            *self.launcher.pointers((out, lse, counter, *indices)),
            *self.numbers, 0 if extras.new_k is None else extras.new_k.shape[1], len(k),
            first_stride(extras.lengths), first_stride(extras.sinks),
            self.items, planning.forward_section(problem, k.shape[2]), k.shape[2],
        )  # fmt: skip
        self.launcher.launch(self.blocks, stream, arguments)


def gradients(
    problem: Problem, variant: Variant, given: Sequence[Tensor], strides: Sequence[Strides], extras: Extras,
    outcome: Outcome,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`given` are q, k, v and the output's gradient. Their device is the current one."""
    q, k, v, d_out = (heads_first(x, problem.options) for x in given)
    (out, lse, _, d_lse), keys, tokens = outcome, k.shape[2], q.shape[2]
    device, stream, rows = q.device, _runtime.current_stream(q.get_device()), lse.numel()

    def new(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return _runtime.allocate(*contiguous(shape, dtype))

    def launch(kernel: Any, blocks: int, maps: Any, tensors: Sequence[Tensor | None], *numbers: float) -> None:
        launcher = launcher_for(kernel, variant, device, dtypes_of(tensors), q.dtype, out.data_ptr() & 15)
        launcher.launch(blocks, stream, (*maps, *launcher.pointers(tensors), *numbers))

    # The sums lie like dq, after a margin of one tile: see `_hopper.keys.sums_corner`.
    width = variant.block_d
    head, token = (width, problem.heads * width) if variant.tokens_first else (tokens * width, width)
    margined = new((ROWS * token + rows * width,), torch.float32)
    sums, pairs, passes = margined[ROWS * token :], new((*lse.shape, 2), lse.dtype), ceil_div(rows, variant.pass_rows)
    launch(hydra_begin_backward, passes, (), (out, lse, given[3], d_lse, pairs, sums), *strides[3], problem.heads, tokens, rows)

    shared = variant.members < variant.group
    both = new((2, *given[1].shape), torch.float32).zero_() if shared else None
    dk, dv = both if both is not None else (new(given[1].shape, q.dtype) for _ in range(2))
    if problem.packed and not shared:  # for tokens outside all sequences
        torch._foreach_zero_([dk, dv])
    torch.cuda.is_current_stream_capturing()  # binds a context to autograd's thread, which tensor maps need
    maps = (
        *(_clipped(x, own, tile, variant) for x, own, tile in zip((q, k, v, d_out), strides, (ROWS, KEYS, KEYS, ROWS))),
        _boxes(margined, (*q.shape[:2], tokens + ROWS, width), (problem.heads * tokens * width, head, token, 1), (ROWS, ROWS)),
    )
    counter, items = _scratch.borrow(device, stream, 1, 1)[1], planning.backward_items(problem, variant, keys)
    launch(
        hydra_hopper_backward, min(items, _runtime.describe(device).multiprocessors), maps,
        (pairs, dk, dv, counter, extras.lengths, extras.q_starts, extras.k_starts),
        *_scalars(problem), problem.batch, problem.heads, tokens, first_stride(extras.lengths),
        items, planning.backward_section(problem, variant), keys,
    )  # fmt: skip
    dq, (gain, unit) = new(given[0].shape, q.dtype), gain_and_unit(problem)
    launch(hydra_end_backward, passes, (), (sums, dq), rows, gain * unit)
    return dq, dk.to(q.dtype), dv.to(q.dtype), pairs[..., 1]


def _scalars(problem: Problem) -> tuple[float, ...]:
    return *problem.options[:4], *gain_and_unit(problem)


def _clipped(x: Tensor, strides: Strides, tokens: int, variant: Variant) -> TensorDescriptor:
    """See `_hopper.queries.clipped_corner`."""
    shape = x.shape
    return _boxes(x, (*shape[:3], tokens, shape[3]), strides[:3] + strides[2:], (1, tokens, variant.block_d))


def _boxes(x: Tensor, shape: Sequence[int], strides: Strides, box: tuple[int, ...]) -> TensorDescriptor:
    """Of one head. The constructor's checks would take longer than the launch."""
    boxes = object.__new__(TensorDescriptor)
    vars(boxes).update(_template(box, x.dtype), base=x, shape=shape, strides=strides)
    return boxes


@cache
def _template(box: tuple[int, ...], dtype: torch.dtype) -> dict[str, Any]:
    sample = torch.empty(1, 1, *box, dtype=dtype, device="meta")
    layout = NVMMASharedLayout(128, 8 * dtype.itemsize, rank=sample.ndim)
    return vars(TensorDescriptor.from_tensor(sample, list(sample.shape), layout))
