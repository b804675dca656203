"""The backward pass of `sparse_attention` as an opaque operator, for tracers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._call.sparse_gradients import SparseGradients, SparseOperands
from .._common.torch_state import example_size, refuse_second_order, register_flops
from .._ops import add_op_namespace_prefix
from . import sparse_gradients_calls

_OPERANDS = (
    "Tensor q, Tensor kv, Tensor indices, Tensor? sink_logits, "
    "Tensor result, Tensor lse, Tensor grad_out, Tensor? grad_lse"
)


def backward(operands: SparseOperands, scale: float) -> SparseGradients:
    if not torch.compiler.is_compiling():  # A counter of FLOPs may be older than this module.
        register_flops({add_op_namespace_prefix("sparse_gradients"): _flops})
    return SparseGradients(*sparse_gradients(*operands, scale))


@torch.library.custom_op(
    add_op_namespace_prefix("sparse_gradients"),
    mutates_args=(),
    schema=f"({_OPERANDS}, float scale) -> (Tensor, Tensor, Tensor)",
)
def sparse_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    *operands, scale = arguments
    return tuple(sparse_gradients_calls.backward(SparseOperands._make(operands), scale))


@sparse_gradients.register_fake
def _shapes(*arguments: Any) -> tuple[Tensor, ...]:
    operands = SparseOperands._make(arguments[:-1])
    return tuple(x.new_empty(x.shape) for x in (operands.q, operands.kv, operands.lse))


def _flops(*arguments: Any, out_val: object) -> int:
    """Count the scores again and four more products, as if every index named a key."""
    operands = SparseOperands._make(arguments[:-1])
    sizes = *operands.q.shape, operands.indices.shape[1], operands.out.shape[2]
    queries, heads, dim, listed, value_dim = map(example_size, sizes)
    return 2 * queries * heads * listed * (3 * dim + 2 * value_dim)


sparse_gradients.register_autograd(refuse_second_order)
register_flops({add_op_namespace_prefix("sparse_gradients"): _flops})
