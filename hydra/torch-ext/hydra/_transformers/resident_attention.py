"""The mask and attention functions of a model that has a `transformers_cache`. They pass other caches on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .keywords import KNOWN, read_keywords
from .resident_layers import Padding, ResidentOffset, is_prompt

KNOWN_WITHOUT_PACKING = KNOWN - {"cu_seq_lens_q", "cu_seq_lens_k"}


def mask(fallback: str, **given: Any) -> Any:
    """Return a `Padding` in place of a mask, or the mask of the `fallback` attention if the cache is another."""
    if not isinstance(given.get("kv_offset"), ResidentOffset):
        return AttentionMaskInterface()[fallback](**given)
    real = given.get("attention_mask")
    seen = given["kv_offset"]
    tokens = given["q_length"]
    window = given.get("local_size")
    prompt = is_prompt(tokens)
    if given.get("use_vmap") or (tokens > 1 and looks_ahead(**given)):
        raise NotImplementedError("a ResidentCache takes causal masks only, and this model asks for another")
    if real is None:
        return Padding(window, prompt)
    if real.shape[1] < seen + tokens:
        raise ValueError(
            f"attention_mask must cover the {seen} cached tokens and {tokens} new ones, got {real.shape[1]}"
        )
    if window is not None and seen + tokens > window and has_gap(real[:, : seen + tokens], window):
        raise NotImplementedError(
            "a ResidentCache keeps no padding, so padding between tokens would widen a sliding window: pad on the left"
        )
    real = real[:, seen : seen + tokens]
    if real.all():
        return Padding(window, prompt)
    order = real.argsort(dim=1, descending=True, stable=True)
    return Padding(window, prompt, order=order[:, None, :, None], counts=real.sum(1))


def looks_ahead(
    mask_function: Callable[..., Tensor], batch_size: int, kv_offset: int, q_length: int, device: Any, **_: Any
) -> bool:
    """Return whether the mask lets any query see the token after its own."""
    row = torch.arange(batch_size, device=device)[:, None]
    query = torch.arange(kv_offset, kv_offset + q_length - 1, device=device)
    return bool(mask_function(row, row * 0, query, query + 1).any())


def has_gap(real: Tensor, window: int) -> bool:
    """Return whether a row that is longer than the window has padding between its tokens."""
    before = real.cumsum(1)
    counts = real.sum(1, keepdim=True)
    gaps = (~real & (before > 0) & (before < counts)).sum(1, keepdim=True)
    return bool(((gaps > 0) & (counts + gaps > window)).any())


def attention(
    fallback: str,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **given: Any,
) -> tuple[Tensor, Any]:
    layer = vars(key).pop("resident_layer", None)
    ours = isinstance(attention_mask, Padding)
    if layer is None and not ours:
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        return AttentionInterface().get(fallback, eager)(module, query, key, value, attention_mask, **given)
    if not ours:
        raise ValueError("attention_mask must be [batch, tokens] or None for a ResidentCache")
    if layer is None:
        raise NotImplementedError(f"a ResidentCache cannot serve {type(module).__name__}: it changes or reuses keys")
    softmax = read_keywords(module, query, given, known=KNOWN_WITHOUT_PACKING)
    sink_logits = softmax.sink_logits
    options = {"scale": softmax.scale, "softcap": softmax.softcap, "return_lse": sink_logits is not None}
    out, *lse = layer.attend(query, key, value, attention_mask, **options)
    if sink_logits is not None:
        # A sink logit leaves the keys this share of the softmax.
        out = (out * (lse[0] - sink_logits[:, None, None]).sigmoid()).to(query.dtype)
    return out.transpose(1, 2).contiguous(), None
