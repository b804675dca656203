"""How the Hub ops meet the rest of torch: tensors without memory, subclasses, dispatch modes and version counters."""

import pytest
import torch
from support import OPS, inputs_for
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = [pytest.mark.kernels_ci, pytest.mark.parametrize("op", OPS)]


@pytest.fixture
def function(kernel, op):
    return getattr(kernel, op)


@pytest.fixture
def inputs(op, device):
    return inputs_for(op, (5, 7), device)


def test_fake_and_meta_tensors_give_shapes(function, inputs):
    shape = function(*inputs).shape
    assert function(*(x.to("meta") for x in inputs)).shape == shape
    with FakeTensorMode() as mode:
        assert function(*map(mode.from_tensor, inputs)).shape == shape


def test_a_subclass_sees_the_operator(function, inputs):
    out = function(*(TwoTensor(x, x * 2) for x in inputs))
    assert torch.equal(out.b, function(*(x * 2 for x in inputs)))


def test_a_dispatch_mode_sees_the_operator(kernel, op, function, inputs):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    with Watch():
        function(*inputs)
    assert seen == [getattr(kernel.ops, op).default]


def test_zero_tensors_and_negated_views_count_as_their_values(function, inputs):
    zeros = [torch._efficientzerotensor(x.shape, device=x.device) for x in inputs]
    assert torch.equal(function(*zeros), function(*map(torch.zeros_like, inputs)))
    assert torch.equal(function(*map(torch._neg_view, inputs)), function(*(-x for x in inputs)))


def test_gradients_without_memory(function, inputs):
    leaves = [x.requires_grad_() for x in inputs]
    out = function(*leaves)
    assert not any(x.any() for x in torch.autograd.grad(out.sgn().sum(), leaves, retain_graph=True))
    grad = torch.randn_like(out)
    expected = torch.autograd.grad(out, leaves, grad, retain_graph=True)
    wrapped = torch.autograd.grad(out, leaves, TwoTensor(grad, grad.clone()))
    torch.testing.assert_close([x.b for x in wrapped], expected)


def test_vmap_gives_each_slices_result(function, inputs):
    out = torch.vmap(function)(*(torch.stack([x, x * 2]) for x in inputs))
    assert torch.equal(out[1], function(*(x * 2 for x in inputs)))


def test_freed_storage_is_an_error(function, inputs):
    views = [x[1:] for x in inputs]
    inputs[-1].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        function(*views)
