"""overhead-mre's workloads, for `hub-kernels bench`. call_cost.py takes a call apart further."""

from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor

from hub_kernels.bench import Workload, WrongResult


def judge(x: Tensor, _: int) -> Callable[[object], float]:
    before = x.clone()

    def error(output: object) -> float:
        if output is not None or not torch.equal(x, before):
            raise WrongResult("the call had an effect")
        return 0.0

    return error


def workloads(kernel: ModuleType, device: torch.device, suite: str) -> Iterator[Workload]:
    def workload(name: str, op: Callable[..., object], number: int) -> Workload:
        return Workload(
            name=name,
            shape="no work",
            inputs=lambda count: [(torch.randn(1024, device=device), number) for _ in range(count)],
            run=op,
            judge=judge,
            bytes=0,
            clocks=["call"],
        )

    for guards in (0, 1, 64):
        yield workload(f"guard_loop-{guards}", kernel.ops.guard_loop.default, guards)
    if device.type == "cuda":
        parts = kernel.Part.GUARD | kernel.Part.STREAM | kernel.Part.LAUNCH
        yield workload("empty-launch", kernel.ops.empty_call.default, int(parts))
