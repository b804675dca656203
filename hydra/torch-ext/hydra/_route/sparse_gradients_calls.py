"""Running `sparse_attention`'s backward pass below autograd, for eager calls and for the operator."""

from __future__ import annotations

from .._call.sparse_gradients import SparseGradients, SparseOperands
from .._common.torch_state import refuse_freed
from . import calls


def backward(operands: SparseOperands, scale: float) -> SparseGradients:
    refuse_freed(zip(operands._fields, operands))
    operands = SparseOperands._make(x if x is None else x.resolve_neg() for x in operands)
    return calls.backend(operands.q).sparse_backward(operands, scale)
