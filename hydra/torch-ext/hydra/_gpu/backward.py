"""The backward pass on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._call.arguments import Extras, Gradients, Options, Outcome, heads_first
from .._common import runtime
from . import choose
from .cells import Cells
from .layouts import backward_call, place
from .problem import Layout

Backward = Callable[[Tensor, Tensor, Tensor, Extras, Outcome], Gradients]


def prepare_backward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Backward:
    """Prepare for the calls whose tensors lie in memory like these."""
    # The gradient from `out.sum()` is one value with strides of 0. Reading such a tensor is slower than copying it.
    copies_grad_out = place(heads_first(outcome.grad_out, options)).layout < Layout.ROWS_ALIGNED
    if copies_grad_out:
        outcome = outcome._replace(grad_out=torch.empty(outcome.out.shape, dtype=q.dtype, device="meta"))
    call = backward_call(q, k, v, extras, options, outcome)
    if not (q.numel() and call.problem.batch):
        return partial(_zeros, options)
    cells = None if extras.attn_mask is None else Cells(call)
    run_kernels = choose.backward(call)

    def run(q: Tensor, k: Tensor, v: Tensor, extras: Extras, outcome: Outcome) -> Gradients:
        if copies_grad_out:
            outcome = outcome._replace(grad_out=outcome.grad_out.clone(memory_format=torch.contiguous_format))
        with torch.cuda.device_of(q):
            stream = runtime.current_stream(q.get_device())
            return run_kernels(q, k, v, cells.mark(extras, stream) if cells else extras, outcome, stream)

    return run


def _zeros(options: Options, q: Tensor, k: Tensor, v: Tensor, extras: Extras, outcome: Outcome) -> Gradients:
    like = q, k, v, outcome.stats[..., 0], extras.attn_mask if options.differentiate_mask else None
    return Gradients._make(x if x is None else x.new_zeros(x.shape) for x in like)
