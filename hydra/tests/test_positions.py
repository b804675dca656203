"""The options that go by positions: ALiBi, and chunks."""

import gradient_checks
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from requests_in_flight import make_batch
from support import FP8, assert_right_flash, assert_same_bits, check, flip, index_qkv, random_qkv


def test_a_query_sees_its_own_chunk(kernel, portable_device):
    qkv = index_qkv(portable_device, queries=4, keys=10)  # The queries are at 6 to 9.
    for causal, means in ((True, [5, 5.5, 8, 8.5]), (False, [5.5, 5.5, 8.5, 8.5])):
        out = kernel.hydra(*qkv, attention_chunk=4, is_causal=causal)
        torch.testing.assert_close(out[0, 0, :, 0].cpu(), torch.tensor(means))


def test_each_step_back_halves_a_weight(kernel, portable_device):
    slopes = torch.tensor([2.0], device=portable_device).log()
    out = kernel.hydra(*index_qkv(portable_device, queries=1, keys=3), alibi_slopes=slopes)
    torch.testing.assert_close(out[0, 0, 0, 0].item(), (1 / 2 + 2) / (1 / 4 + 1 / 2 + 1))


@pytest.mark.parametrize("alibi", [False, True])
def test_any_problem_with_nan_in_unseen_slots(kernel, device, request, alibi):
    backend = request.node.callspec.params["device"]
    dim, most = (128, 400) if backend == "hopper" else (16, 150)

    @settings(max_examples=6 if backend == "interpreter" else 40)
    @given(st.randoms(use_true_random=False))
    def run(rng):
        torch.manual_seed(rng.randint(0, 999))
        queries, keys = rng.choice([1, 70, most // 2]), rng.randint(1, most)
        chunk = rng.choice([1, 7, 64, 100, rng.randint(1, most)])
        lengths = torch.tensor([keys, rng.randint(0, keys)], device=device)
        options = {"is_causal": rng.random() < 0.5, "kv_lengths": lengths, "attention_chunk": chunk}
        options["sliding_window"] = rng.choice([None, rng.randint(1, most)])
        if alibi:
            options["alibi_slopes"] = torch.rand(rng.choice([(2,), (2, 2)]), device=device) / 4
        q, k, v = random_qkv(device, 2, 2, 1, queries, keys, dim)
        check(kernel, q, k, v, **options)
        gradient_checks.check(kernel, q, k, v, **options)
        key = torch.arange(keys, device=device)
        unseen = ((key >= lengths[:, None]) | (key < (lengths[:, None] - queries) // chunk * chunk))[:, None, :, None]
        spoiled = [x.masked_fill(unseen, torch.nan).requires_grad_() for x in (k, v)]
        out = kernel.hydra(q.requires_grad_(), *spoiled, **options)
        assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (q, *spoiled))))

    run()


@pytest.mark.parametrize("kv_dtype", [None, FP8])
@pytest.mark.parametrize("queries", [[1, 1, 1], [1, 70, 3]])
def test_the_adapters_on_pages(kernel, device, queries, kv_dtype):
    batch = make_batch(device, queries, [300, 150, 3], dim=64, kv_dtype=kv_dtype)
    k, v, table = batch.paged(16)
    shared = {"cu_seqlens_q": batch.cu_q, "max_seqlen_q": max(queries), "causal": True, "return_softmax_lse": True}
    cached = {"cache_seqlens": batch.lengths, "page_table": table, "attention_chunk": 100}
    batch.judge(kernel.flash3.flash_attn_with_kvcache(batch.q, k, v, **cached, **shared), attention_chunk=100)
    slopes = torch.rand(4, device=device) / 16
    cached = {"seqused_k": batch.lengths, "block_table": table, "max_seqlen_k": 300, "alibi_slopes": slopes}
    batch.judge(kernel.vllm.flash_attn_varlen_func(batch.q, k, v, **cached, **shared), alibi_slopes=slopes)


def test_each_packed_sequence_has_its_own_slopes(kernel, device):
    batch = make_batch(device, [30, 0, 9], [40, 5, 9])
    slopes = torch.rand(4, 3, device=device).T / 4
    lengths = batch.cu_q, batch.cu_k, 30, 40
    out = kernel.flash_attn_varlen_func(batch.q, *batch.packed(), *lengths, alibi_slopes=slopes)
    for row, own in ((0, slice(30)), (2, slice(30, 39))):
        k, v = (x[None, row, : batch.keys[row]] for x in (batch.k, batch.v))
        assert_right_flash((out[None, own], None), batch.q[None, own], k, v, alibi_slopes=slopes[row], is_causal=False)


def test_positions_begin_after_the_left_padding(kernel, device):
    q, k, v = map(flip, random_qkv(device, queries=3, keys=40, dim=16))
    options = {"cache_leftpad": torch.tensor([7], device=device), "causal": True, "return_softmax_lse": True}
    result = kernel.flash3.flash_attn_with_kvcache(q, k, v, attention_chunk=16, **options)
    assert_right_flash(result, q, k[:, 7:], v[:, 7:], attention_chunk=16)


def test_batch_invariant_queries_that_straddle_two_chunks(kernel, portable_device):
    q, k, v = random_qkv(portable_device, queries=4, keys=2000, dim=16)
    options = {"attention_chunk": 600, "is_causal": False, "batch_invariant": True}
    padded = kernel.hydra(q, k, v, kv_lengths=torch.tensor([602], device=portable_device), **options)
    assert_same_bits(padded, kernel.hydra(q, k[:, :, :602], v[:, :, :602], **options))


def test_sink_tokens_and_chunks_exclude_each_other(kernel):
    with pytest.raises(ValueError, match=r"^sink_tokens must be 0 with attention_chunk"):
        kernel.hydra(*random_qkv("cpu"), sliding_window=9, sink_tokens=2, attention_chunk=16)
