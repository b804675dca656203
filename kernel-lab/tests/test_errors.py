"""Bad arguments get the same error from every version."""

import pytest
import torch
from support import OPS, inputs_for, version
from torch.autograd import forward_ad

pytestmark = pytest.mark.kernels_ci


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda y: y[:1], ValueError, r"y has shape \[1, 3\], but x has shape \[2, 3\]"),
        (lambda y: y.flatten(), ValueError, r"y has shape \[6\], but x has shape \[2, 3\]"),
        (lambda y: y.half(), ValueError, "y is torch.float16, but x is torch.float32"),
        (lambda y: y.to("meta"), ValueError, "y is on meta, but x is on "),
        (lambda y: 1.0, TypeError, "y must be a tensor, got float"),
    ],
)
def test_y_must_match_x(ops, change, error, message):
    x = torch.ones(2, 3, device=ops.device)
    with pytest.raises(error, match=message):
        ops.vector_add(x, change(x))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x.double(), ValueError, "x must be float32, bfloat16 or float16, got torch.float64"),
        (lambda x: x.int(), ValueError, "x must be float32, bfloat16 or float16, got torch.int32"),
        (lambda x: x.to_sparse(), ValueError, "x must be a dense tensor"),
        (lambda x: x.tolist(), TypeError, "x must be a tensor, got list"),
    ],
)
def test_x_must_be_a_dense_float_tensor(ops, op, change, error, message):
    with pytest.raises(error, match=message):
        getattr(ops, op)(*map(change, inputs_for(op, (2, 3), ops.device)))


@pytest.mark.parametrize("op", ["row_softmax", "transpose"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 4)])
def test_a_matrix_has_two_dims(ops, op, shape):
    with pytest.raises(ValueError, match="x must have 2 dims, got shape"):
        getattr(ops, op)(torch.ones(shape, device=ops.device))


@pytest.mark.parametrize("op", OPS)
def test_a_tangent_is_not_dropped(ops, op):
    *others, last = inputs_for(op, (2, 3), ops.device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"[xy] has a tangent"):
        getattr(ops, op)(*others, forward_ad.make_dual(last, last))


@pytest.mark.parametrize("op", OPS)
def test_triton_does_not_drop_a_gradient(kernel, device, op):
    function = getattr(version(f"triton-{device}", kernel), op)
    inputs = inputs_for(op, (2, 3), device)
    inputs[-1].requires_grad_()
    with pytest.raises(ValueError, match=r"[xy] requires a gradient"):
        function(*inputs)
    with torch.no_grad():
        assert not function(*inputs).requires_grad


def test_the_bare_operators_check_what_keeps_memory_safe(kernel, device):
    x = torch.ones(2, 3, device=device)
    for call, message in [
        (lambda: kernel.ops.vector_add(x, x[:1]), "y must have x's shape"),
        (lambda: kernel.ops.vector_add(x, x.half()), "y must have x's dtype"),
        (lambda: kernel.ops.vector_add(x.char(), x.char()), "x must be float32"),
        (lambda: kernel.ops.row_softmax(x[0]), "x must have 2 dims"),
        (lambda: kernel.ops.transpose(x.double()), "x must be float32"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def test_the_bare_operator_invents_no_result_from_a_meta_tensor(kernel, device):
    with pytest.raises(ValueError, match="y is on meta"):
        kernel.ops.vector_add(torch.ones(3, device=device), torch.ones(3, device="meta"))


@pytest.mark.gpu
def test_devices_must_match(kernel):
    x = torch.ones(3)
    for pair in (x, x.cuda()), (x.cuda(), x):
        with pytest.raises(ValueError, match=r"y is on .*, but x is on"):
            kernel.vector_add(*pair)
        with pytest.raises(RuntimeError, match="y must be on x's device"):
            kernel.ops.vector_add(*pair)
    with pytest.raises(ValueError, match="x is on cpu, but Triton needs a GPU"):
        version("triton-cuda", kernel).vector_add(x, x)
