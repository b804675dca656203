"""Compiling the latent kernels for real targets, with no GPU. Triton raises if one needs too much shared memory."""

from importlib.metadata import version

import pytest
from support import run_offline

pytest.importorskip("triton")


def compile_cases(kernel, capability, family, cases):
    found = run_offline(kernel, "offline_latent.py", capability, family, *cases.split())
    assert all(case["same_routes"] for case in found.values())
    return found


@pytest.mark.parametrize(
    ("capability", "cases"),
    [(80, "widest-128"), (86, "prefill-16 widest-128 fp32-16 v4-16 write-584"), (120, "prefill-128 write-656")],
)
def test_every_portable_kernel_compiles_and_fits(kernel, capability, cases):
    for name, case in compile_cases(kernel, capability, "portable", cases).items():
        assert case["loaded"], name
        assert max(entry["spilled"] for entry in case["loaded"]) <= (0 if name.startswith("prefill") else 128), name


def test_decoding_takes_two_kernels_that_serve_all_sizes(kernel):
    found = compile_cases(kernel, 90, "portable", "dense-16 resized-9")
    loaded = {entry["name"]: entry["spilled"] for entry in found["dense-16"]["loaded"]}
    assert loaded == {"hydra_latent_attention": 0, "hydra_latent_merge": 0}
    assert (found["resized-9"]["loaded"], found["resized-9"]["launches"]) == ([], 2)


def test_the_hopper_kernels_compile_and_keep_their_barriers_and_registers(kernel):
    found = compile_cases(kernel, 90, "hopper", "dense-16 packed-128 v32-16 v4-16 v32-32 v4-64 prefill-128")
    for name, case in found.items():
        (entry,) = (entry for entry in case["loaded"] if "hopper" in entry["name"])
        assert entry["barrier_faults"] == [], name
        assert entry["spilled"] < 128, name  # Triton's switch between the warps' roles spills some scalars.
        if name in ("v32-16", "v4-16"):
            assert entry["name"] == "hydra_hopper_latent_coded"
            assert entry["spilled"] == 0 or not version("triton").startswith("3.6.")
            assert entry["shared"] <= 113 * 1024, "two blocks must fit on a multiprocessor"
