"""Batches that mix decoding with chunks of prompts, which the kernels share out through a work list."""

import pytest
import torch
from common.loading import forget_calls, internal
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FP8, assert_right_flash, assert_same_bits, capture, flip, paginate, random_qkv, starts


class Batch:
    """Requests as (queries, keys). The caches hold NaN wherever no request has a key."""

    def __init__(self, device, requests, page_size=16, heads=4, kv_heads=2, dim=64, dtype=torch.bfloat16, fp8=False):
        self.requests = requests
        queries, keys = zip(*requests, strict=True)
        capacity = -(-max(*keys, 1) // (page_size or 1)) * (page_size or 1)
        _, k, v = map(flip, random_qkv(device, len(requests), heads, kv_heads, 1, capacity, dim, dtype))
        for row, length in enumerate(keys):
            k[row, length:] = v[row, length:] = torch.nan
        self.k, self.v = (x.to(FP8) if fp8 else x for x in (k, v))
        self.q = torch.randn(sum(queries), heads, dim, dtype=dtype, device=device)
        self.cu_q, self.cu_k = starts(queries, device), starts(keys, device)
        if page_size:
            self.caches, self.table = paginate([self.k, self.v], page_size)
        else:
            packed = (torch.cat([x[row, :length] for row, length in enumerate(keys)]) for x in (k, v))
            self.caches, self.table = [x.to(self.k.dtype) for x in packed], None

    def run(self, kernel, causal=True, **options):
        most = max(2, *(queries for queries, _ in self.requests))
        options |= {"causal": causal, "block_table": self.table, "return_attn_probs": True}
        return kernel.flash_attn_varlen_func(self.q, *self.caches, self.cu_q, self.cu_k, most, 1, **options)[:2]

    def own(self, row):
        return slice(*self.cu_q[row : row + 2].tolist())

    def assert_right(self, result, **options):
        out, lse = result
        for row, (queries, keys) in enumerate(self.requests):
            if queries:
                own = self.own(row)
                cache = (x[None, row, :keys] for x in (self.k, self.v))
                assert_right_flash((out[None, own], lse[None, :, own]), self.q[None, own], *cache, **options)


@pytest.fixture(params=["many blocks", "few blocks"])
def listed(kernel, blind_device, monkeypatch, request):
    """The device, on which every packed batch takes a work list. Many blocks split more, and few take many items."""
    if request.param == "few blocks":
        if blind_device == "cpu":
            pytest.skip("the interpreter's first block takes all the items anyway")
        runtime = internal(kernel, "_common.runtime")
        gpu = runtime.describe(torch.device("cuda"))._replace(multiprocessors=3)
        monkeypatch.setattr(runtime, "describe", lambda device: gpu)
    monkeypatch.setattr(internal(kernel, "_gpu.choose"), "may_be_mixed", lambda *_: True)
    monkeypatch.setattr(internal(kernel, "_gpu.hopper.plan"), "forward_pays", lambda *_: False)
    forget_calls(kernel, monkeypatch.setattr)
    return blind_device


MIX = [(1, 1300), (70, 900), (0, 40), (3, 2), (1, 17), (33, 33), (2, 0)]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("page_size", "dim"), [(16, 128), (1, 64), (48, 256), (1056, 80), (0, 128)])
def test_a_mix_on_any_pages(kernel, listed, page_size, dim, fp8):
    batch = Batch(listed, MIX, page_size, dim=dim, fp8=fp8)
    batch.assert_right(batch.run(kernel))


@pytest.mark.parametrize(("fp8", "dtype"), [(False, torch.float16), (True, torch.float16), (True, torch.bfloat16)])
def test_a_mix_with_every_option(kernel, listed, fp8, dtype):
    batch = Batch(listed, MIX, heads=14, dtype=dtype, fp8=fp8)
    sinks = torch.randn(14, device=listed)
    scales = {"k_scale": torch.rand(2, device=listed) + 0.5, "v_scale": 0.25} if fp8 else {}
    result = batch.run(kernel, causal=False, window_size=(700, 5), softcap=4.0, s_aux=sinks, **scales)
    batch.assert_right(result, is_causal=False, window_size=(700, 5), softcap=4.0, sink_logits=sinks, **scales)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("divided", [False, True])
def test_single_queries_in_either_kernel(kernel, listed, monkeypatch, divided, fp8):
    monkeypatch.setattr(internal(kernel, "_gpu.choose"), "dividing_pays", lambda problem: divided)
    batch = Batch(listed, [(1, 700), (2, 300), (0, 9), (1, 0), (20, 50), (1, 33)], dim=128, fp8=fp8)
    batch.assert_right(batch.run(kernel))


def test_any_mix(kernel, listed):
    small = listed == "cpu"
    request = st.tuples(
        st.integers(0, 3) | st.integers(0, 80 if small else 600),
        st.integers(0, 40) | st.integers(0, 1200 if small else 20_000),
    )

    @settings(max_examples=8 if small else 20)
    @given(
        requests=st.lists(request, min_size=1, max_size=4 if small else 12),
        causal=st.booleans(),
        window=st.sampled_from([(-1, -1), (5, 2), (600, -1)]),
        fp8=st.booleans(),
    )
    def run(requests, causal, window, fp8):
        batch = Batch(listed, requests, dim=16 if small else 128, fp8=fp8)
        batch.assert_right(batch.run(kernel, causal, window_size=window), is_causal=causal, window_size=window)

    run()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("page_size", [1, 16])
def test_the_keys_of_a_missing_page_are_hidden(kernel, listed, page_size, fp8):
    batch = Batch(listed, [(1, 800), (40, 800)], page_size, dim=64 if page_size == 1 else 128, fp8=fp8)
    missing = torch.rand(batch.table.shape[1]) < 0.2
    garbage = torch.tensor([-1, 2**31 - 1, len(batch.caches[0]), -(2**31)], dtype=torch.int32, device=listed)
    batch.table[:, missing] = garbage[torch.arange(int(missing.sum())) % 4]
    result = batch.run(kernel, causal=False)
    kept = (~missing).repeat_interleave(page_size).nonzero()[:, 0]
    batch.k, batch.v = (x.view(torch.uint8)[:, kept].view(x.dtype) for x in (batch.k, batch.v))
    batch.assert_right(result, is_causal=False)


def test_a_request_has_the_same_bits_in_any_batch(kernel, listed):
    batch = Batch(listed, [(1, 1300), (70, 900), (3, 700), (1, 17)], dim=16 if listed == "cpu" else 128)
    out, lse = batch.run(kernel, batch_invariant=True)
    batch.assert_right((out, lse))
    for row, (queries, keys) in enumerate(batch.requests):
        own = batch.own(row)
        lengths = starts([queries], listed), starts([keys], listed), queries, keys
        table = batch.table[row : row + 1, : -(-keys // 16)]
        options = {"causal": True, "return_attn_probs": True, "batch_invariant": True}
        alone = kernel.flash_attn_varlen_func(batch.q[own], *batch.caches, *lengths, block_table=table, **options)
        assert_same_bits(alone[:2], (out[own], lse[:, own]))


def test_without_splits_no_partial_states_are_allocated(kernel, blind_device, monkeypatch):
    runtime = internal(kernel, "_common.runtime")
    allocate = runtime.allocate
    allocated = []
    monkeypatch.setattr(runtime, "allocate", lambda *layout: allocated.append(allocate(*layout)) or allocated[-1])
    batch = Batch(blind_device, [(1, 600), (20, 300)])
    lengths = {"cu_seqlens_q": batch.cu_q, "seqused_k": batch.cu_k.diff(), "max_seqlen_q": 20, "max_seqlen_k": 600}
    options = {"causal": True, "block_table": batch.table, "num_splits": 1, "return_softmax_lse": True}
    out, lse = kernel.vllm.flash_attn_varlen_func(batch.q, *batch.caches, **lengths, **options)
    batch.assert_right((out, lse))
    assert sum(x.nbytes for x in allocated if x.dtype == torch.float32) == lse.nbytes


@pytest.mark.parametrize("window", [None, (200, 0)])
def test_without_splits_a_token_has_the_same_bits_in_any_chunk(kernel, blind_device, window):
    batch = Batch(blind_device, [(150, 600)], dim=16 if blind_device == "cpu" else 128)

    def attend(first, stop):
        lengths = {"cu_seqlens_q": starts([stop - first], blind_device), "seqused_k": batch.cu_k[1:] - (150 - stop)}
        options = {"causal": True, "window_size": window, "block_table": batch.table, "num_splits": 1}
        options |= {"max_seqlen_q": stop - first, "max_seqlen_k": 600}
        return kernel.vllm.flash_attn_varlen_func(batch.q[first:stop], *batch.caches, **lengths, **options)

    assert_same_bits(torch.cat([attend(0, 37), attend(37, 149), attend(149, 150)]), attend(0, 150))


@pytest.mark.parametrize("fp8", [False, True])
def test_tokens_outside_all_requests_get_zeros(kernel, listed, fp8):
    batch = Batch(listed, [(9, 0), (1, 600), (20, 20), (50, 0)], fp8=fp8)
    batch.cu_q, batch.cu_k = (torch.cat([x[1:4], x[:1]]) for x in (batch.cu_q, batch.cu_k))
    batch.table, batch.k, batch.v, batch.requests = batch.table[1:], batch.k[1:], batch.v[1:], batch.requests[1:3]
    out, lse = batch.run(kernel)
    batch.assert_right((out, lse))
    outside = [*range(9), *range(30, 80)]
    assert not out[outside].any()
    assert (lse[:, outside] == -torch.inf).all()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("captured", [(300, 300, 300), (1, 599, 300)], ids=["all as long", "mixed"])
def test_one_graph_serves_any_mix(kernel, gpu_path, captured, fp8):
    batch = Batch(gpu_path, [(queries, 9000) for queries in captured], heads=32, kv_heads=8, dim=128, fp8=fp8)
    batch.run(kernel)
    graph, result = capture(lambda: batch.run(kernel))
    for requests in ([(1, 9000), (898, 1000), (1, 5)], [(1, 300), (1, 8999), (0, 0)], [(64, 9000), (5, 9), (17, 17)]):
        batch.requests = requests
        for cu, lengths in zip((batch.cu_q, batch.cu_k), zip(*requests, strict=True), strict=True):
            cu.copy_(starts(lengths, gpu_path))
        graph.replay()
        batch.assert_right(result)
        assert not result[0][int(batch.cu_q[-1]) :].any()


@pytest.mark.gpu
def test_a_divided_batch_waits_for_the_call_before_and_is_complete_for_the_call_after(kernel, gpu_path):
    """The two attention kernels overlap. Each call here reads the result of the one before, and reuses its list."""
    batch = Batch(gpu_path, [(1, 30_000), (3, 30_000), (8, 30_000)], heads=32, kv_heads=8, dim=128, fp8=True)
    mixes = [[(1, 30_000), (1, 20_000), (10, 10)], [(10, 30_000), (1, 3), (1, 5)], [(6, 6), (1, 29_000), (5, 900)]]
    lengths = [[starts(each, gpu_path) for each in zip(*mix, strict=True)] for mix in mixes]

    def chain(between=lambda: None):
        outs = [batch.q]
        for cu_q, cu_k in lengths * 2:
            options = {"causal": True, "block_table": batch.table, "v_scale": 8.0}
            outs.append(kernel.flash_attn_varlen_func(outs[-1], *batch.caches, cu_q, cu_k, 10, 30_000, **options))
            between()
        return torch.stack(outs)

    expected = chain(between=torch.cuda.synchronize)
    assert expected.isfinite().all()
    graph, replayed = capture(chain)
    for sign in (-1, 1) * 20:  # A stale read would find the other sign's values.
        batch.q.copy_(expected[0] * sign)
        graph.replay()
        assert_same_bits(replayed, chain(between=torch.cuda.synchronize))
        assert_same_bits(chain(), replayed)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64])
def test_a_table_of_another_width(kernel, listed, dtype):
    batch = Batch(listed, [(1, 420), (40, 300)])
    batch.table = batch.table.to(dtype)
    batch.assert_right(batch.run(kernel))
