"""The layers, through the loader's `kernelize`."""

from unittest.mock import Mock

import pytest
import torch
from kernels import Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping

pytestmark = pytest.mark.kernels_ci


def kernelized(module, layer, device, mode):
    repository = Mock(load=lambda: layer, spec=["load"])
    with use_kernel_mapping({module.kernel_layer_name: {device: repository}}, inherit_mapping=False):
        return kernelize(module, mode=mode, device=device)


DEFINITIONS = {
    "VectorAdd": lambda self, x, y: x + y,
    "RowSoftmax": lambda self, x: x.softmax(1),
    "Transpose": lambda self, x: x.T.contiguous(),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_outputs_and_gradients_stay(kernel, device, name):
    def results():
        out = module(*inputs)
        return out, torch.autograd.grad(out.square().sum(), inputs)

    module = use_kernel_forward_from_hub(name)(type(name, (torch.nn.Module,), {"forward": DEFINITIONS[name]}))()
    inputs = [torch.randn(7, 33, device=device, requires_grad=True) for _ in range(1 + (name == "VectorAdd"))]
    wanted, layer = results(), getattr(kernel.layers, name)
    kernelized(module, layer, device, Mode.TRAINING | Mode.TORCH_COMPILE)
    assert module.forward.__func__ is layer.forward
    torch.testing.assert_close(results(), wanted)
