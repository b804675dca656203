"""The layer, through the loader's `kernelize`."""

from unittest.mock import Mock

import pytest
import torch
from kernels import Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping
from support import dequantise

pytestmark = pytest.mark.kernels_ci


def kernelized(module, layer, device, mode):
    repository = Mock(load=lambda: layer, spec=["load"])
    with use_kernel_mapping({module.kernel_layer_name: {device: repository}}, inherit_mapping=False):
        return kernelize(module, mode=mode, device=device)


@use_kernel_forward_from_hub("Linear")
class Linear(torch.nn.Module):
    def __init__(self, weight, scales, bias):
        super().__init__()
        self.weight, self.weight_scale_inv, self.bias = map(torch.nn.Parameter, (weight, scales, bias))

    def forward(self, input):
        return None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_is_the_product_of_the_quantised_operands(kernel, device, dtype):
    x, bias = torch.randn(3, 5, 384, dtype=dtype, device=device), torch.randn(256, dtype=dtype, device=device)
    weight, scales = kernel.quantize_weight_fp8_block128(torch.randn(256, 384, device=device) / 20)
    module = Linear(weight, scales, bias)
    out = kernelized(module, kernel.layers.FP8Linear, device, Mode.INFERENCE | Mode.TORCH_COMPILE)(x)
    activations = dequantise(*kernel.quantize_fp8_block128_bf16(x))
    wanted = activations @ dequantise(weight, scales.repeat_interleave(128, 0)).T + bias
    assert (out.shape, out.dtype) == ((3, 5, 256), dtype)
    assert (out - wanted).norm() <= 0.006 * wanted.norm()
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), out, rtol=0, atol=0)
    assert kernelized(module, kernel.layers.FP8Linear, device, Mode.TRAINING)(x) is None


class Doubled(Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Renamed(Linear):
    pass


def make_module(kernel, device, kind=Linear, **attributes):
    module = kind(*kernel.quantize_weight_fp8_block128(torch.randn(256, 128, device=device)), torch.zeros(256))
    for name, value in attributes.items():
        setattr(module, name, value)
    return kernelized(module.to(device), kernel.layers.FP8Linear, device, Mode.INFERENCE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_groups": 2}, "Linear: it has n_groups"),
        ({"kind": Doubled}, "Doubled: it overrides the forward of Linear"),
        ({"block_size": (192, 128)}, r"block_size is \(192, 128\)"),
        ({"block_size": None}, "block_size is None"),
        ({"activation_scale": torch.nn.Parameter(torch.tensor(0.5))}, "static activation_scale"),
        ({"input_scale": torch.nn.Buffer(torch.tensor(0.5))}, "its input_scale would be ignored"),
        ({"adapter": torch.nn.Linear(128, 256)}, "its adapter would be ignored"),
        ({"weight_scale_inv": torch.nn.Parameter(torch.tensor(0.5))}, "weight_scales must have shape"),
        ({"weight": torch.nn.Parameter(torch.ones(256, 128))}, "weight_codes must be torch.float8_e4m3fn"),
    ],
)
def test_a_module_that_computes_something_else_is_refused(kernel, device, changes, message):
    module = make_module(kernel, device, **changes)
    with pytest.raises(ValueError, match=message):
        module(torch.randn(3, 2, 128, dtype=torch.bfloat16, device=device))


def test_a_subclass_with_the_same_forward_and_blocks_is_served(kernel, device):
    module = make_module(kernel, device, Renamed, block_size=[128, 128], activation_scale=None)
    x = torch.randn(3, 128, dtype=torch.bfloat16, device=device)
    wanted = kernel.fp8_linear(*kernel.quantize_fp8_block128_bf16(x), *module.parameters())
    assert torch.equal(module(x), wanted)
    assert torch.equal(torch.compile(module, fullgraph=True, backend="aot_eager")(x), wanted)
