"""Calls in the forms that the attention backends of vLLM 0.36.0 and SGLang 1.0.1 make. Neither engine runs here."""

import pytest
import torch
from requests_in_flight import Batch, make_batch, spoiled
from support import FP8, assert_same_bits, reference


def vllm_call(kernel, batch, k, v, **changes):
    """Its backend passes all of these by keyword, and the descales even beside a 16-bit cache."""
    descale = torch.tensor(0.75, device=batch.q.device).expand(len(batch.keys), 2)
    arguments = {"q": batch.q, "k": k, "v": v, "cu_seqlens_q": batch.cu_q, "out": spoiled(batch.q)}
    arguments |= {"max_seqlen_q": max(batch.queries), "max_seqlen_k": max(batch.keys), "softmax_scale": 0.25}
    arguments |= {"causal": True, "window_size": [-1, -1], "softcap": 0, "fa_version": 3, "num_splits": 0}
    arguments |= dict.fromkeys(["q_descale", "k_descale", "v_descale"], descale)
    arguments |= dict.fromkeys(
        ["alibi_slopes", "scheduler_metadata", "dynamic_causal", "s_aux", "mask_mod", "aux_tensors"]
    )
    return kernel.vllm.flash_attn_varlen_func(**arguments | changes)


def sglang_call(kernel, batch, k, v, table, *, causal, window=(-1, -1), descale=None, metadata=None, **keywords):
    """Its wrapper passes everything up to `pack_gqa` by position, and the keys' offsets though it appends nothing."""
    return kernel.flash3.flash_attn_with_kvcache(
        batch.q, k, v, None, None, None, None, None, batch.lengths, None, None, table, batch.cu_q, batch.cu_k,
        max(batch.queries), None, None, descale, descale, 0.25, causal, window, None, 0.0, True, metadata, 0, None,
        **{"sm_margin": 0, "only_qv": False, "return_softmax_lse": False, "sinks": None, "out": None} | keywords,
    )  # fmt: skip


def merge(kernel, *states):
    """Both engines turn an lse into `[tokens, H]` to merge it."""
    out, lse = kernel.merge_states([out for out, *_ in states], [lse.T.contiguous() for _, lse, *_ in states])
    return out, lse.T


@pytest.mark.parametrize(("dtype", "page_size", "num_splits"), [(torch.bfloat16, 16, 32), (FP8, 48, 0), (FP8, 16, 1)])
def test_vllm_mixed_batch_padded_for_a_graph(kernel, device, dtype, page_size, num_splits):
    batch = make_batch(device, [1, 1, 33, 0, 0], [100, 17, 70, 0, 0], padding=5, dtype=dtype)
    k, v, table = batch.paged(page_size)
    table[3], table[4] = 0, -1
    metadata = kernel.vllm.get_scheduler_metadata(
        batch_size=5, max_seqlen_q=33, max_seqlen_k=100, num_heads_q=4, num_heads_kv=2, headdim=16, qkv_dtype=dtype,
        cache_seqlens=batch.lengths, cu_seqlens_q=batch.cu_q, page_size=page_size, causal=True, window_size=None,
        num_splits=num_splits,
    )  # fmt: skip
    kept = torch.zeros(33, dtype=torch.int32, device=device)
    kept[: metadata.shape[0]] = metadata
    output, sinks = spoiled(batch.q.repeat(2, 1, 1)), torch.randn(4, device=device, dtype=torch.bfloat16)
    paged = {"seqused_k": batch.lengths, "block_table": table, "scheduler_metadata": kept[: metadata.shape[0]]}
    scale = torch.full((5, 2), 0.75 if dtype == FP8 else 1.0, device=device)
    for window, s_aux in (([-1, -1], None), ([23, 0], sinks)):
        vllm_call(kernel, batch, k, v, **paged, out=output[:40], window_size=window, s_aux=s_aux, num_splits=num_splits)
        batch.judge(output[:40], window_size=window, sink_logits=s_aux, k_scale=scale * scale, v_scale=scale)
    assert output[40:].isnan().all()


def test_vllm_batch_invariant_mode(kernel, device):
    batch = make_batch(device, [1, 30, 1], [200, 90, 5])
    k, v, table = batch.paged(16)
    alone = Batch(batch.q[:1], batch.k[:1], batch.v[:1], [1], [200])
    together = vllm_call(kernel, batch, k, v, seqused_k=batch.lengths, block_table=table, num_splits=1)
    apart = vllm_call(kernel, alone, k, v, seqused_k=alone.lengths, block_table=table[:1], num_splits=1)
    assert_same_bits(apart, together[:1])


def test_vllm_encoder(kernel, device):
    batch = make_batch(device, [20, 7], [20, 7])
    cu = batch.cu_q
    out = vllm_call(kernel, batch, *batch.packed(), cu_seqlens_q=cu, cu_seqlens_k=cu, causal=False, window_size=[4, 4])
    batch.judge(out, is_causal=False, window_size=(4, 4))


def test_vllm_context_and_new_tokens_apart(kernel, device):
    """Context parallelism attends to the cache and to the new tokens in two calls. One request has no context."""
    batch = make_batch(device, [1, 6, 4], [40, 25, 4], dtype=torch.float32)
    k, v, table = batch.paged(16)
    cached = batch.lengths - batch.cu_q.diff()
    context = vllm_call(kernel, batch, k, v, seqused_k=cached, block_table=table, causal=False, return_softmax_lse=True)
    fresh = [torch.cat([x[0, 39:40], x[1, 19:25], x[2, :4]]) for x in (batch.k, batch.v)]
    new = vllm_call(kernel, batch, *fresh, cu_seqlens_k=batch.cu_q, return_softmax_lse=True)
    batch.judge(merge(kernel, context, new))


def test_a_cascade_over_a_shared_prefix(kernel, device):
    """All queries attend to the prefix as one sequence, and then each request to the rest of its pages."""
    batch = make_batch(device, [1, 5, 1], [50, 41, 33], dtype=torch.float32)
    for x in (batch.k, batch.v):
        x[1:, :32] = x[0, :32]
    k, v, table = batch.paged(16)
    as_one = Batch(batch.q, batch.k[:1], batch.v[:1], [7], [32])
    options = {"return_softmax_lse": True, "out": None}
    prefix = vllm_call(kernel, as_one, k, v, seqused_k=as_one.lengths, block_table=table[:1], causal=False, **options)
    suffix = vllm_call(kernel, batch, k, v, seqused_k=batch.lengths - 32, block_table=table[:, 2:], **options)
    batch.judge(merge(kernel, prefix, suffix))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("queries", [[1, 1, 1], [20, 1, 9]])
def test_sglang_decode_and_extend_on_pages_of_one(kernel, device, dtype, queries):
    batch = make_batch(device, queries, [70, 1, 9], dtype=dtype)
    k, v, table = batch.paged(1)
    metadata = kernel.flash3.get_scheduler_metadata(
        batch_size=3, max_seqlen_q=1, max_seqlen_k=70, num_heads=4, num_heads_k=2, headdim=16, qkv_dtype=dtype,
        cache_seqlens=batch.lengths, cu_seqlens_q=batch.cu_q, page_size=1, causal=True, has_softcap=False, num_splits=0,
    )  # fmt: skip
    descale = torch.tensor(0.5, device=device).expand(3, 2) if dtype == FP8 else None
    scales = {} if descale is None else {"k_scale": descale, "v_scale": descale}
    sinks, out = torch.randn(4, device=device), spoiled(batch.q)
    wide_table = torch.cat([table, table * 0], 1)  # A graph's table has room for the longest context.
    options = {"causal": True, "window": (15, 0), "descale": descale, "metadata": metadata, "sinks": sinks, "out": out}
    assert sglang_call(kernel, batch, k.contiguous(), v.contiguous(), wide_table[:, :90], **options) is out
    batch.judge(out, window_size=(15, 0), sink_logits=sinks, **scales)


def test_sglang_prefill_without_a_cache(kernel, device):
    batch = make_batch(device, [20, 7], [20, 7])
    (k, v), cu = batch.packed(), batch.cu_q
    absent = dict.fromkeys(["seqused_q", "seqused_k", "page_table", "qv", "q_descale", "k_descale", "v_descale"])
    out, lse, *_ = kernel.flash3.flash_attn_varlen_func(
        q=batch.q, k=k, v=v, cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=20, max_seqlen_k=20, softmax_scale=0.25,
        causal=True, window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=0, pack_gqa=None, only_qv=False,
        sm_margin=0, return_softmax_lse=True, sinks=None, out=None, **absent,
    )  # fmt: skip
    batch.judge((out, lse))


def test_sglang_verifies_a_tree_of_drafts(kernel, device):
    """Drafts see their request's prefix in one call. In another, each is a sequence whose keys are its ancestors."""
    ancestors, prefixes = [[0], [0, 1], [0, 2], [0, 1, 3]], [30, 11]
    whole = make_batch(device, [4, 4], [34, 15], dtype=torch.float32)
    k, v, table = whole.paged(1)
    paths = [(row, [prefixes[row] + at for at in path]) for row in range(2) for path in ancestors]
    path_table = torch.zeros(8, 4, dtype=torch.int32, device=device)
    for draft, (row, path) in enumerate(paths):
        path_table[draft, : len(path)] = table[row, path]
    options = {"causal": False, "return_softmax_lse": True}
    prefix = sglang_call(kernel, Batch(whole.q, k, v, [4, 4], prefixes), k, v, table, **options)
    drafts = Batch(whole.q, k, v, [1] * 8, [len(path) for _, path in paths])
    out, _ = merge(kernel, prefix, sglang_call(kernel, drafts, k, v, path_table[:, :3], **options))
    for draft, (row, path) in enumerate(paths):
        seen = [x[row, [*range(prefixes[row]), *path]].transpose(0, 1)[None] for x in (whole.k, whole.v)]
        expected, _ = reference(whole.q[None, draft, :, None], *seen)
        torch.testing.assert_close(out[draft], expected[0, :, 0].float())
