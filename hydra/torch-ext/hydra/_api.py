"""The public functions."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from . import _dispatch
from ._checks import check_attention, check_states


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
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from the newest `Tq` tokens of each sequence to its keys.

    Query `i` sits at position `length - Tq + i`. A query that sees no key gets zeros.

    Args:
        q: `[B, H, Tq, D]` in bf16, fp16 or fp32, with any strides. `D` is a multiple of 8 up to 256.
        k: `[B, Hkv, Tk, D]`. Query head `h` reads KV head `h // (H // Hkv)`.
        v: Shaped like `k`.
        is_causal: Hide the keys after the query's position.
        sliding_window: Show only keys fewer than this many positions away; 1 is the query's own token.
        sink_tokens: Keep this many first keys visible outside the window.
        sink_logits: `[H]`, one extra logit per head in the softmax's denominator, neither scaled nor capped.
        scale: Factor of the dot products, `D ** -0.5` by default.
        softcap: Replace each scaled score `s` by `softcap * tanh(s / softcap)`.
        kv_lengths: `[B]` integers on `q`'s device: the valid keys of each row, clamped to `0..Tk`.
        return_lse: Also return the natural log of the softmax's denominator, fp32 `[B, H, Tq]`.

    Returns:
        A contiguous tensor shaped like `q`, or `(output, lse)`.
    """
    scalars = is_causal, sliding_window, sink_tokens, scale, softcap, return_lse
    if _dispatch.traced():
        from . import _library

        options = check_attention(q, k, v, kv_lengths, sink_logits, *scalars)
        out, lse = _library.attention(q, k, v, kv_lengths, sink_logits, *options)
    else:
        out, lse = _dispatch.attend(q, k, v, kv_lengths, sink_logits, scalars)
    return (out, lse) if return_lse else out


def merge_states(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Combine attention over disjoint sets of keys into attention over their union.

    A state whose lse is `-inf` is empty, whatever its output holds. Give `sink_logits` to one state only.

    Args:
        outputs: Tensors `[..., D]` of one shape and dtype, or one tensor that stacks them along dim 0.
        lses: Their fp32 log-sum-exps `[...]`, as `hydra(..., return_lse=True)` returns them.

    Returns:
        `(output, lse)`, both contiguous.
    """
    outputs, lses = check_states(outputs, lses)
    if _dispatch.traced():
        from . import _library

        return _library.merge_states(outputs, lses)
    return _dispatch.merge(outputs, lses)
