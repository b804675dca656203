"""Life in a server: graphs, streams, threads, memory, autograd, and loading."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from loading import PROJECT, changed_sources, load_source_ops
from support import ADAPTIVE, LAYOUTS, OPS, assert_same, buffers_like, make_tensors, producer


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_graph_replay(kernel, op, layout):
    tensors, graph = make_tensors(op, (5, 1152), "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = producer(kernel, op)(*tensors, scale_layout=layout)
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    assert_same(results, producer(kernel, op)(*tensors, scale_layout=layout))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 51, 2000])
def test_each_launch_waits_for_the_one_before(kernel, rows):
    """Launches start early. Here each one's residual, input and weight were written by the one before."""
    start, x, _ = make_tensors("residual_add_rms_norm", (rows, 4096), "cuda")
    weight = kernel.quantize_weight_fp8_block128(torch.randn(4096, 4096, device="cuda") / 64)

    def chain(pause):
        residual, addend = start.clone(), x
        for step in range(24):
            residual, *quantised = kernel.residual_add_rms_norm_fp8_block128_bf16(
                residual, addend, residual[-1], scale_layout="column"
            )
            pause()
            if step % 4 == 0:
                addend = (
                    kernel.fp8_linear(*quantised, *weight).mul_(0.01)
                    if step % 8
                    else kernel.fp8_linear(*quantised, *weight)
                )
        return residual, *quantised

    wanted, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chain(lambda: None)
    assert wanted[0].isfinite().all()
    for _ in range(20):
        graph.replay()
        assert_same(results, wanted)


@pytest.mark.gpu
def test_it_runs_on_the_current_stream(kernel):
    (x,) = make_tensors("quantize", (4, 256), "cuda")
    wanted, late = kernel.quantize_fp8_block128_bf16(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert_same(kernel.quantize_fp8_block128_bf16(late.copy_(x)), wanted)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_the_second_gpu_while_the_first_is_current(kernel):
    tensors = make_tensors("rms_norm", (4, 256), "cuda:0")
    results = kernel.rms_norm_fp8_block128_bf16(*(tensor.to("cuda:1") for tensor in tensors))
    assert (results[0].device.index, torch.cuda.current_device()) == (1, 0)
    assert_same(results, kernel.rms_norm_fp8_block128_bf16(*tensors))


def test_threads(kernel, device):
    calls = [make_tensors("layer_norm", (rows, 1152), device) for rows in range(1, 41)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tensors: kernel.layer_norm_fp8_block128_bf16(*tensors), calls))
    for tensors, result in zip(calls, results, strict=True):
        assert_same(result, kernel.layer_norm_fp8_block128_bf16(*tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_buffers_nothing_is_allocated(kernel, op, layout):
    tensors = [
        x[:, 1:] if x.dim() == 3 else x for x in make_tensors(op, (3, 6, 640), "cuda", vector_dtype=torch.float32)
    ]
    buffers = buffers_like(producer(kernel, op)(*tensors, scale_layout=layout))
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    producer(kernel, op)(*tensors, scale_layout=layout, **buffers)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_buffers_the_dispatcher_is_skipped(kernel, device, monkeypatch, op, layout):
    tensors = [
        torch.nn.Parameter(x[1:] if x.dim() == 2 else x)
        for x in make_tensors(op, (4, 640), device, torch.float16, torch.float32)
    ]
    options = {"limit": 1} if op.startswith("silu") else {"eps": 0.5, "weight_offset": -1} if "norm" in op else {}
    if op == ADAPTIVE:
        del options["weight_offset"]
    wanted = producer(kernel, op)(*tensors, scale_layout=layout, **options)
    monkeypatch.delattr(torch._ops.OpOverload, "__call__")
    for mode in torch.device(device), nullcontext():
        with mode, torch.no_grad():
            assert_same(producer(kernel, op)(*tensors, scale_layout=layout, **options, **buffers_like(wanted)), wanted)


def test_a_subclass_sees_the_operator(kernel):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return super().__torch_function__(function, types, args, kwargs)

    (x,) = make_tensors("quantize", (2, 128), "cpu")
    wanted = kernel.quantize_fp8_block128_bf16(x)
    assert_same(kernel.quantize_fp8_block128_bf16(x.as_subclass(Watched), **buffers_like(wanted)), wanted)
    assert any("quantize_into" in name for name in seen)


def test_in_place_in_inference_mode(kernel, device):
    tensors = [x.requires_grad_() for x in make_tensors("residual_add_rms_norm", (2, 256), device)]
    results = kernel.residual_add_rms_norm_fp8_block128_bf16(*tensors)
    with torch.inference_mode():
        residual = tensors[0].clone()
        assert_same(
            kernel.residual_add_rms_norm_fp8_block128_bf16(residual, *tensors[1:], residual_out=residual), results
        )


def test_autograd_notices_an_overwritten_residual(kernel, device):
    residual, x, weight = make_tensors("residual_add_rms_norm", (2, 256), device)
    loss = (residual * weight.requires_grad_()).sum()
    kernel.residual_add_rms_norm_fp8_block128_bf16(residual, x, None, residual_out=residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_build_on_the_path_imports_by_name(kernel):
    environment = {**os.environ, "PYTHONPATH": str(Path(kernel.__file__).parent)}
    program = "import blockwise_fp8_producers as k; print(*k.__all__)"
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == kernel.__all__


def test_a_missing_build_says_how_to_make_one(tmp_path):
    with pytest.raises(RuntimeError, match="scripts/run build blockwise-fp8-producers"):
        load_source_ops(tmp_path)


@pytest.mark.skipif(not (PROJECT / "csrc").is_dir(), reason="needs the sources")
@pytest.mark.parametrize("name", ["csrc/formulas.h", "torch-ext/blockwise_fp8_producers/_gpu/choose.py", "build.toml"])
def test_a_stale_build_is_noticed(kernel, tmp_path, name):
    project = shutil.copytree(PROJECT, tmp_path / "copy", ignore=shutil.ignore_patterns("build", ".*", "tests"))
    variant = Path(kernel.__file__).parent
    assert changed_sources(project, variant) == []
    (project / name).unlink()
    (project / name).write_text("changed")
    assert changed_sources(project, variant) == [name]
