"""For `kernels benchmark`. The Hub gets this file alone, so it imports no sibling."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor
from torch.nn import functional


class Hydra(Benchmark):
    """32 query heads on 8 KV heads of 128, beside PyTorch's SDPA."""

    seed = 0

    def _setup(self, queries: int, keys: int) -> None:
        dtype = torch.float32 if self.device == "cpu" else torch.float16  # bf16's rounding exceeds the runner's limit
        self.q = torch.randn(1, 32, queries, 128, device=self.device, dtype=dtype)
        self.k, self.v = torch.randn(2, 1, 8, keys, 128, device=self.device, dtype=dtype)

    def setup_decode(self) -> None:
        self._setup(1, 512 if self.device == "cpu" else 8192)

    def benchmark_decode(self) -> None:
        self.out = self.kernel.hydra(self.q, self.k, self.v)

    def verify_decode(self) -> Tensor:
        return functional.scaled_dot_product_attention(self.q, self.k, self.v, enable_gqa=True)

    def setup_prefill(self) -> None:
        tokens = 64 if self.device == "cpu" else 4096
        self._setup(tokens, tokens)

    benchmark_prefill = benchmark_decode

    def verify_prefill(self) -> Tensor:
        return functional.scaled_dot_product_attention(self.q, self.k, self.v, is_causal=True, enable_gqa=True)
