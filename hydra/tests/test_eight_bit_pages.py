"""e4m3 queries on e4m3 pages, for which Hopper keeps both products in 8 bits."""

import pytest
import torch
from common.busy_gpu import disturbed_runs
from common.eight_bit import assert_near, skip_unless_served
from common.loading import internal
from hypothesis import given, settings
from hypothesis import strategies as st
from requests_in_flight import make_batch
from support import FP8, assert_same_bits, flip, force_path, make_problem, reference


@pytest.fixture
def hopper(kernel, monkeypatch):
    skip_unless_served("cuda")
    force_path(kernel, monkeypatch.setattr, hopper=True)


def judge(batch, result, **options):
    out, lse = result
    outputs, lses = [], []
    for row, (q, keys) in enumerate(zip(batch.q.bfloat16().split(batch.queries), batch.keys, strict=True)):
        if len(q):
            own = reference(flip(q[None]), flip(batch.k[None, row, :keys]), flip(batch.v[None, row, :keys]), **options)
            outputs.append(flip(own[0])[0])
            lses.append(own[1][0])
    expected_lse = torch.cat(lses, 1)
    assert_near((out, lse), (torch.cat(outputs), expected_lse))
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-3, atol=2e-3)  # Only the weights are rounded.


REQUESTS = st.lists(st.tuples(st.just(1) | st.integers(0, 300), st.integers(0, 3000)), max_size=4)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "page_size"), [(128, 16), (64, 1), (128, 48)])
@settings(max_examples=12)
@given(requests=REQUESTS, window=st.none() | st.integers(1, 500), scale=st.sampled_from([0.7, -0.7, 0.0]))
def test_any_batch(kernel, hopper, dim, page_size, requests, window, scale):
    torch.manual_seed(0)
    batch = make_batch("cuda", *zip((70, 2500), *requests, strict=True), dim=dim, dtype=FP8)
    descales = {name: torch.tensor(x, device="cuda") for name, x in (("k_descale", scale), ("v_descale", 3.0))}
    sinks = torch.randn(4, device="cuda")
    result = batch.serve(kernel, batch.paged(page_size), window_size=((window or 0) - 1, 0), sinks=sinks, **descales)
    judge(batch, result, sliding_window=window, sink_logits=sinks, k_scale=scale, v_scale=3.0)


@pytest.mark.gpu
def test_a_missing_page_is_hidden(kernel, hopper):
    batch = make_batch("cuda", [100], [740], dim=128, dtype=FP8)
    k, v, table = batch.paged(16)
    table[0, 9] = -1
    seen = torch.arange(740, device="cuda") // 16 != 9
    judge(batch, batch.serve(kernel, (k, v, table)), attn_mask=seen)


@pytest.mark.gpu
def test_a_large_batch_takes_at_most_64_mb(kernel, hopper):
    batch = make_batch("cuda", [16_384] + [1] * 7, [16_384] * 8, heads=32, kv_heads=8, dim=128, dtype=FP8)
    cache = batch.paged(16)
    batch.serve(kernel, cache)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = batch.serve(kernel, cache)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes - lse.nbytes <= 64e6
    judge(batch, (out, lse))


@pytest.mark.gpu
def test_it_repeats_beside_a_busy_process(kernel, hopper):
    batch = make_batch("cuda", [4096, 1, 1], [8192, 5000, 77], heads=32, kv_heads=8, dim=128, dtype=FP8)
    cache = batch.paged(16)
    assert disturbed_runs(lambda: batch.serve(kernel, cache), torch.equal, repeats=100) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"softcap": 20.0}, {"num_splits": 1}], ids=["softcap", "batch-invariant"])
def test_some_options_keep_16_bits(kernel, hopper, options):
    batch = make_batch("cuda", [100, 1], [740, 300], dim=128, dtype=FP8)
    cache = batch.paged(16)
    result = batch.serve(kernel, cache, **options)
    batch.q = batch.q.bfloat16()
    assert_same_bits(result, batch.serve(kernel, cache, **options))


def test_only_e4m3_queries_on_pages_choose_it(kernel):
    pytest.importorskip("triton")
    chooses = internal(kernel, "_gpu.hopper.plan").multiplies_codes
    problem = make_problem(kernel, fp8=True, fp8_q=True, page_size=16)
    assert chooses(problem)
    for change in ({"fp8_q": False}, {"page_size": 0}, {"head_dim": 256, "value_dim": 256}, {"value_dim": 64}):
        assert not chooses(problem._replace(**change))
