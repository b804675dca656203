"""Finding the prepared form of `sparse_attention`'s backward pass by its problem, and running it."""

from __future__ import annotations

import torch

from ..._call.sparse_gradients import SparseGradients, SparseOperands
from ..._common import prepared, runtime
from ..._common.parameters import INT32_LIMIT
from . import choose
from .problem import problem_of


def sparse_backward(operands: SparseOperands, scale: float) -> SparseGradients:
    q, kv, indices, *_ = operands
    if not (q.numel() and kv.numel() and indices.numel()):
        return _without_keys(operands)
    if len(kv) >= INT32_LIMIT:
        raise ValueError(f"kv must have fewer than 2**31 rows for a backward pass, got {len(kv)}")
    problem = problem_of(operands, torch.are_deterministic_algorithms_enabled())
    key = sparse_backward, problem
    run = prepared.known.get(key) or prepared.remember(key, choose.backward(problem))
    with torch.cuda.device_of(q):
        return run(operands, scale, runtime.current_stream(q.get_device()))


def _without_keys(operands: SparseOperands) -> SparseGradients:
    """The output is zero, so only the lse's gradient reaches `delta`."""
    q, kv, lse = operands.q, operands.kv, operands.lse
    delta = lse.new_zeros(lse.shape)
    if operands.grad_lse is not None:
        delta -= operands.grad_lse
    return SparseGradients(q=q.new_zeros(q.shape), kv=kv.new_zeros(kv.shape), delta=delta)
