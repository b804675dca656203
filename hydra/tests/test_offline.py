"""Compiling and launching for real targets, with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY = {80: 166912, 86: 101376, 90: 232448, 100: 232448, 120: 101376}


def offline(kernel, capability, job):
    tests = Path(__file__).parent
    arguments = [tests / "offline_gpu.py", Path(kernel.__file__).parent, capability, SHARED_MEMORY[capability], job]
    path = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(kernel, capability):
    loaded = offline(kernel, capability, "compile_all")
    kernels = [entry for entries in loaded.values() for entry in entries]
    names = "attention", "merge_splits", "merge_states", "append", "query_gradients", "key_gradients"
    assert {entry["name"] for entry in kernels} == {f"hydra_{name}" for name in names}
    assert max(entry["shared"] for entry in kernels) <= SHARED_MEMORY[capability]
    if capability == 90:
        tuned = [
            "decode",
            "decode batch",
            "decode odd batch",
            "decode many",
            "paged decode",
            "prefill",
            "short prefill",
        ]
        assert {name: loaded[name][0]["spilled"] for name in tuned} == dict.fromkeys(tuned, 0)


def test_the_direct_route_passes_what_triton_would(kernel):
    pairs = offline(kernel, 90, "launch_routes")
    assert [len(ordinary) for ordinary, _ in pairs] == [1, 2, 1]
    for ordinary, direct in pairs:
        assert direct == ordinary


def test_a_growing_cache_compiles_nothing(kernel):
    assert offline(kernel, 90, "grow") == [1, 0, 2, 0]
