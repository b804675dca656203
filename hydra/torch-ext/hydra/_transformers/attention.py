"""The attention function. Like eager attention, it takes what a query sees from the mask alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._call.checks import MAX_HEAD_DIM
from .._route.copies import pad_head_dim
from .blocks import plan_of_blocks
from .carriers import attached_plan
from .dropout import check_learned_mask, drops_densely, for_dropout
from .foreign import checked, foreign_plan
from .keywords import KNOWN, Softmax, read_keywords, refuse
from .latent import Latents, listed
from .packing import check_listed_packing, with_packing
from .plans import Band, MaskShape, Plan, Selection, dense

KNOWN_WITH_BIAS = KNOWN | {"position_bias"}
# A sparse layer passes the keys that its indexer chose, beside a mask that it has made of them.
KNOWN_WITH_INDICES = KNOWN_WITH_BIAS | {"indices"}
KNOWN_WITH_LISTS = KNOWN | {"indices"}
KNOWN_WITH_BLOCKS = (KNOWN - {"s_aux"}) | {"block_indices"}


def attention(
    module: torch.nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, None]:
    """Keys and values are tensors, or both are the `Latents` of a layer with latent attention."""
    if isinstance(key, Latents) and given.get("indices") is not None and is_empty(attention_mask):
        return attend_lists(module, query, key, given), None
    layer_made_mask = attention_mask is not None and not hasattr(attention_mask, "hydra_note")
    known = KNOWN_WITH_INDICES if layer_made_mask else KNOWN_WITH_BIAS
    by_blocks = given.get("block_indices") is not None
    softmax = read_keywords(module, query, given, KNOWN_WITH_BLOCKS if by_blocks else known, drops=True)
    if query.ndim != 4:
        refuse(module, f"its queries have {query.ndim} dims")
    batch, heads, queries, _ = query.shape
    shape = MaskShape(batch=batch, queries=queries, keys=(key.latent if isinstance(key, Latents) else key).shape[2])
    if by_blocks:
        blocks = plan_of_blocks(module, attention_mask, shape, kv_heads=key.shape[1], given=given)
        return run(blocks, module, query, key, value, softmax), None
    if attention_mask is None:
        mask_plan = plan = plan_without_mask(module, shape, given)
    else:
        mask_plan = plan_of_mask(module, attention_mask, shape, heads, given)
        plan = with_packing(module, mask_plan, attention_mask, shape, given)
        if softmax.dropout_p and plan is mask_plan:
            check_learned_mask(module, attention_mask, shape)
            if drops_densely(plan, attention_mask):
                # The stand-in stays unbuilt, so that a checkpoint's second run takes the same graph as its first.
                plan = dense(attention_mask.build())
            mask_plan = plan = for_dropout(plan, shape.keys)
    if given.get("position_bias") is not None:
        if plan is not mask_plan:
            refuse(module, "it has a position bias, and sequences are packed in a way that its mask does not show")
        bias = checked(module, given["position_bias"], shape, heads)
        plan = with_bias(plan, attention_mask, bias, drops=bool(softmax.dropout_p))
    return run(plan, module, query, key, value, softmax), None


def is_empty(mask: Any) -> bool:
    """Return whether this is the mask that a sparse layer makes for `Latents`."""
    return isinstance(mask, Tensor) and mask.shape[-1] == 0


def attend_lists(module: torch.nn.Module, query: Tensor, latents: Latents, given: Mapping[str, Any]) -> Tensor:
    softmax = read_keywords(module, query, given, KNOWN_WITH_LISTS, drops=True)
    if softmax.softcap or softmax.dropout_p:
        refuse(module, "it passes `softcap` or `dropout` beside the keys that its indexer chose")
    shape = MaskShape(batch=query.shape[0], queries=query.shape[2], keys=latents.latent.shape[2])
    plan = listed(given["indices"].to(query.device), shape.keys)
    check_listed_packing(module, plan.indices, shape, given)
    return run(plan, module, query, latents, latents, softmax)


def plan_without_mask(module: torch.nn.Module, shape: MaskShape, given: Mapping[str, Any]) -> Plan:
    causal = given.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    if shape.queries > 1 and causal:
        refuse(module, "it is causal but has no mask, which eager attention and SDPA take differently")
    return Band(causal=False)


def plan_of_mask(module: torch.nn.Module, mask: Any, shape: MaskShape, heads: int, given: Mapping[str, Any]) -> Plan:
    if given.get("indices") is not None:  # Each layer has another such mask, so reading it would not pay.
        return dense(checked(module, mask, shape, heads))
    return attached_plan(mask, shape) or foreign_plan(module, checked(module, mask, shape, heads), shape)


def with_bias(plan: Plan, mask: Tensor, bias: Tensor, drops: bool) -> Plan:
    """Return the plan that also adds a bias. Only a plain band can take one without the mask that it stands for."""
    if isinstance(plan, Band) and plan.starts is None and plan.attn_mask is None:
        return plan._replace(attn_mask=bias)
    if isinstance(plan, Selection) and drops:  # A graph selects the keys that are otherwise read as such a band.
        return plan._replace(bias=bias)
    return dense(torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask)


def run(plan: Any, module: torch.nn.Module, q: Tensor, k: Any, v: Any, softmax: Softmax) -> Tensor:
    """Run a plan, after giving the tensors one dtype, and head dims that `hydra` takes."""
    if isinstance(k, Latents):
        if k.can_attend(plan, q, softmax):
            return k.attend(plan, q, softmax, dtype_of(q)).contiguous()
        k, v = k.expanded()
    widest = max(q.shape[3], v.shape[3])
    if widest > MAX_HEAD_DIM:
        refuse(module, f"its head dim is {widest}, and hydra's is at most {MAX_HEAD_DIM}")
    dtype = dtype_of(v)
    value_dim = v.shape[3]
    q, k, v = (pad_head_dim(x if x.dtype == dtype else x.to(dtype)) for x in (q, k, v))
    out = plan.attend(q, k, v, softmax)
    return (out if out.shape[3] == value_dim else out[..., :value_dim]).contiguous()


def dtype_of(x: Tensor) -> torch.dtype:
    """Return the dtype of a product with this tensor."""
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype
