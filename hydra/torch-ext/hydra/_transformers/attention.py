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
from .plans import Band, Plan


def attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, None]:
    softmax = read_keywords(module, query, given)
    if query.ndim != 4:
        refuse(module, f"its queries have {query.ndim} dims")
    shape = query.shape[0], query.shape[2], key.shape[2]
    if attention_mask is None:
        causal = given.get("is_causal")
        if shape[1] > 1 and (getattr(module, "is_causal", False) if causal is None else causal):
            refuse(module, "it is causal but has no mask, which eager attention and SDPA take differently")
        plan: Plan = Band(causal=False)
    else:
        plan = attached_plan(attention_mask, shape) or foreign_plan(module, attention_mask, shape)
        plan = with_packing(plan, attention_mask, shape, given)
    return run(plan, module, query, key, value, softmax), None


def run(plan: Plan, module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
    """Gives the tensors one dtype and one head dim, as hydra needs."""
    width = v.shape[3]
    padded = (max(q.shape[3], width) + 7) // 8 * 8
    if padded > MAX_HEAD_DIM:
        refuse(module, f"its head dim is {max(q.shape[3], width)}, and hydra's is at most {MAX_HEAD_DIM}")
    kind = q.device.type
    dtype = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else v.dtype
    q, k, v = (x if x.dtype == dtype else x.to(dtype) for x in (q, k, v))
    q, k, v = (x if x.shape[3] == padded else pad(x, (0, padded - x.shape[3])) for x in (q, k, v))
    out = plan.attend(q, k, v, softmax)
    return (out if width == padded else out[..., :width]).contiguous()
