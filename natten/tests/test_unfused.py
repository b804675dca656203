"""The score and aggregation ops, against dense products in fp64."""

import math
from pathlib import Path

import pytest
import torch
from cases import VIEWS
from common.loading import forget_calls, internal, load_copy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, assert_same_bits, reference, with_gradients
from torch.autograd import forward_ad

LONGEST = {1: 150, 2: 21, 3: 8}


def operands(device, grid, window, dtype=torch.float16, batch=1, heads=1, dim=16, extras=0):
    """Return the inputs of the scores, and then those of the aggregation."""

    def random(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    tokens = (batch, heads, *grid, dim)
    extra = [random(batch, heads, extras, dim)] if extras else []
    table = random(heads, *[2 * size - 1 for size in window])
    weights = random(*tokens[:-1], math.prod(window) + extras)
    return [random(*tokens), random(*tokens), table, *extra], [weights, random(*tokens), *extra]


def bound(qk, av, window, dilation=1, is_causal=False):
    return (
        lambda q, k, rpb, extra=None: qk(q, k, window, dilation, extra, is_causal=is_causal, rpb=rpb),
        lambda attn, v, extra=None: av(attn, v, window, dilation, extra, is_causal=is_causal),
    )


def ours(kernel, window, *rest):
    qk, av = (getattr(kernel.functional, f"na{len(window)}d_{name}") for name in ("qk", "av"))
    return bound(qk, av, window, *rest)


def check(kernel, inputs, *window):
    """Compare with fp64. A result is rounded once, or twice if additional tokens add to it."""
    plain = bound(reference.window_scores, reference.window_sums, *window)
    for function, dense, tensors in zip(ours(kernel, *window), plain, inputs, strict=True):
        actual = with_gradients(function, tensors)
        expected = with_gradients(dense, [x.double() for x in tensors])
        dtype = tensors[0].dtype
        eps = {torch.float32: 1e-6, torch.float64: 1e-14}.get(dtype, torch.finfo(dtype).eps)
        assert actual[0].is_contiguous()
        for got, wanted in zip(actual, expected, strict=True):
            assert got.dtype == dtype
            largest = wanted.nan_to_num(neginf=0).abs().max().item()
            torch.testing.assert_close(got.double(), wanted, rtol=0, atol=eps * largest)


@st.composite
def windows(draw, rank):
    axes = []
    for _ in range(rank):
        length = draw(st.integers(3, LONGEST[rank]))
        dilation = draw(st.just(1) | st.integers(1, min(length // 3, 3)))
        axes.append(
            (length, 2 * draw(st.integers(1, (length // dilation - 1) // 2)) + 1, dilation, draw(st.booleans()))
        )
    return tuple(zip(*axes, strict=True))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_windows(kernel, device, request, rank):
    on_triton = device == "cuda" or "interpreter" in request.fixturenames

    @settings(max_examples={1: 6, 2: 4, 3: 2}[rank] if "interpreter" in request.fixturenames else 12)
    @given(windows(rank), st.sampled_from([0, 0, 3]))
    def run(geometry, extras):
        torch.manual_seed(0)
        grid, window, *rest = geometry
        dtype = torch.float16 if on_triton else torch.float64
        check(kernel, operands(device, grid, window, dtype, extras=extras), window, *rest)

    run()


@pytest.mark.parametrize(
    ("grid", "window", "dilation", "causal"),
    [
        ((140,), (69,), 2, False),
        ((131,), (67,), 1, True),
        ((17, 11), (7, 9), 1, False),
        ((5, 6, 7), (5, 3, 3), 1, True),
    ],
)
def test_windows_wider_than_a_tile(kernel, triton_device, grid, window, dilation, causal):
    check(kernel, operands(triton_device, grid, window), window, dilation, causal)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_option_at_once(kernel, device, dtype):
    inputs = operands(device, (7, 9), (5, 3), dtype, batch=2, heads=2, dim=12, extras=2)
    check(kernel, inputs, (5, 3), (1, 2), (True, False))


@pytest.mark.parametrize("dim", [1, 7, 72, 264])
def test_head_dims(kernel, triton_device, dim):
    check(kernel, operands(triton_device, (20,), (5,), torch.bfloat16, dim=dim), (5,))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("grid", "size", "dilation"), [((56, 56), 7, 1), ((45, 70), 9, 4), ((9, 12, 15), 5, 1)])
def test_grids_of_many_tiles(kernel, grid, size, dilation, dtype):
    window = (size,) * len(grid)
    check(kernel, operands("cuda", grid, window, dtype, batch=2, heads=3, dim=32), window, dilation)


@pytest.mark.parametrize("name", VIEWS)
def test_views_equal_copies(kernel, triton_device, name):
    def viewed(x):
        return VIEWS[name](x.movedim(1, -2).contiguous()).movedim(-2, 1) if x.ndim == 5 else x.mT.contiguous().mT

    inputs = operands(triton_device, (3, 5), (3, 3), heads=2)
    for function, tensors in zip(ours(kernel, (3, 3)), inputs, strict=True):
        cotangent = torch.randn_like(function(*tensors))
        actual = with_gradients(function, list(map(viewed, tensors)), [viewed(cotangent)])
        torch.testing.assert_close(actual, with_gradients(function, tensors, [cotangent]))


def test_wide_offsets(kernel, triton_device, monkeypatch):
    monkeypatch.setattr(internal(kernel, "_unfused.launch"), "NEAR", 0)
    forget_calls(kernel, monkeypatch.setattr)
    check(kernel, operands(triton_device, (5, 6), (3, 3)), (3, 3))


@pytest.mark.gpu
def test_weights_past_two_billion_elements(kernel):
    tokens = 2**31 // 61
    functional = kernel.functional
    x = torch.randn(1, 1, tokens, 8, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    tail = x.detach()[:, :, -200:].requires_grad_()
    whole, part = (functional.na1d_av(functional.na1d_qk(each, each, 63), each, 63) for each in (x, tail))
    for out in (whole, part):
        out[:, :, -100:].sum().backward()
    torch.testing.assert_close(whole[:, :, -100:], part[:, :, -100:])
    torch.testing.assert_close(x.grad[:, :, -200:], tail.grad, rtol=0.02, atol=2)


def test_scores_are_heads_first_and_unscaled(kernel, device):
    ones = torch.ones(1, 2, 5, 6, 16, device=device)
    assert_same_bits(kernel.functional.na2d_qk(ones, ones, 3), torch.full((1, 2, 5, 6, 9), 16.0, device=device))


def test_aggregation_takes_negative_weights(kernel, device):
    value = torch.arange(7.0, device=device).square().view(1, 1, 7, 1)
    second_difference = torch.tensor([1.0, -2.0, 1.0], device=device).expand(1, 1, 7, 3)
    assert kernel.functional.na1d_av(second_difference, value, 3).flatten().tolist() == [2] * 7


@pytest.mark.parametrize("dilation", [1, 2])
def test_the_bias_at_borders(kernel, device, dilation):
    q = torch.zeros(1, 1, 7 * dilation, 16, device=device)
    rpb = torch.arange(5.0, device=device)[None]
    scores = kernel.functional.natten1dqkrpb(q, q, rpb, 3, dilation)[0, 0, ::dilation]
    assert scores.tolist() == [[2, 3, 4], *[[1, 2, 3]] * 5, [0, 1, 2]]


def test_causal_slots_are_ignored_whatever_they_hold(kernel, device):
    (q, k, rpb), (weights, v) = operands(device, (9,), (5,))
    scores, sums = ours(kernel, (5,), 1, True)
    hidden = scores(q, k, rpb) == -torch.inf
    assert hidden.sum(-1).flatten().tolist() == [4, 3, 2, 1, 0, 0, 0, 0, 0]
    poisoned = weights.masked_fill(hidden, torch.nan)
    assert_same_bits(with_gradients(sums, [poisoned, v]), with_gradients(sums, [weights, v]))
    assert_same_bits(with_gradients(scores, [q, k, rpb], [poisoned]), with_gradients(scores, [q, k, rpb], [weights]))


def test_the_halves_make_the_fused_function(kernel, device):
    (q, k, rpb), (_, v) = operands(device, (6, 7), (3, 3), torch.float32, heads=2)
    weights = kernel.functional.na2d_qk(q * 0.25, k, 3, 2, rpb=rpb).softmax(-1)
    fused = kernel.na2d(*(x.movedim(1, -2) for x in (q, k, v)), 3, dilation=2, rpb=rpb)
    torch.testing.assert_close(kernel.functional.na2d_av(weights, v, 3, 2), fused.movedim(-2, 1))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_name(kernel, rank):
    window, dilation, old = ((5, 3, 3), (1, 2, 2), (5, 3, 1, 2)) if rank == 3 else ((3,) * rank, 2, (3, 2))
    (q, k, rpb), (weights, v) = operands("cpu", (7,) * rank, window, torch.float64)
    biased = reference.window_scores(q, k, window, dilation, rpb=rpb)
    sums = reference.window_sums(weights, v, window, dilation)
    qkrpb, qk, av = (getattr(kernel.functional, f"natten{rank}d{name}") for name in ("qkrpb", "qk", "av"))
    torch.testing.assert_close(
        [qk(q, k, *old), qkrpb(q, k, None, *old)], [reference.window_scores(q, k, window, dilation)] * 2
    )
    calls = [(old, {})]
    if rank < 3:
        calls += [((3,), {"dilation": 2}), ((), {"kernel_size": 3, "dilation": 2})]
        torch.testing.assert_close(getattr(kernel.functional, f"na{rank}d_qk_with_bias")(q, k, rpb, 3, 2), biased)
    for sizes, named in calls:
        torch.testing.assert_close([qkrpb(q, k, rpb, *sizes, **named), av(weights, v, *sizes, **named)], [biased, sums])


def test_higher_derivatives(kernel):
    (q, k, rpb), (_, v) = operands("cpu", (5,), (3,), torch.float64, dim=2)
    scores, sums = ours(kernel, (3,), 1, True)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    assert torch.autograd.gradgradcheck(lambda q, k, v: sums(scores(q, k, rpb).softmax(-1), v), leaves)
    (grad,) = torch.autograd.grad(scores(q, k, rpb.requires_grad_()).exp().sum(), rpb, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"second-order .* rpb"):
        grad.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        scores(forward_ad.make_dual(q, k), k, rpb)


def test_mixed_dtypes(kernel, device):
    (q, k, rpb), (weights, v) = operands(device, (9,), (3,), torch.float32)
    scores, sums = ours(kernel, (3,))
    with torch.autocast(device, torch.bfloat16):
        actual = [scores(q, k, rpb), sums(weights, v)]
    assert_same_bits(actual, [scores(q.bfloat16(), k.bfloat16(), rpb), sums(weights, v.bfloat16())])
    assert with_gradients(scores, [q.half(), k.half(), rpb.double()])[-1].dtype == torch.float64


def test_an_empty_batch(kernel, device):
    inputs = operands(device, (5, 5), (3, 3), batch=0)
    scores, sums = (with_gradients(*each) for each in zip(ours(kernel, (3, 3)), inputs, strict=True))
    assert (scores[0].shape, sums[0].shape) == ((0, 1, 5, 5, 9), (0, 1, 5, 5, 16))
    assert_same_bits(scores[-1], torch.zeros_like(inputs[0][-1]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_compile(kernel, device, tmp_path):
    copy = load_copy(Path(kernel.__file__).parent, tmp_path, f"_natten_unfused_{device}")
    scores, sums = ours(copy, (3, 3), 1, (True, False))
    (q, k, rpb, extra), (_, v, _) = operands(device, (5, 6), (3, 3), torch.float32, heads=2, extras=2)

    def attention(q, k, v, rpb, extra):
        return sums(scores(q, k, rpb, extra).softmax(-1), v, extra)

    compiled = torch.compile(attention, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    inputs = [q, k, v, rpb, extra]
    torch.testing.assert_close(
        with_gradients(compiled, inputs), with_gradients(attention, inputs), rtol=1e-4, atol=1e-4
    )


X = torch.zeros(2, 4, 6, 8, 16)
W = torch.zeros(2, 4, 6, 8, 9)
DINAT = torch.zeros(2, 6, 4, 4, 16).transpose(1, 2)  # Its grid is as wide as it has heads, so the shape looks right.


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("na2d_qk", (X, X, 4), ValueError, "kernel_size must be odd, but axis 0 has 4"),
        ("na2d_qk", (X, X, 3, 3), ValueError, "axis 0 has length 6 and kernel_size 3 x dilation 3"),
        ("na2d_qk", (X[0], X[0], 3), ValueError, "query is .* heads-first"),
        ("na1d_qk", (X, X, 3), ValueError, "query is .* heads-first"),
        ("na2d_qk", (X.movedim(1, 3), X.movedim(1, 3), 5), ValueError, "key is .* heads-first"),
        ("natten2dqkrpb", (X.movedim(1, 3), X.movedim(1, 3), torch.zeros(4, 5, 5), 3, 1), ValueError, "heads-first"),
        ("natten2dqkrpb", (DINAT, DINAT, torch.zeros(4, 5, 5), 3, 1), ValueError, "key has the strides .* heads-first"),
        ("natten2dqkrpb", (X, None, None, 3, 1), TypeError, "key must be a tensor"),
        ("na2d_qk", (X, None, 3), TypeError, "key must be a tensor"),
        ("na2d_qk", (X, X[:, :2], 3), ValueError, "key and query .* heads"),
        ("na2d_qk", (X, X[..., :8], 3), ValueError, "key and query .* head dim"),
        ("na2d_qk", (X, X.half(), 3), ValueError, "query and key .* dtype"),
        ("na2d_qk", (X.int(), X.int(), 3), NotImplementedError, "key must be bfloat16"),
        ("na2d_qk", (X, X, 3, 1, X[:, :, 0, :, :8]), ValueError, r"additional_keys must be \[2, 4, tokens, 16\]"),
        ("na2d_qk_with_bias", (X, X, torch.zeros(4, 5, 7), 3), ValueError, r"bias must have shape \[4, 5, 5\]"),
        ("na2d_av", (W, X, 5), ValueError, "attn must end in 25 weights"),
        ("na2d_av", (W, X, 3, 1, X[:, :, 0]), ValueError, "and 8 for additional_values"),
        ("na2d_av", (W.int(), X, 3), ValueError, "attn and value .* dtype"),
        ("na2d_av", (W, X.to("meta"), 3), ValueError, "attn and value .* device"),
        ("natten2dav", (W, X, 1), TypeError, "missing 1 required positional argument"),
        ("natten2dqkrpb", (X, X, torch.zeros(4, 5, 5), 1), TypeError, "missing 1 required positional argument"),
    ],
)
def test_bad_arguments(kernel, name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(kernel.functional, name)(*arguments)
