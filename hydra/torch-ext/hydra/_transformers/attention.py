"""The attention function. Like eager attention, it takes what a query sees from the mask alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._call.checks import MAX_HEAD_DIM
from .carriers import attached_plan
from .foreign import foreign_plan
from .keywords import Softmax, read_keywords, refuse
from .packing import with_packing
from .plans import Band, MaskShape, Plan


def attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, None]:
    softmax = read_keywords(module, query, given)
    if query.ndim != 4:
        refuse(module, f"its queries have {query.ndim} dims")
    shape = MaskShape(batch=query.shape[0], queries=query.shape[2], keys=key.shape[2])
    if attention_mask is None:
        causal = given.get("is_causal")
        if causal is None:
            causal = getattr(module, "is_causal", False)
        if shape.queries > 1 and causal:
            refuse(module, "it is causal but has no mask, which eager attention and SDPA take differently")
        plan: Plan = Band(causal=False)
    else:
        plan = attached_plan(attention_mask, shape) or foreign_plan(module, attention_mask, shape)
        plan = with_packing(plan, attention_mask, shape, given)
    return run(plan, module, query, key, value, softmax), None


def run(plan: Plan, module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
    """Run a plan, after giving the tensors one dtype and one head dim, as hydra needs."""
    value_dim = v.shape[3]
    padded_dim = (max(q.shape[3], value_dim) + 7) // 8 * 8
    if padded_dim > MAX_HEAD_DIM:
        refuse(module, f"its head dim is {max(q.shape[3], value_dim)}, and hydra's is at most {MAX_HEAD_DIM}")
    device_type = q.device.type
    dtype = (
        torch.get_autocast_dtype(device_type)
        if device_type != "meta" and torch.is_autocast_enabled(device_type)
        else v.dtype
    )
    q, k, v = (x if x.dtype == dtype else x.to(dtype) for x in (q, k, v))
    q, k, v = (x if x.shape[3] == padded_dim else pad(x, (0, padded_dim - x.shape[3])) for x in (q, k, v))
    out = plan.attend(q, k, v, softmax)
    return (out if value_dim == padded_dim else out[..., :value_dim]).contiguous()
