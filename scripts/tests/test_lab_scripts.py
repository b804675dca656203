"""The scripts of kernel-lab and overhead-mre, which need the tool. They run on the GPU if there is one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

REPO = Path(__file__).parents[2]
LAB, MRE = REPO / "kernel-lab", REPO / "overhead-mre"
pytestmark = [pytest.mark.gpu] if torch.cuda.is_available() else []


def python(*arguments, cwd, status=0, **variables):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr
    return result


def test_the_lab_imports_beside_the_hubs_loader():
    code = """
import torch
from kernels.triton.vector_add import triton_vector_add
from kernels import get_kernel
from reference.torch_vector_add import torch_vector_add
from tools.lab_extension import build_extension

assert build_extension() is build_extension(verbose=True) is torch.ops.kernel_lab
x = torch.arange(3.0, device="cuda" if torch.cuda.is_available() else "cpu")
print(torch.ops.kernel_lab.vector_add(x, x).tolist(), torch_vector_add(x, x).tolist())
"""
    assert python("-c", code, cwd=LAB).stdout == "[0.0, 2.0, 4.0] [0.0, 2.0, 4.0]\n"


def test_without_a_compiler_there_is_no_extension():
    code = "from tools.lab_extension import build_extension; print(build_extension())"
    result = python("-c", code, cwd=LAB, CXX="no-such-compiler")
    assert result.stdout == "None\n" and "no-such-compiler" in result.stderr


def test_the_labs_bench_script_prints_its_lines():
    lines = python("benchmarks/bench_vector_add.py", "--numel", "1001", cwd=LAB).stdout.splitlines()
    modes = [re.fullmatch(r"(\w+): \d+\.\d{3} ms \| effective bandwidth \d+\.\d\d GB/s", line)[1] for line in lines]
    assert modes == (["torch", "triton", "cuda"] if torch.cuda.is_available() else ["torch"])


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_the_steps_compile_and_on_a_gpu_are_right():
    printed = python("benchmarks/steps.py", cwd=LAB).stdout
    assert printed.count(". Tuned") == 3 if torch.cuda.is_available() else "The steps compile" in printed


def test_the_sizes_are_plotted(tmp_path):
    assert python("benchmarks/sizes.py", "--plot", tmp_path / "sizes.svg", cwd=LAB).stdout.count("transpose") >= 4
    assert "<svg" in (tmp_path / "sizes.svg").read_text()


def test_the_guard_script_prints_its_csv_and_a_fit():
    flags = "--inner-loops", "0,50000,100000", "--steps", "20", "--warmup", "1", "--rounds", "6"
    result = python("benchmarks/bench_guard_loop.py", *flags, cwd=MRE)
    header, *rows = (line.split(",") for line in result.stdout.splitlines())
    assert ",".join(header) == "section,inner_loops,steps,warmup,rounds,median_step_us,mean_step_us,median_per_guard_us"
    assert [row[:5] for row in rows] == [["guard_loop", count, "20", "1", "6"] for count in flags[1].split(",")]
    assert rows[0][7] == "0.000000" and float(rows[2][7]) == pytest.approx(float(rows[2][5]) / 1e5, abs=1e-6)
    median, low, high = map(float, re.search(r"per guard: (\S+) \[(\S+), (\S+)\] ns", result.stderr).groups())
    assert low <= median <= high and 0.2 < median / (float(rows[2][7]) * 1e3) < 5
    assert "fixed cost: " in result.stderr and "96% confidence" in result.stderr


def test_the_report_has_its_steps_versions_and_plot(tmp_path):
    flags = "--processes", "1", "--rounds", "1", "--plot", tmp_path / "steps.png"
    printed = python("benchmarks/call_cost.py", *flags, cwd=MRE).stdout
    for text in (f"torch {torch.__version__}", "dispatcher", "Device guard", "allocation", "custom_op", "autograd"):
        assert text in printed
    for text in ("Stream lookup", "Empty CUDA launch", "Triton's normal", "Triton's cached", "Graph replay"):
        assert (text in printed) == torch.cuda.is_available()
    assert re.search(r"intervals overlap in \d+ of \d+ steps", printed)
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
