"""The workloads of `fp8_linear` and `fp8_grouped_linear`. A weight is `N x K`, and the result is in bf16."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hub_kernels.bench import Inputs, Workload, WrongResult

FP8 = torch.float8_e4m3fn
GROUP = 128
MAX_ERROR = 0.004  # Relative to a row's norm. Rounding to bf16 costs 0.002.
# From so many rows for each weight on, arithmetic binds a product. Below it, reading the weight does.
COMPUTE_BOUND_ROWS = 256
WEIGHTS = ((28672, 4096), (4096, 14336), (7168, 2048))
# One expert is full, and the others have from 8 to 50 rows.
UNEVEN = (*(8 + 42 * (11 * expert % 31) // 30 for expert in range(31)), 128)


@dataclass(frozen=True)
class Dense:
    rows: int
    n: int
    k: int
    eager: bool = False

    @property
    def name(self) -> str:
        return f"linear-{self.rows}x{self.n}x{self.k}"

    @property
    def description(self) -> str:
        return f"{self.rows} rows, weight {self.n}x{self.k}"

    @property
    def counts(self) -> tuple[int, ...]:
        return (self.rows,)

    def inputs(self, device: torch.device) -> Inputs:
        return *random_rows(device, self.rows, self.k), *random_weight(device, self.n, self.k)

    def run(self, kernel: ModuleType, *inputs: Tensor) -> Tensor:
        return kernel.fp8_linear(*inputs)


@dataclass(frozen=True)
class Experts:
    """With a capacity, the call takes counts. Without one, it takes offsets."""

    counts: tuple[int, ...]
    n: int
    k: int
    capacity: int | None
    suffix: str = ""
    eager = False

    @property
    def name(self) -> str:
        return f"experts-{len(self.counts)}x{self.n}x{self.k}{self.suffix}"

    @property
    def description(self) -> str:
        how = f"counts of {self.capacity}" if self.capacity else "offsets"
        return f"{sum(self.counts)} rows by {how}, weights {len(self.counts)}x{self.n}x{self.k}"

    def inputs(self, device: torch.device) -> Inputs:
        counts = torch.tensor(self.counts, dtype=torch.int32, device=device)
        leading = (len(self.counts), self.capacity) if self.capacity else (sum(self.counts),)
        bounds = counts if self.capacity else counts.cumsum(0, dtype=torch.int32)
        return *random_rows(device, *leading, self.k), *random_weight(device, len(counts), self.n, self.k), bounds

    def run(self, kernel: ModuleType, *inputs: Tensor) -> Tensor:
        *operands, bounds = inputs
        if self.capacity:
            return kernel.fp8_grouped_linear(*operands, counts=bounds)
        return kernel.fp8_grouped_linear(*operands, offsets=bounds)


Case = Dense | Experts

QUICK_CASES: list[Case] = [Dense(16, 4096, 14336), Dense(4096, 4096, 14336)]
FULL_CASES: list[Case] = [
    *(Dense(rows, n, k) for (n, k), rows in product(WEIGHTS, (1, 16, 64, 256, 4096))),
    # These two measure the host.
    Dense(1, 576, 7168, eager=True),
    Dense(128, 12288, 256, eager=True),
    Experts(UNEVEN, 4096, 7168, capacity=128),
    Experts(UNEVEN, 7168, 2048, capacity=128),
    # These two are a token and a prompt of 4,096 in Qwen3-30B-A3B, whose tokens each choose 8 of 128 experts.
    Experts(tuple(int(expert % 16 == 5) for expert in range(128)), 1536, 2048, capacity=None, suffix="-token"),
    Experts(tuple(129 + 2 * (37 * expert % 128) for expert in range(128)), 1536, 2048, capacity=None, suffix="-prompt"),
]
CPU_CASES: list[Case] = [Dense(5, 576, 256), Experts((3, 0, 8), 200, 256, capacity=8)]


def random_rows(device: torch.device, *shape: int) -> tuple[Tensor, Tensor]:
    """Return codes, and their scales in the column layout."""
    *leading, k = shape
    rows = torch.Size(leading).numel()
    columns = torch.rand(k // GROUP, -(-rows // 4) * 4, device=device).add_(0.5).div_(128)
    return _random_codes(device, *shape), columns.T[:rows].view(*leading, -1)


def random_weight(device: torch.device, *shape: int) -> tuple[Tensor, Tensor]:
    *experts, n, k = shape
    scales = torch.rand(*experts, -(-n // GROUP), k // GROUP, device=device).add_(0.5).div_(128 * k**0.5)
    return _random_codes(device, *shape), scales


def _random_codes(device: torch.device, *shape: int) -> Tensor:
    """Return codes that are spread as those of normal values are, since a GPU's power depends on its data."""
    return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(128).clamp_(-448, 448).to(FP8)


def workloads(kernel: ModuleType, device: torch.device, suite: str) -> Iterator[Workload]:
    gpu_cases = FULL_CASES if suite == "full" else QUICK_CASES
    for case in gpu_cases if device.type == "cuda" else CPU_CASES:
        yield workload(case, kernel, device)


def workload(case: Case, kernel: ModuleType, device: torch.device) -> Workload:
    rows = sum(case.counts)
    weights = sum(count > 0 for count in case.counts)
    weight_bytes = weights * case.n * case.k
    flops = 2 * rows * case.n * case.k
    floor: dict[str, Any] = {}
    if rows >= COMPUTE_BOUND_ROWS * weights:
        floor = {"floor_flops": flops, "flops": flops}
    elif device.type == "cuda":
        from hub_kernels.bench.reading import read_bytes  # This needs Triton.

        floor = {"floor": lambda codes, scales, weight, *_: read_bytes(weight, weight_bytes)}
    return Workload(
        name=case.name,
        shape=case.description,
        inputs=lambda count: [case.inputs(device) for _ in range(count)],
        run=partial(case.run, kernel),
        judge=partial(_judge, case),
        bytes=weight_bytes + rows * (case.k + 2 * case.n),
        clocks=("device", "call") if case.eager else ("device",),
        peers=_peers(case) if device.type == "cuda" else {},
        **floor,
    )


def _judge(case: Case, *inputs: Tensor) -> Callable[[Tensor], float]:
    """Judge the rows of each expert against fp64. The error is the worst row's, relative to its norm."""
    codes, scales, weight, weight_scales = inputs[:4]
    x = (codes.double() * scales.double().repeat_interleave(GROUP, -1)).flatten(0, -2)
    weight = weight.view(-1, case.n, case.k)
    weight_scales = weight_scales.view(len(weight), -1, case.k // GROUP)
    capacity = getattr(case, "capacity", None)
    wanted = []
    start = 0
    for expert, count in enumerate(case.counts):
        rows = slice(start, start + count)
        factors = weight_scales[expert].double().repeat_interleave(GROUP, 0)[: case.n, :, None]
        wanted.append((rows, x[rows] @ (weight[expert].double().unflatten(1, (-1, GROUP)) * factors).flatten(1).T))
        start += capacity or count

    def error(result: Tensor) -> float:
        errors = [(result.flatten(0, -2)[rows] - exact).norm(dim=1) / exact.norm(dim=1) for rows, exact in wanted]
        worst = torch.cat(errors).max().item()
        if not worst <= MAX_ERROR:
            raise WrongResult(f"a row is off by {worst:.2%} of its norm")
        return worst

    return error


def _peers(case: Case) -> dict[str, Callable[..., Tensor]]:
    peers: dict[str, Callable[..., Tensor]] = {}
    if isinstance(case, Dense) and case.n % GROUP == 0 and case.k % (4 * GROUP) == 0:
        peers["cuBLAS"] = _cublas
    if find_spec("deep_gemm") and (isinstance(case, Dense) or case.capacity):
        peers["DeepGEMM"] = partial(_deep_gemm, case)
    return peers


def _cublas(codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """torch's blockwise matmul takes only whole fours of rows. Other counts are padded, by one more kernel."""
    rows = len(codes)
    padded = scales.stride(1)
    result = functional.scaled_mm(
        codes if rows == padded else functional.pad(codes.view(torch.uint8), (0, 0, 0, padded - rows)).view(FP8),
        weight.T,
        scales.as_strided((padded, scales.shape[1]), (1, padded)),
        functional.ScalingType.BlockWise1x128,
        weight_scales.T,
        functional.ScalingType.BlockWise128x128,
    )
    return result[:rows]


def _deep_gemm(
    case: Case, codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, *counts: Tensor
) -> Tensor:
    deep_gemm = import_module("deep_gemm")
    out = codes.new_empty(*codes.shape[:-1], case.n, dtype=torch.bfloat16)
    operands = (codes, scales), (weight, weight_scales), out
    if counts:
        deep_gemm.m_grouped_fp8_gemm_nt_masked(*operands, *counts, sum(case.counts) // len(case.counts))
    else:
        deep_gemm.fp8_gemm_nt(*operands)
    return out
