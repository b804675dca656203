"""Compiling a model's kernels before its first request."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import torch

from ._api.attention import hydra
from ._api.flash import flash_attn_func, flash_attn_varlen_func
from ._call.checks import FLOAT_DTYPES, FP8, HEAD_DIM_STEP
from ._call.scalars import count

# A prompt of this many tokens, in a batch with this many heads in all, fills a GPU. Small prompts take another kernel.
FULL_TOKENS = 128
FULL_HEADS = 256


def warm_up(
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    dtype: torch.dtype,
    kv_dtype: torch.dtype | None = None,
    page_size: int = 16,
    softcap: float = 0.0,
    sink_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    device: torch.device | str = "cuda",
) -> None:
    """Compile, in parallel, what a model's packed calls on a paged cache need, for any batch and any window.

    That covers `flash_attn_varlen_func` and the adapters, with int32 lengths and tables. Unless `batch_invariant` is
    set, it also covers whole prompts in `hydra` and `flash_attn_func`. Call it once for each kind of layer.

    Args:
        heads: The number of query heads.
        kv_heads: The number of KV heads.
        head_dim: The head dim.
        dtype: That of the queries. For e4m3 queries, give bfloat16.
        kv_dtype: That of the cache, if it is `torch.float8_e4m3fn`.
        page_size: The tokens in a page.
        softcap: The calls' soft cap, or 0 for none.
        sink_dtype: That of the sink logits, if there are any.
        return_lse: Whether the calls return the lse.
        batch_invariant: Whether the calls set it.
        device: The GPU to load the kernels on.
    """
    for name, size in (("heads", heads), ("kv_heads", kv_heads), ("head_dim", head_dim), ("page_size", page_size)):
        count(name, size, 1)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
    if kv_dtype not in (None, dtype, FP8):
        raise TypeError(f"kv_dtype must be None, {dtype} or {FP8}, got {kv_dtype}")
    zeros = partial(torch.zeros, dtype=dtype, device=device)
    sinks = None if sink_dtype is None else zeros(heads, dtype=sink_dtype)
    options: dict[str, Any] = {
        "softcap": softcap,
        "s_aux": sinks,
        "return_attn_probs": return_lse,
        "batch_invariant": batch_invariant,
    }
    q = zeros(2, heads, head_dim)
    cache = zeros(1, page_size, kv_heads, head_dim).to(kv_dtype or dtype)
    calls = list(_paged_calls(q, cache, options))
    if not batch_invariant:
        for batch, tokens in ((1, 2), (-(-FULL_HEADS // heads), FULL_TOKENS)):
            qkv: list[Any] = [zeros(batch, tokens, each, head_dim) for each in (heads, kv_heads, kv_heads)]
            calls.append(partial(flash_attn_func, *qkv, **options))
            if head_dim % HEAD_DIM_STEP:  # `hydra` does not take it.
                continue
            heads_first = (x.transpose(1, 2) for x in qkv)
            calls.append(
                partial(hydra, *heads_first, softcap=softcap or None, sink_logits=sinks, return_lse=return_lse)
            )
    _run_together(calls, q.device)


def _paged_calls(q: torch.Tensor, cache: torch.Tensor, options: dict[str, Any]) -> Iterator[Callable[[], Any]]:
    """Yield a decoding call and a mixed one, for each way to give the lengths and the scales."""
    starts = torch.arange(2, dtype=torch.int32, device=q.device)
    lengths: list[dict[str, Any]] = [{"cu_seqlens_k": starts}, {"cu_seqlens_k": None, "seqused_k": starts[1:]}]
    scales = [None, q.new_ones(1, dtype=torch.float32)] if cache.dtype == FP8 else [None]
    for most, given, scale in product((1, 2), lengths, scales):
        yield partial(
            flash_attn_varlen_func,
            q,
            cache,
            cache,
            cu_seqlens_q=starts,
            max_seqlen_q=most,
            max_seqlen_k=1,
            block_table=starts[None, :1],
            k_scale=scale,
            v_scale=scale,
            **given,
            **options,
        )


def _run_together(calls: list[Callable[[], Any]], device: torch.device) -> None:
    """Give each call a thread. Triton's compiler spends most of its time outside Python's lock."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run(call: Callable[[], Any]) -> None:
        if stream is not None:
            torch.cuda.set_stream(stream)
        call()

    with ThreadPoolExecutor(len(calls)) as threads:
        list(threads.map(run, calls))
