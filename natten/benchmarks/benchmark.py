"""For `kernels benchmark`. The Hub gets this file alone, so it imports no sibling."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor
from torch.nn import functional


class Natten(Benchmark):
    """A square grid with 8 heads of 64, beside PyTorch's SDPA with the window as a dense mask."""

    seed = 0

    def _setup(self, window: int) -> None:
        side, dtype = (16, torch.float32) if self.device == "cpu" else (64, torch.float16)
        self.window = window
        self.qkv = torch.randn(3, 1, side, side, 8, 64, device=self.device, dtype=dtype).unbind()
        index = torch.arange(side, device=self.device)
        centre = index.clamp(window // 2, side - 1 - window // 2)
        near = (index - centre[:, None]).abs() <= window // 2
        self.mask = torch.kron(near, near)

    def setup_window_7(self) -> None:
        self._setup(7)

    def setup_window_13(self) -> None:
        self._setup(13)

    def benchmark_window_7(self) -> None:
        self.out = self.kernel.na2d(*self.qkv, kernel_size=self.window)

    def verify_window_7(self) -> Tensor:
        q, k, v = (x.flatten(1, 2).transpose(1, 2) for x in self.qkv)
        return functional.scaled_dot_product_attention(q, k, v, self.mask).transpose(1, 2).reshape(self.qkv[0].shape)

    benchmark_window_13, verify_window_13 = benchmark_window_7, verify_window_7
