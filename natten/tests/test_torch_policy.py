"""How natten meets the rest of torch: tensors without memory, subclasses, dispatch modes and version counters."""

import pytest
import torch
from support import assert_same_bits, random_inputs
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.kernels_ci


def calls(kernel, q, k, v):
    """The results of every kind of function."""
    out, lse = kernel.na1d(q, k, v, 3, return_lse=True)
    scores = kernel.functional.na1d_qk(q.transpose(1, 2), k.transpose(1, 2), 3)
    return (
        *kernel.merge_attentions([out, q], [lse, lse]),
        kernel.attention(q, k, v),
        kernel.functional.na1d_av(scores, v.transpose(1, 2), 3),
    )


def small(device):
    return random_inputs(device, (9,), heads=1)


def test_fake_and_meta_tensors_give_shapes(kernel):
    inputs = small("cpu")
    expected = [x.shape for x in calls(kernel, *inputs)]
    assert [x.shape for x in calls(kernel, *small("meta"))] == expected
    with FakeTensorMode() as mode:
        assert [x.shape for x in calls(kernel, *map(mode.from_tensor, inputs))] == expected


def test_a_subclass_sees_the_operators(kernel, device):
    first, second = small(device), small(device)
    results = calls(kernel, *map(TwoTensor, first, second))
    torch.testing.assert_close([x.a for x in results], calls(kernel, *first))
    torch.testing.assert_close([x.b for x in results], calls(kernel, *second))


def test_a_dispatch_mode_sees_calls_that_have_run_without_it(kernel, device):
    seen, inputs = set(), small(device)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.name().partition("::")[2])
            return operator(*args, **(kwargs or {}))

    expected = calls(kernel, *inputs)
    out = kernel.na1d(inputs[0].clone().requires_grad_(), *inputs[1:], 3)
    with Watch():
        results = calls(kernel, *inputs)
        out.sum().backward()
    torch.testing.assert_close(results, expected)
    assert {"forward", "backward"} <= seen


def test_gradients_without_memory(kernel, device):
    leaves = [x.requires_grad_() for x in small(device)]
    results = calls(kernel, *leaves)
    zeros = torch.autograd.grad(sum(x.sgn().sum() for x in results), leaves, retain_graph=True)
    assert not any(x.any() for x in zeros)
    grads = [torch.randn_like(x) for x in results]
    expected = torch.autograd.grad(results, leaves, grads, retain_graph=True)
    wrapped = torch.autograd.grad(results, leaves, [TwoTensor(x, x.clone()) for x in grads])
    torch.testing.assert_close([x.b for x in wrapped], expected)


def test_zero_tensors_and_negated_views_count_as_their_values(kernel, device):
    q, k, v = small(device)
    zeros = torch._efficientzerotensor(q.shape, dtype=q.dtype, device=q.device)
    torch.testing.assert_close(calls(kernel, q, zeros, v), calls(kernel, q, k * 0, v))
    torch.testing.assert_close(calls(kernel, *map(torch._neg_view, (q, k, v))), calls(kernel, -q, -k, -v))


def test_an_input_that_changes_before_the_backward_pass_is_an_error(kernel, device):
    q, k, v = small(device)
    out = kernel.na1d(q.requires_grad_(), k, v, 3)
    assert_same_bits(out.detach(), kernel.na1d(q.detach(), k, v, 3))
    k.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("name", ["query", "key", "value"])
@pytest.mark.parametrize("place", [0, 1])
def test_freed_storage_is_an_error(kernel, device, name, place):
    given = dict(zip(["query", "key", "value"], small(device), strict=True))
    given[name] = torch.stack([given[name]] * 2)[place]
    kernel.na1d(**given, kernel_size=3)
    given[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} has no values"):
        kernel.na1d(**given, kernel_size=3)
    with FlopCounterMode(display=False), pytest.raises(ValueError, match=f"^{name} has no values"):
        kernel.na1d(**given, kernel_size=3)  # A dispatch mode sends it through the operator.
