"""hydra's own public functions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from . import _dispatch, _states
from ._arguments import NO_EXTRAS, UNBOUNDED, Extras, Options
from ._checks import check_states, check_tensors
from ._routes import needs_operator, refuse_freed
from ._scalars import count, flag, number, positive
from ._scales import check_numbers, split_scales

NAMES = {"lengths": "kv_lengths", "sinks": "sink_logits"}


def hydra(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: bool = True,
    sliding_window: int | None = None,
    sink_tokens: int = 0,
    sink_logits: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    kv_lengths: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from the newest `Tq` tokens of each sequence to its keys.

    Query `i` sits at position `length - Tq + i`. A query that sees no key gets zeros.

    Args:
        q: `[B, H, Tq, D]` in bf16, fp16 or fp32, with any strides. `D` is a multiple of 8 up to 256.
        k: `[B, Hkv, Tk, D]` in `q`'s dtype or in e4m3. Query head `h` reads KV head `h // (H // Hkv)`.
        v: Shaped like `k`.
        is_causal: Hide the keys after the query's position.
        sliding_window: Show only keys fewer than this many positions away; 1 is the query's own token.
        sink_tokens: Keep this many first keys visible outside the window.
        sink_logits: `[H]`, one extra logit per head in the softmax's denominator, neither scaled nor capped.
        scale: Factor of the dot products, `D ** -0.5` by default.
        softcap: Replace each scaled score `s` by `softcap * tanh(s / softcap)`.
        kv_lengths: `[B]` integers on `q`'s device: the valid keys of each row, clamped to `0..Tk`.
        k_scale: What an e4m3 `k` is multiplied by: a number, or a tensor `[Hkv]` or `[B, Hkv]`. 1 by default.
        v_scale: The same for `v`.
        batch_invariant: Make a row's bits independent of the other rows and of the cache's capacity.
        return_lse: Also return the natural log of the softmax's denominator, fp32 `[B, H, Tq]`.

    Returns:
        A contiguous tensor shaped like `q`, or `(output, lse)`. Both have gradients, unless the cache is e4m3.
    """
    extras, k_number, v_number = NO_EXTRAS, None, None
    if kv_lengths is not None or sink_logits is not None or k_scale is not None or v_scale is not None:
        k_tensor, v_tensor, k_number, v_number = split_scales(k_scale, v_scale)
        extras = Extras(kv_lengths, sink_logits, k_tensor, v_tensor)
    scalars = is_causal, sliding_window, sink_tokens, scale, softcap, k_number, v_number, batch_invariant, return_lse
    out, lse, _ = _dispatch.attend(_parse, q, k, v, extras, scalars)
    return (out, lse) if return_lse else out


def _parse(q: Tensor, k: Tensor, v: Tensor, extras: Extras, scalars: tuple[Any, ...]) -> tuple[Options, dict[str, str]]:
    check_tensors(q, k, v, extras, False, NAMES)
    causal, window, pinned, scale, softcap, k_scale, v_scale, invariant, return_lse = scalars
    behind = UNBOUNDED if window is None else count("sliding_window", window, 1) - 1
    pinned = count("sink_tokens", pinned, 0)
    pinned = 0 if window is None else pinned
    ahead, pinned_ahead = (0, 0) if flag("is_causal", causal) else (behind, pinned)
    return Options(
        behind, ahead, pinned, pinned_ahead,
        q.shape[-1] ** -0.5 if scale is None else number("scale", scale),
        positive("softcap", softcap, 0.0),
        *check_numbers(k, k_scale, v_scale),
        flag("batch_invariant", invariant),
        flag("return_lse", return_lse),
    ), NAMES  # fmt: skip


def merge_states(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Combine attention over disjoint sets of keys into attention over their union.

    A state whose lse is `-inf` is empty, whatever its output holds. Give `sink_logits` to one state only.

    Args:
        outputs: Tensors `[..., D]` of one shape and dtype, or one tensor that stacks them along dim 0.
        lses: Their fp32 log-sum-exps `[...]`, as `hydra(..., return_lse=True)` returns them.

    Returns:
        `(output, lse)`, both contiguous, and with gradients.
    """
    outputs, lses = check_states(outputs, lses)
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in (*outputs, *lses))
    if tracked or torch._C._are_functorch_transforms_active():
        return _states.merge(outputs, lses)
    if needs_operator(*outputs, *lses):
        from . import _library  # needs a build

        return _library.merge_states(outputs, lses)
    refuse_freed(zip(repeat("outputs"), outputs))
    refuse_freed(zip(repeat("lses"), lses))
    return _dispatch.merge(outputs, lses)


def transformers_cache(
    model: Any,
    *,
    budget: int,
    max_tokens: int | None = None,
    sink_tokens: int = 16,
    recent_tokens: int = 128,
    page_size: int = 16,
    offload: bool = False,
) -> Any:
    """A `ResidentCache` for each layer of a transformers model, for `model.generate(..., cache=...)`.

    The prompt is attended densely, and each generated token within the budget. Layers with a sliding window keep just
    that window, whatever the budget. This switches the model's attention to functions that use SDPA, or eager
    attention, for other caches.

    Args:
        max_tokens: Of the prompt and the answer. Memory for all of them is taken at the first call. By default it is
            the model's `max_position_embeddings`, or unlimited for a ring.
        budget: This and the others are `ResidentCache`'s.
    """
    from ._transformers import make_cache  # imports transformers

    sizes = {"budget": budget, "sink_tokens": sink_tokens, "recent_tokens": recent_tokens, "page_size": page_size}
    return make_cache(model, max_tokens, offload, **sizes)
