"""The Hub ops under autograd and `torch.compile`."""

import pytest
import torch
from support import DTYPES, OPS, inputs_for

DEFINITIONS = {"vector_add": torch.add, "row_softmax": lambda x: x.exp() / x.exp().sum(1, True), "transpose": torch.t}


def two_derivatives(function, inputs, weights):
    inputs = [x.detach().requires_grad_() for x in inputs]
    first = torch.autograd.grad((function(*inputs) * weights).square().sum(), inputs, create_graph=True)
    return *first, *torch.autograd.grad(first[0].square().sum(), inputs)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_first_and_second_derivatives(kernel, device, op, dtype):
    inputs = inputs_for(op, (9, 13), device, dtype, spread=1)
    if op == "row_softmax":
        inputs[0][:, 3] = -torch.inf
    weights = torch.rand_like(DEFINITIONS[op](*inputs))
    found = two_derivatives(getattr(kernel, op), inputs, weights)
    wanted = two_derivatives(DEFINITIONS[op], [x.double() for x in inputs], weights.double())
    for got, exact in zip(found, wanted, strict=True):
        assert got.dtype == dtype
        assert (got - exact).norm() <= 8 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("op", OPS)
def test_torchs_own_checks_of_an_operator(kernel, device, op):
    inputs = [x.t().requires_grad_() for x in inputs_for(op, (5, 7), device)]
    assert set(torch.library.opcheck(getattr(kernel.ops, op).default, inputs).values()) == {"SUCCESS"}


def test_a_compiled_graph_serves_many_shapes(kernel, device):
    def model(x, y):
        return kernel.row_softmax(kernel.transpose(kernel.vector_add(x, 2 * y))) * 3

    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for shape, stance in ((5, 7), "default"), ((33, 20), "fail_on_recompile"):
        inputs = [x.requires_grad_() for x in inputs_for("vector_add", shape, device)]
        with torch.compiler.set_stance(stance):
            outs = compiled(*inputs), model(*inputs)
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outs))


def test_a_compiled_call_refuses_bad_arguments_too(kernel):
    torch.compiler.reset()
    with pytest.raises(ValueError, match="y has shape"):
        torch.compile(kernel.vector_add, backend="aot_eager")(torch.ones(3), torch.ones(1))
