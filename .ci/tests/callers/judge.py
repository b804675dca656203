"""Runs one model twice: as its package wrote it, and with natten's functions replaced by the plain reference."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 1e-4  # of a tensor's largest element, in fp32
reference = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "natten/torch-ext/natten/_reference.py")))
torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)


def plain_qkrpb(query, key, rpb, kernel_size, dilation):
    return reference.window_scores(query, key, kernel_size, dilation, rpb=rpb)


def plain_na(query, key, value, kernel_size, scale, backend):
    mask = reference.neighborhood_mask(query.shape[1:-2], kernel_size)
    return reference.masked_attention(query, key, value, mask, scale)[0]


def results(model, forward, x):
    torch.manual_seed(1)  # for dropout and noise
    leaves = {"input": x.detach().requires_grad_(), **dict(model.named_parameters())}
    out = forward(leaves["input"])
    grads = torch.autograd.grad(out, list(leaves.values()), torch.randn_like(out), allow_unused=True)
    return out.detach(), {name: grad for name, grad in zip(leaves, grads, strict=True) if grad is not None}


def compare(model, forward, shape, owners, **plain):
    """Assert that the output and every gradient stay the same when `plain` replaces attributes of the `owners`."""
    with torch.no_grad():
        for name, parameter in model.to(DEVICE).named_parameters():
            if name.endswith("rpb"):  # They start at zero, which would hide a bias that is misplaced.
                parameter.normal_()
    x = torch.randn(shape, device=DEVICE)
    out, grads = results(model, forward, x)
    plain = {name: mock.Mock(side_effect=function) for name, function in plain.items()}
    for owner in owners:
        vars(owner).update(plain)
    wanted_out, wanted_grads = results(model, forward, x)
    assert all(function.called for function in plain.values()) and grads.keys() == wanted_grads.keys()

    # The gradient of the keys' bias is zero but for rounding.
    floor = 0.01 * torch.stack([grad.abs().max() for grad in wanted_grads.values()]).median()
    errors = {
        name: (grads[name] - grad).abs().max() / grad.abs().max().clamp(min=floor)
        for name, grad in wanted_grads.items()
    }
    output_error = (out - wanted_out).abs().max() / wanted_out.abs().max()
    wrong = {name: float(error) for name, error in {"output": output_error, **errors}.items() if not error < TOLERANCE}
    assert not wrong, wrong
    print(f"agrees on {DEVICE}: output to {output_error:.0e}, {len(errors)} gradients to {max(errors.values()):.0e}")
