"""Numbers at the ends of their range: keys and biases that are not finite, huge scores and tiny values."""

import pytest
import torch
from support import DTYPES, assert_same_bits, bind, force_tiles, random_inputs, reference, with_gradients

WINDOWS = {
    "plain": {"kernel_size": 3},
    "causal": {"kernel_size": 5, "is_causal": True},
    "strided": {"kernel_size": 4, "stride": 2},
    "dilated": {"kernel_size": 3, "dilation": 2},
    "circular": {"kernel_size": 3, "circular": True},
}


def assert_only_its_queries_change(kernel, inputs, place, poison, **window):
    """Gradients are left out, since in dense attention too a weight of 0 times that key is NaN."""
    q, k, v = inputs
    grid = q.shape[1:-2]
    sees = reference.neighborhood_mask(grid, **window).to(q.device).view(*grid, *grid)[(..., *place)]
    function = bind(kernel.neighborhood_attention_generic, return_lse=True, **window)
    clean = function(q, k, v)
    k[(0, *place)] = poison
    tolerance = max(2 * torch.finfo(q.dtype).eps, 1e-5)
    for got, wanted in zip(function(q, k, v), clean, strict=True):
        torch.testing.assert_close(got[0, ~sees], wanted[0, ~sees], rtol=tolerance, atol=tolerance)
        assert got[0, sees].isnan().all()


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_key_reaches_only_the_queries_that_see_it(kernel, device, dtype, poison):
    inputs = random_inputs(device, (10, 12), heads=1, dtype=dtype)
    assert_only_its_queries_change(kernel, inputs, (6, 5), poison, **WINDOWS["plain"])


@pytest.mark.parametrize("window", list(WINDOWS)[1:])
def test_a_nan_key_in_every_kind_of_window(kernel, device, window):
    inputs = random_inputs(device, (10, 12), heads=1, dtype=torch.float16)
    assert_only_its_queries_change(kernel, inputs, (6, 11), torch.nan, **WINDOWS[window])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_key_that_a_large_window_cuts_off(kernel, gpu_path, poison, causal):
    inputs = random_inputs("cuda", (70, 90), heads=1, dim=128, dtype=torch.bfloat16)
    assert_only_its_queries_change(kernel, inputs, (52, 60), poison, kernel_size=33, is_causal=causal)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_unused_half_of_a_causal_bias_may_hold_anything(kernel, device, dtype):
    inputs = random_inputs(device, (40,), heads=1, dtype=dtype)
    distance = torch.arange(8.0, -9, -1, device=device)[None]
    function = bind(kernel.na1d, 9, is_causal=True)
    results = with_gradients(function, [*inputs, -distance.log1p()])
    expected = with_gradients(function, [*inputs, -distance.clamp(min=0).log1p()])
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_lowest_finite_bias_hides_no_key(kernel, device, dtype):
    """It swallows the scores, so every key of a window gets the same weight."""
    q, k, v = random_inputs(device, (20,), heads=1, dtype=dtype)
    rpb = torch.full((1, 9), torch.finfo(torch.float32).min, device=device)
    torch.testing.assert_close(kernel.na1d(q, k, v, 5, rpb=rpb), kernel.na1d(q * 0, k, v, 5))


def assert_identical_tokens_share_their_gradient(kernel, v, size, window):
    token = (v[:, :1] * size).expand(v.shape).contiguous()
    dv = with_gradients(bind(kernel.na1d, window), [token, token, v])[-1]
    mask = reference.neighborhood_mask(v.shape[1:2], window)
    exact = [x.double() for x in (token * 0, token, v)]
    expected = with_gradients(lambda *qkv: reference.masked_attention(*qkv, mask)[0], exact)[-1]
    assert (dv - expected).norm() <= max(torch.finfo(v.dtype).eps, 1e-4) * expected.norm()


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [30, 700, 7000])
def test_identical_tokens_share_their_gradient(kernel, device, dtype, size):
    v = random_inputs(device, (32,), heads=1, dim=64, dtype=dtype)[2]
    assert_identical_tokens_share_their_gradient(kernel, v, size, window=7)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("size", [30, 7000])
def test_identical_tokens_in_a_large_window(kernel, gpu_path, dtype, size):
    v = random_inputs("cuda", (1500,), dim=128, dtype=dtype)[2]
    assert_identical_tokens_share_their_gradient(kernel, v, size, window=700)


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("place", [(0, 0, 0, 0), (1, 8, 10, 3), (1, 3, 5, 1)], ids=str)
def test_one_huge_query_among_ordinary_ones(kernel, device, place, dilation):
    """The keys' kernel must hear of it, whichever block and head of a group it is in."""
    q, k, v = random_inputs(device, (9, 11), batch=2, heads=4, kv_heads=2, dtype=torch.bfloat16)
    k[..., 0], q[place] = 1, 0
    q[place][0] = 2.0**30
    dv = with_gradients(bind(kernel.na2d, 3, dilation=dilation), [q, k, v])[-1]
    mask = reference.neighborhood_mask((9, 11), 3, dilation=dilation)
    exact = [x.double().flatten(1, 2) for x in (q, k, v)]
    expected = with_gradients(lambda *qkv: reference.masked_attention(*qkv, mask)[0].view(q.shape), exact)[-1]
    torch.testing.assert_close(dv.double().flatten(1, 2), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.parametrize("window", [3, 21])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_score_that_overflows_outside_the_window(kernel, device, dtype, window, dim):
    """Every fifth query and key are huge, in a dim of their own, and just too far apart to meet."""
    q, k, v = random_inputs(device, (150,), heads=1, dim=dim, dtype=dtype)
    places = torch.arange(20, 120, 5)
    dims = torch.arange(len(places))
    q[..., dims], k[..., dims] = 0, 0
    q[0, places, 0, dims], k[0, places + window // 2 + 1, 0, dims] = 2.0**70, 2.0**70
    mask = reference.neighborhood_mask((150,), window)
    exact = [x.double() for x in (q, k, v)]
    expected = with_gradients(lambda *qkv: reference.masked_attention(*qkv, mask)[0], exact)
    for got, wanted in zip(with_gradients(bind(kernel.na1d, window), [q, k, v]), expected, strict=True):
        for part in (slice(len(dims)), slice(len(dims), None)):
            assert (got - wanted)[..., part].norm() <= 0.02 * wanted[..., part].norm()


def assert_both_passes_weigh_alike(kernel, device, dtype, tokens, dim, window):
    """Huge scores leave the weights to rounding, but the backward pass must round as the forward pass did.

    With one-hot values and gradients, the output and the values' gradient both hold the weights. Keys are a few
    clusters, so scores nearly tie, and every third query is an ordinary one.
    """
    q, k, _ = random_inputs(device, (tokens,), heads=1, dim=dim)
    q[:, torch.arange(tokens) % 3 != 2] *= 3e6 if dtype != torch.float16 else 1e4
    k = k[:, :5].repeat(1, tokens // 5, 1, 1) + k * 1e-6
    one_hot = torch.eye(dim, device=device)[torch.arange(tokens) % dim][None, :, None]
    q, k, one_hot = (x.to(dtype) for x in (q, k, one_hot))
    out, _, _, dv = with_gradients(bind(kernel.na1d, window), [q, k, one_hot], [one_hot])
    out, dv, one_hot = (x[0, :, 0].double() for x in (out, dv, one_hot))
    eps = max(2 * torch.finfo(dtype).eps, 1e-4)
    torch.testing.assert_close(one_hot.T @ dv, out.T @ one_hot, rtol=eps, atol=eps)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_passes_weigh_huge_scores_alike(kernel, device, dtype):
    assert_both_passes_weigh_alike(kernel, device, dtype, tokens=100, dim=32, window=21)


@pytest.mark.parametrize("size", [1, 7000])
def test_the_largest_tiles_choose_the_right_try(kernel, triton_device, monkeypatch, size):
    force_tiles(kernel, monkeypatch, 64, 64, tma=True)
    v = random_inputs(triton_device, (100,), heads=1, dim=128, dtype=torch.bfloat16)[2]
    assert_identical_tokens_share_their_gradient(kernel, v, size, window=21)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_both_passes_weigh_alike_in_a_large_window(kernel, gpu_path, dtype):
    assert_both_passes_weigh_alike(kernel, "cuda", dtype, tokens=1500, dim=128, window=700)


@pytest.mark.kernels_ci
@pytest.mark.parametrize(("size", "score"), [(1e-25, -45), (1e-25, -38), (1e-33, -12), (1e30, 30)])
def test_values_far_from_one_keep_their_bits(kernel, device, size, score):
    q, k, v = random_inputs(device, (40,), heads=1, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = 4, score
    v = v * size
    mask = reference.neighborhood_mask((40,), 7)
    expected = reference.masked_attention(q.double(), k.double(), v.double(), mask)[0]
    assert (kernel.na1d(q, k, v, 7) - expected).norm() <= torch.finfo(v.dtype).eps / 2 * expected.norm()


def test_values_that_are_all_zero_stay_zero(kernel, device):
    q, k, v = random_inputs(device, (40,), heads=1, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = 4, -30
    assert_same_bits(kernel.na1d(q, k, v * 0, 7), v * 0)
