"""Compilers and tracers, and the ways to import the package."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from common.loading import internal, load_copy
from support import assert_same_bits, bind, random_inputs, with_gradients
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def layer(kernel):
    def run(q, k, v, extra_k, extra_v):
        extras = {"additional_keys": extra_k, "additional_values": extra_v}
        out, lse = kernel.na2d(q * 2, k, v, (q.shape[1], 3), (1, 2), is_causal=(True, False), return_lse=True, **extras)
        lengths = torch.full((2,), 2, dtype=torch.int32, device=q.device)
        far = kernel.attention(
            q.flatten(1, 2), extra_k, extra_v, seqlens_Q=9 * lengths, seqlens_KV=lengths, return_lse=True
        )
        return kernel.merge_attentions([out.flatten(1, 2), far[0]], [lse.flatten(1, 2), far[1]])

    return run


def inputs(device):
    return random_inputs(device, (4, 9), heads=2, kv_heads=1, v_dim=8, extras=4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_fullgraph_equals_eager(kernel, device, dynamic):
    backend = "inductor" if device == "cuda" else "aot_eager"  # On the CPU, Inductor needs a C++ compiler.
    compiled, arguments = torch.compile(layer(kernel), fullgraph=True, dynamic=dynamic, backend=backend), inputs(device)
    torch.testing.assert_close(with_gradients(compiled, arguments), with_gradients(layer(kernel), arguments))


@pytest.mark.parametrize("dynamic", [False, True])
def test_fullgraph_with_a_bias_padding_and_a_circular_axis(kernel, device, dynamic):
    arguments = [*inputs(device), torch.randn(2, 5, 5, device=device)]
    function = bind(kernel.na2d, 3, key_padding_mask=torch.rand(1, 4, 9, device=device) < 0.3, circular=(False, True))
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)
    torch.testing.assert_close(with_gradients(compiled, arguments), with_gradients(function, arguments))


def test_new_grids_settle_on_one_dynamic_graph(kernel):
    counter, module = CompileCounter(), kernel.NeighborhoodAttention2D(8, 2, 3, qk_scale=np.sqrt(0.3))
    compiled = torch.compile(module, fullgraph=True, backend=counter)
    with torch.autocast("cpu"):
        for side in range(4, 12):
            x = torch.randn(1, side, side + 1, 8)
            assert_same_bits(compiled(x), module(x))
    assert counter.frame_count == 2


def test_two_revisions_compile_in_one_process(kernel, tmp_path):
    arguments = inputs("cpu")
    for name in ("_natten_one", "_natten_two"):
        revision = load_copy(Path(kernel.__file__).parent, tmp_path, name)
        compiled = torch.compile(bind(revision.na2d, 3), fullgraph=True, backend="aot_eager")
        assert_same_bits(with_gradients(compiled, arguments), with_gradients(bind(kernel.na2d, 3), arguments))
    leaves = [x.requires_grad_() for x in arguments]
    settings = [3, 1, 1, 0, 0, 0] * 2, 0.3, False, True
    torch.library.opcheck(torch.ops._natten_two.forward.default, (*leaves, *[None] * 6, *settings))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda module, x: make_fx(module)(x),
        lambda module, x: make_fx(module, pre_dispatch=True)(x),
        lambda module, x: torch.export.export(module, (x,)).module(),
        pytest.param(
            lambda module, x: torch.jit.trace(module, x),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace"),
        ),
    ],
    ids=["make_fx", "pre_dispatch", "export", "jit"],
)
def test_tracers_record_the_call(kernel, device, trace):
    module = kernel.NeighborhoodAttention1D(16, 1, 3).to(device)
    traced_on, x = torch.randn(2, 1, 9, 16, device=device)
    assert_same_bits(trace(module, traced_on)(x), module(x))
    # Inference that has already run eagerly, and has a guard.
    internal(kernel, "_common.prepared").known.clear()
    expected = module.requires_grad_(False)(x)
    traced = trace(module, traced_on)
    assert "natten" in str(getattr(traced, "inlined_graph", traced.graph))
    assert_same_bits(traced(x), expected)


def test_the_backward_of_an_eager_call_can_be_traced(kernel, device):
    q, k, v = random_inputs(device, (9,))
    out = kernel.na1d(q.requires_grad_(), k, v, 3)

    def backward(grad):
        return torch.autograd.grad(out, q, grad, retain_graph=True)

    assert_same_bits(make_fx(backward)(-v)(v), backward(v))


def test_meta_tensors_give_shapes(kernel):
    out, lse = bind(kernel.na2d, 3, return_lse=True)(*inputs("meta"))
    assert (out.shape, lse.shape, out.is_meta) == ((1, 4, 9, 2, 8), (1, 4, 9, 2), True)


def test_a_build_on_the_path_imports_as_natten(kernel, tmp_path):
    program = (
        "import sys, torch; sys.path.insert(0, sys.argv[1]); from natten.functional import na2d; import natten;"
        "from natten.types import KernelSchedule;"
        "x = torch.ones(1, 3, 3, 1, 4);"
        "print(natten.na2d is na2d, 'triton' in sys.modules, na2d(x, x, x, 2).sum().item())"
    )
    command = [sys.executable, "-c", program, Path(kernel.__file__).parent]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == ["True", "False", "36.0"]


@pytest.mark.gpu
def test_reduce_overhead_as_the_first_call(kernel, tmp_path):
    fresh = load_copy(Path(kernel.__file__).parent, tmp_path, "_natten_graphed")
    compiled = torch.compile(bind(fresh.na2d, 3), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        arguments = inputs("cuda")
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_bits(with_gradients(compiled, arguments), with_gradients(bind(kernel.na2d, 3), arguments))
