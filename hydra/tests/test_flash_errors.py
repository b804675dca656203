"""FlashAttention's functions name a bad argument, ignore none, and write nothing when they raise."""

import pytest
import torch
from support import assert_same_bits, starts

pytestmark = pytest.mark.kernels_ci

SHARED = [
    ("q", TypeError, lambda q: None),
    ("q", ValueError, lambda q: q[0]),
    ("alibi_slopes", NotImplementedError, lambda _: torch.ones(4, requires_grad=True)),
    *[("alibi_slopes", ValueError, lambda _, x=x: torch.ones(x)) for x in ((), (3,), (5, 4), (1, 1, 4))],
    ("alibi_slopes", ValueError, lambda _: torch.ones(4, device="meta")),
    *[("alibi_slopes", TypeError, lambda _, x=x: x) for x in ([0.5] * 4, torch.ones(4).int())],
    ("softmax_scale", TypeError, lambda _: "1"),
    ("causal", TypeError, lambda _: 0),
    *[("window_size", TypeError, lambda _, x=x: x) for x in (5, (1, 2, 3), (-1.0, -1), (None, 0))],
    ("window_size", ValueError, lambda _: (-2, 0)),
    ("softcap", ValueError, lambda _: -1.0),
    ("s_aux", ValueError, lambda s: s[:2]),
    ("s_aux", TypeError, lambda s: s.long()),
    ("batch_invariant", TypeError, lambda _: None),
    *[
        ("window_size", TypeError, lambda _, x=x: x)
        for x in (torch.ones(2), torch.ones(3).int(), [torch.ones(2).int(), 0])
    ],
    ("window_size", ValueError, lambda _: torch.tensor([-2, 0])),
    ("out", TypeError, lambda _: [0]),
]
TRAINING = [
    ("k", TypeError, lambda k: k.half()),
    ("k", ValueError, lambda k: k[None]),
    ("v", ValueError, lambda v: v[..., :0]),
    ("v", ValueError, lambda v: v[..., :1, :]),
    *[("dropout_p", ValueError, lambda _, x=x: x) for x in (-0.1, 1.0, torch.nan)],
    *[("dropout_p", TypeError, lambda _, x=x: x) for x in (None, True, torch.tensor(0.1))],
    ("deterministic", TypeError, lambda _: "yes"),
    ("return_attn_probs", TypeError, lambda _: 1),
]
VARLEN = [
    *[(name, TypeError, lambda x: None) for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")],
    ("cu_seqlens_q", TypeError, lambda x: x.float()),
    ("cu_seqlens_q", ValueError, lambda x: x[:0]),
    ("cu_seqlens_k", ValueError, lambda x: x[:2]),
    ("cu_seqlens_k", ValueError, lambda x: x.to("meta")),
    ("seqused_k", ValueError, lambda _: torch.ones(3).int()),
    ("seqused_k", TypeError, lambda _: torch.ones(2)),
    ("max_seqlen_q", ValueError, lambda _: -1),
    ("k_scale", ValueError, lambda _: 1.0),
    ("v_scale", ValueError, lambda _: torch.ones(2)),
]
CACHED = [
    ("k_cache", TypeError, lambda k: k.half()),
    ("k_cache", ValueError, lambda k: k[:, :0]),
    ("v_cache", TypeError, lambda v: v.bfloat16()),
    ("v_cache", ValueError, lambda v: v[:3]),
    *[(name, ValueError, lambda _: None) for name in ("k", "v", "rotary_cos", "rotary_sin", "cache_seqlens")],
    ("k", TypeError, lambda k: k.float()),
    ("k", ValueError, lambda k: k[:1]),
    ("v", ValueError, lambda v: v[:, :1]),
    *[(name, NotImplementedError, lambda x: x.clone().requires_grad_()) for name in ("q", "k", "s_aux", "k_scale")],
    ("rotary_cos", ValueError, lambda x: x[:7]),
    ("rotary_cos", ValueError, lambda x: x.repeat(1, 3)),
    ("rotary_sin", ValueError, lambda x: x[:, :2]),
    ("cache_seqlens", ValueError, lambda _: -1),
    ("cache_seqlens", TypeError, lambda _: [1, 2]),
    ("cache_seqlens", ValueError, lambda x: x[:1]),
    ("cache_batch_idx", TypeError, lambda _: torch.zeros(2)),
    ("cache_leftpad", ValueError, lambda _: torch.zeros(3).int()),
    ("block_table", ValueError, lambda x: x[0]),
    ("block_table", ValueError, lambda x: x[:1]),
    ("block_table", TypeError, lambda x: x.float()),
    ("rotary_interleaved", TypeError, lambda _: 1),
    ("num_splits", ValueError, lambda _: -1),
    ("return_softmax_lse", TypeError, lambda _: None),
    *[("k_scale", ValueError, lambda _, x=x: x) for x in (0.0, float("nan"), torch.ones(3), torch.ones(1, 2))],
    ("v_scale", TypeError, lambda _: torch.ones(2).int()),
    ("v_scale", TypeError, lambda _: "1"),
]


def random(*shape):
    return torch.randn(*shape, 16, dtype=torch.bfloat16)


def dense():
    return {"q": random(2, 3, 4), "k": random(2, 5, 2), "v": random(2, 5, 2), "s_aux": torch.zeros(4)}


def packed():
    tensors = {name: x.flatten(0, 1) if x.ndim > 1 else x for name, x in dense().items()}
    counts = {"cu_seqlens_q": starts([3, 3], "cpu"), "cu_seqlens_k": starts([5, 5], "cpu")}
    return tensors | counts | {"max_seqlen_q": 3, "max_seqlen_k": 5}


def cached():
    caches = {name: random(4, 4, 2).to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    rotary = {"rotary_cos": torch.rand(8, 4), "rotary_sin": torch.rand(8, 4), "k_scale": torch.ones(2)}
    return (
        dense() | caches | rotary | {"cache_seqlens": torch.tensor([1, 2]), "block_table": torch.arange(4).view(2, 2)}
    )


@pytest.mark.parametrize(
    ("function", "make", "name", "error", "spoil"),
    [
        *(("flash_attn_func", dense, *case) for case in SHARED + TRAINING),
        *(("flash_attn_varlen_func", packed, *case) for case in SHARED + TRAINING + VARLEN),
        *(("flash_attn_with_kvcache", cached, *case) for case in SHARED + CACHED),
    ],
)
def test_bad_argument(kernel, function, make, name, error, spoil):
    getattr(kernel, function)(**make())
    good = make()
    before = {key: good[key].float() for key in ("k_cache", "v_cache") if key in good}
    with pytest.raises(error, match=rf"^{name} "):
        getattr(kernel, function)(**{**good, name: spoil(good.get(name))})
    assert_same_bits({key: good[key].float() for key in before}, before)


def test_a_cache_that_outgrows_the_rotary_table(kernel):
    q, new, caches, angles = random(1, 1, 2), random(2, 1, 1, 2), random(2, 1, 9, 2), torch.rand(2, 8, 4)
    kernel.flash_attn_with_kvcache(q, *caches[:, :, :8], *new, *angles, 3)
    with pytest.raises(ValueError, match=r"^rotary_cos must have a row for each of the cache's 9 positions"):
        kernel.flash_attn_with_kvcache(q, *caches, *new, *angles, 3)


def test_a_head_dim_that_is_too_large_is_named_as_it_is(kernel):
    with pytest.raises(ValueError, match=r"^q .* got 513"):
        kernel.flash_attn_func(*torch.zeros(3, 1, 1, 1, 513))
