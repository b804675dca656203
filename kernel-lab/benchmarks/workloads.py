"""The lab's workloads, peers and floor, for `hub-kernels bench`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

import _tool  # noqa: F401
import torch
from torch import Tensor

from hub_kernels.bench import Inputs, Workload, WrongResult

Op = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    suffix: str = ""

    @property
    def operands(self) -> int:
        return 2 if self.op == "vector_add" else 1


MAIN = {
    "vector_add": Case("vector_add", (2**24,)),
    "row_softmax": Case("row_softmax", (8192, 4096)),
    "transpose": Case("transpose", (8192, 8192)),
}
QUICK = [*MAIN.values(), Case("row_softmax", (2048, 32768), torch.bfloat16, "-vocab")]
FULL = [
    *QUICK,
    Case("vector_add", (2**25 + 3,), torch.bfloat16, "-odd"),
    Case("row_softmax", (2**19, 128), torch.bfloat16, "-narrow"),
    Case("row_softmax", (1336, 50257), torch.bfloat16, "-odd"),
    Case("row_softmax", (256, 262144), torch.bfloat16, "-wide"),
    Case("row_softmax", (1, 262144), torch.bfloat16, "-single"),
    Case("transpose", (8192, 8192), torch.bfloat16, "-bf16"),
    Case("transpose", (8191, 8193), suffix="-odd"),
    Case("transpose", (2**23, 4), suffix="-thin"),
]
ON_CPU = [Case("vector_add", (2**18,)), Case("row_softmax", (64, 4096)), Case("transpose", (512, 512))]


def in_torch(op: str) -> Op:
    return getattr(import_module(f"reference.torch_{op}"), f"torch_{op}")


def in_triton(op: str) -> Op:
    return getattr(import_module(f"kernels.triton.{op}"), f"triton_{op}")


def workloads(kernel: ModuleType, device: torch.device, suite: str) -> Iterator[Workload]:
    """Each case twice on a GPU: as the Hub op, and in Triton."""
    on_gpu = device.type == "cuda"
    for case in (FULL if suite == "full" else QUICK) if on_gpu else ON_CPU:
        work = workload(case, getattr(kernel, case.op), device)
        if on_gpu and suite == "full" and case in QUICK:
            compiled = torch.compile(DEFINITIONS[case.op], dynamic=False)
            work = replace(work, peers={**work.peers, "torch.compile": compiled})
        yield work
        if on_gpu:
            yield replace(work, name=f"{work.name}-triton", run=in_triton(case.op))


def workload(case: Case, run: Op, device: torch.device) -> Workload:
    def inputs(count: int) -> list[Inputs]:
        return [
            tuple(torch.randn(case.shape, dtype=case.dtype, device=device) for _ in range(case.operands))
            for _ in range(count)
        ]

    return Workload(
        name=case.op + case.suffix,
        shape=f"{'x'.join(map(str, case.shape))} {str(case.dtype).removeprefix('torch.')}",
        inputs=inputs,
        run=run,
        judge=lambda *tensors: judge(case.op, *tensors),
        bytes=(case.operands + 1) * math.prod(case.shape) * case.dtype.itemsize,
        peers={"PyTorch": in_torch(case.op)},
        floor=floor,
    )


DEFINITIONS: dict[str, Op] = {
    "vector_add": lambda x, y: x + y,
    "row_softmax": lambda x: x.softmax(1),
    "transpose": lambda x: x.t().contiguous(),
}


def judge(op: str, *tensors: Tensor) -> Callable[[Tensor], float]:
    """Against fp64. A softmax may be off by one unit in the last place, or 1e-5 in fp32, and the others by nothing."""
    dtype = tensors[0].dtype
    expected = DEFINITIONS[op](*(x.double() for x in tensors)).to(dtype)
    limit = max(torch.finfo(dtype).eps, 1e-5) if op == "row_softmax" else 0.0

    def error(output: Tensor) -> float:
        if (output.shape, output.dtype) != (expected.shape, dtype) or not output.is_contiguous():
            raise WrongResult(f"expected a contiguous {dtype} tensor of shape {list(expected.shape)}")
        size = expected.float().abs().clamp(min=torch.finfo(dtype).tiny)
        worst = ((output.float() - expected.float()).abs() / size).max().item()
        if not worst <= limit:
            raise WrongResult(f"an element is off by {worst:.2g} of its value")
        return worst

    return error


def floor(*tensors: Tensor) -> Tensor:
    """An int32 addition over the same bytes."""
    words = [x.flatten()[: x.numel() // 2 * 2].view(torch.int32) for x in tensors]
    return words[0] + (words[1] if len(words) == 2 else 1)
