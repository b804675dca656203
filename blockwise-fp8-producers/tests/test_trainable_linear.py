"""`linear`, and its gradients."""

import pytest
import torch
from linear_support import E8M0, assert_rows_close, on, random_weight
from support import assert_same
from test_torch_policy import TRACERS, traced
from torch.utils.checkpoint import checkpoint

# The weight is rounded to the gradient's dtype, and so is the result.
GRADIENT_TOLERANCES = {torch.bfloat16: 0.006, torch.float16: 0.0008}


@pytest.mark.kernels_ci
@pytest.mark.parametrize(
    ("dtype", "scales_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.bfloat16), (torch.bfloat16, E8M0)],
)
def test_the_result_and_the_gradients(kernel, path, monkeypatch, dtype, scales_dtype):
    monkeypatch.setattr(kernel._route.trainable, "WIDENED_ELEMENTS", 2 * 128 * 200)
    *weight, w = on(path, *random_weight(200, 384, dtype=scales_dtype))
    x = torch.randn(2, 5, 384).to(path, dtype).requires_grad_()
    bias = torch.randn(200).to(path).requires_grad_()
    grad = torch.randn(200, 5, 2).to(path, dtype).permute(2, 1, 0)
    out = kernel.linear(x, *weight, bias)
    assert_same([out], [kernel.fp8_linear(*kernel.quantize_fp8_block128_bf16(x), *weight, bias, out_dtype=dtype)])
    grad_x, grad_bias = torch.autograd.grad(out, (x, bias), grad)
    assert (grad_x.dtype, grad_bias.dtype) == (dtype, torch.float32)
    assert_rows_close(grad_x, grad.double() @ w, GRADIENT_TOLERANCES[dtype])
    assert_rows_close(grad_bias, grad.double().sum((0, 1)))


def test_a_weight_that_is_a_view(kernel, path):
    weight, scales, w = on(path, *random_weight(136, 256))
    x = torch.randn(3, 256).to(path, torch.bfloat16).requires_grad_()
    kernel.linear(x, weight.T.contiguous().T, scales.T.contiguous().T).sum().backward()
    assert_rows_close(x.grad, w.sum(0).expand(3, -1), GRADIENT_TOLERANCES[x.dtype])


def test_no_rows(kernel, path):
    x = torch.empty(0, 128, device=path, dtype=torch.bfloat16, requires_grad=True)
    bias = torch.ones(8, device=path, requires_grad=True)
    kernel.linear(x, *on(path, *random_weight(8, 128)[:2]), bias).sum().backward()
    assert x.grad.shape == (0, 128) and bias.grad.tolist() == [0] * 8


@pytest.mark.parametrize("how", [*TRACERS, "checkpoint"])
def test_a_traced_call_has_the_same_gradients(kernel, device, how):
    weight = on(device, *random_weight(136, 256)[:2])

    def layer(x, bias):
        return kernel.linear(x, *weight, bias)

    leaves = on(device, torch.randn(4, 256).bfloat16(), torch.randn(136))
    function = traced(how, layer, leaves)
    leaves = [x.requires_grad_() for x in leaves]
    out = checkpoint(layer, *leaves, use_reentrant=False) if how == "checkpoint" else function(*leaves)
    grad = torch.randn_like(out)
    wanted = torch.autograd.grad(layer(*leaves), leaves, grad)
    torch.testing.assert_close(torch.autograd.grad(out, leaves, grad), wanted)


@pytest.mark.parametrize("how", ["eager", "compile"])
@pytest.mark.parametrize("place", [0, 1], ids=["codes", "scales"])
def test_a_weight_that_is_not_frozen_raises_in_backward(kernel, device, how, place):
    weight = on(device, *random_weight(64, 128)[:2])
    x = torch.randn(3, 128).to(device, torch.bfloat16).requires_grad_()
    wanted = kernel.linear(x, *weight)
    weight[place].requires_grad_()
    out = traced(how, kernel.linear, [x, *weight])(x, *weight)
    assert_same([out], [wanted])
    if how == "eager":  # A backward pass that does not ask for the weight's gradient works.
        assert_same(torch.autograd.grad(out.sum(), x, retain_graph=True), torch.autograd.grad(wanted.sum(), x))
    with pytest.raises(NotImplementedError, match=r"weight_codes and weight_scales .* requires_grad_\(False\)"):
        out.sum().backward()


def test_a_weight_that_changed_since_the_forward_pass_is_noticed(kernel, device):
    weight, scales = on(device, *random_weight(64, 128)[:2])
    out = kernel.linear(torch.randn(3, 128).to(device, torch.bfloat16).requires_grad_(), weight, scales)
    scales.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_second_derivative_raises(kernel, device):
    x = torch.randn(3, 128).to(device, torch.bfloat16).requires_grad_()
    out = kernel.linear(x, *on(device, *random_weight(64, 128)[:2]))
    (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="the derivative of the gradient of linear"):
        grad.sum().backward()


def test_autocast_takes_an_fp32_input(kernel, device):
    *weight, w = on(device, *random_weight(64, 128))
    x = torch.randn(3, 128).to(device).requires_grad_()
    with pytest.raises(ValueError, match=r"^input must be torch\.bfloat16 or torch\.float16"):
        kernel.linear(x, *weight)
    with torch.autocast(device, torch.bfloat16):
        out = kernel.linear(x, *weight)
        out.sum().backward()
    assert_same([out], [kernel.linear(x.bfloat16(), *weight)])
    assert_rows_close(x.grad, w.sum(0).expand(3, -1), GRADIENT_TOLERANCES[torch.bfloat16])


def test_lora_learns_through_frozen_layers(kernel, device):
    """The adapter is on the first layer, so all that it learns comes through the second."""
    first, second = (kernel.quantize_weight_fp8_block128(torch.randn(128, 128).to(device) / 11) for _ in range(2))
    x = torch.randn(64, 128).to(device, torch.bfloat16)
    down = torch.randn(128, 4).to(device) / 11
    up = torch.zeros(4, 128, device=device, requires_grad=True)

    def model(up):
        hidden = kernel.linear(x, *first) + (x.float() @ down @ up).bfloat16()
        return kernel.linear(hidden.tanh(), *second).float()

    target = model(torch.randn_like(up) / 2)
    optimiser = torch.optim.Adam([up], lr=0.05)
    losses = []
    for _ in range(80):
        optimiser.zero_grad()
        losses.append((model(up) - target).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.03 * losses[0]
