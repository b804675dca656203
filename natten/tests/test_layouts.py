"""Views, empty tensors and huge ones."""

import pytest
import torch
from cases import VIEWS, embedded
from common.loading import deterministic, internal
from support import assert_same_bits, bind, check, random_inputs, with_gradients
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.mark.parametrize("name", VIEWS)
def test_views_equal_copies(kernel, device, name):
    inputs = random_inputs(device, (5, 9), extras=2, dtype=torch.float16)
    function = bind(kernel.na2d, 3, return_lse=True)
    cotangents = [torch.randn_like(x) for x in function(*inputs)]
    expected = with_gradients(function, inputs, cotangents)
    actual = with_gradients(function, [VIEWS[name](x) for x in inputs], [VIEWS[name](x) for x in cotangents])
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)  # The tiles may differ.


@pytest.mark.gpu
@pytest.mark.parametrize("name", VIEWS)
def test_views_under_a_large_window(kernel, name):
    inputs = random_inputs("cuda", (12, 20, 21), batch=2, dim=64, dtype=torch.bfloat16)
    check(kernel, [VIEWS[name](x) for x in inputs], (9, 16, 15))


def test_partial_tiles_amid_nan(kernel, device):
    inputs = random_inputs(device, (5, 7, 9), heads=1, dtype=torch.float16)
    check(kernel, [embedded(x) for x in inputs], (2, 3, 4), is_causal=(True, False, False))


def test_broadcast_inputs(kernel, device):
    q, k, v, extra_k, extra_v = random_inputs(device, (6, 6), batch=2, extras=2, dtype=torch.float16)
    check(kernel, [q, k[:1].expand_as(k), v[..., :1, :].expand_as(v), extra_k[:1].expand_as(extra_k), extra_v], 3)


@pytest.mark.parametrize("kept", [(), (16,)])
def test_gradients_with_strides_of_zero(kernel, device, kept):
    inputs = random_inputs(device, (6, 6), dtype=torch.float16)
    function = bind(kernel.na2d, 3, return_lse=True)
    out, lse = function(*inputs)
    cotangents = [out.new_ones(kept).expand_as(out), lse.new_ones(()).expand_as(lse)]
    dense = [x.contiguous() for x in cotangents]
    torch.testing.assert_close(with_gradients(function, inputs, cotangents), with_gradients(function, inputs, dense))


@pytest.mark.parametrize(
    "lazy", [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape, device=x.device)], ids=["negated", "zero"]
)
def test_gradients_whose_memory_does_not_hold_their_values(kernel, device, lazy):
    """`sgn` and `conj` make such tensors."""
    inputs, function = random_inputs(device, (6, 6)), bind(kernel.na2d, 3, return_lse=True)
    cotangents = [lazy(torch.randn_like(x)) for x in function(*inputs)]
    dense = [torch.zeros(x.shape, device=device).add_(x) for x in cotangents]
    torch.testing.assert_close(with_gradients(function, inputs, cotangents), with_gradients(function, inputs, dense))


def test_saved_tensors_may_come_back_in_another_layout(kernel, device):
    inputs, function = random_inputs(device, (6, 6)), bind(kernel.na2d, 3)
    expected = with_gradients(function, inputs)
    with torch.autograd.graph.saved_tensors_hooks(VIEWS["heads first"], lambda x: x):
        torch.testing.assert_close(with_gradients(function, inputs), expected)


def test_a_call_is_not_mistaken_for_the_one_before(kernel, device):
    """All have the same settings, and differ from the first in one thing."""
    q, k, v = random_inputs(device, (6, 6), dtype=torch.float16)
    expected = kernel.na2d(q, k, v, 3)
    for name, view in VIEWS.items():
        torch.testing.assert_close(kernel.na2d(q, view(k), v, 3), expected, rtol=2e-3, atol=2e-3, msg=name)
    assert_same_bits(kernel.na2d(q, k, torch._neg_view(-v), 3), expected)
    assert_same_bits(kernel.na2d(q, k, v[..., :8], 3), expected[..., :8])
    assert kernel.na2d(q.float(), k.float(), v.float(), 3).dtype == torch.float32
    assert kernel.na2d(q, k, v.clone().requires_grad_(), 3).requires_grad
    assert len(kernel.na2d(q, k, v, 3, return_lse=True)) == 2
    with torch.autocast(device, torch.bfloat16):
        assert kernel.na2d(q, k, v, 3).dtype == torch.bfloat16
    traced = make_fx(lambda *x: kernel.na2d(*x, 3))(q, k, v)
    assert_same_bits(traced(q, k, -v), -expected)


def test_an_empty_batch(kernel, device):
    inputs = random_inputs(device, (4, 5), batch=0, v_dim=8, extras=3)
    results = with_gradients(bind(kernel.na2d, 3, return_lse=True), inputs)
    assert [x.shape for x in results] == [(0, 4, 5, 2, 8), (0, 4, 5, 2), *(x.shape for x in inputs)]
    out, lse = kernel.merge_attentions([results[0].flatten(1, 2)] * 2, [results[1].flatten(1, 2)] * 2)
    assert (out.shape, lse.shape) == ((0, 20, 2, 8), (0, 20, 2))


@pytest.mark.gpu
def test_more_programs_than_a_grid_axis_holds(kernel):
    inputs = random_inputs("cuda", (8,), batch=70_000, extras=1, dtype=torch.float16)
    function, cotangent = bind(kernel.na1d, 3, dilation=2), torch.randn_like(inputs[0])
    halves = [
        with_gradients(function, [x[half] for x in inputs], [cotangent[half]])
        for half in (slice(35_000), slice(35_000, None))
    ]
    assert_same_bits(with_gradients(function, inputs, [cotangent]), [torch.cat(x) for x in zip(*halves, strict=True)])


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "grid", "window"), [(1, (105_000,), 9), (1, (105_000,), 2048), (3, (230, 230), 5)])
def test_offsets_past_2_to_the_31(kernel, batch, grid, window):
    """Two of the 56 heads of a packed projection."""
    packed = torch.empty(batch, *grid, 3, 56, 128, device="cuda", dtype=torch.bfloat16)
    inputs = [x.normal_() for x in packed[..., -2:, :].unbind(-3)]
    assert packed.numel() > 2**31
    function, cotangents = bind(kernel.na1d, window), [torch.randn_like(inputs[0])]
    compact = [x.contiguous() for x in inputs]
    with deterministic():
        expected = with_gradients(function, compact, cotangents)
        assert_same_bits(with_gradients(function, inputs, cotangents), expected)
    torch.testing.assert_close(with_gradients(function, inputs, cotangents), expected, rtol=0.02, atol=2e-3)


@pytest.mark.gpu
def test_results_past_2_to_the_31(kernel):
    tail = random_inputs("cuda", (64,), heads=128, kv_heads=1, dim=128, dtype=torch.bfloat16)
    inputs = [x.new_zeros(1, 2**17 + 64, *x.shape[2:]) for x in tail]
    for whole, end in zip(inputs, tail, strict=True):
        whole[:, -64:] = end
    function = bind(kernel.na1d, 8, stride=8)
    actual = [x[:, -64:] for x in with_gradients(function, inputs, inputs[:1])]
    assert_same_bits(actual, with_gradients(function, tail, tail[:1]))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_a_tensor_on_another_gpu(kernel):
    check(kernel, random_inputs("cuda:1", (9, 9), extras=2), 3)
    assert torch.cuda.current_device() == 0


def test_many_shapes_in_turn_make_few_guards_and_a_steady_one_gets_its_own(kernel, monkeypatch):
    dispatch, made = internal(kernel, "_route.dispatch"), []
    make = dispatch.make_guard
    monkeypatch.setattr(dispatch, "make_guard", lambda *given: made.append(1) or make(*given))
    *others, steady = ([torch.randn(1, n, 1, 8) for _ in range(3)] for n in range(4, 25))
    for qkv in 5 * others:
        kernel.na1d(*qkv, 3, scale=0.123)
    assert dispatch.MAX_GUARDS <= len(made) <= dispatch.MAX_GUARDS + 2
    for _ in range(internal(kernel, "_common.prepared").MISSES_PER_GUARD):
        expected = kernel.na1d(*steady, 3, scale=0.123)
    monkeypatch.setattr(dispatch, "_attend_in_general", None)
    assert torch.equal(kernel.na1d(*steady, 3, scale=0.123), expected)
