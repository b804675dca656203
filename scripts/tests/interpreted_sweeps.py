"""Run every sweep of the kernels on a tiny problem, in Triton's interpreter and with a stand-in clock.

The interpreter must be on before Triton is imported, so test_sweeps.py starts this as a program. It prints, as JSON,
each sweep's result and the number of different sets of launches that its candidates made.
"""

import json
import runpy
import sys
from dataclasses import asdict, replace
from importlib import import_module
from itertools import islice
from pathlib import Path

import torch

REPO = Path(__file__).parents[2]
sys.path.append(str(REPO / "scripts"))

from hub_kernels.bench import clocks, sweeps  # noqa: E402
from hub_kernels.load import load_source  # noqa: E402
from hub_kernels.project import Project  # noqa: E402

FP8 = "blockwise-fp8-producers"


def hydra_case(sweep):
    case = sweep.cases[0]
    if sweep.name == "latent-coded":
        return replace(case, shape=case.shape._replace(batch=1, keys=64, listed=40))
    if "latent" in sweep.rule:
        return replace(case, shape=case.shape._replace(heads=2, lengths=[40]))
    queries = 1 if case.queries == 1 else 33
    keys = 33 if case.train else 144
    case = replace(case, decoding=min(case.decoding, 1))
    return replace(case, batch=2 if case.ragged else 1, heads=2, kv_heads=1, head_dim=16, queries=queries, keys=keys)


def natten_case(sweep):
    if "strips" in sweep.rule:
        return replace(sweep.cases[0], batch=1, grid=(8, 8), heads=1, window=(3, 3))
    head_dim = 128 if "family" in sweep.name else 16
    return replace(sweep.cases[0], batch=1, grid=(12,), heads=1, head_dim=head_dim, window=(3,))


def fp8_case(sweep):
    return replace(sweep.cases[0], rows=4, n=256, k=1024)


def load(name, folder):
    """Return a copy of the kernel, and its own tests' module for reaching into it."""
    tests = REPO / name / "tests"
    sys.path.insert(0, str(tests))
    loading = import_module("common.loading")
    import_module("common.quick_interpreter").speed_up_interpreter()
    sys.path.remove(str(tests))
    for module in [module for module in sys.modules if module.partition(".")[0] == "common"]:
        del sys.modules[module]
    if name == FP8:  # It has compiled code, so its source alone cannot be loaded.
        return load_source(Project.open(REPO / name)), loading
    kernel = loading.load_copy(loading.SOURCE, folder, f"_{name}_swept")
    return kernel, loading


def run_sweep(sweep, case, kernel, loading):
    # Neither Gluon nor CUDA can be interpreted, so those launches are only recorded.
    hopper = any(word in sweep.rule for word in ("hopper", "strips", "cublas"))
    loading.send_to_gpu_backend(kernel, setattr, loading.make_gpu(kernel, (9, 0) if hopper else (8, 0), 2))
    is_fp8 = hasattr(kernel, "fp8_linear")
    if hopper:
        sweeps.internal(kernel, "_common.runtime").allocate = lambda shape, _, dtype: torch.zeros(shape, dtype=dtype)
    if hopper and is_fp8:
        compiled = sweeps.internal(kernel, "_gpu.hopper.launch")
        compiled.has_kernel = lambda device: True
        compiled.prepare = lambda call, tiling: lambda *_: torch.zeros(call.out.shape, dtype=call.out.dtype)
        torch.nn.functional.scaled_mm = lambda a, b, *_, output_dtype: a.new_zeros(
            len(a), b.shape[1], dtype=output_dtype
        )
    launches = []
    seen = set()
    launcher = sweeps.internal(kernel, "_common.launcher").Launcher
    reporter = sweeps.internal(kernel, "_gpu.choose" if is_fp8 else "_common.trust")
    launch = launcher._run_through_triton

    def recorded_launch(self, blocks, stream, **values):
        launches.append((self.config, blocks, self._arguments))
        if not hopper:
            launch(self, blocks, stream, **values)

    def sampler(function, sets):
        launches.clear()
        output = function(*sets[0])
        seen.add(repr(launches))
        return lambda: 1.0, output

    def one_other(kernel, choice, *arguments):
        others = (
            x for x in sweep.candidates(kernel, choice, *arguments) if sweep.describe(x) != sweep.describe(choice)
        )
        return islice(others, 1)

    launcher._run_through_triton = recorded_launch
    reporter.report = lambda operation, chosen, *declined: launches.append((chosen.family, chosen.configs))
    clocks.device_sampler = sampler
    result = sweeps.measure(replace(sweep, candidates=one_other), case, kernel, torch.device("cpu"))
    launcher._run_through_triton = launch
    return {**asdict(result), "different_launches": len(seen)}


def main():
    clocks.cold_sets = lambda device, size: 1
    sys.path += [str(REPO / name / "benchmarks") for name in ("hydra", FP8)]  # All kernels have the same `_tool`.
    results = {}
    for name, shrink in (("hydra", hydra_case), ("natten", natten_case), (FP8, fp8_case)):
        kernel, loading = load(name, Path(sys.argv[1]))
        for sweep in runpy.run_path(str(REPO / name / "benchmarks/sweep.py"))["SWEEPS"]:
            results[f"{name} {sweep.name}"] = run_sweep(sweep, shrink(sweep), kernel, loading)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
