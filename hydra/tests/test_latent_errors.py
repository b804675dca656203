"""A bad argument of a latent function raises an error that names it, before anything is written."""

import pytest
import torch
from torch.autograd import forward_ad


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


def assert_named(function, good, bad):
    """Each bad call follows a good one, whose prepared form it must not find."""
    function(**good)
    if "out" in good:
        good["out"].fill_(torch.nan)
    for name, error, value in bad:
        with pytest.raises(error, match=f"^{name} "):
            function(**good | {name: value})
    for name, x in good.items():
        if isinstance(x, torch.Tensor):
            freed = x.clone()
            freed.untyped_storage().resize_(0)
            for error, value in ((TypeError, 3.0), (TypeError, x.to_sparse()), (ValueError, freed)):
                with pytest.raises(error, match=f"^{name} "):
                    function(**good | {name: value})
            with pytest.raises(ValueError, match="device"):
                function(**good | {name: x.to("meta")})
            if x.is_floating_point() and name != "out":
                with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=f"^{name} has a tangent"):
                    function(**good | {name: forward_ad.make_dual(x, x)})
    assert "out" not in good or good["out"].isnan().all()


def test_dense_decoding(kernel):
    good = {"q": zeros(2, 1, 4, 576), "k_cache": zeros(3, 8, 1, 576), "block_table": ints(2, 2)}
    good |= {"cache_seqlens": ints(2), "head_dim_v": 512, "tile_scheduler_metadata": None, "out": zeros(2, 1, 4, 512)}
    bad = [
        ("q", TypeError, None),
        ("q", TypeError, good["q"].double()),
        ("q", ValueError, zeros(2, 4, 576)),
        ("q", ValueError, zeros(2, 1, 4, 512)),
        ("q", ValueError, zeros(2, 1, 4, 544)),
        ("k_cache", TypeError, good["k_cache"].half()),
        ("k_cache", ValueError, zeros(3, 8, 2, 576)),
        ("k_cache", ValueError, zeros(3, 0, 1, 576)),
        ("k_cache", ValueError, zeros(3, 8, 576)),
        ("block_table", TypeError, None),
        ("block_table", TypeError, zeros(2, 2)),
        ("block_table", ValueError, ints(3, 2)),
        ("cache_seqlens", TypeError, None),
        ("cache_seqlens", ValueError, ints(3)),
        ("head_dim_v", ValueError, 576),
        ("head_dim_v", TypeError, 512.0),
        ("softmax_scale", ValueError, -1.0),
        ("softmax_scale", TypeError, [1.0]),
        ("causal", TypeError, 0),
        ("is_fp8_kvcache", ValueError, True),
        ("attn_sink", ValueError, zeros(5)),
        ("topk_length", ValueError, ints(2)),
        ("extra_k_cache", ValueError, good["k_cache"]),
        ("out", ValueError, zeros(2, 1, 4, 576)),
        ("out", TypeError, good["out"].half()),
        ("out", ValueError, good["q"][..., :512]),
        ("out", ValueError, zeros(512).expand(2, 1, 4, 512)),
    ]
    assert_named(kernel.flash_mla_with_kvcache, good, bad)


def test_sparse_decoding(kernel):
    cache = zeros(3, 8, 1, 584, dtype=torch.uint8)
    good = {"q": zeros(2, 1, 4, 512), "k_cache": cache, "block_table": None, "cache_seqlens": None, "head_dim_v": 512}
    good |= {"tile_scheduler_metadata": None, "is_fp8_kvcache": True, "indices": ints(2, 1, 5), "topk_length": ints(2)}
    good |= {"extra_k_cache": cache.clone(), "extra_indices_in_kvcache": ints(2, 1, 3), "extra_topk_length": ints(2)}
    wider = zeros(3, 8, 1, 656, dtype=torch.uint8)
    bad = [
        ("q", ValueError, zeros(2, 1, 4, 576)),
        ("k_cache", ValueError, wider[..., :528]),
        ("k_cache", ValueError, wider[..., :584]),
        ("k_cache", TypeError, cache.bool()),
        ("is_fp8_kvcache", ValueError, False),
        ("causal", ValueError, True),
        ("indices", ValueError, ints(2, 2, 5)),
        ("indices", ValueError, ints(2, 5)),
        ("indices", TypeError, zeros(2, 1, 5)),
        ("topk_length", ValueError, ints(2, 1)),
        ("extra_k_cache", ValueError, None),
        ("extra_k_cache", ValueError, wider),
        ("extra_k_cache", ValueError, wider[..., :584]),
        ("extra_k_cache", TypeError, zeros(3, 8, 1, 512)),
        ("extra_indices_in_kvcache", ValueError, None),
        ("extra_indices_in_kvcache", TypeError, ints(2, 1, 3).long()),
        ("extra_topk_length", ValueError, ints(1)),
    ]
    assert_named(kernel.flash_mla_with_kvcache, good, bad)


def test_sparse_prefill(kernel):
    good = {"q": zeros(2, 4, 576), "kv": zeros(9, 1, 576), "indices": ints(2, 1, 5), "sm_scale": 0.1}
    bad = [
        ("q", ValueError, zeros(2, 4, 512)),
        ("kv", ValueError, zeros(9, 576)),
        ("kv", TypeError, zeros(9, 1, 656, dtype=torch.uint8)),
        ("indices", TypeError, None),
        ("indices", ValueError, ints(2, 5)),
        ("sm_scale", ValueError, 0.0),
        ("d_v", ValueError, 256),
        ("topk_length", ValueError, ints(1)),
    ]
    assert_named(kernel.flash_mla_sparse_fwd, good, bad)


def test_sparse_attention(kernel):
    good = {"q": zeros(2, 4, 160), "kv": zeros(9, 160), "indices": ints(2, 5), "value_dim": 64, "sink_logits": zeros(4)}
    bad = [
        ("q", ValueError, zeros(2, 4, 128)),
        ("q", ValueError, zeros(1, 2, 4, 160)),
        ("kv", ValueError, zeros(9, 1, 160)),
        ("kv", TypeError, good["kv"].float()),
        ("kv", ValueError, zeros(1, 160).expand(2**31, 160)),
        ("indices", TypeError, None),
        ("indices", ValueError, ints(3, 5)),
        ("value_dim", ValueError, 512),
        ("value_dim", ValueError, 31),
        ("value_dim", ValueError, 0),
        ("scale", ValueError, float("nan")),
        ("sink_logits", TypeError, ints(4)),
        ("return_lse", TypeError, 1),
    ]
    assert_named(kernel.sparse_attention, good, bad)


def test_qv(kernel):
    good = {"q": zeros(2, 1, 4, 8), "k_cache": zeros(2, 9, 1, 8), "v_cache": zeros(2, 9, 1, 16)}
    good |= {"qv": zeros(2, 1, 4, 16), "cache_seqlens": ints(2), "out": zeros(2, 1, 4, 16)}
    bad = [
        ("q", TypeError, None),
        ("q", ValueError, zeros(2, 1, 3, 8)),
        ("q", ValueError, zeros(2, 1, 4, 136)),
        ("k_cache", TypeError, None),
        ("k_cache", ValueError, zeros(2, 8, 1, 8)),
        ("v_cache", ValueError, zeros(2, 9, 2, 16)),
        ("v_cache", ValueError, zeros(2, 9, 1, 520)),
        ("v_cache", TypeError, good["v_cache"].to(torch.float8_e4m3fn)),
        ("qv", ValueError, zeros(2, 1, 4, 24)),
        ("qv", ValueError, zeros(2, 4, 16)),
        ("only_qv", TypeError, 1),
        ("k", NotImplementedError, zeros(2, 1, 1, 8)),
        ("window_size", NotImplementedError, (4, 0)),
        ("window_size", NotImplementedError, (-1, 2)),
        ("softcap", NotImplementedError, 30.0),
        ("attention_chunk", NotImplementedError, 4),
    ]
    assert_named(kernel.flash3.flash_attn_with_kvcache, good, bad)
    with pytest.raises(TypeError, match=r"^qv "):
        kernel.flash3.flash_attn_with_kvcache(**good | {"qv": None, "only_qv": True})

    good = {"q": zeros(2, 4, 8), "k": zeros(9, 1, 8), "v": zeros(9, 1, 16), "q_v": zeros(2, 4, 16)}
    good |= {"max_seqlen_q": 1, "max_seqlen_k": 9, "cu_seqlens_q": ints(3), "cu_seqlens_k": ints(3)}
    bad = [
        ("q_v", ValueError, zeros(2, 4, 8)),
        ("dropout_p", NotImplementedError, 0.1),
        ("alibi_slopes", NotImplementedError, zeros(4)),
    ]
    assert_named(kernel.vllm.flash_attn_varlen_func, good, bad)
