"""The versions of each op, and what they must give."""

import os
import sys
from importlib import import_module
from types import SimpleNamespace

import kernels
import numpy
import pytest
import torch
from loading import PROJECT
from packaging.version import Version

OPS = ["vector_add", "row_softmax", "transpose"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# The Hub's loader has taken the name `kernels`, so `kernels.triton` goes inside it.
sys.path.append(str(PROJECT))
kernels.__path__.append(str(PROJECT / "kernels"))


def version(name, kernel):
    language, device = name.split("-")
    if language != "hub" and not (PROJECT / "reference").is_dir():
        pytest.skip("kernel-builder copies only the Hub package")
    if language == "triton":
        triton = pytest.importorskip("triton")
        if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("the GPU runs this code instead")
        if (
            device == "cpu"
            and Version(triton.__version__) < Version("3.7.1")
            and Version(numpy.__version__).release >= (2, 4)
        ):
            pytest.skip("this Triton's interpreter needs numpy below 2.4")
    modules = {"torch": "reference.torch_", "triton": "kernels.triton."}
    functions = {
        op: getattr(kernel, op)
        if language == "hub"
        else getattr(import_module(modules[language] + op), f"{language}_{op}")
        for op in OPS
    }
    return SimpleNamespace(language=language, device=device, **functions)


def inputs_for(op, shape, device, dtype=torch.float32, spread=3):
    return [(spread * torch.randn(shape)).to(dtype).to(device) for _ in range(2 if op == "vector_add" else 1)]


def exact(op, x, y=None):
    """In fp64 and NumPy, which share nothing with any version."""
    x = x.detach().cpu().double().resolve_neg().numpy()
    with numpy.errstate(all="ignore"):
        if op == "vector_add":
            return torch.as_tensor(x + y.detach().cpu().double().resolve_neg().numpy())
        if op == "transpose":
            return torch.from_numpy(x.T.copy())
        weights = numpy.exp(x - x.max(1, keepdims=True, initial=-numpy.inf))
        return torch.from_numpy(weights / weights.sum(1, keepdims=True))


def assert_right(op, out, *inputs, sum_error=0):
    """Only the softmax may differ from the exact result, rounded."""
    wanted, dtype = exact(op, *inputs), inputs[0].dtype
    assert (out.shape, out.dtype, out.device) == (wanted.shape, dtype, inputs[0].device)
    assert out.is_contiguous()
    if op != "row_softmax":
        torch.testing.assert_close(out.cpu(), wanted.to(dtype), rtol=0, atol=0, equal_nan=True)
        return
    # Relative to each element, however small: fp32 arithmetic, whose error grows with the exponent, then one rounding.
    limits, got = torch.finfo(dtype), out.cpu().double()
    exponent = -wanted.clamp(min=1e-40).log()
    underflow = max(limits.tiny * limits.eps / 2, torch.finfo(torch.float32).tiny)
    allowed = wanted * (2e-6 + sum_error + 2e-7 * exponent + limits.eps / 2) + underflow
    assert torch.equal(got.isnan(), wanted.isnan())
    excess = ((got - wanted).abs() / allowed).nan_to_num(0, posinf=torch.inf)
    assert (excess <= 1).all(), (
        f"off by {excess.max():.2f} of the limit at {divmod(int(excess.argmax()), out.shape[1])}"
    )


def run_and_check(ops, op, *inputs):
    before = [x.clone() for x in inputs]
    out = getattr(ops, op)(*inputs)
    # torch's CPU softmax adds a row up in a few long fp32 chains. Our versions get no such allowance.
    drifts = (op, ops.language, ops.device) == ("row_softmax", "torch", "cpu")
    assert_right(op, out, *before, sum_error=1e-10 * out.shape[1] if drifts else 0)
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0, equal_nan=True)
    assert not out.numel() or all(out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr() for x in inputs)
    return out
