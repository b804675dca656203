"""The layer, through the loader's `kernelize`."""

from unittest.mock import Mock

import pytest
import torch
from kernels import Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping
from plain_module import assert_as_plain
from support import assert_same_bits, reference

pytestmark = pytest.mark.kernels_ci


def kernelized(module, layer, device, mode):
    repository = Mock(load=lambda: layer, spec=["load"])
    with use_kernel_mapping({module.kernel_layer_name: {device: repository}}, inherit_mapping=False):
        return kernelize(module, mode=mode, device=device)


@use_kernel_forward_from_hub("NeighborhoodAttention")
class Dense(torch.nn.Module):
    """This module has the attributes of NATTEN's modules, and none of ours."""

    def __init__(self, axes):
        super().__init__()
        self.na_dim = axes
        self.embed_dim = 24
        self.num_heads = 2
        self.head_dim = 12
        self.scale = 0.4
        self.kernel_size = (3,) * axes
        self.stride = (2,) * axes
        self.dilation = (1,) * axes
        self.is_causal = (False,) * axes
        self.qkv = torch.nn.Linear(24, 72)
        self.proj = torch.nn.Linear(24, 24)
        self.proj_drop = torch.nn.Dropout(0)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (2, 12)) for part in self.qkv(x).chunk(3, -1))
        out, _ = reference.masked_attention(q, k, v, reference.neighborhood_mask(x.shape[1:-1], 3, 2), 0.4)
        return self.proj(out.flatten(-2).float())


@pytest.mark.parametrize("grid", [(12,), (5, 6), (4, 4, 5)], ids=str)
def test_outputs_and_gradients_stay(kernel, device, grid):
    def results():
        out = module(x)
        return out, torch.autograd.grad(out.square().sum(), [x, *module.parameters()])

    module = Dense(len(grid)).to(device)
    x = torch.randn(1, *grid, 24, device=device, requires_grad=True)
    wanted = results()
    kernelized(module, kernel.layers.NeighborhoodAttention, device, Mode.TRAINING | Mode.TORCH_COMPILE)
    assert module.forward.__func__ is kernel.layers.NeighborhoodAttention.forward
    torch.testing.assert_close(results(), wanted, rtol=1e-4, atol=1e-4)


def test_our_own_module_keeps_its_circular_axes_and_its_keywords(kernel):
    @use_kernel_forward_from_hub("NeighborhoodAttention")
    class Marked(kernel.NeighborhoodAttention1D):
        pass

    module = Marked(8, 2, 3, circular=True)
    x = torch.randn(2, 6, 8)
    sizes = torch.tensor([[6], [4]])
    wanted = module(x), module(x, grid_sizes=sizes)
    kernelized(module, kernel.layers.NeighborhoodAttention, "cpu", Mode.TRAINING | Mode.TORCH_COMPILE)
    assert module.forward.__func__ is kernel.layers.NeighborhoodAttention.forward
    for function in (module, torch.compile(module, fullgraph=True, backend="eager")):
        assert_same_bits((function(x), function(x, grid_sizes=sizes)), wanted)


@use_kernel_forward_from_hub("NeighborhoodAttention")
class Old(torch.nn.Module):
    """This module has the attributes of NATTEN 0.14's modules, and any that a test adds."""

    def __init__(self, **attributes):
        super().__init__()
        self.num_heads = 2
        self.head_dim = 12
        self.scale = 0.4
        self.kernel_size = 3
        self.dilation = 2
        self.qkv = torch.nn.Linear(24, 72)
        self.proj = torch.nn.Linear(24, 24)
        self.proj_drop = torch.nn.Dropout(0)
        self.rpb = torch.nn.Parameter(torch.randn(2, 5, 5))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        raise NotImplementedError


def test_an_old_module_keeps_its_bias_and_its_padding(kernel, device):
    module = kernelized(Old(window_size=6).to(device), kernel.layers.NeighborhoodAttention, device, Mode.TRAINING)
    assert_as_plain(module, torch.randn(1, 4, 7, 24, device=device), 3, dilation=2, padded=(6, 7))


def test_an_old_3d_module_keeps_its_first_axis(kernel):
    old = Old(kernel_size_d=5, dilation_d=1, rpb=None)
    module = kernelized(old, kernel.layers.NeighborhoodAttention, "cpu", Mode.TRAINING)
    assert_as_plain(module, torch.randn(1, 6, 6, 7, 24), (5, 3, 3), dilation=(1, 2, 2))


@pytest.mark.parametrize("attn_drop", [torch.nn.Dropout(1.0), 1.0], ids=["module", "rate"])
def test_an_old_module_keeps_its_dropout(kernel, attn_drop):
    module = kernelized(Old(attn_drop=attn_drop), kernel.layers.NeighborhoodAttention, "cpu", Mode.TRAINING)
    x = torch.randn(1, 6, 7, 24)
    torch.testing.assert_close(module.train()(x), module.proj.bias.expand_as(x))
    module.stride = 2
    with pytest.raises(ValueError, match="attn_drop"):
        module(x)
    assert_as_plain(module.eval(), x, 3, stride=2, dilation=2)
