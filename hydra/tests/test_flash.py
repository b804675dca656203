"""FlashAttention's functions without a cache."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_right_flash, assert_same_bits, flip, index_qkv, paginate, random_qkv, starts

TAIL = "softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0"
TRAINING = f"dropout_p=0.0 {TAIL} alibi_slopes=None deterministic=False return_attn_probs=False"
SIGNATURES = {
    "flash_attn_func": f"q k v {TRAINING}",
    "flash_attn_varlen_func": f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {TRAINING} block_table=None",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    f"cache_batch_idx=None cache_leftpad=None block_table=None {TAIL} rotary_interleaved=True alibi_slopes=None "
    "num_splits=0 return_softmax_lse=False",
}


@pytest.mark.kernels_ci
@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures_are_flash_attention_2s(kernel, name):
    parameters = inspect.signature(getattr(kernel, name)).parameters
    positional = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    words = [p.name if p.default is p.empty else f"{p.name}={p.default}".replace(" ", "") for p in positional]
    assert " ".join(words) == SIGNATURES[name]
    assert "s_aux" in parameters  # transformers drops what is not named


@pytest.mark.kernels_ci
@pytest.mark.parametrize(
    ("options", "queries", "means"),
    [
        ({}, 2, [4.5, 4.5]),
        ({"causal": True}, 2, [4, 4.5]),
        ({"window_size": (3, 0)}, 1, [7.5]),
        ({"window_size": (0, 0)}, 2, [8, 9]),
        ({"window_size": (1, 2)}, 4, [6.5, 7.5, 8, 8.5]),
        ({"window_size": [-1, 1]}, 3, [4, 4.5, 4.5]),
        ({"window_size": (2, -1)}, 3, [7, 7.5, 8]),
        ({"window_size": (2, 2), "causal": True}, 2, [7, 8]),
    ],
)
def test_windows_are_inclusive_and_aligned_to_the_last_key(kernel, device, options, queries, means):
    out = kernel.flash_attn_func(*map(flip, index_qkv(device, queries, 10)), **options)
    assert out[0, :, 0, 0].tolist() == pytest.approx(means)


@pytest.mark.parametrize(("queries", "keys", "dim"), [(3, 150, 64), (90, 150, 40), (90, 30, 20)])
def test_every_option_at_once(kernel, device, queries, keys, dim):
    qkv, sinks = [flip(x) for x in random_qkv(device, 2, 4, 2, queries, keys, dim)], torch.randn(4, device=device)
    out, lse, probs = kernel.flash_attn_func(*qkv, 0.0, None, False, (70, 9), 5.0, None, True, True, s_aux=sinks)
    options = {"is_causal": False, "window_size": (70, 9), "softcap": 5.0, "sink_logits": sinks}
    assert_right_flash((out.contiguous(), lse), *qkv, **options)
    assert probs.numel() == 0


@pytest.mark.parametrize("page_size", [0, 4])
@pytest.mark.parametrize("most", [1, 5, 80])
def test_any_packed_batch(kernel, device, most, page_size):
    """A sequence that is all NaN does not reach its neighbours, and tokens outside all sequences get zeros."""

    @settings(max_examples=12 if device == "cuda" else 5)
    @given(
        st.lists(st.tuples(st.integers(0, most), st.integers(0, 200)), min_size=1, max_size=4),
        st.booleans(),
        st.tuples(st.integers(-1, 150), st.integers(-1, 20)),
    )
    def run(sizes, causal, window):
        sizes.insert(1, (most, 7))
        q, k, v = map(flip, random_qkv(device, len(sizes), 6, 2, most + 2, 200, 32, torch.float16))
        q[1], k[1], v[1], sinks = torch.nan, torch.nan, torch.nan, torch.randn(6, device=device)
        cu_q, cu_k = (starts(lengths, device) for lengths in zip(*sizes, strict=True))
        packed_q = torch.cat([*(q[i, :n] for i, (n, _) in enumerate(sizes)), q[1, :2]])
        cache, table = [torch.cat([x[i, :n] for i, (_, n) in enumerate(sizes)]) for x in (k, v)], None
        if page_size:
            cache, table = paginate([k, v], page_size)
        options = {"causal": causal, "window_size": window, "block_table": table, "s_aux": sinks}
        out, lse, _ = kernel.flash_attn_varlen_func(
            packed_q, *cache, cu_q, cu_k, most, 200, return_attn_probs=True, **options
        )
        assert not out[-2:].any() and (lse[:, -2:] == -torch.inf).all()
        for i, (queries, keys) in enumerate(sizes):
            if i != 1:
                span, alone = (
                    slice(*cu_q[i : i + 2].tolist()),
                    (q[None, i, :queries], k[None, i, :keys], v[None, i, :keys]),
                )
                wanted = {"is_causal": causal, "window_size": window, "sink_logits": sinks}
                assert_right_flash((out[None, span], lse[None, :, span]), *alone, **wanted)

    run()


def test_maxima_may_be_tensors_and_starts_strided_or_shared(kernel, device):
    q, k, v = (x[0].transpose(0, 1) for x in random_qkv(device, queries=50, keys=50, dim=16))
    cu = starts([20, 30], device)
    expected = kernel.flash_attn_varlen_func(q, k, v, cu, cu.clone(), 30, 30, causal=True)
    strided = cu.long().repeat_interleave(2)[::2]
    for each in (cu, cu, strided, strided):
        assert_same_bits(kernel.flash_attn_varlen_func(q, k, v, each, each, cu.max(), cu.max(), causal=True), expected)
