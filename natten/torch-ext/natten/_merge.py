"""Merging attention over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import repeat

import torch
from torch import Tensor

from . import _cpu
from ._call.checks import check_dense, check_supported
from ._common.torch_state import in_forward_mode, is_transforming, needs_gradients, needs_operator, refuse_freed
from ._route import calls


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the output and the lse over all the sets of keys, given those over each."""
    _check(outputs, lses)
    if _fusable(outputs, lses):
        refuse_freed(zip(repeat("outputs"), outputs))
        refuse_freed(zip(repeat("lse_tensors"), lses))
        return calls.backend(outputs[0]).merge(outputs, lses)
    dtype = _cpu.working_dtype(outputs[0])
    stacked = torch.stack([lse.to(dtype) for lse in lses])
    # An output whose set has no keys is masked, since a weight of 0 would not hide a NaN in it.
    empty = stacked == -math.inf
    all_empty = empty.all(0)
    stacked = stacked.masked_fill(empty, -math.inf)  # This clears the tangent of such an lse, which may be NaN.
    stacked = stacked.masked_fill(all_empty, 0)  # Otherwise the softmax and its gradient would be NaN.
    weights = stacked.softmax(0)[..., None]
    out = outputs[0].masked_fill(empty[0, ..., None], 0) * weights[0]
    for index in range(1, len(outputs)):
        out = out.addcmul(outputs[index].masked_fill(empty[index, ..., None], 0), weights[index])
    merged_lse = stacked.logsumexp(0).masked_fill(all_empty, -math.inf)
    return out.to(outputs[0].dtype).contiguous(), merged_lse


def _fusable(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> bool:
    """Return whether the GPU's merge kernel can serve the call.

    Otherwise torch's operators do. They have derivatives of any order and mode, and a compiler fuses them by itself.
    """
    tensors = *outputs, *lses
    if needs_operator(tensors) or in_forward_mode() or is_transforming() or needs_gradients(tensors):
        return False
    return calls.backend(outputs[0]) is not _cpu


def _check(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, tensors in (("outputs", outputs), ("lse_tensors", lses)):
        if not isinstance(tensors, (list, tuple)):
            raise TypeError(f"{name} must be a list or tuple of tensors, got {type(tensors).__name__}")
    if len(outputs) < 2:
        raise ValueError(f"outputs must hold at least two tensors, got {len(outputs)}")
    if len(lses) != len(outputs):
        raise ValueError(f"lse_tensors must hold one tensor for each of the {len(outputs)} outputs, got {len(lses)}")
    first = outputs[0]
    check_dense("outputs[0]", first)
    check_supported("outputs[0]", first)
    if first.ndim != 4:
        raise ValueError(f"outputs[0] must have shape [batch, tokens, heads, head_dim], got {list(first.shape)}")
    for kind, tensors, shape in (("outputs", outputs, first.shape), ("lse_tensors", lses, first.shape[:3])):
        for index, x in enumerate(tensors):
            name = f"{kind}[{index}]"
            check_dense(name, x)
            if x.shape != shape:
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
            if x.device != first.device:
                raise ValueError(f"{name} must be on {first.device} like outputs[0], got {x.device}")
            check_supported(name, x)
            if kind == "outputs" and x.dtype != first.dtype:
                raise ValueError(f"{name} must be {first.dtype} like outputs[0], got {x.dtype}")
            # Under vmap, the mapped dim may lie between the others.
            if kind == "outputs" and not is_transforming() and not x.is_contiguous():
                raise ValueError(f"{name} must be contiguous, got strides {list(x.stride())}")
