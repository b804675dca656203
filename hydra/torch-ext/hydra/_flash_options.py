"""Checking the arguments of FlashAttention's functions, and making `Options` of their scalars."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._arguments import UNBOUNDED, Extras, Options
from ._checks import Names, check_tensors
from ._scalars import bound, count, flag, number, positive
from ._scales import check_numbers

NAMES = {"sinks": "s_aux", "table": "block_table", "q_starts": "cu_seqlens_q", "k_starts": "cu_seqlens_k"}
CACHE_NAMES = NAMES | {
    "k": "k_cache", "v": "v_cache", "new_k": "k", "new_v": "v", "cos": "rotary_cos", "sin": "rotary_sin",
    "lengths": "cache_seqlens", "cache_rows": "cache_batch_idx", "leftpad": "cache_leftpad",
}  # fmt: skip


def parse_trainable(q: Tensor, k: Tensor, v: Tensor, extras: Extras, scalars: Any) -> tuple[Options, Names]:
    check_tensors(q, k, v, extras, True, NAMES)
    dropout, deterministic, k_scale, v_scale, max_queries = scalars[7:]
    if number("dropout_p", dropout) != 0:
        raise NotImplementedError(f"dropout_p must be 0: hydra has no dropout, got {dropout}")
    common = _common(q, k, scalars, k_scale, v_scale, "return_attn_probs")
    max_queries, deterministic = bound("max_seqlen_q", max_queries), flag("deterministic", deterministic)
    return common._replace(max_queries=max_queries, deterministic=deterministic), NAMES


def parse_cached(q: Tensor, k: Tensor, v: Tensor, extras: Extras, scalars: Any) -> tuple[Options, Names]:
    check_tensors(q, k, v, extras, True, CACHE_NAMES)
    k_scale, v_scale, splits, interleaved = scalars[7:]
    common = _common(q, k, scalars, k_scale, v_scale, "return_softmax_lse")
    splits, interleaved = count("num_splits", splits, 0), flag("rotary_interleaved", interleaved)
    return common._replace(splits=splits, interleaved=interleaved), CACHE_NAMES


def _common(q: Tensor, k: Tensor, scalars: Any, k_scale: Any, v_scale: Any, lse_name: str) -> Options:
    scale, causal, left, right, softcap, invariant, return_lse = scalars[:7]
    left, right = count("window_size", left, -1), count("window_size", right, -1)
    softcap = None if softcap is None or number("softcap", softcap) == 0 else softcap
    return Options(
        UNBOUNDED if left < 0 else left,
        0 if flag("causal", causal) else UNBOUNDED if right < 0 else right,
        0,
        0,
        q.shape[-1] ** -0.5 if scale is None else number("softmax_scale", scale),
        positive("softcap", softcap, 0.0),
        *check_numbers(k, k_scale, v_scale),
        flag("batch_invariant", invariant),
        flag(lse_name, return_lse),
        True,
    )
