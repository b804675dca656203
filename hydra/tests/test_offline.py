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
    names += ("begin_packed",)
    names += tuple(f"resident_{name}" for name in ("store", "score", "rank", "list", "place", "fetch"))
    assert {entry["name"] for entry in kernels} == {f"hydra_{name}" for name in names}
    assert max(entry["shared"] for entry in kernels) <= SHARED_MEMORY[capability]
    if capability == 90:
        tuned = [
            "decode",
            "decode batch",
            "decode odd batch",
            "decode in pairs",
            "decode many",
            "paged decode",
            "prefill",
            "short prefill",
        ]
        assert {name: loaded[name][0]["spilled"] for name in tuned} == dict.fromkeys(tuned, 0)
        assert not any(entry["spilled"] for entry in loaded["resident"])


@pytest.fixture(scope="module")
def gluon(kernel):
    loaded = offline(kernel, 90, "compile_hopper")
    return loaded


def test_no_gluon_kernel_reuses_the_memory_of_a_valid_barrier(gluon):
    assert min(entry["barriers"] for entry in gluon) >= 16
    assert [(entry["name"], fault) for entry in gluon for fault in entry["barrier_faults"]] == []


def test_the_hopper_kernels_compile_without_spills(gluon):
    forward, backward = ([x["spilled"] for x in gluon if x["name"].endswith(name)] for name in ("forward", "backward"))
    assert (len(forward), len(backward)) == (6, 2)
    # Triton's switch between the warps' roles spills some scalars, such as the thread's id. A tile is 128 bytes.
    assert max(forward + backward) < 128
    assert not any(forward) or not version("triton").startswith("3.6.")


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "changes", "forward", "members"),
    [
        (1, 8192, 8192, {}, True, 1),
        (8, 2048, 2048, {}, True, 4),
        (16, 512, 512, {}, True, None),
        (1, 512, 512, {}, True, 1),
        (1, 512, 512, {"kv_heads": 32}, True, None),
        (8, 256, 256, {}, True, None),
        (1, 256, 256, {}, False, None),
        (64, 4, 8192, {}, False, None),
        (1, 8192, 8192, {"head_dim": 256}, True, None),
        (1, 8192, 8192, {"element_size": 4}, False, None),
        (1, 8192, 8192, {"page_size": 16}, False, None),
        (21, 2048, 600_000, {"packed": 2068}, False, None),
    ],
)
def test_which_calls_take_the_hopper_kernels(kernel, batch, queries, keys, changes, forward, members):
    types, planning, arguments = (internal(kernel, name) for name in ("_problem", "_plan_hopper", "_arguments"))
    options, mappable = arguments.Options(2**30, 0, 0, 0, 0.1, 0.0, 1.0, 1.0, False, False), types.Layout.MAPPABLE
    problem = types.Problem(batch, 32, queries, 128, 8, 2, False, mappable, mappable, options, False, 0, 0, False)
    problem, gpu = problem._replace(**changes), types.Gpu((9, 0), 132, SHARED_MEMORY[90])
    assert bool(planning.forward_variant(problem, gpu, keys, 1)) == forward
    assert getattr(planning.backward_variant(problem, gpu, keys), "members", None) == members
    assert not planning.backward_variant(problem._replace(options=options._replace(softcap=30.0)), gpu, keys)
    assert not planning.forward_variant(problem, gpu._replace(capability=(10, 0)), keys, 1)


@pytest.mark.parametrize("multiprocessors", [46, 108, 132])
@pytest.mark.parametrize(("heads", "dim", "page_size"), [(32, 128, 0), (32, 128, 16), (128, 64, 0), (256, 256, 0)])
def test_a_long_decode_has_blocks_for_half_the_gpu_at_any_batch(kernel, multiprocessors, heads, dim, page_size):
    types, plan = internal(kernel, "_problem"), internal(kernel, "_plan").plan
    options = internal(kernel, "_arguments").Options(1000 if page_size else 2**30, 0, 0, 0, 0.1, 0, 1, 1, False, False)
    rest = heads, 1, dim, 8, 2, False, *[types.Layout.MAPPABLE] * 2, options, bool(page_size), 0, page_size, False
    for batch in range(2, 300):
        planned = plan(types.Problem(batch, *rest), types.Gpu((9, 0), multiprocessors, SHARED_MEMORY[90], 3.35e12))
        assert 2 * planned.items * planned.splits(2**17) >= multiprocessors, batch


def test_the_direct_route_passes_what_triton_would(kernel):
    pairs = offline(kernel, 90, "launch_routes")
    assert [len(ordinary) for ordinary, _ in pairs] == [1, 2, 1, 1]
    for ordinary, direct in pairs:
        assert direct == ordinary


def test_a_growing_cache_compiles_nothing(kernel):
    assert offline(kernel, 90, "grow") == [1, 0, 2, 0]
