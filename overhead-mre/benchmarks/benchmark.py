"""For `kernels benchmark`. The Hub gets this file alone, so it imports no sibling."""

import torch
from kernels.benchmark import Benchmark


class Overhead(Benchmark):
    """The runner synchronises after each sample, so a sample is 1,000 calls, and its ms read as µs a call.

    The operators compute nothing that could be verified.
    """

    def setup(self) -> None:
        self.x = torch.empty(1024, device=self.device)

    def _repeat(self, guards: int) -> None:
        op, x = self.kernel.ops.guard_loop.default, self.x
        for _ in range(1000):
            op(x, guards)

    def benchmark_1000_calls_no_guard(self) -> None:
        self._repeat(0)

    def benchmark_1000_calls_one_guard(self) -> None:
        self._repeat(1)
