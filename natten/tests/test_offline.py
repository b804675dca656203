"""Compiling and launching for real targets, with no GPU."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support import internal

pytest.importorskip("triton")

SHARED_MEMORY = {80: 166912, 86: 101376, 90: 232448, 100: 232448, 120: 101376}


def offline(kernel, capability, *jobs):
    tests = Path(__file__).parent
    arguments = [tests / "offline_gpu.py", Path(kernel.__file__).parent, capability, SHARED_MEMORY[capability], *jobs]
    path = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(kernel, capability):
    (loaded,) = offline(kernel, capability, "compile_all")
    kernels = [entry for entries in loaded.values() for entry in entries]
    names = "forward query_gradients key_gradients merge bias_table bias_gradient scores weighted_sums table_sums"
    names += " begin_packed" * ("packed" in loaded)
    assert {entry["name"] for entry in kernels} == {f"natten_{name}" for name in names.split()}
    assert max(entry["shared"] for entry in kernels) <= SHARED_MEMORY[capability]
    if capability == 90:
        assert max(entry["spilled"] for name in ("small", "medium", "large") for entry in loaded[name]) <= 64


@pytest.fixture(scope="module")
def gluon(kernel):
    (loaded,) = offline(kernel, 90, "compile_hopper")
    return loaded


def test_no_gluon_kernel_reuses_the_memory_of_a_valid_barrier(gluon):
    assert min(entry["barriers"] for entry in gluon) >= 16
    assert [(entry["name"], fault) for entry in gluon for fault in entry["barrier_faults"]] == []


def test_the_hopper_kernels_compile_without_spills(gluon):
    forward, backward = ([x["spilled"] for x in gluon if x["name"].endswith(name)] for name in ("forward", "backward"))
    assert (len(forward), len(backward)) == (4, 3)
    # Triton's switch between the warps' roles spills some scalars, such as the thread's id. A tile is 128 bytes.
    assert max(forward + backward) < 128
    assert not any(forward) or not version("triton").startswith("3.6.")


@pytest.mark.parametrize(
    ("grid", "heads", "dim", "window", "stride", "expected"),
    [
        ((32768,), 1, 128, (2048,), (1,), [True, True]),
        ((32768,), 4, 128, (512,), (1,), [True, False]),
        ((4096,), 1, 128, (2048,), (1,), [False, False]),
        ((256, 256), 24, 128, (80, 80), (1, 1), [True, True]),
        ((256, 256), 24, 256, (80, 80), (1, 1), [True, False]),
        ((256, 256), 24, 64, (80, 80), (1, 1), [False, False]),
        ((256, 256), 24, 128, (7, 7), (1, 1), [False, False]),
        ((30, 48, 80), 24, 128, (18, 24, 24), (1, 1, 1), [False, True]),
        ((30, 48, 80), 24, 128, (18, 24, 24), (16, 8, 8), [True, True]),
    ],
)
def test_which_passes_take_the_hopper_kernels(kernel, grid, heads, dim, window, stride, expected):
    tuning, plan = internal(kernel, "_tuning"), internal(kernel, "_plan_hopper").plan
    axes = tuple(internal(kernel, "_problem").Axis(*along, 1, False) for along in zip(window, stride, strict=True))
    problem, shape = tuning.Problem(axes, (dim, dim), 1, 2, True, False, 8, True, False, False), (1, *grid, heads, dim)
    assert [bool(plan(problem, back, tuning.Gpu((9, 0), 132), shape, shape)) for back in (False, True)] == expected
    assert not plan(problem, False, tuning.Gpu((10, 0), 132), shape, shape)


def test_launches_compile_once_and_pass_what_triton_would(kernel):
    loaded, pairs, (ordinary, direct) = offline(kernel, 90, "resize", "shortcuts", "launch_routes")
    assert loaded == [3, 0]
    assert [planned == short for planned, short in pairs] == [True, True]
    assert len(direct) == 3
    assert direct == ordinary[-3:]
