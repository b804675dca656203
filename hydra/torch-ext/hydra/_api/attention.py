"""hydra's own public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._call.arguments import NO_EXTRAS, UNBOUNDED, Extras, Options
from .._call.checks import Names, check_states, check_tensors
from .._call.dropout import probability
from .._call.precision import with_precision
from .._call.scalars import count, flag, number, positive
from .._call.scales import check_numbers, split_scales
from .._route import dispatch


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
    out: Tensor | None = None,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    attention_chunk: int = 0,
    dropout_p: float = 0.0,
    precision: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from the newest `Tq` tokens of each sequence to its keys.

    Query `i` sits at position `length - Tq + i`. A query that sees no key gets zeros.

    Args:
        q: `[B, H, Tq, D]` in bf16, fp16 or fp32, with any strides. `D` is a multiple of 8 up to 512.
        k: `[B, Hkv, Tk, D]` in `q`'s dtype or in e4m3. Query head `h` reads KV head `h // (H // Hkv)`.
        v: `[B, Hkv, Tk, Dv]` in `k`'s dtype. `Dv` has the limits of `D`, and may differ from it.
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
        out: A buffer with the output's shape, dtype and device, to write and return. It must not overlap an input.
        attn_mask: Bools that are True for the keys to see, or a bias to add after the soft cap, which has a gradient.
            It broadcasts to `[B, H, Tq, Tk]`, and applies on top of the other masks.
        alibi_slopes: `[H]` or `[B, H]`. Subtract `slope * |query's position - key's|`, after the soft cap.
        attention_chunk: Unless 0, cut the positions into chunks of this size, and show a query only its own.
        dropout_p: Drop each weight with this probability, and divide the others by `1 - dropout_p`.
        precision: "fp8" rounds 16-bit inputs to 8 bits for both products, which is faster and about 3% off. It is for
            inference at head dims 64 and 128, and on a GPU it needs a Hopper.

    Returns:
        `out` or a contiguous `[B, H, Tq, Dv]`, or `(output, lse)`. Both have gradients, unless the cache is e4m3.
    """
    extras = NO_EXTRAS
    if (
        kv_lengths is not None
        or sink_logits is not None
        or k_scale is not None
        or v_scale is not None
        or out is not None
        or attn_mask is not None
        or alibi_slopes is not None
    ):
        k_scales, v_scales, k_scale, v_scale = split_scales(k_scale, v_scale)
        extras = Extras(
            kv_lengths=kv_lengths,
            sink_logits=sink_logits,
            k_scales=k_scales,
            v_scales=v_scales,
            attn_mask=attn_mask,
            alibi_slopes=alibi_slopes,
            out=out,
        )
    scalars: tuple[Any, ...] = is_causal, sliding_window, sink_tokens, scale, softcap, batch_invariant, return_lse
    # Each scalar lengthens the look-up of an eager call, so the rare ones are left out while they are unused.
    if k_scale is not None or v_scale is not None or attention_chunk != 0 or dropout_p != 0 or precision is not None:
        scalars += k_scale, v_scale, attention_chunk, dropout_p, precision
    result, lse, _ = dispatch.attend(_parse, q, k, v, extras, scalars)
    return (result, lse) if return_lse else result


def _parse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    is_causal: Any,
    sliding_window: Any,
    sink_tokens: Any,
    scale: Any,
    softcap: Any,
    batch_invariant: Any,
    return_lse: Any,
    k_scale: Any = None,
    v_scale: Any = None,
    attention_chunk: Any = 0,
    dropout_p: Any = 0.0,
    precision: Any = None,
) -> tuple[Options, Names]:
    """Check the arguments of `hydra`. This runs only for a signature that is new."""
    check_tensors(q, k, v, extras, tokens_first=False, names={})
    window_left = UNBOUNDED if sliding_window is None else count("sliding_window", sliding_window, 1) - 1
    sink_tokens = count("sink_tokens", sink_tokens, 0)
    if sliding_window is None:
        sink_tokens = 0
    attention_chunk = count("attention_chunk", attention_chunk, 0)
    if attention_chunk and sink_tokens:
        raise ValueError("sink_tokens must be 0 with attention_chunk, which hides all keys outside a query's chunk")
    is_causal = flag("is_causal", is_causal)
    k_scale, v_scale = check_numbers(k, k_scale, v_scale)
    options = Options(
        softmax_scale=q.shape[-1] ** -0.5 if scale is None else number("scale", scale),
        window_left=window_left,
        window_right=0 if is_causal else window_left,
        sink_tokens=sink_tokens,
        sink_tokens_ahead=0 if is_causal else sink_tokens,
        softcap=positive("softcap", softcap, 0.0),
        k_scale=k_scale,
        v_scale=v_scale,
        batch_invariant=flag("batch_invariant", batch_invariant),
        return_lse=flag("return_lse", return_lse),
        attention_chunk=attention_chunk,
        dropout_p=probability(dropout_p),
    )
    return with_precision(precision, q, k, v, extras, options, names={}), {}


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
    return dispatch.merge(outputs, lses)
