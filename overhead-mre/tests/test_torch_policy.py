"""How the functions behave toward torch: tensors without values, subclasses, modes and autograd."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.kernels_ci


def call_both(kernel, x):
    """The shape, dtype and device of the result, which is all that is defined about it."""
    assert kernel.guard_loop(x, 2) is None
    out = kernel.empty_call(x, kernel.Part.GUARD | kernel.Part.ALLOCATE)
    return out.shape, out.dtype, out.device


def test_fake_and_meta_tensors_give_shapes(kernel, device):
    x = torch.ones(2, 3, dtype=torch.float16, device=device)
    assert call_both(kernel, x.to("meta")) == (x.shape, x.dtype, torch.device("meta"))
    with FakeTensorMode() as mode:
        assert call_both(kernel, mode.from_tensor(x)) == (x.shape, x.dtype, x.device)


def test_a_dispatch_mode_sees_the_operators(kernel, device):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    x = torch.ones(2, 3, device=device)
    with Watch():
        call_both(kernel, x)
    assert seen == [kernel.ops.guard_loop.default, kernel.ops.empty_call.default]


def test_a_subclass_sees_the_operator(kernel, device):
    x = torch.ones(2, 3, device=device)
    out = kernel.empty_call(TwoTensor(x, x + 1), kernel.Part.ALLOCATE)
    assert isinstance(out, TwoTensor) and out.b.shape == x.shape


@pytest.mark.parametrize("kind", ["negated", "conjugated", "zero", "freed", "scalar", "empty"])
def test_no_value_is_read(kernel, device, kind):
    x = torch.ones(2, 3, dtype=torch.complex64, device=device)
    tensors = {
        "negated": x.conj().imag,
        "conjugated": x.conj(),
        "zero": torch._efficientzerotensor((2, 3), device=device),
        "freed": x.clone(),
        "scalar": x[0, 0],
        "empty": x[:, :0],
    }
    tensors["freed"].untyped_storage().resize_(0)
    tensor = tensors[kind]
    assert call_both(kernel, tensor) == (tensor.shape, tensor.dtype, tensor.device)


def test_autograd_treats_it_as_empty_like(kernel, device):
    x = torch.ones(2, 3, device=device, requires_grad=True)
    loss = x.square().sum()
    kernel.guard_loop(x, 1)
    assert not kernel.empty_call(x, kernel.Part.ALLOCATE).requires_grad
    loss.backward()
    assert torch.equal(x.grad, 2 * x)
    with forward_ad.dual_level():
        out = kernel.empty_call(forward_ad.make_dual(x.detach(), x.grad), kernel.Part.ALLOCATE)
        assert forward_ad.unpack_dual(out).tangent is None


def test_vmap_is_an_error(kernel, device):
    with pytest.raises(RuntimeError, match="Batching rule not implemented"):
        torch.vmap(lambda x: kernel.empty_call(x, kernel.Part.ALLOCATE))(torch.ones(2, 3, device=device))
