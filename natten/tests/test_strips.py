"""Small windows on two axes, on the strip kernels and on the portable ones."""

from functools import partial
from itertools import product

import pytest
import torch
from common.loading import forget_calls, internal, kernels_of, make_gpu, pass_first_use
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, bind, check, random_inputs, reference, with_gradients
from test_hopper import on_hopper
from test_runtime import capture


def small(grid=(23, 37), **shape):
    return random_inputs("cuda", grid, **{"dim": 32, "dtype": torch.bfloat16, **shape})


@pytest.mark.parametrize(
    ("window", "dilation", "shape"),
    [
        ((7, 7), (1, 1), {}),
        ((7, 7), (1, 1), {"dim": 64}),
        ((3, 3), (1, 1), {"dim": 64, "dtype": torch.float16}),
        ((5, 4), (2, 3), {}),
        ((2, 9), (1, 1), {"dtype": torch.float16}),
        ((1, 6), (1, 2), {}),
        ((7, 1), (1, 1), {}),
        ((11, 11), (1, 1), {}),
        ((6, 13), (1, 1), {}),
    ],
    ids=str,
)
def test_any_grid(kernel, few_blocks, window, dilation, shape):
    least = [side * step for side, step in zip(window, dilation, strict=True)]

    @settings(max_examples=16)
    @given(st.tuples(*(st.integers(side, side + 40) for side in least)), st.integers(1, 2))
    def run(grid, batch):
        check(kernel, small(grid, batch=batch, **shape), window, dilation=dilation)

    run()


def test_views_with_nan_around_them(kernel, few_blocks):
    q, k, v = small(batch=2, heads=3)
    padded = torch.full((2, 40, 50, 3, 96), torch.nan, dtype=q.dtype, device="cuda")
    k = padded[:, 8:31, 5:42, :, 32:64].copy_(k)
    check(kernel, [q.movedim(3, 1).contiguous().movedim(1, 3), k, v[:1].expand_as(v)], 7, scale=0.05)


def test_grouped_heads(kernel, gpu_path):
    check(kernel, small(heads=6, kv_heads=2), 7)


def test_gradients_that_are_views(kernel, few_blocks):
    step = partial(with_gradients, bind(kernel.na2d, 7), small(batch=2))
    grad = torch.randn(2, 37, 23, 32, dtype=torch.bfloat16, device="cuda").permute(2, 1, 0, 3).expand(2, -1, -1, -1, -1)
    assert_same_bits(step([grad]), step([grad.contiguous()]))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("passes", [("forward", "backward"), ("forward",), ("backward",)], ids=str)
@pytest.mark.parametrize("dim", [32, 64])
@pytest.mark.parametrize("spread", [40.0, 3e6])
def test_huge_scores_whichever_passes_take_the_strips(kernel, monkeypatch, passes, dim, spread):
    """Each query's weights sum to 1, so the values' gradients must sum to the output's.

    That holds only if both passes get the same bits for a score, though the families use different instructions.
    """
    plan = internal(kernel, "_gpu.strips.plan")
    monkeypatch.setattr(plan, "pays", lambda call, backward: ("backward" if backward else "forward") in passes)
    forget_calls(kernel, monkeypatch.setattr)
    q, k, v = small(dim=dim)
    inputs = [q * spread, k, v]
    expected, _ = reference.masked_attention(*(x.double() for x in inputs), reference.neighborhood_mask((23, 37), 7))
    out, *grads = with_gradients(bind(kernel.na2d, 7), inputs, [torch.ones_like(v)])
    torch.testing.assert_close(out.double(), expected, rtol=0.02, atol=0.03)
    assert all(x.isfinite().all() for x in grads)
    assert (grads[2].double().sum((1, 2)) / (23 * 37) - 1).abs().max() < 0.002


@pytest.mark.parametrize("place", [(0, 0), (5, 6), (11, 16), (17, 30), (22, 36)], ids=str)
def test_a_nan_key_reaches_only_the_queries_that_see_it(kernel, few_blocks, place):
    q, k, v = small()
    line, token = place
    k[0, line, token] = torch.nan
    sees = reference.neighborhood_mask((23, 37), 7)[:, line * 37 + token].view(23, 37)
    assert torch.equal(kernel.na2d(q, k, v, 7)[0].isnan().any(-1).any(-1).cpu(), sees)


@pytest.mark.gpu
@on_hopper
def test_a_backbone_takes_the_strips_and_repeats_bit_for_bit(kernel):
    pass_first_use(kernel)
    inputs = small((56, 56), batch=32, heads=4)
    step = partial(with_gradients, bind(kernel.na2d, 7), inputs, inputs[:1])
    assert kernels_of(step) == {"strip_forward", "strip_query_gradients", "strip_key_gradients"}
    graph, results = capture(step)
    for _ in range(20):
        inputs[0].normal_()
        graph.replay()
        assert_same_bits(results, step())
        assert_same_bits(results[0], kernel.na2d(*inputs, 7))


def test_each_call_sees_the_results_of_the_one_before(kernel, few_blocks):
    q, k, v = small()

    def chain(waits):
        x = v
        for _ in range(5):
            x = kernel.na2d(q, k, x, 7)
            if waits:
                torch.cuda.synchronize()
        return x

    graph, captured = capture(partial(chain, waits=False))
    graph.replay()
    assert_same_bits(captured, chain(waits=True))


def call_for(kernel, shape, window, dilation=1, **inputs):
    types = internal(kernel, "_call.arguments")
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    spec = types.Spec((types.Axis(window, stride=1, dilation=dilation, causal=False),) * 2, scale=0.1)
    gpu = make_gpu(kernel, (9, 0), 132)
    return internal(kernel, "_gpu.problem").Call(spec, gpu, types.Inputs(x, x, x, **inputs), tf32=False)


def test_a_warps_patches_hold_every_query_that_sees_its_keys(kernel):
    pytest.importorskip("triton")
    plan = internal(kernel, "_gpu.strips.plan")
    role = internal(kernel, "_gpu.problem").Role.KEYS
    for window, dilation, spare in product(range(1, 14), (1, 2), range(34)):
        width = window * dilation + spare
        planned = plan.plan(call_for(kernel, (1, width, width, 1, 32), window, dilation), role)
        queries, keys = (reference.neighborhood_mask((width,), window, dilation=dilation).nonzero() // dilation).T
        place = queries - (keys // 8 * 8 - planned.lead)
        assert 0 <= place.min() <= place.max() < 8 * planned.config.patches <= 32


@pytest.mark.parametrize(
    ("shape", "window", "expected"),
    [
        ((64, 56, 56, 4, 32), 7, [True, True]),
        ((64, 56, 54, 4, 32), 7, [True, False]),
        ((64, 56, 56, 4, 32), 11, [True, False]),
        ((64, 56, 56, 4, 32), 13, [False, False]),
        ((1, 56, 56, 4, 32), 7, [False, False]),
        ((8, 128, 128, 4, 64), 3, [True, True]),
        ((8, 128, 128, 4, 64), 7, [True, False]),
        ((512, 14, 14, 4, 64), 7, [False, False]),
    ],
)
def test_which_passes_take_the_strips(kernel, shape, window, expected):
    pytest.importorskip("triton")
    strips = internal(kernel, "_gpu.strips")
    call = call_for(kernel, shape, window)
    assert [hasattr(prepare(call), "run") for prepare in (strips.prepare_forward, strips.prepare_backward)] == expected
    masked = call_for(kernel, shape, window, padding=torch.empty(shape[:3], dtype=torch.bool, device="meta"))
    assert "no option" in strips.prepare_forward(masked).reason
