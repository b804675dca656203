"""The layer, through the loader's `kernelize`."""

from unittest.mock import Mock

import pytest
import torch
from kernels import Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping
from support import assert_right, random_qkv

pytestmark = pytest.mark.kernels_ci


def kernelized(module, layer, device, mode):
    repository = Mock(load=lambda: layer, spec=["load"])
    with use_kernel_mapping({module.kernel_layer_name: {device: repository}}, inherit_mapping=False):
        return kernelize(module, mode=mode, device=device)


@use_kernel_forward_from_hub("Attention")
class Attention(torch.nn.Module):
    scale, sliding_window = 0.3, 17

    def forward(self, q, k, v):
        return None


def test_inference_takes_the_modules_scale_and_window(kernel, device):
    q, k, v = random_qkv(device, queries=3, keys=40)
    module = kernelized(Attention(), kernel.layers.CausalAttention, q.device.type, Mode.INFERENCE | Mode.TORCH_COMPILE)
    assert_right(module(q, k, v), q, k, v, scale=0.3, sliding_window=17)


def test_training_takes_the_layer_too(kernel):
    q, k, v = random_qkv("cpu")
    module = kernelized(Attention(), kernel.layers.CausalAttention, "cpu", Mode.TRAINING)
    assert module(q.requires_grad_(), k, v).requires_grad
