"""Steering the plans, making inputs, and judging outputs."""

import runpy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from common.loading import SOURCE, forget_calls, internal, make_gpu, send_to_gpu_backend, variant_under_test

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
INTERPRETED_GPU = {"capability": (8, 0)}


def pretend_gpu(kernel, patch, capability):
    send_to_gpu_backend(kernel, patch, make_gpu(kernel, capability, multiprocessors=16))


def on_each_device(name, everywhere, without_gpu):
    """Parametrize `device` and `name`. A GPU gets only some of the values, since each one compiles kernels."""
    cases = [(device, value) for device in ("cpu", "interpreter") for value in (*everywhere, *without_gpu)]
    cases += [pytest.param("cuda", value, marks=pytest.mark.gpu) for value in everywhere]
    return pytest.mark.parametrize(("device", name), cases, indirect=["device"], ids=str)


def choose_family(kernel, patch, gluon):
    """Take the Gluon kernels for every call that they can run, or for none."""
    for family in ("hopper", "strips"):
        patch(internal(kernel, f"_gpu.{family}.plan"), "pays", lambda *_: gluon)


def force_tiles(kernel, monkeypatch, rows, columns, tma=False, masks=None, **changes):
    """Replace the tuned tiles, so that small inputs reach every path. `changes` apply to the plan."""
    plan, tuning = internal(kernel, "_gpu.portable.plan"), internal(kernel, "_gpu.portable.tuning")
    tma = tma and (not torch.cuda.is_available() or torch.cuda.get_device_capability() == (9, 0))

    def planned(problem, role, gpu):
        config = plan.plan.__wrapped__(problem, role, gpu)
        if masks and config.columns.masks != "never":
            config = replace(config, columns=replace(config.columns, masks=masks))
        return replace(config, tma=tma and problem.mappable and not problem.dilated, **changes)

    monkeypatch.setattr(plan, "schedule", lambda *_: tuning.Tiles(rows, columns, 4, 2))
    monkeypatch.setattr(internal(kernel, "_gpu.portable.binding"), "plan", planned)
    forget_calls(kernel, monkeypatch.setattr)


def force_small_boxes(kernel, monkeypatch, rows, on_triton):
    """Take many small boxes instead of the tuned few."""
    monkeypatch.setattr(kernel._cpu.attention, "SIDES", {1: 5, 2: 3, 3: 2})
    if on_triton:
        force_tiles(kernel, monkeypatch, rows, 32, tma=True, masks="edges", heads_first=False)


reference = SimpleNamespace(
    **runpy.run_path(str((SOURCE if SOURCE.exists() else variant_under_test()) / "_reference.py"))
)


def random_inputs(device, grid, batch=1, heads=2, kv_heads=None, dim=16, v_dim=None, extras=None, dtype=torch.float32):
    """q, k and v, and then the additional keys and values if `extras` counts them."""
    kv_heads, v_dim = kv_heads or heads, v_dim or dim
    shapes = [(*grid, heads, dim), (*grid, kv_heads, dim), (*grid, kv_heads, v_dim)]
    if extras is not None:
        shapes += [(extras, kv_heads, dim), (extras, kv_heads, v_dim)]
    return [torch.randn(batch, *shape, dtype=dtype, device=device) for shape in shapes]


def table(q, *window, dtype=torch.float32):
    """A position bias for these queries."""
    return torch.randn(q.shape[-2], *[2 * size - 1 for size in window], dtype=dtype, device=q.device)


def bind(function, *window, **options):
    """A function of what `random_inputs` returns, perhaps followed by a bias table."""

    def call(q, k, v, *more):
        names = ["additional_keys", "additional_values"] * (len(more) // 2) + ["rpb"] * (len(more) % 2)
        return function(q, k, v, *window, **dict(zip(names, more, strict=True)), **options)

    return call


def with_gradients(function, inputs, cotangents=None):
    """The results of `function`, then the gradients of its inputs for `cotangents`, or for seeded ones."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    grads = torch.autograd.grad(results, leaves, cotangents or seeded_like(results))
    return [*(x.detach() for x in results), *grads]


def seeded_like(tensors):
    """Numbers that are the same in every dtype."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(x.shape, generator=generator).bfloat16().half().to(x) for x in tensors]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_right(function, inputs, mask, scale=None, bias_of=None, key_padding_mask=None):
    """Judge the output, lse and gradients of `function` by dense attention under `mask` in fp64.

    Weights and results are each rounded once, by half an eps at most. So a result's RMS error must be within an eps of
    its RMS, and every element within a few eps of the largest. A gradient is a difference of terms about 1 in size.
    The backward pass reads the rounded output, which is the same as shifting the lse's gradient: so does the reference.
    """

    @bind
    def dense(*qkv, rpb=None, **extras):
        bias = None if rpb is None else bias_of(rpb)
        return reference.masked_attention(*qkv, mask, scale, **extras, bias=bias, key_padding_mask=key_padding_mask)

    assert_like(function, dense, inputs)


def assert_like(function, dense, inputs, given=None):
    """Judge `function` by `dense` in fp64, as `assert_right` describes. It gets `given`, if any, as its inputs."""
    dtype = inputs[0].dtype
    actual = with_gradients(function, given or inputs)
    exact = [x.double() for x in inputs]
    grad_out, grad_lse = (x.double() for x in seeded_like(actual[:2]))
    grad_lse -= (grad_out * (actual[0] - dense(*exact)[0])).sum(-1)
    expected = with_gradients(dense, exact, [grad_out, grad_lse])
    eps = {torch.float32: 4e-6, torch.float64: 1e-13}.get(dtype, torch.finfo(dtype).eps)
    assert actual[0].is_contiguous()
    assert actual[1].dtype == torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close(actual.pop(1).double(), expected.pop(1), rtol=1e-5, atol=2e-5)
    names = ["out", "dq", "dk", "dv", *["extra dk", "extra dv"] * (len(inputs) > 4), "drpb"]
    for name, got, wanted, like in zip(names, actual, expected, [inputs[0], *inputs], strict=False):
        assert (got.shape, got.dtype, got.device) == (wanted.shape, like.dtype, wanted.device), name
        if got.numel():
            error = (got - wanted).abs()
            assert error.max() <= 2 * eps * max(wanted.abs().max(), 0.5), name
            assert error.norm() <= eps * max(wanted.norm(), 0.05 * got.numel() ** 0.5), name


def check(kernel, inputs, kernel_size, scale=None, key_padding_mask=None, **window):
    geometry = {"grid": inputs[0].shape[1:-2], "kernel_size": kernel_size, **window}
    options = {"scale": scale, "key_padding_mask": key_padding_mask, "return_lse": True}
    function = bind(kernel.neighborhood_attention_generic, kernel_size, **options, **window)
    bias_of = partial(reference.position_bias, **geometry)
    assert_right(function, inputs, reference.neighborhood_mask(**geometry), scale, bias_of, key_padding_mask)


def sample_results(kernel):
    """Return the results of a call that reaches most kinds of arithmetic in the device code."""
    torch.manual_seed(0)
    inputs = [*random_inputs("cpu", (6, 7), heads=1, dtype=torch.bfloat16), torch.randn(1, 5, 5)]
    return list(with_gradients(bind(kernel.na2d, 3, dilation=2), inputs))
