"""FlashMLA's functions and `sparse_attention`, at the widths of real models."""

import pytest
import torch
from latent_cases import (
    FP8_DIMS,
    VALUE_DIMS,
    by_token,
    integers,
    judge,
    listed_counts,
    make_cache,
    make_paged,
    random_lists,
    reference,
    spoil_unseen,
)
from support import FP8, assert_same_bits, runs_on_cpu_backend, shifted

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize(
    ("heads", "queries", "width", "page_size", "dtype"),
    [
        (8, 1, 576, 64, BF16),
        (16, 1, 576, 64, BF16),
        (16, 2, 576, 64, BF16),
        (20, 1, 576, 64, BF16),
        (40, 1, 576, 64, BF16),
        (20, 3, 576, 64, BF16),
        (128, 2, 576, 64, BF16),
        (32, 1, 320, 48, FP16),
        (64, 1, 320, 48, FP16),
        (16, 1, 512, 1, BF16),
        (64, 2, 512, 1, BF16),
    ],
)
def test_ragged_decoding(kernel, device, heads, queries, width, page_size, dtype):
    lengths = [333, 0, 1, 64] if heads * queries <= 64 else [200, 1]
    case = make_paged(
        device, [queries] * len(lengths), lengths, heads=heads, width=width, page_size=page_size, dtype=dtype
    )
    out, lse = case.decode(kernel)
    assert out.shape == (len(lengths), queries, heads, VALUE_DIMS[width]) and out.is_contiguous()
    assert lse.shape == (len(lengths), heads, queries) and lse.is_contiguous()
    case.judge(out, lse)


@pytest.mark.parametrize("heads", [8, 64])
def test_drafts_that_see_each_other_and_a_scale(kernel, device, heads):
    case = make_paged(device, [2, 2], [65, 1], heads=heads, causal=False)
    case.judge(*case.decode(kernel, causal=False, softmax_scale=0.07), scale=0.07)


@pytest.mark.parametrize("heads", [16, 64])
def test_missing_pages_and_bad_lengths(kernel, device, heads):
    holes = [(0, 0, -1), (0, 2, 2**31 - 1), (1, 0, 8), (2, 1, -(2**31))]
    case = make_paged(device, [1] * 4, [250, 30, 70, -5], heads=heads, holes=holes)
    case.judge(*case.decode(kernel))
    for length in (case.table.shape[1] * 64 + 1, 2**31 - 1):
        case.lengths[0] = length
        if runs_on_cpu_backend(kernel, case.q):
            with pytest.raises(ValueError, match="room for only 320"):
                case.decode(kernel)
            continue
        out, lse = case.decode(kernel)
        assert out[0].isnan().all() and lse[0].isnan().all()
        judge(out[1:], case.q[1:], case.rows, case.counts[1:], lse=by_token(lse[1:]))


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores(kernel, device, heads, sign):
    """All scores are near 2e6 or its opposite. They are exact in fp32, and differ by a few."""
    case = make_paged(device, [1], [300], heads=heads)
    rows = case.rows
    rows[:, 512:] = 0
    rows[:, 512], rows[:, 513] = 2048, torch.randint(-8, 8, rows.shape[:1], device=device)
    case.cache.copy_(rows.view(case.cache.shape))
    case.q.zero_()
    case.q[..., 512], case.q[..., 513] = 1024 * sign, 1
    case.judge(*case.decode(kernel, softmax_scale=0.7), scale=0.7)


@pytest.mark.parametrize("heads", [16, 64])
def test_scores_that_rise_and_fall_steeply(kernel, device, heads):
    """A row's largest score grows by many powers of two along its list, or shrinks."""
    cache, rows = make_cache(device, 1, 256, 576)
    rows[:, 575] = torch.arange(256, device=device) / 16
    q = torch.randn(1, heads, 576, device=device, dtype=BF16)
    q[..., 575] = torch.linspace(-100, 100, heads)
    indices, sinks = torch.arange(256, device=device).int().view(1, 1, -1), torch.randn(heads, device=device)
    kv, lengths = rows.to(cache.dtype)[:, None], integers([256], device)
    out, peaks, lse = kernel.flash_mla_sparse_fwd(q, kv, indices, 0.04, attn_sink=sinks, topk_length=lengths)
    judge(out, q, rows, listed_counts(indices, 256), scale=0.04, sinks=sinks, lse=lse, max_logits=peaks)


@pytest.mark.parametrize(("width", "dtype"), [(656, BF16), (584, FP16)])
def test_dense_decoding_from_fp8_with_a_sink(kernel, device, width, dtype):
    case = make_paged(device, [1, 1], [150, 0], width=width, page_size=16, dtype=dtype)
    sinks = torch.randn(16, device=device) + 4
    case.judge(*case.decode(kernel, attn_sink=sinks), sinks=sinks)


@pytest.mark.parametrize(("heads", "width"), [(5, 656), (5, 584), (8, 656), (21, 584)])
def test_drafts_from_fp8_with_missing_pages(kernel, device, heads, width):
    case = make_paged(device, [3, 3, 3], [200, 2, 64], heads=heads, width=width, page_size=16, holes=[(0, 4, -1)])
    case.judge(*case.decode(kernel))


def sparse_decode(kernel, q, cache, indices, **options):
    fp8 = cache.element_size() == 1
    return kernel.flash_mla_with_kvcache(
        q, cache, None, None, VALUE_DIMS[q.shape[-1]], None, is_fp8_kvcache=fp8, indices=indices, **options
    )


@pytest.mark.parametrize(("heads", "width"), [(3, 656), (16, 656), (32, 656), (40, 656), (128, 656), (20, 576)])
def test_sparse_decoding(kernel, device, heads, width):
    cache, rows = make_cache(device, 5, 64, width)
    q = torch.randn(1 + (heads < 64), 2, heads, 576, device=device, dtype=BF16)
    indices = random_lists(device, (len(q), 2, 200 if heads < 64 else 70), len(rows))
    indices[0, 0, :64] = -1
    indices[1:, 1] = -1
    counts = listed_counts(indices, len(rows))
    spoil_unseen(cache, counts)
    out, lse = sparse_decode(kernel, q, cache, indices)
    judge(out, q, rows, counts, lse=by_token(lse))


def v32_cache(codes, scales, device):
    """Return one page of these `[rows, 512]` bytes and `[rows, 4]` scales, and its rows' values in fp64."""
    rope = torch.zeros(len(codes), 64, dtype=BF16)
    values = codes.view(FP8).double() * scales.double().repeat_interleave(128, 1)
    data = torch.cat([codes, scales.view(torch.uint8), rope.view(torch.uint8)], 1)
    return data[None, :, None].to(device), torch.cat([values, rope], 1).to(device)


def random_codes(rows):
    return (torch.randn(rows, 512) * 32).to(FP8).view(torch.uint8)


@pytest.mark.parametrize("heads", [2, 20])
def test_every_code_comes_back_exactly(kernel, device, heads):
    """A query that lists one key returns its value."""
    finite = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    codes = finite[(torch.arange(512) + torch.arange(4)[:, None]) % len(finite)]
    cache, rows = v32_cache(codes, 2.0 ** torch.tensor([-60, -3, 0, 40]).expand(4, 4), device)
    q = torch.zeros(4, 1, heads, 576, device=device, dtype=BF16)
    out, _ = sparse_decode(kernel, q, cache, integers(range(4), device).view(4, 1, 1))
    assert torch.equal(out.double(), rows[:, None, None, :512].expand(out.shape))


@pytest.mark.parametrize("exponent", [-70, -20, 20, 70])
def test_keys_and_queries_beyond_the_range_of_fp16(kernel, device, exponent):
    """The scores stay ordinary, and so do the outputs once they are scaled back."""
    cache, rows = v32_cache(random_codes(100), 2.0 ** (exponent + torch.randint(-6, -4, (100, 4))), device)
    q = torch.randn(1, 1, 4, 576, device=device, dtype=BF16)
    q[0, 0, 1] *= 2.0**-12
    indices = random_lists(device, (1, 1, 90), len(rows))
    out, lse = sparse_decode(kernel, q * 2.0**-exponent, cache, indices)
    judge(out * 2.0**-exponent, q, rows * 2.0**-exponent, listed_counts(indices, len(rows)), lse=by_token(lse))


def test_a_huge_key_without_weight_costs_the_others_no_accuracy(kernel, device):
    codes, scales = random_codes(40), torch.full((40, 4), 2.0**-5)
    codes[7], scales[7] = torch.tensor(-1.0).to(FP8).view(torch.uint8), 2.0**50
    cache, rows = v32_cache(codes, scales, device)
    q = torch.rand(1, 1, 4, 576, device=device, dtype=BF16)
    indices = integers(range(40), device).view(1, 1, 40)
    out, lse = sparse_decode(kernel, q, cache, indices)
    judge(out, q, rows, listed_counts(indices, len(rows)), lse=by_token(lse))


@pytest.mark.parametrize("fault", ["NaN code", "NaN scale", "infinite scale"])
def test_a_spoilt_key_spoils_only_the_queries_that_list_it(kernel, device, fault):
    codes, scales = random_codes(10), torch.full((10, 4), 2.0**-5)
    if fault == "NaN code":
        codes[9, 300] = 255
    else:
        scales[9, 2] = torch.nan if fault == "NaN scale" else torch.inf
    cache, rows = v32_cache(codes, scales, device)
    q = torch.randn(2, 1, 8, 576, device=device, dtype=BF16)
    indices = integers([[[0, 1, 2]], [[0, 9, 2]]], device)
    out, lse = sparse_decode(kernel, q, cache, indices)
    judge(out[:1], q[:1], rows[:9], listed_counts(indices[:1], 9), lse=by_token(lse[:1]))
    assert out[1].isnan().all() and lse[1].isnan().all()


def test_a_nan_scale_in_v4s_format(kernel, device):
    cache, rows = make_cache(device, 2, 4, 584)
    cache.view(torch.uint8).flatten(1)[0, 4 * 576 + 3] = 255  # This is the fourth scale of the first row.
    q = torch.randn(2, 1, 8, 512, device=device, dtype=BF16)
    indices = integers([[[1, 5]], [[0, 5]]], device)
    out, lse = sparse_decode(kernel, q, cache, indices)
    judge(out[:1], q[:1], rows, listed_counts(indices[:1], len(rows)), lse=by_token(lse[:1]))
    assert out[1].isnan().all() and lse[1].isnan().all()


@pytest.mark.parametrize("heads", [8, 24])
def test_scales_that_do_not_fit_bf16(kernel, device, heads):
    cache, rows = v32_cache(random_codes(100), (torch.rand(100, 4) + 0.5) / 32, device)
    q = torch.randn(3, 1, heads, 576, device=device, dtype=BF16)
    indices = random_lists(device, (3, 1, 70), len(rows))
    out, _ = sparse_decode(kernel, q, cache, indices)
    expected, *_ = reference(q[:, 0], rows, listed_counts(indices, len(rows)), value_dim=512, scale=576**-0.5)
    assert ((out[:, 0] - expected).norm(dim=-1) <= torch.finfo(BF16).eps * expected.norm(dim=-1)).all()


@pytest.mark.kernels_ci
@pytest.mark.parametrize(("heads", "width"), [(8, 584), (24, 584), (64, 584), (16, 656)])
def test_an_extra_cache_with_lengths_and_sinks(kernel, device, heads, width):
    (cache, rows), (extra, extra_rows) = make_cache(device, 3, 64, width), make_cache(device, 40, 2, width)
    q = torch.randn(4, 1 + (heads < 64), heads, FP8_DIMS[width], device=device, dtype=BF16)
    indices = random_lists(device, (*q.shape[:2], 100), len(rows))
    extra_indices = random_lists(device, (*q.shape[:2], 70), len(extra_rows))
    lengths, extra_lengths = integers([999, 0, 33, -1], device), integers([70, 5, 0, 0], device)
    counts = listed_counts(indices, len(rows), lengths), listed_counts(extra_indices, len(extra_rows), extra_lengths)
    spoil_unseen(cache, counts[0])
    spoil_unseen(extra, counts[1])
    sinks = torch.randn(heads, device=device) + 4
    sinks[:3] = torch.tensor([-torch.inf, torch.inf, 200])
    out, lse = sparse_decode(
        kernel,
        q,
        cache,
        indices,
        attn_sink=sinks,
        extra_k_cache=extra,
        extra_indices_in_kvcache=extra_indices,
        topk_length=lengths,
        extra_topk_length=extra_lengths,
    )
    judge(out, q, torch.cat([rows, extra_rows]), torch.cat(counts, 1), sinks=sinks, lse=by_token(lse))


@pytest.mark.parametrize("heads", [16, 128])
def test_sparse_prefill(kernel, device, heads):
    tokens = 5 if heads < 64 else 2
    cache, rows = make_cache(device, 1, 300, 576)
    q = torch.randn(tokens, heads, 576, device=device, dtype=BF16)
    indices = random_lists(device, (tokens, 1, 150), 300)
    lengths, sinks = integers([150, 0, 1, 64, 65][:tokens], device), torch.randn(heads, device=device) + 3
    counts = listed_counts(indices, 300, lengths)
    spoil_unseen(cache, counts)
    out, peaks, lse = kernel.flash_mla_sparse_fwd(q, cache[0], indices, 0.05, attn_sink=sinks, topk_length=lengths)
    judge(out, q, rows, counts, scale=0.05, sinks=sinks, lse=lse, max_logits=peaks)


@pytest.mark.parametrize(
    ("value_dim", "rope", "dtype", "index_dtype"),
    [(16, 8, torch.float32, torch.int64), (21, 0, FP16, torch.int16), (72, 128, BF16, torch.int32)],
)
def test_sparse_attention_at_other_widths(kernel, portable_device, value_dim, rope, dtype, index_dtype):
    cache, rows = make_cache(portable_device, 1, 50, value_dim + rope, dtype)
    q = torch.randn(4, 3, value_dim + rope, device=portable_device).to(dtype)
    indices, sinks = random_lists(portable_device, (4, 40), 50, index_dtype), torch.randn(3, device=portable_device)
    indices[2] = -1
    counts = listed_counts(indices, 50)
    spoil_unseen(cache, counts)
    options = {"value_dim": value_dim, "sink_logits": sinks}
    out, lse = kernel.sparse_attention(q, cache[0, :, 0], indices, return_lse=True, **options)
    judge(out, q, rows, counts, sinks=sinks, lse=lse, flash_mla=False)
    assert_same_bits(kernel.sparse_attention(q, cache[0, :, 0], indices, **options), out)


@pytest.mark.parametrize(("tokens", "keys", "listed"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_nothing_to_attend_to(kernel, portable_device, tokens, keys, listed):
    q, kv = torch.randn(tokens, 3, 24, device=portable_device), torch.randn(keys, 24, device=portable_device)
    indices = torch.zeros(tokens, listed, dtype=torch.int64, device=portable_device)
    out, lse = kernel.sparse_attention(q, kv, indices, value_dim=16, return_lse=True)
    assert out.shape == (tokens, 3, 16) and not out.any()
    assert lse.shape == (tokens, 3) and (lse == -torch.inf).all()


def spread(x):
    return torch.stack([x, x], -1)[..., 0]


def swapped(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1) if x.ndim > 1 else x


@pytest.mark.parametrize("move", [shifted, spread, swapped])
def test_any_layout(kernel, portable_device, move):
    case = make_paged(portable_device, [2, 2], [70, 9], heads=8)
    q, buffer = case.q.view(2, 2, 8, 576), move(torch.empty(2, 2, 8, 512, device=portable_device, dtype=BF16))
    moved = map(move, (q, case.cache, case.table, case.lengths))
    out, lse = kernel.flash_mla_with_kvcache(*moved, 512, None, causal=True, out=buffer)
    assert out is buffer
    case.judge(out, lse)

    cache, rows = make_cache(portable_device, 2, 64, 656)
    indices = random_lists(portable_device, (2, 2, 30), 128)
    out, lse = sparse_decode(kernel, move(q), move(cache.view(torch.int8)), move(indices))
    judge(out, q, rows, listed_counts(indices, 128), lse=by_token(lse))
