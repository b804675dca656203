"""For `kernels benchmark`. The Hub gets this file alone, so it imports no sibling."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor


class KernelLab(Benchmark):
    """Rows of 4,096 in fp32, beside PyTorch."""

    seed = 0

    def setup(self) -> None:
        # Widely spread, so that each row of the softmax has values above the runner's limit of 0.01.
        self.x, self.y = 8 * torch.randn(2, 32 if self.device == "cpu" else 8192, 4096, device=self.device)

    def benchmark_vector_add(self) -> None:
        self.out = self.kernel.vector_add(self.x, self.y)

    def verify_vector_add(self) -> Tensor:
        return self.x + self.y

    def benchmark_row_softmax(self) -> None:
        self.out = self.kernel.row_softmax(self.x)

    def verify_row_softmax(self) -> Tensor:
        return self.x.softmax(1)

    def benchmark_transpose(self) -> None:
        self.out = self.kernel.transpose(self.x)

    def verify_transpose(self) -> Tensor:
        return self.x.T.contiguous()
