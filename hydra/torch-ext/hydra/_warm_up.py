"""Compiling a model's kernels before its first request."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._api import flash3
from ._api.attention import hydra
from ._api.flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._api.flash_options import CachedScalars, parse_cached
from ._call.arguments import Extras
from ._call.checks import FLOAT_DTYPES, FP8, HEAD_DIM_STEP
from ._call.scalars import count, flag
from ._route import calls

# A prompt of this many tokens, in a batch with this many heads in all, fills a GPU. Small prompts take another kernel.
FULL_TOKENS = 512
FULL_HEADS = 64
# Each call that runs has a thread, up to this many.
MAX_THREADS = 32

Call = Callable[[], Any]


class Layer(NamedTuple):
    """A kind of layer, as tensors of zeros and the options that all its calls share."""

    q: Tensor  # `[1, 1, H, D]`
    k_page: Tensor  # `[1, page_size, Hkv, D]`
    v_page: Tensor
    softcap: float
    sinks: Tensor | None
    return_lse: bool
    batch_invariant: bool

    def queries(self, *shape: int) -> Tensor:
        return self.q.new_zeros(*shape, *self.q.shape[2:])

    def keys(self, *shape: int) -> Tensor:
        return self.q.new_zeros(*shape, *self.k_page.shape[2:])

    def values(self, *shape: int) -> Tensor:
        return self.q.new_zeros(*shape, *self.v_page.shape[2:])

    def indices(self, *shape: int) -> Tensor:
        return self.q.new_zeros(shape, dtype=torch.int32)

    def flash_options(self, lse_name: str) -> dict[str, Any]:
        return {
            "softcap": self.softcap,
            "s_aux": self.sinks,
            "batch_invariant": self.batch_invariant,
            lse_name: self.return_lse,
        }

    def scales(self) -> list[dict[str, Any]]:
        """Return the ways to give the cache's scales: as numbers, and for an FP8 cache as tensors too."""
        tensor = self.q.new_ones(1, dtype=torch.float32)
        return [{}, {"k_scale": tensor, "v_scale": tensor}] if self.k_page.dtype == FP8 else [{}]


class Unpacked(NamedTuple):
    """The form of the calls whose queries are not packed."""

    queries: Sequence[int]
    window_left: int
    appends: bool
    indexed: bool


def warm_up(
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    dtype: torch.dtype,
    value_dim: int | None = None,
    kv_dtype: torch.dtype | None = None,
    page_size: int = 16,
    softcap: float = 0.0,
    sink_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    queries: Sequence[int] = (1,),
    sliding_window: int | None = None,
    appends: bool = False,
    indexed: bool = False,
    device: torch.device | str = "cuda",
) -> None:
    """Compile, in parallel, what a model's calls on a paged cache need, for any batch size and any lengths.

    That covers `flash_attn_varlen_func`, `flash_attn_with_kvcache` and the adapters, with int32 lengths and tables.
    Unless `batch_invariant` is set, it also covers whole prompts without a cache. Call it once for each kind of
    layer. `queries`, `sliding_window`, `appends` and `indexed` describe the calls on pages whose queries are not
    packed. hydra's docs/serving.md lists the forms of call that are not covered, such as latent and sparse attention.

    Args:
        heads: The number of query heads.
        kv_heads: The number of KV heads.
        head_dim: The head dim.
        dtype: That of the queries. If it is e4m3, so is the cache, and bf16 queries are covered too.
        value_dim: The values' head dim, if it is another.
        kv_dtype: That of the cache, if it is `torch.float8_e4m3fn`.
        page_size: The tokens in a page.
        softcap: The calls' soft cap, or 0 for none.
        sink_dtype: That of the sink logits, if there are any.
        return_lse: Whether the calls return the lse.
        batch_invariant: Whether the calls set it.
        queries: The numbers of queries that each row may have. If it is empty, such calls are left out.
        sliding_window: How many keys a query sees at most, with its own.
        appends: Whether the calls append `k` and `v`. The small kernel that also rotates them is not covered.
        indexed: Whether the calls have a `cache_batch_idx`.
        device: The GPU to load the kernels on.
    """
    for name, size in (("heads", heads), ("kv_heads", kv_heads), ("head_dim", head_dim), ("page_size", page_size)):
        count(name, size, 1)
    value_dim = head_dim if value_dim is None else count("value_dim", value_dim, 1)
    if dtype not in (*FLOAT_DTYPES, FP8):
        raise TypeError(f"dtype must be bfloat16, float16, float32 or {FP8}, got {dtype}")
    if kv_dtype not in (None, dtype, FP8):
        raise TypeError(f"kv_dtype must be None, {dtype} or {FP8}, got {kv_dtype}")
    if sink_dtype not in (None, *FLOAT_DTYPES):
        raise TypeError(f"sink_dtype must be None, bfloat16, float16 or float32, got {sink_dtype}")
    if not isinstance(queries, Sequence):
        raise TypeError(f"queries must be a sequence of ints, got {queries!r}")
    queries = [count("queries", each, 1) for each in queries]
    window_left = -1 if sliding_window is None else count("sliding_window", sliding_window, 1) - 1
    zeros = partial(torch.zeros, device=device)
    layer = Layer(
        q=zeros(1, 1, heads, head_dim, dtype=torch.bfloat16 if dtype == FP8 else dtype),
        k_page=zeros(1, page_size, kv_heads, head_dim, dtype=kv_dtype or dtype),
        v_page=zeros(1, page_size, kv_heads, value_dim, dtype=kv_dtype or dtype),
        softcap=softcap,
        sinks=None if sink_dtype is None else zeros(heads, dtype=sink_dtype),
        return_lse=flag("return_lse", return_lse),
        batch_invariant=batch_invariant,
    )
    unpacked = Unpacked(
        queries=queries,
        window_left=window_left,
        appends=flag("appends", appends),
        indexed=flag("indexed", indexed),
    )
    all_calls = [*_packed_calls(layer), *_unpacked_calls(layer, unpacked, num_splits=0)]
    if batch_invariant:  # The adapters ask for it with `num_splits=1`, which has kernels of its own.
        all_calls += _unpacked_calls(layer, unpacked, num_splits=1)
    else:
        all_calls += _prompt_calls(layer)
    if dtype == FP8:
        all_calls += _e4m3_calls(layer, unpacked.queries)
    _run_together(all_calls, layer.q.device)


def _packed_calls(layer: Layer) -> Iterator[Call]:
    """Yield a decoding call and a mixed one, for each way to give the lengths and the scales."""
    starts = torch.arange(2, dtype=torch.int32, device=layer.q.device)
    lengths: list[dict[str, Any]] = [{"cu_seqlens_k": starts}, {"cu_seqlens_k": None, "seqused_k": starts[1:]}]
    for most, given, scales in product((1, 2), lengths, layer.scales()):
        yield partial(
            flash_attn_varlen_func,
            layer.queries(3),  # An FP8 batch is divided only if its tokens are not `max_seqlen_q` for each request.
            layer.k_page,
            layer.v_page,
            cu_seqlens_q=starts,
            max_seqlen_q=most,
            max_seqlen_k=1,
            block_table=layer.indices(1, 1),
            **given,
            **scales,
            **layer.flash_options("return_attn_probs"),
        )


def _e4m3_calls(layer: Layer, queries: Sequence[int]) -> Iterator[Call]:
    """Yield calls with e4m3 queries, which only the adapters take: a mixed batch, and one for each count of queries."""
    packed = {"cu_seqlens_q": torch.arange(2, dtype=torch.int32, device=layer.q.device), "max_seqlen_q": 2}
    forms = [((3,), packed), *(((1, count), {}) for count in queries)]
    for (shape, form), scales in product(forms, layer.scales()):
        yield partial(
            flash3.flash_attn_with_kvcache,
            layer.queries(*shape).to(FP8),
            layer.k_page,
            layer.v_page,
            cache_seqlens=layer.indices(1),
            page_table=layer.indices(1, shape[-1] // layer.k_page.shape[1] + 1),
            k_descale=scales.get("k_scale"),
            v_descale=scales.get("v_scale"),
            softcap=layer.softcap,
            sinks=layer.sinks,
            num_splits=int(layer.batch_invariant),
            return_softmax_lse=layer.return_lse,
            **form,
        )


def _prompt_calls(layer: Layer) -> Iterator[Call]:
    """Yield a small batch of prompts and one that fills the GPU, in both orders of dims and packed."""
    *_, heads, head_dim = layer.q.shape
    for shape in ((1, 2), (-(-FULL_HEADS // heads), FULL_TOKENS)):
        q = layer.queries(*shape)
        k = layer.keys(*shape)
        v = layer.values(*shape)
        yield partial(flash_attn_func, q, k, v, **layer.flash_options("return_attn_probs"))
        batch, tokens = shape
        starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * tokens
        yield partial(
            flash_attn_varlen_func,
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            cu_seqlens_q=starts,
            cu_seqlens_k=starts,
            max_seqlen_q=tokens,
            max_seqlen_k=tokens,
            **layer.flash_options("return_attn_probs"),
        )
        if head_dim % HEAD_DIM_STEP == v.shape[-1] % HEAD_DIM_STEP == 0:  # `hydra` takes no other.
            yield partial(
                hydra,
                *(x.transpose(1, 2) for x in (q, k, v)),
                softcap=layer.softcap or None,
                sink_logits=layer.sinks,
                return_lse=layer.return_lse,
            )


def _unpacked_calls(layer: Layer, form: Unpacked, num_splits: int) -> Iterator[Call]:
    """Yield a call for each set of kernels that some batch size needs. The plans say which sizes those are."""
    scalars = CachedScalars(
        softmax_scale=None,
        causal=True,
        window_left=form.window_left,
        window_right=0,
        softcap=layer.softcap,
        batch_invariant=layer.batch_invariant,
        return_lse=layer.return_lse,
        k_scale=None,
        v_scale=None,
        num_splits=num_splits,
        rotary_interleaved=True,
    )
    extras = Extras(kv_lengths=layer.indices(1), block_table=layer.indices(1, 1))
    options, _ = parse_cached(layer.q, layer.k_page, layer.v_page, extras, *scalars)
    sizes = calls.backend(layer.q).sizes_to_compile(layer.q, layer.k_page, layer.v_page, extras, options, form.queries)
    for (batch, tokens), scales in product(sizes, layer.scales()):
        columns = tokens // layer.k_page.shape[1] + 1  # With no more keys than queries, the call would be a prompt.
        yield partial(
            flash_attn_with_kvcache,
            layer.queries(batch, tokens),
            layer.k_page,
            layer.v_page,
            k=layer.keys(batch, tokens) if form.appends else None,
            v=layer.values(batch, tokens) if form.appends else None,
            cache_seqlens=layer.indices(batch),
            cache_batch_idx=layer.indices(batch) if form.indexed else None,
            block_table=layer.indices(batch, columns),
            window_size=(form.window_left, 0),
            num_splits=num_splits,
            **scales,
            **layer.flash_options("return_softmax_lse"),
        )


def _run_together(all_calls: list[Call], device: torch.device) -> None:
    """Give each call a thread. Triton's compiler spends most of its time outside Python's lock."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run(call: Call) -> None:
        if stream is not None:
            torch.cuda.set_stream(stream)
        call()

    # The compiler saves and restores the process's warning filters, which overlapping threads leave changed.
    with warnings.catch_warnings(), ThreadPoolExecutor(MAX_THREADS) as threads:
        list(threads.map(run, all_calls))
