"""The backward pass of `sparse_attention` on the CPU: PyTorch in fp32, a block of queries at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call.sparse_gradients import SparseGradients, SparseOperands

# A block of several queries has no temporary tensor with more elements than this.
BLOCK_ELEMENTS = 2**22


@torch.autocast("cpu", enabled=False)
def sparse_backward(operands: SparseOperands, scale: float) -> SparseGradients:
    q, kv, indices, sink_logits, out, lse, grad_out, grad_lse = operands
    queries, heads, dim = q.shape
    listed = indices.shape[1]
    grad_q = q.new_zeros(q.shape)
    delta = lse.new_empty(lse.shape)
    sums = kv.new_zeros(kv.shape, dtype=torch.float32)
    sink_logits = lse.new_full((heads,), -torch.inf) if sink_logits is None else sink_logits.float()
    sink_logits = sink_logits.clamp(max=torch.finfo(torch.float32).max)  # A sink of +inf leaves the keys no weight.
    step = max(BLOCK_ELEMENTS // (max(heads, dim, 1) * max(listed, heads, 1)), 1)
    for first in range(0, queries, step):
        block = slice(first, first + step)
        block_grad_out = grad_out[block].float()
        delta[block] = (out[block].float() * block_grad_out).sum(-1)
        if grad_lse is not None:
            delta[block] -= grad_lse[block]
        if listed and len(kv):
            keys = indices[block].long()
            grad_q[block] = _add(sums, q[block].float(), kv, keys, sink_logits, block_grad_out, delta[block], scale)
    return SparseGradients(q=grad_q, kv=sums.to(kv.dtype), delta=delta)


def _add(
    sums: Tensor,
    q: Tensor,
    kv: Tensor,
    keys: Tensor,
    sink_logits: Tensor,
    grad_out: Tensor,
    delta: Tensor,
    scale: float,
) -> Tensor:
    """Add these queries' part of the keys' gradients to `sums`, and return the queries' own."""
    value_dim = grad_out.shape[-1]
    absent = (keys < 0) | (keys >= len(kv))
    keys = keys.masked_fill(absent, 0)
    rows = kv[keys].float().masked_fill_(absent[..., None], 0)
    # The softmax is computed again, since the lse of huge logits is too coarse to give their weights.
    logits = (q @ rows.mT).mul_(scale).masked_fill_(absent[:, None], -torch.inf)
    sinks = sink_logits[:, None].expand(len(q), -1, 1)
    weights = torch.cat((logits, sinks), -1).softmax(-1)[..., :-1]
    grad_scores = (grad_out @ rows[..., :value_dim].mT).sub_(delta[..., None]).mul_(weights).mul_(scale)
    grad_scores.masked_fill_(absent[:, None], 0)
    terms = grad_scores.mT @ q
    terms[..., :value_dim] += weights.mT @ grad_out
    sums.index_add_(0, keys.flatten(), terms.masked_fill_(absent[..., None], 0).flatten(0, 1))
    return grad_scores @ rows
