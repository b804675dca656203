import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from kernels import get_local_kernel
from support import LAYOUTS, OPS, assert_same, buffers_like, make_tensors, producer
from torch.fx.experimental.proxy_tensor import make_fx

RENAMED_OPS = """
import importlib.util, sys, torch
spec = importlib.util.spec_from_file_location("{name}", {library!r})
sys.modules[__package__ + ".{renamed}"] = importlib.util.module_from_spec(spec)
ops = torch.ops.{renamed}
add_op_namespace_prefix = "{renamed}::".__add__
"""


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def compile_for(device, function, **options):
    """Inductor's CPU backend takes many seconds to start, and adds nothing to what the GPU run shows."""
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("with_buffers", [False, True])
def test_compiled_equals_eager(kernel, device, layout, with_buffers):
    def everything(tensors, buffers):
        return [producer(kernel, op)(*tensors[op], scale_layout=layout, power_of_two=True, **buffers[op]) for op in OPS]

    tensors = {op: make_tensors(op, (3, 3, 640), device) for op in OPS}
    wanted = everything(tensors, {op: {} for op in OPS})
    buffers = {op: buffers_like(results) if with_buffers else {} for op, results in zip(OPS, wanted, strict=True)}
    for op, results, eager in zip(OPS, compile_for(device, everything)(tensors, buffers), wanted, strict=True):
        assert_same(results, eager)
        assert_same(buffers[op].values(), eager if with_buffers else [])
        assert [result.stride() for result in results] == [result.stride() for result in eager]


def test_a_block_with_any_row_count(kernel, device):
    weight = kernel.quantize_weight_fp8_block128(torch.randn(256, 384).to(device))
    gain, bias = (torch.nn.Parameter(torch.randn(size).bfloat16().to(device)) for size in (384, 256))

    def block(residual, x):
        _, codes, scales = kernel.residual_add_rms_norm_fp8_block128_bf16(
            residual, x, gain, residual_out=residual, scale_layout="column"
        )
        return kernel.silu_mul_merged_fp8_block128_bf16(kernel.fp8_linear(codes, scales, *weight, bias), limit=7.0)

    compiled = compile_for(device, block, dynamic=True)
    for rows in (5, 8, 3, 1):
        residual, x, _ = make_tensors("residual_add_rms_norm", (rows, 384), device)
        copy = residual.clone()
        assert_same([*compiled(residual, x), residual], [*block(copy, x), copy])


@pytest.mark.parametrize("flags", [0, 1, 2])
@pytest.mark.parametrize("leading", [(), (1,), (5,), (2, 1, 3), (0,)])
def test_the_fakes_describe_the_real_results(kernel, device, flags, leading):
    ops = importlib.import_module(f"{kernel.__name__}._ops").ops
    residual, x, weight = make_tensors("residual_add_rms_norm", (*leading, 768), device)
    for op, arguments in (
        (ops.residual_add_rms_norm, (residual, x, weight, 1e-6, 0.0)),
        (ops.silu_mul_merged, (x, None)),
    ):
        real = op(*arguments, flags)
        fake = op(*(a.to("meta") if isinstance(a, torch.Tensor) else a for a in arguments), flags)
        described = [[(t.shape, t.dtype, t.numel() and t.stride()) for t in results] for results in (real, fake)]
        assert described[0] == described[1]


def test_two_revisions_in_one_process(kernel, device, tmp_path, monkeypatch):
    """The second is a copy of the build with another name written into its library."""
    variant = shutil.copytree(Path(kernel.__file__).parent, tmp_path / "other", copy_function=shutil.copyfile)
    variant.chmod(0o755)
    metadata = json.loads((variant / "metadata.json").read_text())
    name, (library,) = metadata["id"], variant.glob("*.so")
    renamed = name[: -len(device)] + device.upper()
    library.write_bytes(library.read_bytes().replace(b"\0" + name.encode() + b"\0", b"\0" + renamed.encode() + b"\0"))
    (variant / "_ops.py").write_text(RENAMED_OPS.format(name=name, renamed=renamed, library=str(library)))
    (variant / "metadata.json").write_text(json.dumps({**metadata, "id": renamed, "digest": None}))
    monkeypatch.setitem(sys.modules, name, sys.modules[name])  # Python files the library under its first name.
    other = get_local_kernel(variant)

    def both(x):
        return kernel.gelu_tanh_fp8_block128_bf16(x), other.gelu_tanh_fp8_block128_bf16(x)

    (x,) = make_tensors("gelu_tanh", (3, 256), device)
    assert other is not kernel
    for results in compile_for(device, both)(x):
        assert_same(results, kernel.gelu_tanh_fp8_block128_bf16(x))


@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "export"])
def test_other_tracers_see_a_call_with_buffers(kernel, device, tracer):
    class Quantise(torch.nn.Module):
        def forward(self, x, output, scale):
            return kernel.quantize_fp8_block128_bf16(x, output=output, scale=scale)

    x, other = make_tensors("silu_mul", (3, 256), device)
    wanted = kernel.quantize_fp8_block128_bf16(other)
    example = x, *buffers_like(wanted).values()
    if tracer == "export":
        traced = torch.export.export(Quantise(), example).module()
    else:
        traced = make_fx(Quantise(), pre_dispatch=tracer == "pre_dispatch")(*example)
    assert_same(traced(other, *buffers_like(wanted).values()), wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_export_with_a_dynamic_row_count(kernel, device, layout):
    weight = kernel.quantize_weight_fp8_block128(torch.randn(128, 640).to(device))

    class Layer(torch.nn.Module):
        def forward(self, x):
            return [kernel.fp8_linear(*kernel.rms_norm_fp8_block128_bf16(x, None, scale_layout=layout), *weight)]

    (x,) = make_tensors("quantize", (13, 640), device)
    rows = {0: torch.export.Dim("rows", min=2, max=4096)}
    exported = torch.export.export(Layer(), (x[:6].clone(),), dynamic_shapes=(rows,)).module()
    assert_same(exported(x), Layer()(x))


def test_a_layer_on_the_meta_device(kernel):
    x, weight = torch.empty(2, 3, 256, dtype=torch.bfloat16, device="meta"), torch.empty(384, 256, device="meta")
    result = kernel.fp8_linear(*kernel.quantize_fp8_block128_bf16(x), *kernel.quantize_weight_fp8_block128(weight))
    assert (result.shape, result.dtype, result.is_meta) == ((2, 3, 384), torch.bfloat16, True)
