"""Packed queries on any cache: pages of any size, `seqused_k`, odd head dims, and garbage in the indices."""

from functools import partial

import pytest
import torch
from common.loading import internal
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from requests_in_flight import Batch, make_batch, spoiled
from support import FP8, assert_right_flash, assert_same_bits, flip, paginate, random_qkv, runs_on_cpu_backend, starts

GARBAGE = st.one_of(st.integers(-3, 70), st.sampled_from([-(2**31), 2**31 - 1, 2**30, 2**29 + 1, 65536]))


def assert_refused_or_spoiled(kernel, call, fitting, overlong):
    """The CPU backend refuses lengths that are too long. Otherwise only their tokens differ from `fitting`, as NaN."""
    if overlong.any() and runs_on_cpu_backend(kernel, fitting):
        with pytest.raises(ValueError, match=r"^cache_seqlens or seqused_k .* room for only"):
            call()
        return
    out = call()
    assert out[overlong].isnan().all()
    assert_same_bits(out[~overlong], fitting[~overlong])


@pytest.mark.kernels_ci
@pytest.mark.parametrize("page_size", [1, 16, 48, 1056])
def test_pages_of_any_size(kernel, device, page_size):
    batch = make_batch(device, [1, 20, 3], [1100 if page_size > 48 else 130, 49, 96], kv_heads=1, heads=2)
    k, v, table = batch.paged(page_size)
    options = {"block_table": table, "causal": True, "return_attn_probs": True}
    for cu_k, lengths in ((batch.cu_k, None), (None, batch.lengths), (batch.cu_k * 0, batch.lengths)):
        batch.judge(kernel.flash_attn_varlen_func(batch.q, k, v, batch.cu_q, cu_k, 20, 0, seqused_k=lengths, **options))


@pytest.mark.parametrize(("page_size", "dim"), [(3, 16), (48, 16), (1056, 16), (0, 20), (48, 5)])
def test_appending_across_a_page_boundary(kernel, device, page_size, dim):
    edge = page_size or 7
    q, k, v = map(flip, random_qkv(device, heads=2, kv_heads=1, queries=3, keys=2 * edge, dim=dim))
    old = [x.index_fill(1, torch.arange(edge - 1, 2 * edge, device=device), torch.nan) for x in (k, v)]
    caches, table = paginate(old, page_size) if page_size else (old, None)
    new = [x[:, edge - 1 : edge + 2] for x in (k, v)]
    result = kernel.flash_attn_with_kvcache(
        q, *caches, *new, cache_seqlens=edge - 1, block_table=table, causal=True, return_softmax_lse=True
    )
    assert_right_flash(result, q, k[:, : edge + 2], v[:, : edge + 2])
    for cache, whole in zip(caches, (k, v), strict=True):
        stored = cache[table.long()].flatten(1, 2) if page_size else cache
        assert_same_bits(stored[:, : edge + 2], whole[:, : edge + 2])
        assert stored[:, edge + 2 :].isnan().all()


@pytest.mark.parametrize(("dim", "kv_dtype"), [(1, None), (20, FP8), (67, None)])
@pytest.mark.parametrize("row_width", [None, 80], ids=["dense", "aligned rows"])
def test_a_cache_of_any_head_dim_is_used_in_place(kernel, device, monkeypatch, dim, kv_dtype, row_width):
    """Writing a padded copy back would undo what another stream has appended in the meantime."""
    monkeypatch.delattr(internal(kernel, "_route.copies"), "pad")
    batch = make_batch(device, [1, 35], [300, 60], dim=dim, kv_dtype=kv_dtype)
    *pools, table = batch.paged(16)
    memory = torch.full((2, *pools[0].shape[:3], row_width or dim), torch.nan, device=device)
    memory[..., :dim] = torch.stack([pool.float() for pool in pools])
    memory = memory.to(batch.k.dtype)
    k, v = memory[..., :dim]
    options = {"block_table": table, "causal": True}
    batch.judge(kernel.flash_attn_varlen_func(batch.q, k, v, batch.cu_q, batch.cu_k, 35, 300, **options))

    before = memory.clone()
    last = batch.lengths.long() - 1
    page = table.gather(1, last[:, None] // 16)[:, 0].long()
    new = before.float()[:, page, last % 16, None, :, :dim].bfloat16()
    memory.view(torch.uint8)[:, page, last % 16, :, : dim * memory.element_size()] = 0
    out = kernel.flash_attn_with_kvcache(batch.q[:2, None], k, v, *new, cache_seqlens=last, **options)
    Batch(batch.q[:2], batch.k, batch.v, [1, 1], batch.keys).judge(out[:, 0])
    assert_same_bits(memory.view(torch.uint8), before.view(torch.uint8))


@pytest.mark.kernels_ci
def test_seqused_k_stays_within_its_span(kernel, device):
    batch = make_batch(device, [2, 1, 9, 1], [5, 0, 12, 12])
    k, v = (x.flatten(0, 1) for x in (batch.k, batch.v))
    used = torch.tensor([5, -4, 2**31 - 1, 13], device=device)
    cu_k = starts([12] * 4, device)
    attend = partial(kernel.flash_attn_varlen_func, batch.q, k, v, batch.cu_q, cu_k, 9, 12, causal=True)
    fitting = attend(seqused_k=used.clamp(max=12))
    batch.judge(fitting)
    assert_refused_or_spoiled(kernel, partial(attend, seqused_k=used), fitting, torch.arange(13, device=device) >= 3)


@pytest.mark.parametrize("shard", range(3))
def test_any_batch(kernel, device, shard):
    @seed(shard)
    @settings(max_examples=3 if device == "cuda" else 8)  # On the GPU, each one compiles.
    @given(st.data())
    def run(data):
        def pick(*choices):
            return data.draw(st.sampled_from(choices))

        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        requests = st.tuples(st.sampled_from([1, 1, 0, 4, 37]), st.integers(0, 150))
        queries, keys = zip(*data.draw(st.lists(requests, min_size=1, max_size=4)), strict=True)
        dtype, kv_dtype = pick((torch.float16, None), (torch.bfloat16, FP8), (FP8, FP8), (torch.bfloat16, None))
        shape = {"heads": pick(2, 6), "dim": pick(16, 64, 20), "padding": pick(0, 3)}
        batch = make_batch(device, queries, keys, dtype=dtype, kv_dtype=kv_dtype, **shape)
        q_scale, k_scale, v_scale = torch.rand(3, len(keys), 2, device=device) + 0.5
        sinks = pick(None, torch.randn(shape["heads"], device=device))
        causal, window, softcap = pick(True, False), pick((-1, -1), (30, 2)), pick(0.0, 5.0)
        options = {"causal": causal, "window_size": window, "softcap": softcap, "sinks": sinks, "out": spoiled(batch.q)}
        options |= {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale, "return_softmax_lse": True}
        options |= {"cu_seqlens_q": batch.cu_q, "max_seqlen_q": pick(max(queries), None, 1)}
        page_size = pick(1, 5, 16, 48, "rows", "packed")
        if page_size == "packed":
            result = kernel.flash3.flash_attn_varlen_func(batch.q, *batch.packed(), cu_seqlens_k=batch.cu_k, **options)
        else:
            k, v, table = (batch.k, batch.v, None) if page_size == "rows" else batch.paged(page_size)
            cache = {"page_table": table, "cache_seqlens": batch.lengths, "num_splits": pick(0, 1, 32)}
            result = kernel.flash3.flash_attn_with_kvcache(batch.q, k, v, **cache, **options)
        scales = {"k_scale": k_scale * (q_scale if dtype == FP8 else 1), "v_scale": v_scale} if kv_dtype else {}
        assert result[0] is options["out"]
        batch.judge(result, is_causal=causal, window_size=window, softcap=softcap or None, sink_logits=sinks, **scales)

    run()


def test_packed_queries_on_indexed_and_padded_rows(kernel, device):
    batch = make_batch(device, [3, 1, 10], [20, 7, 30])
    rows, pads = torch.tensor([3, 0, 1], device=device), torch.tensor([2, 0, 5], device=device)
    caches = batch.k.new_full((2, 4, 40, 2, 16), torch.nan)
    for row, pad, k, v in zip(rows, pads, batch.k, batch.v, strict=True):
        caches[:, row, pad : pad + 30] = torch.stack([k, v])
    options = {"cu_seqlens_q": batch.cu_q, "causal": True, "cache_leftpad": pads, "cache_seqlens": batch.lengths + pads}
    batch.judge(kernel.flash3.flash_attn_with_kvcache(batch.q, *caches, cache_batch_idx=rows, **options))
    batch.judge(kernel.flash3.flash_attn_with_kvcache(batch.q, *caches[:, [3, 0, 1, 2]], **options))


@pytest.mark.parametrize(("page_size", "fp8"), [(0, False), (1, False), (6, False), (16, False), (16, True)])
def test_garbage_never_leads_outside_the_cache(kernel, device, page_size, fp8):
    """The cache holds only ones, and NaN lies around it. So each output is 0 or 1, and what is around stays NaN."""

    @seed(page_size)
    @settings(max_examples=6)
    @given(st.data())
    def run(data):
        def garbage(*shape):
            size = torch.Size(shape).numel()
            values = data.draw(st.lists(GARBAGE, min_size=size, max_size=size))
            return torch.tensor(values, dtype=torch.int32, device=device).view(shape)

        dim = 64 if fp8 else 16  # Narrow heads would not be loaded in pairs.
        memory = torch.full((2, 200, page_size or 20, 1, dim), torch.nan, device=device)
        memory = memory.to(FP8 if fp8 else torch.bfloat16)
        inside = slice(70, 120 if page_size else 73)
        k, v = memory[:, inside].fill_(1)
        before, q = memory.clone(), torch.randn(9, 2, dim, device=device, dtype=torch.bfloat16)
        indices = {"cache_seqlens": garbage(3), "page_table": garbage(3, 4) if page_size else None, "causal": True}
        if data.draw(st.booleans()):
            indices |= {"cache_batch_idx": garbage(3), "cache_leftpad": garbage(3)}
        around = spoiled(q.repeat(3, 1, 1))
        wild_cu_q = garbage(4).sort().values
        cu_q = wild_cu_q.clamp(0, 9)
        attend = partial(kernel.flash3.flash_attn_with_kvcache, q, k, v, cu_seqlens_q=cu_q, out=around[9:18], **indices)
        capacity = 4 * page_size or 20
        out = attend(cache_seqlens=indices["cache_seqlens"].clamp(max=capacity)).clone()
        assert ((out == 0) | ((out - 1).abs() < 0.01)).all()

        # A row that is padding has no keys whatever its length says.
        rows = indices.get("cache_batch_idx", torch.arange(3, device=device))
        has_row = (rows >= 0) & (rows < 3)
        tokens = torch.arange(9, device=device)[:, None]
        in_row = (cu_q[:-1] <= tokens) & (tokens < cu_q[1:])
        overlong = (in_row & has_row & (indices["cache_seqlens"] > capacity)).any(1)
        assert_refused_or_spoiled(kernel, attend, out, overlong)
        if wild_cu_q[-1] > 9 or wild_cu_q[0] < min(wild_cu_q[-1], 0):
            if runs_on_cpu_backend(kernel, q):
                with pytest.raises(ValueError, match=r"^cu_seqlens_q "):
                    attend(cu_seqlens_q=wild_cu_q)
            else:
                assert attend(cu_seqlens_q=wild_cu_q).isnan().all()
        assert around[:9].isnan().all() and around[18:].isnan().all()
        try:
            kernel.flash3.flash_attn_with_kvcache(q.view(3, 3, 2, dim), k, v, *q.new_ones(2, 3, 3, 1, dim), **indices)
        except ValueError as error:  # The CPU backend sees that a token has no room.
            assert str(error).startswith(("cache_", "block_table"))
        torch.testing.assert_close(memory.float(), before.float(), rtol=0, atol=0, equal_nan=True)

    run()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["paged", "FP8", "seqused_k"])
def test_a_call_without_a_backward_pass_raises_only_there(kernel, portable_device, kind, compiled):
    torch._dynamo.reset()
    batch = make_batch(portable_device, [2, 1], [9, 4], kv_dtype=FP8 if kind == "FP8" else None)
    k, v, table = batch.paged(4) if kind == "paged" else (*batch.packed(), None)
    arguments = k, v, batch.cu_q, batch.cu_k, 2, 9
    options = {"block_table": table, "seqused_k": batch.lengths if kind == "seqused_k" else None, "causal": True}

    def run(q, out):
        return kernel.flash_attn_varlen_func(q, *arguments, **options, out=out)

    function = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    for out in (None, spoiled(batch.q)):
        result = function(batch.q.clone().requires_grad_(), out)
        batch.judge(result.detach())
        with pytest.raises(NotImplementedError, match=f"{kind}.* has no backward pass"):
            result.sum().backward()
