"""Checking the arguments of FlashAttention's functions, and making `Options` of their scalars."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .._call.arguments import UNBOUNDED, Extras, Options
from .._call.checks import Names, check_tensors
from .._call.dropout import probability
from .._call.precision import with_precision
from .._call.scalars import bound, count, flag, number, positive
from .._call.scales import check_numbers

NAMES = {"sink_logits": "s_aux"}
VARLEN_NAMES = NAMES | {"kv_lengths": "seqused_k"}
CACHE_NAMES = NAMES | {"k": "k_cache", "v": "v_cache", "new_k": "k", "new_v": "v", "kv_lengths": "cache_seqlens"}


class TrainableScalars(NamedTuple):
    """The scalar arguments of `flash_attn_func` and `flash_attn_varlen_func`, before their checks."""

    softmax_scale: Any
    causal: Any
    window_left: Any
    window_right: Any
    softcap: Any
    batch_invariant: Any
    return_lse: Any
    dropout_p: Any
    deterministic: Any
    k_scale: Any = None
    v_scale: Any = None
    max_seqlen_q: Any = 0
    precision: Any = None


class CachedScalars(NamedTuple):
    """The scalar arguments of `flash_attn_with_kvcache`, before their checks."""

    softmax_scale: Any
    causal: Any
    window_left: Any
    window_right: Any
    softcap: Any
    batch_invariant: Any
    return_lse: Any
    k_scale: Any
    v_scale: Any
    num_splits: Any
    rotary_interleaved: Any


def parse_trainable(q: Tensor, k: Tensor, v: Tensor, extras: Extras, *fields: Any) -> tuple[Options, Names]:
    check_tensors(q, k, v, extras, tokens_first=True, names=VARLEN_NAMES)
    scalars = TrainableScalars(*fields)
    options = shared_options(q, k, scalars, lse_name="return_attn_probs")._replace(
        max_seqlen_q=bound("max_seqlen_q", scalars.max_seqlen_q),
        deterministic=flag("deterministic", scalars.deterministic),
        dropout_p=probability(scalars.dropout_p),
    )
    return with_precision(scalars.precision, q, k, v, extras, options, VARLEN_NAMES), VARLEN_NAMES


def parse_cached(q: Tensor, k: Tensor, v: Tensor, extras: Extras, *fields: Any) -> tuple[Options, Names]:
    check_tensors(q, k, v, extras, tokens_first=True, names=CACHE_NAMES)
    scalars = CachedScalars(*fields)
    options = shared_options(q, k, scalars, lse_name="return_softmax_lse")._replace(
        num_splits=count("num_splits", scalars.num_splits, 0),
        rotary_interleaved=flag("rotary_interleaved", scalars.rotary_interleaved),
    )
    return options, CACHE_NAMES


def shared_options(q: Tensor, k: Tensor, scalars: Any, lse_name: str) -> Options:
    """Check the fields that all records of FlashAttention's scalars have."""
    left = count("window_size", scalars.window_left, -1)
    right = count("window_size", scalars.window_right, -1)
    if flag("causal", scalars.causal):
        right = 0
    scale = scalars.softmax_scale
    has_softcap = scalars.softcap is not None and number("softcap", scalars.softcap) != 0
    k_scale, v_scale = check_numbers(k, scalars.k_scale, scalars.v_scale)
    return Options(
        softmax_scale=q.shape[-1] ** -0.5 if scale is None else number("softmax_scale", scale),
        window_left=UNBOUNDED if left < 0 else left,
        window_right=UNBOUNDED if right < 0 else right,
        softcap=positive("softcap", scalars.softcap if has_softcap else None, 0.0),
        k_scale=k_scale,
        v_scale=v_scale,
        batch_invariant=flag("batch_invariant", scalars.batch_invariant),
        return_lse=flag(lse_name, scalars.return_lse),
        tokens_first=True,
    )
