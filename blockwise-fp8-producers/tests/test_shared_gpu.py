"""Another process's turn on the GPU saves and restores a running kernel's state, which must change no result."""

import pytest
import torch
from common.busy_gpu import disturbed_runs
from support import OPS, bits, make_tensors, producer


@pytest.mark.gpu
def test_every_producer_beside_a_busy_process(kernel):
    calls = [(op, make_tensors(op, shape, "cuda")) for op in OPS for shape in ((4096, 7168), (51, 4096), (64, 32768))]
    x = torch.randn(2048, 4096, device="cuda", dtype=torch.bfloat16)
    weight = kernel.quantize_weight_fp8_block128(x)

    def run():
        results = [result for op, tensors in calls for result in producer(kernel, op)(*tensors)]
        results.append(kernel.fp8_linear(*kernel.quantize_fp8_block128_bf16(x, scale_layout="column"), *weight))
        return [bits(result) for result in results]

    assert disturbed_runs(run, torch.equal, repeats=30) == 0
