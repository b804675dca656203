"""The position bias, the padding mask and circular axes."""

from functools import partial

import pytest
import torch
from cases import embedded, geometries
from common.loading import deterministic, internal
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    assert_same_bits,
    bind,
    check,
    force_small_boxes,
    force_tiles,
    random_inputs,
    table,
    with_gradients,
)


@pytest.fixture(params=["floats", "exact"])
def either_sum(request):
    """The two ways to sum the bias's gradient."""
    with deterministic(request.param == "exact"):
        yield


def padding(q, share=0.4):
    return torch.rand(q.shape[:-2], device=q.device) < share


def positions(device, length):
    """Inputs whose output is the mean of the positions that a query sees."""
    q = torch.zeros(1, length, 1, 16, device=device)
    return q, q, q + torch.arange(length, device=device)[:, None, None]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("shard", range(2))
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_options(kernel, device, monkeypatch, request, rank, shard):
    on_triton = device == "cuda" or "interpreter" in request.fixturenames
    if shard:
        force_small_boxes(kernel, monkeypatch, 32, on_triton)
    mostly = st.sampled_from([True, True, False])

    @settings(max_examples=5 if on_triton else 40)
    @given(geometries(rank, wrap=True), mostly, mostly, st.sampled_from([None, None, 3]), st.sampled_from(DTYPES[:2]))
    def run(geometry, biased, padded, extras, half):
        torch.manual_seed(0)
        (grid, window), dtype = geometry, half if on_triton else torch.float64
        inputs = random_inputs(device, grid, heads=1, extras=extras, dtype=dtype)
        inputs += [table(inputs[0], *window["kernel_size"], dtype=dtype)] * biased
        check(kernel, inputs, **window, key_padding_mask=padding(inputs[0]) if padded else None)

    run()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_options_at_once(kernel, device, dtype):
    inputs = random_inputs(device, (6, 7), batch=2, heads=2, kv_heads=1, dim=24, v_dim=40, extras=5, dtype=dtype)
    inputs.append(embedded(table(inputs[0], 3, 4)).mT)
    mask = padding(inputs[0]).mT.contiguous().mT
    check(kernel, inputs, (4, 3), -0.3, mask, stride=(3, 1), dilation=(1, 2), circular=True)


@pytest.mark.usefixtures("either_sum")
def test_wide_heads_and_offsets(kernel, triton_device, monkeypatch):
    force_tiles(kernel, monkeypatch, 32, 32, far=True)
    inputs = random_inputs(triton_device, (21,), heads=1, dim=136, dtype=torch.float16)
    check(kernel, [*inputs, table(inputs[0], 6)], 6, key_padding_mask=padding(inputs[0]), circular=True)


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["rpb", "key_padding_mask", "circular"])
@pytest.mark.parametrize(
    ("grid", "window", "stride", "dim"),
    [
        ((56, 56), 7, 1, 32),
        ((40, 50), 13, 1, 64),
        ((64, 64), 48, 16, 128),
        ((3000,), 2048, 1, 256),
        ((9, 14, 19), 5, 1, 64),
    ],
)
def test_tuned_tiles(kernel, grid, window, stride, dim, option):
    inputs = random_inputs("cuda", grid, batch=2, dim=dim, dtype=torch.bfloat16)
    inputs += [table(inputs[0], *[window] * len(grid))] * (option == "rpb")
    mask = padding(inputs[0]) if option == "key_padding_mask" else None
    check(kernel, inputs, window, key_padding_mask=mask, stride=stride, circular=option == "circular")


@pytest.mark.parametrize("dilation", [1, 2])
def test_the_bias_at_borders(kernel, device, dilation):
    q, rpb = torch.zeros(1, 7 * dilation, 1, 16, device=device), torch.arange(5.0, device=device)[None]
    _, lse = kernel.na1d(q, q, q, 3, dilation=dilation, rpb=rpb, return_lse=True)
    scores = torch.tensor([[2.0, 3, 4], *[[1, 2, 3]] * 5, [0, 1, 2]], device=device)
    torch.testing.assert_close(lse[0, ::dilation, 0], scores.logsumexp(1))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_a_bias_of_any_dtype(kernel, device, dtype):
    inputs = random_inputs(device, (9,), heads=1, dtype=torch.bfloat16)
    check(kernel, [*inputs, table(inputs[0], 3, dtype=dtype)], 3)


@pytest.mark.parametrize("shift", [-200, 200])
def test_a_bias_beyond_the_range_of_exp(kernel, device, shift):
    inputs = random_inputs(device, (9,), dtype=torch.bfloat16)
    check(kernel, [*inputs, table(inputs[0], 3) + shift], 3, key_padding_mask=padding(inputs[0]))


def test_a_bias_of_minus_infinity_hides_a_key(kernel, device):
    rpb = torch.tensor([[0, 0, -torch.inf, 0, 0]], device=device)
    out, *grads = with_gradients(bind(kernel.na1d, 3), [*positions(device, 5), rpb])
    assert out[0, :, 0, 0].tolist() == [1.5, 1, 2, 3, 2.5]
    assert all(x.isfinite().all() for x in grads)


def test_a_frozen_bias_and_a_bias_trained_alone(kernel, device):
    q, k, v = random_inputs(device, (9,), dtype=torch.float16)
    rpb = table(q, 3)
    with deterministic():
        *others, grad_rpb = with_gradients(bind(kernel.na1d, 3), [q, k, v, rpb])
        torch.testing.assert_close(with_gradients(bind(kernel.na1d, 3, rpb=rpb), [q, k, v]), others)
        assert_same_bits(with_gradients(lambda rpb: kernel.na1d(q, k, v, 3, rpb=rpb), [rpb])[1], grad_rpb)


@pytest.mark.usefixtures("either_sum")
def test_the_bias_gradient_at_any_magnitude(kernel, device):
    inputs = random_inputs(device, (9,), dtype=torch.bfloat16)
    inputs.append(table(inputs[0], 3))
    cotangent = torch.randn_like(inputs[0])

    def gradient(factor):
        return with_gradients(bind(kernel.na1d, 3), inputs, [cotangent * factor])[-1]

    for factor in (2.0**-90, 2.0**-7, 2.0**101):
        torch.testing.assert_close(gradient(factor) / factor, gradient(1))
    cotangent[0, 4, 1, 0] = torch.inf  # which a gradient scaler must get to see
    assert gradient(1).isfinite().all(1).tolist() == [True, False]


@pytest.mark.gpu
def test_the_bias_gradient_repeats_bit_for_bit_on_request(kernel):
    inputs = random_inputs("cuda", (56, 56), batch=16, heads=4, dim=32, dtype=torch.bfloat16)
    inputs.append(table(inputs[0], 7, 7))
    step = partial(with_gradients, bind(kernel.na2d, 7), inputs, inputs[:1])
    in_any_order = step()[-1]
    with deterministic():
        first, *later = (step() for _ in range(4))
    assert_same_bits(later, [first] * 3)
    assert (in_any_order - first[-1]).norm() < 1e-5 * first[-1].norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_padded_keys_may_hold_anything(kernel, device, dtype):
    q, k, v = random_inputs(device, (6, 7), dtype=dtype, heads=1)
    mask, rpb = padding(q), table(q, 3, 3)
    mask[:, 3:] = True
    function = bind(kernel.na2d, 3, key_padding_mask=mask, return_lse=True)
    with deterministic():
        expected = with_gradients(function, [q, k, v, rpb])
        k[mask], v[mask] = torch.nan, torch.inf
        out, lse, _, grad_k, grad_v, _ = actual = with_gradients(function, [q, k, v, rpb])
    assert_same_bits(actual, expected)
    assert not any(x.any() for x in (out[:, 4:], grad_k[mask], grad_v[mask]))
    assert (lse[:, 4:] == -torch.inf).all()


@pytest.mark.parametrize(("masks", "stride"), [("always", 1), ("edges", 1), ("never", (4, 8))])
def test_padding_with_each_kind_of_window_mask(kernel, triton_device, monkeypatch, masks, stride):
    """At a stride of the window, the boxes fit it exactly."""
    force_tiles(kernel, monkeypatch, 32, 32, masks=masks)
    inputs = random_inputs(triton_device, (8, 8), heads=1, dtype=torch.bfloat16)
    check(kernel, inputs, (4, 8), -0.3, padding(inputs[0]), stride=stride)


def test_padding_does_not_move_windows(kernel, device):
    mask = torch.tensor([[False, True, False, False, True, True, True]], device=device)
    out = kernel.na1d(*positions(device, 7), 3, key_padding_mask=mask)
    assert out[0, :, 0, 0].tolist() == [1, 1, 2.5, 2.5, 3, 0, 0]


@pytest.mark.parametrize(
    ("length", "window", "sums"),
    [
        (5, {}, [4 + 0 + 1, 3, 6, 9, 3 + 4 + 0]),
        (7, {"dilation": 2}, [5 + 0 + 2, 6 + 1 + 3, 6, 9, 12, 3 + 5 + 0, 4 + 6 + 1]),
        (6, {"stride": 2}, [3, 3, 9, 9, 4 + 5 + 0, 4 + 5 + 0]),
    ],
)
def test_circular_windows_wrap_around(kernel, device, length, window, sums):
    out = kernel.na1d(*positions(device, length), 3, **window, circular=True)
    assert (out[0, :, 0, 0] * 3).tolist() == pytest.approx(sums)


def test_circular_attention_commutes_with_rolling(kernel, device):
    inputs = random_inputs(device, (5, 11), heads=1)
    function = bind(kernel.na2d, (4, 3), dilation=(1, 3), circular=True, rpb=table(inputs[0], 4, 3))
    rolled = function(*(x.roll((2, 5), (1, 2)) for x in inputs))
    torch.testing.assert_close(rolled, function(*inputs).roll((2, 5), (1, 2)))


def test_options_are_not_mistaken_for_an_earlier_call(kernel, triton_device):
    q, k, v = random_inputs(triton_device, (9,), dtype=torch.float16)
    choices = [{}, {"rpb": table(q, 3)}, {"rpb": table(q, 3)}, {"key_padding_mask": padding(q)}, {"circular": True}]
    repeated = [kernel.na1d(q, k, v, 3, **options) for options in choices for _ in range(3)][2::3]
    for options, actual in zip(choices, repeated, strict=True):
        internal(kernel, "_common.prepared").known.clear()
        assert_same_bits(actual, kernel.na1d(q, k, v, 3, **options))


def test_an_empty_batch(kernel, device):
    inputs = random_inputs(device, (9,), batch=0)
    function = bind(kernel.na1d, 3, key_padding_mask=padding(inputs[0]), circular=True)
    assert_same_bits(with_gradients(function, [*inputs, table(inputs[0], 3)])[-1], torch.zeros(2, 5, device=device))
