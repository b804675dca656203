"""An MLP block in FP8 beside the same block in bf16: RMSNorm, linear, SiLU-mul, linear.

Run `scripts/run build blockwise-fp8-producers` first. On a GPU it has the sizes of Llama 3 8B, with random weights.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from kernels import get_local_kernel
from torch import Tensor
from torch.nn import functional

ON_GPU = torch.cuda.is_available()
HIDDEN, INNER = (4096, 14336) if ON_GPU else (256, 512)
ROWS = (1, 4, 16, 64, 128, 256, 512, 1024, 4096, 16384) if ON_GPU else (1, 16, 64)
HEAT_SECONDS = 0.25 if ON_GPU else 0.0

fp8 = get_local_kernel(Path(__file__).resolve().parent)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda" if ON_GPU else "cpu", dtype=torch.bfloat16)


torch.manual_seed(0)
gain = 1 + random(HIDDEN) / 10
gate_up, down = random(2 * INNER, HIDDEN) / HIDDEN**0.5, random(HIDDEN, INNER) / INNER**0.5
gate_up_fp8, down_fp8 = fp8.quantize_weight_fp8_block128(gate_up), fp8.quantize_weight_fp8_block128(down)


def fp8_block(x: Tensor) -> Tensor:
    codes, scales = fp8.rms_norm_fp8_block128_bf16(x, gain, scale_layout="column")
    hidden = fp8.fp8_linear(codes, scales, *gate_up_fp8)
    codes, scales = fp8.silu_mul_merged_fp8_block128_bf16(hidden, scale_layout="column")
    return fp8.fp8_linear(codes, scales, *down_fp8)


def plain_block(x: Tensor) -> Tensor:
    normed = functional.rms_norm(x, (HIDDEN,), gain.to(x.dtype), 1e-6)
    gate, up = functional.linear(normed, gate_up.to(x.dtype)).chunk(2, -1)
    return functional.linear(functional.silu(gate) * up, down.to(x.dtype))


def captured(block: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(x)
    return graph.replay


def microseconds(run: Callable[[], object], calls: int) -> float:
    """Return the median of 5 samples. It runs for a while first, because a card slows as it heats."""
    synchronize = torch.cuda.synchronize if ON_GPU else lambda: None

    def sample() -> float:
        run()
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    hot_from = time.perf_counter() + HEAT_SECONDS
    while time.perf_counter() < hot_from:
        sample()
    return statistics.median(sample() for _ in range(5))


def compare(rows: int) -> None:
    x = random(rows, HIDDEN)
    exact = plain_block(x.float())
    errors = [((block(x) - exact).norm() / exact.norm()).item() for block in (plain_block, fp8_block)]
    runs: list[Callable[[], object]] = [lambda: plain_block(x), lambda: fp8_block(x)]
    if ON_GPU:
        runs += [captured(plain_block, x), captured(fp8_block, x)]
    calls = max(min(100, 2**15 // rows), 5) if ON_GPU else 2
    times = [microseconds(run, calls) for run in runs]
    pairs = (f"{a:10.0f}{b:10.0f}{a / b:9.2f}x" for a, b in zip(times[::2], times[1::2], strict=True))
    print(f"{rows:6}{errors[0]:10.2%}{errors[1]:10.2%}", *pairs, sep="")


print(f"{HIDDEN} -> 2 x {INNER} -> {HIDDEN} on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}")
print(f"{'':6}{'error against fp32':>20}{'eager, us':>30}" + f"{'CUDA graph, us':>30}" * ON_GPU)
print(f"{'rows':>6}{'bf16':>10}{'FP8':>10}" + f"{'bf16':>10}{'FP8':>10}{'speedup':>10}" * (1 + ON_GPU))
for count in ROWS:
    compare(count)
