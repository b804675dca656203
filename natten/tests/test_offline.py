"""Compiling and launching for real targets, with no GPU."""

from importlib.metadata import version

import pytest
import torch
from common.loading import internal, make_gpu

pytest.importorskip("triton")
from common.offline import SHARED_MEMORY, offline


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(kernel, capability):
    (loaded,) = offline(kernel, capability, "compile_all")
    kernels = [entry for entries in loaded.values() for entry in entries]
    names = "forward tangent query_gradients key_gradients bias_table bias_gradient scores weighted_sums table_sums"
    shared = {"merge_states", "begin_packed_batch"} if "packed" in loaded else {"merge_states"}
    assert {entry["name"] for entry in kernels} == shared | {f"natten_{name}" for name in names.split()}
    assert max(entry["shared"] for entry in kernels) <= SHARED_MEMORY[capability]
    if capability == 90:
        assert max(entry["spilled"] for name in ("small", "medium", "large") for entry in loaded[name]) <= 64
        assert [entry["spilled"] for entry in loaded["pieces"]] == [0] * 3


@pytest.fixture(scope="module")
def gluon(kernel):
    (loaded,) = offline(kernel, 90, "compile_hopper")
    return loaded


def assert_barriers_are_kept(loaded, least):
    assert min(entry["barriers"] for entry in loaded if "hopper" in entry["name"]) >= least
    assert [(entry["name"], fault) for entry in loaded for fault in entry["barrier_faults"]] == []


def test_no_gluon_kernel_reuses_the_memory_of_a_valid_barrier(gluon):
    assert_barriers_are_kept(gluon, least=16)


def test_the_hopper_kernels_take_all_their_options(kernel):
    (loaded,) = offline(kernel, 90, "compile_hopper_options")
    names = [entry["name"].removeprefix("natten_hopper_") for entry in loaded]
    assert names == ["forward", "backward", "backward", "forward", *["key_sweep"] * 4, "query_sweep"]
    assert_barriers_are_kept(loaded, least=14)  # The sweep for the values holds no values.


def test_the_eight_bit_kernels_compile_soundly(kernel):
    (loaded,) = offline(kernel, 90, "compile_eight_bit")
    assert [entry["name"] for entry in loaded] == [
        "natten_find_centres",
        "natten_quantise",
        "natten_eight_bit_forward",
    ] * 3
    gluon = loaded[2::3]
    assert not any(entry["barrier_faults"] or entry["stray_atomics"] for entry in gluon)
    assert [entry["unset_descriptors"] for entry in gluon] == [0] * 3


def test_the_strip_kernels_take_the_shared_memory_that_their_plan_counts(gluon):
    strips = [entry for entry in gluon if "strip" in entry["name"]]
    assert len(strips) == 6
    # For a window of 7x7, there are five bands of two patches of two tensors, and each patch has 1,024 bytes.
    assert [(entry["shared"] - 20 * 1024, entry["spilled"]) for entry in strips[:3]] == [
        (1024, 0),
        (3072, 0),
        (4608, 0),
    ]


def test_the_hopper_kernels_compile_without_spills(gluon):
    forward = [entry["spilled"] for entry in gluon if entry["name"] == "natten_hopper_forward"]
    backward = [entry["spilled"] for entry in gluon if entry["name"] == "natten_hopper_backward"]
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
        ((256, 256), 24, 256, (80, 80), (1, 1), [True, True]),
        ((256, 256), 24, 256, (21, 21), (1, 1), [False, True]),
        ((256, 256), 24, 72, (32, 32), (1, 1), [True, True]),
        ((256, 256), 24, 64, (80, 80), (1, 1), [False, True]),
        ((256, 256), 24, 64, (48, 48), (1, 1), [False, False]),
        ((256, 256), 24, 128, (7, 7), (1, 1), [False, False]),
        ((30, 48, 80), 24, 128, (18, 24, 24), (1, 1, 1), [False, True]),
        ((30, 48, 80), 24, 128, (18, 24, 24), (16, 8, 8), [True, True]),
    ],
)
def test_which_passes_take_the_hopper_kernels(kernel, grid, heads, dim, window, stride, expected):
    types = internal(kernel, "_call.arguments")
    hopper = internal(kernel, "_gpu.hopper")
    axes = tuple(types.Axis(*along, dilation=1, causal=False) for along in zip(window, stride, strict=True))
    x = torch.empty(1, *grid, heads, dim, dtype=torch.bfloat16, device="meta")
    gpu = make_gpu(kernel, (9, 0), 132)
    call = internal(kernel, "_gpu.problem").Call(types.Spec(axes, scale=0.1), gpu, types.Inputs(x, x, x), tf32=False)
    answers = hopper.prepare_forward(call), hopper.prepare_backward(call)
    assert [hasattr(answer, "run") for answer in answers] == expected
    assert "not a Hopper" in hopper.prepare_forward(call._replace(gpu=gpu._replace(capability=(10, 0)))).reason


def test_launches_compile_once_and_pass_what_triton_would(kernel):
    loaded, (ordinary, direct), repeated = offline(kernel, 90, "resize", "launch_routes", "repeat_inference")
    assert repeated == [[True, True], [True, True], [False, True]]  # The last call has tensor maps.
    assert loaded == [3, 0]
    assert len(direct) == 3
    assert direct == ordinary
