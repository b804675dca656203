"""Compiling and launching for real targets, with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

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
    names = {"natten_forward", "natten_query_gradients", "natten_key_gradients", "natten_merge"}
    assert {entry["name"] for entry in kernels} == names
    assert max(entry["shared"] for entry in kernels) <= SHARED_MEMORY[capability]
    if capability == 90:
        assert max(entry["spilled"] for name in ("small", "medium", "large") for entry in loaded[name]) <= 64


def test_launches_compile_once_and_pass_what_triton_would(kernel):
    loaded, pairs, (ordinary, direct) = offline(kernel, 90, "resize", "shortcuts", "launch_routes")
    assert loaded == [3, 0]
    assert [planned == short for planned, short in pairs] == [True, True]
    assert len(direct) == 3
    assert direct == ordinary[-3:]
