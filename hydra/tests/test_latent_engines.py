"""Calls in the forms that the MLA backends of vLLM 0.36.0 and SGLang 1.0.1 make, and FlashAttention 3's other forms."""

import pytest
import torch
from latent_cases import by_token, integers, judge, listed_counts, make_cache, make_paged, random_lists, spoil_unseen
from support import starts

BF16 = torch.bfloat16
SCALE = 192**-0.5


def sglang_call(kernel, q, k, v, qv, table, lengths, queries, *, causal=True, **keywords):
    """Its wrapper passes everything up to `pack_gqa` by position, and the keys' offsets though it appends nothing."""
    cu_q, cu_k = starts(queries, v.device), starts(lengths.tolist(), v.device)
    return kernel.flash3.flash_attn_with_kvcache(
        q, k, v, None, None, qv, None, None, lengths, None, None, table, cu_q, cu_k,
        max(queries), None, None, None, None, SCALE, causal, (-1, -1), None, 0.0, True, None, 0, None,
        **{"sm_margin": 0, "only_qv": False, "return_softmax_lse": False, "sinks": None, "out": None} | keywords,
    )  # fmt: skip


@pytest.mark.kernels_ci
def test_vllm_decodes_and_extends_in_a_batch_padded_for_a_graph(kernel, device):
    queries = [1, 3, 1, 0, 0]
    case = make_paged(device, queries, [200, 35, 1, 0, 0], heads=8, page_size=16)
    padded = torch.cat([case.q, case.q[:2] * torch.nan])
    q_nope = padded[..., :512].transpose(0, 1).contiguous().transpose(0, 1)  # It comes from a product for each head.
    pool = case.cache[:, :, 0]
    out, lse = kernel.vllm.flash_attn_varlen_func(
        q=padded[..., 512:], k=pool[..., 512:].unsqueeze(-2), v=pool[..., :512].unsqueeze(-2), q_v=q_nope,
        max_seqlen_q=3, cu_seqlens_q=starts(queries, device), max_seqlen_k=200, seqused_k=case.lengths,
        block_table=case.table, softmax_scale=SCALE, causal=True, return_softmax_lse=True, fa_version=3,
        scheduler_metadata=None, num_splits=32, cp_world_size=1, cp_rank=0, cp_tot_seqused_k=None,
    )  # fmt: skip
    case.judge(out[:5], lse[:, :5], scale=SCALE, flash_mla=False)
    assert not out[5:].any() and (lse[:, 5:] == -torch.inf).all()


@pytest.mark.parametrize("rope", [64, 0])
def test_both_engines_list_their_top_keys_as_pages_of_one(kernel, device, rope):
    cache, rows = make_cache(device, 200, 1, 512 + rope)
    q = torch.randn(3, 16, 512 + rope, device=device, dtype=BF16)
    table, lengths = random_lists(device, (3, 96), 200), integers([96, 0, 41], device)
    counts = listed_counts(table, 200, lengths)
    spoil_unseen(cache, counts)
    qv, v = q[..., :512], cache[..., :512]
    q_rope, k = (q[..., 512:], cache[..., 512:]) if rope else (None, None)
    judge(
        sglang_call(kernel, q_rope, k, v, qv, table, lengths, [1] * 3, only_qv=not rope), q, rows, counts, scale=SCALE
    )
    if not rope:  # vLLM multiplies some of the values by zeros instead.
        q_rope, k = q.new_zeros(3, 16, 64), v[..., :64]
    out = kernel.vllm.flash_attn_varlen_func(
        q=q_rope, k=k, v=v, q_v=qv, max_seqlen_q=1, cu_seqlens_q=starts([1] * 3, device), max_seqlen_k=96,
        seqused_k=lengths, block_table=table, softmax_scale=SCALE, causal=True, fa_version=3,
    )  # fmt: skip
    judge(out, q, rows, counts, scale=SCALE)


def test_sglang_merges_a_prefix_with_the_rest(kernel, device):
    case = make_paged(device, [2, 2], [70, 33], heads=8, page_size=16)
    q, k, v, qv = case.parts(512)
    prefix, buffer = integers([32, 16], device), torch.full_like(qv, torch.nan).contiguous()
    rest = torch.stack([case.table[0, 2:5], case.table[1, 1:4]])
    options = {"queries": [2, 2], "return_softmax_lse": True}
    first = sglang_call(kernel, q, k, v, qv, case.table, prefix, causal=False, out=buffer, **options)
    second = sglang_call(kernel, q, k, v, qv, rest, case.lengths - prefix, **options)
    assert first[0] is buffer
    out, lse = kernel.merge_states([first[0], second[0]], [first[1].T.contiguous(), second[1].T.contiguous()])
    case.judge(out, lse.T, scale=SCALE, flash_mla=False)


def test_vllm_passes_flash_mla_a_dummy_table_beside_indices(kernel, device):
    cache, rows = make_cache(device, 2, 64, 656)
    q, indices = torch.randn(1, 3, 16, 576, device=device, dtype=BF16), random_lists(device, (1, 3, 64), 128)
    out, lse = kernel.flash_mla_with_kvcache(
        q=q, k_cache=cache.view(torch.uint8), block_table=integers([[999]], device), head_dim_v=512,
        cache_seqlens=integers([2**20], device), tile_scheduler_metadata=kernel.get_mla_metadata()[0],
        is_fp8_kvcache=True, indices=indices, softmax_scale=SCALE, topk_length=None,
    )  # fmt: skip
    judge(out, q, rows, listed_counts(indices, 128), scale=SCALE, lse=by_token(lse))


def test_flash3_without_pages(kernel, portable_device):
    device = portable_device
    q, kv = torch.randn(2, 3, 5, 24, device=device), torch.randn(2, 40, 1, 24, device=device)
    parts, qv, sinks = (q[..., 16:], kv[..., 16:], kv[..., :16]), q[..., :16], torch.randn(5, device=device)
    causal = torch.ones(3, 40, dtype=torch.int64, device=device).tril(37)
    rows, counts = kv.view(80, 24), torch.block_diag(causal, causal)
    out, lse = kernel.flash3.flash_attn_func(*parts, qv=qv, causal=True, sinks=sinks, return_attn_probs=True)
    judge(out, q, rows, counts, sinks=sinks, lse=by_token(lse), flash_mla=False)

    offsets = starts([3, 3], device), starts([40, 40], device)
    packed = [x.flatten(0, 1) for x in (*parts, qv)]
    out = kernel.flash3.flash_attn_varlen_func(*packed[:3], *offsets, qv=packed[3], window_size=(-1, 0))
    judge(out, q, rows, counts)

    options = {"qv": qv, "cache_seqlens": 40, "cache_batch_idx": integers([1, 2], device), "causal": True}
    counts = torch.block_diag(causal, causal * 0).roll(40, 1)
    judge(kernel.flash3.flash_attn_with_kvcache(*parts, **options), q, rows, counts)
