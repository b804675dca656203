"""Runs the GPU backend with no GPU: Triton compiles for a given target, and launches are recorded instead of made.

`test_offline.py` starts this in a process of its own, where Triton's interpreter is off:

    python offline_gpu.py PACKAGE CAPABILITY SHARED_MEMORY JOB...
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from barriers import barrier_faults
from support import bind, import_package, internal, pretend_gpu, random_inputs, with_gradients
from triton.backends.compiler import GPUTarget, Language
from triton.backends.nvidia import driver as nvidia


class Driver:
    """Keeps Triton's own Python launcher, and replaces the C functions beneath it."""

    launcher_cls = nvidia.CudaLauncher

    def __init__(self, capability, shared_memory):
        self.capability, self.loaded, self.launches = capability, [], []
        self.utils = SimpleNamespace(
            launch=lambda *arguments: self.launches.append(arguments),
            load_binary=self.load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": shared_memory},
            build_signature_metadata=lambda types: repr(types).encode(),
            fill_tma_descriptor=lambda *arguments: "tensor map",
            fill_tma_descriptor_tiled=lambda *arguments: "tensor map",
        )
        nvidia.compile_module_from_src = lambda **source: self.utils
        nvidia.library_dirs = list
        nvidia.PyKernelArg = SimpleNamespace
        load = triton.compiler.CompiledKernel._init_handles

        def load_and_inspect(compiled):
            fresh = compiled.module is None
            load(compiled)
            if fresh:
                self.inspect(compiled)

        triton.compiler.CompiledKernel._init_handles = load_and_inspect

    def load_binary(self, name, cubin, shared, device):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        self.loaded.append({"name": name, "shared": shared, "spilled": int(re.search(r"STACK:(\d+)", usage)[1])})
        return 1, 2, 0, 0, 1024

    def inspect(self, compiled):
        if compiled.src.language is Language.GLUON:
            self.loaded[-1]["barriers"], self.loaded[-1]["barrier_faults"] = barrier_faults(compiled)

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def train(function, grid, **shape):
    inputs = random_inputs("cpu", grid, **{"dtype": torch.bfloat16, **shape})
    return with_gradients(function, inputs)


def with_options(kernel, grid, window, exact=False, **shape):
    inputs = random_inputs("cpu", grid, **{"dtype": torch.bfloat16, **shape})
    inputs.append(torch.zeros(inputs[0].shape[-2], *[2 * window - 1] * len(grid)))
    options = {"key_padding_mask": torch.zeros(1, *grid, dtype=torch.bool), "circular": True}
    with mock.patch.object(internal(kernel, "_launch"), "_deterministic", lambda: exact):
        with_gradients(bind(kernel.neighborhood_attention_generic, window, **options), inputs)


def unfused(kernel, grid, window, dim, dtype, **options):
    qk, av = (getattr(kernel.functional, f"na{len(grid)}d_{name}") for name in ("qk", "av"))
    inputs = [
        *torch.zeros(3, 1, 2, *grid, dim, dtype=dtype),
        torch.zeros(2, *[2 * window - 1] * len(grid), dtype=dtype),
    ]
    with_gradients(lambda q, k, v, rpb: av(qk(q, k, window, rpb=rpb, **options), v, window, **options), inputs)


def compile_all(kernel, driver):
    """What was loaded for each of a spread of problems. Triton raises if one needs too much shared memory."""
    lengths, full = torch.tensor([9], dtype=torch.int32), torch.float32
    unaligned = bind(kernel.na3d, 2, stride=2, dilation=2, is_causal=True, scale=-1.0, return_lse=True)
    cases = {
        "large": lambda: train(bind(kernel.na2d, 48), (48, 48), dim=128),
        "256": lambda: train(bind(kernel.na1d, 2048), (2048,), dim=256, extras=1),
        "wide fp32": lambda: train(bind(kernel.na1d, 5), (8,), dim=256, v_dim=128, dtype=full),
    }
    if driver.capability in (86, 90):  # the smallest GPU, and the tuned one
        cases |= {
            "small": lambda: train(bind(kernel.na2d, 7), (8, 8), dim=64),
            "medium": lambda: train(bind(kernel.na2d, 21), (21, 21), dim=64),
            "strided": lambda: train(bind(kernel.na2d, 48, 16), (48, 48), dim=128, extras=70),
            "fp32": lambda: train(bind(kernel.na2d, 5), (8, 8), dim=128, dtype=full),
            "every option": lambda: train(unaligned, (4, 4, 4), heads=3, kv_heads=1, dim=7, v_dim=255, extras=1),
            "packed": lambda: train(bind(kernel.attention, seqlens_Q=lengths, seqlens_KV=lengths), (9,), dim=72),
            "options": lambda: with_options(kernel, (8, 8), 7, dim=32),
            "fp32 options": lambda: with_options(kernel, (4, 4, 4), 3, exact=True, dim=128, dtype=full),
            "unfused": lambda: unfused(kernel, (8, 8), 7, 32, torch.bfloat16),
            "fp32 unfused": lambda: unfused(kernel, (9,), 5, 128, full, is_causal=True),
        }
    else:
        cases["unfused"] = lambda: unfused(kernel, (9,), 3, 16, torch.float16)
        cases["options"] = lambda: with_options(kernel, (9,), 3, dim=16)
    cases["merge"] = lambda: kernel.merge_attentions([torch.zeros(1, 2, 3, 8)] * 2, [torch.zeros(1, 2, 3)] * 2)
    found = {}
    for name, run in cases.items():
        run()
        found[name], driver.loaded = driver.loaded, []
    return found


def compile_hopper(kernel, driver):
    """What the warp-specialised kernels' self-check loads, and then every other option of theirs."""
    internal(kernel, "_self_check")._sample(torch.device("cpu"))
    internal(kernel, "_plan_hopper").pays = lambda *_: True
    train(bind(kernel.na3d, (18, 24, 24), (16, 8, 8)), (18, 24, 24), dim=128)
    train(bind(kernel.na1d, 300, return_lse=True), (300,), dim=128, kv_heads=1, dtype=torch.float16)
    kernel.na2d(*random_inputs("cpu", (40, 40), dim=256, dtype=torch.bfloat16), 33, is_causal=True)
    return [entry for entry in driver.loaded if "barriers" in entry]


def repeat_addresses(kernel):
    """Results lie at the same address every time, which is another one for each dtype."""
    memory = cache(lambda dtype: torch.empty(2**22, dtype=dtype))
    internal(kernel, "_runtime").allocate = lambda shape, strides, dtype: memory(dtype).as_strided(shape, strides)


def launch_routes(kernel, driver):
    """For each launch, what the C launcher gets from Triton's route and from ours."""

    def plain(value):
        if isinstance(value, (tuple, list)):
            return [plain(item) for item in value]
        if type(value).__name__ in ("LazyDict", "HookChain"):  # for launch hooks, which our route skips
            return "None"
        return repr(value.data_ptr() if isinstance(value, torch.Tensor) else value)

    runs = []
    repeat_addresses(kernel)
    inputs = random_inputs("cpu", (48, 48), dim=128, dtype=torch.bfloat16)
    for _ in range(2):
        with_gradients(bind(kernel.na2d, 48), inputs, inputs[:1])
        runs.append(plain(driver.launches))
        driver.launches.clear()
        triton.compiler.CompiledKernel.__getitem__ = None  # which only Triton's route needs
    return runs


def shortcuts(kernel, driver):
    """What the C launcher gets from a call that plans, and from the same call once only addresses are left to pass."""
    pairs, launch = [], internal(kernel, "_launch")
    inputs = random_inputs("cpu", (9, 9), dim=64, dtype=torch.bfloat16)[:3]
    repeat_addresses(kernel)
    for return_lse in (False, True):
        kernel.na2d(*inputs, 7, return_lse=return_lse)
        internal(kernel, "_calls").known.clear()
        driver.launches.clear()
        kernel.na2d(*inputs, 7, return_lse=return_lse)
        with mock.patch.object(launch.Forward, "__call__", None):
            kernel.na2d(*inputs, 7, return_lse=return_lse)
        pairs.append([repr(arguments) for arguments in driver.launches])
    return pairs


def resize(kernel, driver):
    """How many kernels the first size loads, and how many all later ones do."""
    counts = []
    for sizes in ([(1, 8, 8)], [(2, 7, 7), (3, 16, 17), (16, 33, 64), (1, 100, 9)]):
        for batch, *grid in sizes:
            train(bind(kernel.na2d, 7), grid, batch=batch, dim=64)
        counts.append(len(driver.loaded))
        driver.loaded.clear()
    return counts


def main(package, capability, shared_memory, *jobs):
    driver = Driver(int(capability), int(shared_memory))
    triton.runtime.driver.set_active(driver)
    kernel = import_package(Path(package), "_natten_offline")
    pretend_gpu(kernel, setattr, divmod(int(capability), 10))
    internal(kernel, "_launcher").direct_route_works = lambda: True
    internal(kernel, "_plan_hopper").pays = lambda *_: False
    internal(kernel, "_self_check")._verdict = True
    print(json.dumps([globals()[job](kernel, driver) for job in jobs]))


if __name__ == "__main__":
    main(*sys.argv[1:])
