"""For `kernels benchmark`. The Hub gets this file alone, so it imports no sibling."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor
from torch.nn import functional


class Producers(Benchmark):
    """Rows of 7,168 in bf16, beside eager PyTorch.

    The runner compares one tensor, to within 0.01. A fused op's code may be a whole FP8 step from PyTorch's, so that
    tensor is the scales, which the inputs make large enough for the limit to be strict.
    """

    seed = 0

    def setup(self) -> None:
        shape = 8 if self.device == "cpu" else 4096, 7168
        self.x = torch.randn(shape, device=self.device, dtype=torch.bfloat16)
        self.large = torch.randn_like(self.x) * 448
        self.weight = self.large[0]

    def _quantize(self, y: Tensor) -> Tensor:
        groups = y.unflatten(-1, (-1, 128))
        scales = (groups.abs().amax(-1) / 448).clamp(min=1e-12)
        self.codes = (groups / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        return scales

    def benchmark_quantize(self) -> None:
        _, self.out = self.kernel.quantize_fp8_block128_bf16(self.large)

    def verify_quantize(self) -> Tensor:
        return self._quantize(self.large.float())

    def benchmark_rms_norm(self) -> None:
        _, self.out = self.kernel.rms_norm_fp8_block128_bf16(self.x, self.weight, 1e-6)

    def verify_rms_norm(self) -> Tensor:
        return self._quantize(functional.rms_norm(self.x.float(), self.weight.shape, self.weight.float(), 1e-6))

    def benchmark_silu_mul(self) -> None:
        _, self.out = self.kernel.silu_mul_fp8_block128_bf16(self.x, self.large)

    def verify_silu_mul(self) -> Tensor:
        return self._quantize(functional.silu(self.x.float()) * self.large.float())
