"""Runs the GPU backend with no GPU: Triton compiles for a given target, and launches are recorded instead of made.

`test_offline.py` starts this in a process of its own, where Triton's interpreter is off:

    python offline_gpu.py PACKAGE CAPABILITY SHARED_MEMORY JOB
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from barriers import barrier_faults
from support import flip, force_path, import_package, internal, pretend_gpu, random_qkv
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


def compile_all(kernel, driver):
    """What was loaded for each of a spread of problems. Triton raises if one needs too much shared memory."""
    half, full = torch.bfloat16, torch.float32
    cases = {
        "decode": (1, 32, 8, 1, 128, half),
        "decode batch": (16, 32, 8, 1, 128, half),
        "decode odd batch": (17, 32, 8, 1, 128, half),
        "decode in pairs": (11, 32, 8, 1, 128, half),
        "decode many": (64, 32, 8, 1, 128, half),
        "prefill": (1, 8, 2, 8192, 128, half),
        "short prefill": (1, 8, 2, 500, 128, half),
        "narrow prefill": (1, 8, 2, 500, 8, torch.float16),
        "wide decode": (16, 32, 8, 1, 256, half),
        "wide drafts": (1, 32, 8, 16, 256, half),
        "wide prefill": (1, 8, 2, 500, 256, half),
        "fp32 decode": (16, 32, 8, 1, 256, full),
        "fp32 drafts": (1, 32, 8, 16, 128, full),
        "fp32 prefill": (1, 8, 2, 500, 256, full),
    }
    found = {}

    def record(name, call):
        call()
        found[name], driver.loaded = driver.loaded, []

    for name, (batch, heads, kv_heads, queries, dim, dtype) in cases.items():
        qkv = random_qkv("cpu", batch, heads, kv_heads, queries, 64, dim, dtype)
        record(name, lambda qkv=qkv: kernel.hydra(*qkv))
        if dtype == full:
            torch.set_float32_matmul_precision("high")
            record(name.replace("fp32", "tf32"), lambda qkv=qkv: kernel.hydra(*qkv))
            torch.set_float32_matmul_precision("highest")
    options = {"sliding_window": 9, "sink_tokens": 2, "softcap": 5.0, "return_lse": True}
    options |= {"kv_lengths": torch.tensor([9]), "sink_logits": torch.zeros(4)}
    for queries in (1, 100):
        qkv = [x[..., 1:81] for x in random_qkv("cpu", queries=queries, dim=81)]
        record(f"unaligned {queries} with every option", lambda qkv=qkv: kernel.hydra(*qkv, **options))

    def train(function, *qkv):
        function(*(x.requires_grad_() for x in qkv)).sum().backward()

    for name, dim, dtype in (("training", 128, half), ("wide training", 256, half), ("fp32 training", 256, full)):
        qkv = random_qkv("cpu", 1, 8, 2, 500, 64, dim, dtype)
        record(name, lambda qkv=qkv: train(kernel.hydra, *qkv))
    cu, packed = torch.tensor([0, 64], dtype=torch.int32), [flip(x)[0] for x in random_qkv("cpu", queries=64, keys=64)]
    record("packed training", lambda: train(lambda *x: kernel.flash_attn_varlen_func(*x, cu, cu, 64, 64), *packed))

    q, k, v = map(flip, random_qkv("cpu", 16, 32, 8, 100, 16, 128))
    paged = {"cache_seqlens": torch.ones(16).int(), "block_table": torch.zeros(16, 1).int()}
    fp8 = [x.to(torch.float8_e4m3fn) for x in (k, v)]
    step = k[:, :1], v[:, :1], *torch.zeros(2, 16, 64)
    record("paged decode", lambda: kernel.flash_attn_with_kvcache(q[:, :1], k, v, **paged))
    record("paged fp8 step", lambda: kernel.flash_attn_with_kvcache(q[:, :1], *fp8, *step, **paged))
    record("paged fp8 prefill", lambda: kernel.flash_attn_with_kvcache(q, *fp8, **paged))
    record("invariant decode", lambda: kernel.flash_attn_with_kvcache(q[:, :1], k, v, batch_invariant=True))
    record("merge_states", lambda: kernel.merge_states(torch.zeros(3, 2, 4, 5, 64), torch.zeros(3, 2, 4, 5)))

    def reside(heads, dim, dtype, **options):
        q, k, v = random_qkv("cpu", 1, heads, 8, 1, 1, dim, dtype)
        cache = kernel.ResidentCache(1, 8, dim, 2**17, dtype=dtype, device="cpu", **options)
        cache.append(k, v)
        if options["budget"] > 144:
            cache._store.choose(q, 1.0)

    record("resident", lambda: reside(32, 128, half, budget=4096, offload=True))
    record("wide resident", lambda: reside(128, 256, full, budget=4096, page_size=256))
    record("ring", lambda: reside(8, 80, half, budget=144))
    return found


def compile_hopper(kernel, driver):
    """What the warp-specialised kernels' self-check loads, and then every other option that plans give them."""
    internal(kernel, "_self_check")._sample(torch.device("cpu"))
    force_path(kernel, setattr, hopper=True)
    options = {"sliding_window": 90, "sink_tokens": 2, "softcap": 5.0}
    options |= {"kv_lengths": torch.tensor([9]), "sink_logits": torch.zeros(4)}
    kernel.hydra(*random_qkv("cpu", dim=256))
    kernel.hydra(*random_qkv("cpu", dim=64, dtype=torch.float16), **options)
    q, k, v = (flip(x) for x in random_qkv("cpu", queries=64, keys=256, dim=128))
    kernel.flash_attn_with_kvcache(q, k, v, k[:, :64].clone(), v[:, :64].clone(), cache_seqlens=9, causal=True)
    internal(kernel, "_plan_hopper").team_size = lambda problem, *_: problem.group
    cu, packed = (
        torch.tensor([0, 64], dtype=torch.int32),
        [flip(x)[0] for x in random_qkv("cpu", queries=64, keys=64, dim=96)],
    )
    kernel.flash_attn_varlen_func(*packed, cu, cu, 64, 64, softcap=5.0)
    kernel.flash_attn_varlen_func(*(x.requires_grad_() for x in packed), cu, cu, 64, 64).sum().backward()
    return [entry for entry in driver.loaded if "barriers" in entry]


def launch_routes(kernel, driver):
    """For each launch, what the C launcher gets from Triton's route and from ours."""

    def plain(value):
        if isinstance(value, (tuple, list)):
            return [plain(item) for item in value]
        if type(value).__name__ in ("LazyDict", "HookChain"):  # for launch hooks, which our route skips
            return "None"
        return repr(value.data_ptr() if isinstance(value, torch.Tensor) else value)

    runtime, pairs = internal(kernel, "_runtime"), []
    for *shape, hopper in ((1, 32, 8, 1, 2000, 0), (1, 32, 1, 2, 2000, 0), (1, 8, 2, 500, 500, 0), (1, 4, 2, 9, 9, 1)):
        force_path(kernel, setattr, hopper)
        qkv = random_qkv("cpu", *shape, dim=128)
        runtime.allocate = lambda shape, _, dtype, q=qkv[0]: q.view(dtype)  # the same address both times
        driver.launches.clear()
        kernel.hydra(*qkv, return_lse=bool(hopper))
        ordinary, run = plain(driver.launches), triton.JITFunction.run
        driver.launches.clear()
        triton.JITFunction.run = None
        kernel.hydra(*qkv, return_lse=bool(hopper))
        triton.JITFunction.run = run
        pairs.append([ordinary, plain(driver.launches)])
    return pairs


def grow(kernel, driver):
    """How many kernels the first token loads, and how many all later ones do."""
    counts = []
    for heads, kv_heads in ((8, 8), (64, 1)):
        q, k, v = random_qkv("cpu", heads=heads, kv_heads=kv_heads, keys=600, dim=72)
        for lengths in ([1], range(600)):
            driver.loaded.clear()
            for keys in lengths:
                kernel.hydra(q, k[:, :, :keys], v[:, :, :keys])
                kernel.hydra(q, k[:, :, :keys].clone(), v[:, :, :keys].clone())
            counts.append(len(driver.loaded))
    return counts


def main(package, capability, shared_memory, job):
    driver = Driver(int(capability), int(shared_memory))
    triton.runtime.driver.set_active(driver)
    kernel = import_package(Path(package), "_hydra_offline")
    pretend_gpu(kernel, setattr, divmod(int(capability), 10), 132, int(shared_memory))
    force_path(kernel, setattr, hopper=False)
    internal(kernel, "_self_check")._verdict = True
    # `grow` stays on Triton's route, which would compile again if the kernel specialised on anything that changes.
    internal(kernel, "_launcher").direct_route_works = lambda: job == "launch_routes"
    print(json.dumps(globals()[job](kernel, driver)))


if __name__ == "__main__":
    main(*sys.argv[1:])
