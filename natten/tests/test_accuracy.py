"""Outputs, lse and gradients against dense masked attention in fp64."""

import pytest
import torch
from cases import geometries
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, bind, check, force_small_boxes, force_tiles, random_inputs, reference, with_gradients


@pytest.mark.kernels_ci
@pytest.mark.parametrize("shard", range(2))
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_geometries(kernel, device, monkeypatch, request, rank, shard):
    on_triton = device == "cuda" or "interpreter" in request.fixturenames
    if shard:
        force_small_boxes(kernel, monkeypatch, 16, on_triton)

    @settings(max_examples=8 if on_triton else 60)
    @given(geometries(rank), st.sampled_from([None, None, 3]), st.sampled_from(DTYPES[:2]))
    def run(geometry, extras, half):
        torch.manual_seed(0)
        grid, window = geometry
        inputs = random_inputs(device, grid, heads=1, extras=extras, dtype=half if on_triton else torch.float64)
        check(kernel, inputs, **window)

    run()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_everything_at_once(kernel, device, dtype):
    inputs = random_inputs(device, (7, 9), batch=2, heads=4, kv_heads=2, dim=24, v_dim=40, extras=5, dtype=dtype)
    check(kernel, inputs, (4, 3), stride=(3, 1), dilation=(1, 2), is_causal=(True, False), scale=0.3)


@pytest.mark.parametrize(
    ("dim", "v_dim"), [(1, 1), (7, 3), (12, 12), (24, 24), (72, 72), (32, 384), (256, 256), (384, 32), (264, 520)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_head_dims(kernel, device, dim, v_dim, dtype):
    """With enough additional keys that their gradients have a meaningful RMS at head dim 1."""
    check(kernel, random_inputs(device, (5, 6), heads=1, dim=dim, v_dim=v_dim, extras=20, dtype=dtype), 3)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (5, 1)])
def test_grouped_heads(kernel, device, heads, kv_heads):
    check(kernel, random_inputs(device, (40,), heads=heads, kv_heads=kv_heads, extras=3, dtype=torch.float16), 7)


@pytest.mark.parametrize("extras", [0, 1, 70])
def test_additional_keys_whose_gradients_are_split(kernel, device, extras):
    check(
        kernel, random_inputs(device, (600,), batch=2, heads=1, extras=extras, dtype=torch.float16), 3, is_causal=True
    )


@pytest.mark.parametrize("masks", ["always", "edges"])
@pytest.mark.parametrize("scale", [-0.4, 0, 1e-30])
def test_scales(kernel, triton_device, monkeypatch, scale, masks):
    force_tiles(kernel, monkeypatch, 64, 32, masks=masks)
    check(kernel, random_inputs(triton_device, (9, 9), heads=1, dtype=torch.float16), 5, scale=scale)


@pytest.mark.parametrize(
    ("grid", "window"),
    [
        ((150,), {"kernel_size": 100}),
        ((16, 16), {"kernel_size": 8, "stride": 8}),
        ((18, 13), {"kernel_size": (14, 11), "is_causal": (True, False)}),
        ((5, 8, 8), {"kernel_size": (4, 7, 8), "stride": (4, 1, 4)}),
    ],
    ids=str,
)
def test_boxes_that_need_no_mask(kernel, triton_device, monkeypatch, grid, window):
    force_tiles(kernel, monkeypatch, 64, 32, tma=True, masks="edges")
    check(kernel, random_inputs(triton_device, grid, heads=2, kv_heads=1, extras=33, dtype=torch.bfloat16), **window)


def test_64_bit_offsets(kernel, triton_device, monkeypatch):
    force_tiles(kernel, monkeypatch, 64, 32, far=True)
    check(kernel, random_inputs(triton_device, (9, 9), extras=2, dtype=torch.bfloat16), 3)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 200), (torch.float16, 3 * 2**14), (torch.bfloat16, 3 * 2**48)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores(kernel, device, dtype, size, sign):
    """Equal scores give the mean of the window, however far they are from 0."""
    q, k, v = random_inputs(device, (9, 9), heads=1, dim=128, dtype=dtype)
    out = kernel.na2d(q.fill_(size), k.fill_(sign * size), v, 3)
    expected, _ = reference.masked_attention(
        *(x.double() for x in (q * 0, k * 0, v)), reference.neighborhood_mask((9, 9), 3)
    )
    torch.testing.assert_close(out, expected.to(dtype))


@pytest.mark.parametrize("offset", [-200, -90, -44, -38, 78, 86, 200])
@pytest.mark.parametrize("size", [1e-9, 1, 1e20])
def test_scores_around_the_range_of_a_plain_exp(kernel, triton_device, offset, size):
    """One query's scores are shifted by `offset`, which leaves its softmax alone; the values have that `size`."""
    q, k, v, extra_k, extra_v = random_inputs(triton_device, (70,), heads=1, extras=2, dtype=torch.bfloat16)
    q[..., 0], k[..., 0], extra_k[..., 0] = 0, 4, 4
    q[0, 37, 0, 0] = offset
    inputs = q, k, v * size, extra_k, extra_v * size
    out, lse = bind(kernel.na1d, 9, return_lse=True)(*inputs)
    dense = bind(reference.masked_attention, reference.neighborhood_mask([70], 9))
    expected, expected_lse = dense(*(x.double() for x in inputs))
    assert ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max() <= torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(lse, expected_lse.float())


@pytest.mark.parametrize("spread", [4, 40])
def test_sharp_attention(kernel, device, spread):
    q, k, v = random_inputs(device, (9, 9), heads=1, dtype=torch.bfloat16)
    check(kernel, [q, k, v], 5, scale=spread / 4)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_saturated_attention_returns_its_value_and_no_gradient(kernel, device, dtype):
    """Each query's own score is about 40, and far above the others."""
    q, _, v = random_inputs(device, (70,), heads=1, dim=64, dtype=dtype)
    q = torch.nn.functional.normalize(q, dim=-1) * 18
    out, grad_q, grad_k, _ = with_gradients(bind(kernel.na1d, 7), [q, q, v])
    torch.testing.assert_close(out, v, rtol=0, atol=1e-12)  # The other keys show only where `v` is 0.
    assert max(grad_q.abs().max(), grad_k.abs().max()) < 1e-4


def test_gradcheck_on_the_cpu(kernel):
    inputs = random_inputs("cpu", (3, 5), heads=2, kv_heads=1, dim=2, v_dim=3, extras=2, dtype=torch.float64)
    function = bind(kernel.na2d, 2, stride=(2, 1), dilation=(1, 2), is_causal=(False, True), return_lse=True)
    assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in inputs])


@pytest.mark.parametrize(("width", "dilation"), [(7, 1), (21, 1), (22, 1), (23, 1), (43, 2), (45, 2)])
def test_a_box_that_spans_the_window_but_not_always_its_queries(kernel, triton_device, width, dilation):
    """Boxes are 16 wide. Of a row of 22, the keys 8 to 15 are seen by the 17 queries from 5 on."""
    inputs = random_inputs(triton_device, (8, width), heads=1, dim=32, dtype=torch.bfloat16)
    check(kernel, inputs, 7, dilation=(1, dilation))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("grid", "dim", "window"),
    [
        ((37, 61), 64, {"kernel_size": 7}),
        ((56, 56), 32, {"kernel_size": 7, "dilation": 8}),
        ((45, 50), 64, {"kernel_size": 21}),
        ((45, 50), 64, {"kernel_size": 33}),
        ((45, 50), 72, {"kernel_size": 33}),
        ((5001,), 128, {"kernel_size": 2048}),
        ((5001,), 256, {"kernel_size": 2048, "is_causal": True}),
        ((5001,), 16, {"kernel_size": 2200, "dilation": 2}),
        ((80, 90), 128, {"kernel_size": 64}),
        ((80, 96), 128, {"kernel_size": 48, "stride": 16}),
        ((7, 19, 23), 64, {"kernel_size": (3, 5, 5)}),
        ((13, 21, 26), 128, {"kernel_size": (9, 16, 24), "is_causal": (True, False, False)}),
        ((14, 24, 24), 128, {"kernel_size": (10, 16, 16), "stride": (8, 8, 8)}),
        ((6, 22, 40), 128, {"kernel_size": (6, 2, 8), "dilation": (1, 11, 5)}),
    ],
    ids=str,
)
def test_the_tuned_tiles(kernel, gpu_path, grid, dim, window):
    inputs = random_inputs("cuda", grid, dim=dim, dtype=torch.bfloat16)
    check(kernel, inputs, **window)
    inputs[0].view(-1, dim)[::301] *= 50  # Some blocks start again with the online softmax.
    out = bind(kernel.na1d, **window)(*inputs)
    expected, _ = reference.masked_attention(*(x.double() for x in inputs), reference.neighborhood_mask(grid, **window))
    assert ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max() <= torch.finfo(torch.bfloat16).eps


@pytest.mark.gpu
@pytest.mark.parametrize("v_dim", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("dim", [16, 32, 64, 128, 256])
def test_every_pair_of_dim_tiles(kernel, dim, v_dim):
    """Under each schedule: whether ptxas miscompiles a product can depend on its exact shape."""
    for window in (3, 7, 21, 47):
        q, k, v = random_inputs("cuda", (48, 50), dim=dim, v_dim=v_dim, dtype=torch.bfloat16)
        check(kernel, [q, k, v], window)
        halves = q.half(), k.half(), v.half()  # whose forward kernel differs
        torch.testing.assert_close(
            kernel.na2d(*halves, window).bfloat16(), kernel.na2d(q, k, v, window), rtol=0.02, atol=0.02
        )


@pytest.mark.gpu
def test_fp32_follows_the_matmul_precision(kernel):
    inputs = random_inputs("cuda", (30, 30), dim=64)
    check(kernel, inputs, 9)
    exact = with_gradients(bind(kernel.na2d, 9), inputs)
    torch.set_float32_matmul_precision("high")
    try:
        rough = with_gradients(bind(kernel.na2d, 9), inputs)
    finally:
        torch.set_float32_matmul_precision("highest")
    for got, wanted in zip(rough, exact, strict=True):
        assert 1e-5 < (got - wanted).norm() / wanted.norm() < 3e-3
