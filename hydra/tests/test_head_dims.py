"""Head dims up to 512, and values whose head dim is not the keys'."""

import gradient_checks
import pytest
import torch
from requests_in_flight import make_batch
from support import FP8, assert_right, assert_right_flash, assert_same_bits, check, flip, force_path, random_qkv, starts

DIMS = [(192, 128), (64, 256), (512, 512), (328, 24)]


@pytest.mark.parametrize(("dim", "v_dim"), DIMS)
@pytest.mark.parametrize("queries", [1, 70])
def test_decoding_and_prefill(kernel, device, dim, v_dim, queries):
    check(kernel, *random_qkv(device, queries=queries, keys=150, dim=dim, v_dim=v_dim), sliding_window=140)


@pytest.mark.parametrize("queries", [1, 20])
def test_the_widest_in_fp32(kernel, portable_device, queries):
    check(kernel, *random_qkv(portable_device, queries=queries, keys=40, dim=512, dtype=torch.float32))


@pytest.mark.parametrize(("dim", "v_dim"), [*DIMS, (128, 64), (40, 96), (160, 136), (136, 264)])
def test_gradients(kernel, device, dim, v_dim):
    gradient_checks.check(kernel, *random_qkv(device, 1, 2, 1, queries=40, keys=70, dim=dim, v_dim=v_dim))


@pytest.mark.parametrize("scale", [None, -0.1])
def test_latent_attentions_gradients_in_fp16(kernel, gpu_path, scale):
    qkv = random_qkv("cuda", 1, 2, 2, queries=300, keys=3000, dim=192, v_dim=128, dtype=torch.float16)
    gradient_checks.check(kernel, *qkv, scale=scale)


@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (16, 64), (80, 96), (512, 512)])
@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_a_mixed_batch_on_pages(kernel, device, dim, v_dim, kv_dtype):
    batch = make_batch(device, [1, 20, 1], [300, 40, 17], padding=1, dim=dim, v_dim=v_dim, kv_dtype=kv_dtype)
    k, v, table = batch.paged(16)
    lengths = batch.cu_q, batch.cu_k, 20, 300
    options = {"causal": True, "block_table": table, "return_attn_probs": True}
    batch.judge(kernel.flash_attn_varlen_func(batch.q, k, v, *lengths, **options))


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 32), (32, 64)])
def test_an_e4m3_q_with_a_buffer(kernel, device, dim, v_dim):
    batch = make_batch(device, [1, 20], [50, 40], dim=dim, v_dim=v_dim, dtype=FP8)
    k, v, table = batch.paged(16)
    out = torch.full((21, 4, v_dim), torch.nan, dtype=torch.bfloat16, device=device)
    options = {"cache_seqlens": batch.lengths, "page_table": table, "cu_seqlens_q": batch.cu_q, "causal": True}
    assert kernel.flash3.flash_attn_with_kvcache(batch.q, k, v, out=out, **options) is out
    batch.judge(out)


@pytest.mark.parametrize(("dim", "v_dim"), [(48, 20), (512, 256)])
def test_appending(kernel, portable_device, dim, v_dim):
    q, k, v = map(flip, random_qkv(portable_device, 2, queries=2, keys=30, dim=dim, v_dim=v_dim))
    caches = [torch.cat([x[:, :28], torch.full_like(x, torch.nan)], 1).repeat(2, 1, 1, 1) for x in (k, v)]
    options = {"cache_seqlens": 28, "causal": True, "return_softmax_lse": True}
    assert_right_flash(kernel.flash_attn_with_kvcache(q, *caches, k[:, 28:], v[:, 28:], **options), q, k, v)
    assert_same_bits([x[:2, :30] for x in caches], [k, v])


@pytest.mark.parametrize(("dim", "v_dim"), [(21, 16), (16, 3)])
def test_packed_sequences_with_one_odd_dim(kernel, device, dim, v_dim):
    qkv = random_qkv(device, queries=30, keys=30, dim=dim, v_dim=v_dim)
    offsets = starts([30], device)

    def packed(*heads_first):
        out = kernel.flash_attn_varlen_func(*(flip(x)[0] for x in heads_first), offsets, offsets, 30, 30, causal=True)
        return [flip(out[None])]

    weights = [torch.randn(1, 4, 30, v_dim, device=device)]
    expected = gradient_checks.gradients(gradient_checks.reference, [x.double() for x in qkv], weights)
    gradient_checks.assert_gradients(gradient_checks.gradients(packed, qkv, weights), expected, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "v_dim"), [(32, 16), (16, 64), (64, 32), (128, 16), (128, 64), (64, 128), (256, 32)])
def test_pairs_of_narrow_tiles_on_tensor_cores(kernel, monkeypatch, dim, v_dim):
    """Tiles of two widths lie differently in shared memory, which a compiler may confuse."""
    force_path(kernel, monkeypatch.setattr, hopper=False)
    q, k, v = random_qkv("cuda", queries=100, keys=200, dim=dim, v_dim=v_dim)
    check(kernel, q[:, :, :32], k.to(FP8), v.to(FP8))
    check(kernel, q, k.to(FP8), v.to(FP8), sliding_window=150, sink_tokens=2)
    gradient_checks.check(kernel, q, k, v)


def test_a_repeated_call_notices_other_values(kernel, portable_device):
    q, k, v = random_qkv(portable_device, keys=20, dim=32)
    for values in (v, v, v[..., :16], v[..., :16], v):
        assert_right(kernel.hydra(q, k, values), q, k, values)
    with pytest.raises(ValueError, match=r"^v must have k's shape"):
        kernel.hydra(q, k, v[:, :, 1:, :16])
    with pytest.raises(ValueError, match=r"^out must have the output's shape \[1, 4, 1, 16\]"):
        kernel.hydra(q, k, v[..., :16], out=torch.empty_like(q))


def test_a_compiled_call(kernel, portable_device):
    qkv = random_qkv(portable_device, queries=5, keys=20, dim=32, v_dim=16)
    weights = [torch.randn(1, 4, 5, 16, device=portable_device)]
    compiled = torch.compile(kernel.hydra, fullgraph=True, backend="aot_eager")
    actual, expected = (
        gradient_checks.gradients(lambda *x, f=f: [f(*x)], qkv, weights) for f in (compiled, kernel.hydra)
    )
    assert_same_bits(actual, expected)
    assert kernel.hydra(*(x.to("meta") for x in qkv)).shape == (1, 4, 5, 16)
