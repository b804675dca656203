"""The passes that make the codes of `precision="fp8"`, in the interpreter, and what that precision refuses."""

import math

import pytest
import torch
from common.eight_bit import decoded, error_of, keep_codes
from common.loading import internal
from support import assert_same_bits, bind, pretend_gpu, random_inputs
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx


def in_boxes(x, sides, dilation, phases=(0, 0), stacks=(1, 1)):
    """Return `[rows, columns, ...]` as `[boxes, tokens, ...]`, in the order of the codes, and padded with zeros."""
    for dim, (side, step, phase, stack) in enumerate(zip(sides, dilation, phases, stacks, strict=True)):
        dim *= 4
        positions = math.ceil((math.ceil(x.shape[dim] / step) + phase) / (side * stack)) * side * stack
        padded = x.new_zeros(*x.shape[:dim], positions * step, *x.shape[dim + 1 :])
        padded.narrow(dim, phase * step, x.shape[dim]).copy_(x)
        x = padded.unflatten(dim, (-1, stack, side, step))
    return x.permute(3, 0, 7, 4, 1, 5, 2, 6, *range(8, x.ndim)).flatten(0, 5).flatten(1, 2)


@pytest.mark.parametrize(("stacked", "phases", "dilation"), [(0, (3, 0), (1, 1)), (1, (0, 5), (2, 1))])
def test_each_token_lies_in_its_box(kernel, interpreter, monkeypatch, stacked, phases, dilation):
    pretend_gpu(kernel, monkeypatch.setattr, (9, 0))
    codes = keep_codes(kernel, monkeypatch.setattr, "natten_eight_bit_forward")
    plan = internal(kernel, "_gpu.eight_bit.plan")
    monkeypatch.setattr(plan, "best_boxes", lambda *_: plan.Boxes((8, 8), (16, 8), stacked, phases))
    q, k, v, extra_k, extra_v = random_inputs("cpu", (15, 11), kv_heads=1, dim=64, extras=5, dtype=torch.bfloat16)
    padding = torch.zeros(1, 15, 11, dtype=torch.bool)
    padding[0, 2, 3] = True
    k[padding] = v[padding] = torch.nan
    options = {"dilation": dilation, "key_padding_mask": padding, "precision": "fp8"}
    bind(kernel.na2d, 5, **options)(q, k + 9, v, extra_k + 9, extra_v)
    (buffers,) = codes
    our_q, our_k, our_v = decoded(buffers)

    def tiles(x, extra):
        return torch.cat([in_boxes(x, (16, 8), dilation, phases).flatten(0, 1), extra])

    present = tiles(~padding[0], torch.ones(5, dtype=torch.bool)).nonzero()[:, 0]
    hidden = tiles(padding[0], torch.arange(128) >= 5)
    assert torch.equal(buffers.of_keys[:, 0].flatten() == 0, hidden)
    assert error_of(our_v.flatten(0, 1)[present], tiles(v[0, :, :, 0], extra_v[0, :, 0])[present].double()) < 0.03
    rows = in_boxes(q[0, :, :, 1], (8, 8), dilation, stacks=(1, 3) if stacked else (3, 1)).flatten(0, 1)
    live = rows.any(1)
    keys = tiles(k[0, :, :, 0] + 9, extra_k[0, :, 0] + 9)[present].double()
    scores = our_q[len(rows) :][live] @ our_k.flatten(0, 1)[present].T
    assert (scores - rows[live].double() @ keys.T / 8).abs().max() < 0.1


def test_the_boxes_of_a_strided_video_need_no_masks(kernel):
    pytest.importorskip("triton")
    axis = internal(kernel, "_call.arguments").Axis
    axes = tuple(axis(window, stride, 1, False) for window, stride in ((18, 16), (24, 8), (24, 8)))
    boxes = internal(kernel, "_gpu.eight_bit.plan").best_boxes(axes, (30, 48, 80), (30, 48, 80))
    assert boxes == ((1, 8, 8), (2, 8, 8), 0, (0, 0, 0))


@pytest.fixture
def inputs():
    return random_inputs("cpu", (6, 6), dim=64, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "int8"}, ValueError, 'precision must be None or "fp8"'),
        ({"precision": torch.float8_e4m3fn}, ValueError, 'precision must be None or "fp8"'),
        ({"rpb": torch.zeros(2, 5, 5)}, NotImplementedError, "rpb is not implemented with precision"),
        ({"circular": (False, True)}, NotImplementedError, "circular is not implemented with precision"),
        ({"grid_sizes": torch.tensor([[5, 5]])}, NotImplementedError, "grid_sizes is not implemented with precision"),
    ],
)
def test_bad_options(kernel, inputs, options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        kernel.na2d(*inputs, 3, **{"precision": "fp8", **options})


def test_other_dtypes_and_head_dims(kernel, inputs):
    with pytest.raises(TypeError, match=r"^query must be bfloat16 or float16 with precision"):
        kernel.na2d(*(x.float() for x in inputs), 3, precision="fp8")
    with pytest.raises(ValueError, match=r"^value must have a head dim of 64 or 128"):
        kernel.na2d(*inputs[:2], inputs[2][..., :32], 3, precision="fp8")


@pytest.fixture
def rounded(kernel, inputs):
    """A call as a function of its queries."""
    return lambda q: kernel.na2d(q, *inputs[1:], 3, precision="fp8")


def with_dual(function, q):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(q, q))


def mapped(function):
    return lambda q: torch.vmap(function)(q[None])[0]


def inside(transform, function):
    """Call `function` under a transform that differentiates something else."""
    return lambda q: transform(lambda x: (x * function(q * 1)).sum())(torch.ones(()))


DERIVATIVES = {
    "a dual": with_dual,
    "a dual under vmap": lambda f, q: with_dual(mapped(f), q),
    "jvp": lambda f, q: torch.func.jvp(f, (q,), (q,)),
    "jvp without grad": torch.no_grad()(lambda f, q: torch.func.jvp(f, (q,), (q,))),
    "jvp of vmap": lambda f, q: torch.func.jvp(mapped(f), (q,), (q,)),
    "vmap of jvp": lambda f, q: mapped(lambda q: torch.func.jvp(f, (q,), (q,))[1])(q),
    "an outer jvp": lambda f, q: torch.func.jvp(inside(torch.func.jacfwd, f), (q,), (q,)),
    "a leaf under vmap": lambda f, q: mapped(f)(q.requires_grad_()),
    "a leaf under two": lambda f, q: mapped(mapped(f))(q.requires_grad_()),
    "grad of vmap": lambda f, q: torch.func.grad(lambda q: mapped(f)(q).sum())(q),
    "an outer vjp": lambda f, q: torch.func.vjp(inside(torch.func.grad, f), q),
}


@pytest.mark.parametrize("case", DERIVATIVES)
def test_derivatives_under_transforms_are_refused_first(kernel, monkeypatch, inputs, rounded, case):
    monkeypatch.setattr(internal(kernel, "_route.calls"), "forward", lambda *_, **__: pytest.fail("it ran"))
    with pytest.raises(NotImplementedError, match=r'^precision="fp8" has no derivatives'):
        DERIVATIVES[case](rounded, inputs[0])


def test_transforms_may_differentiate_other_things(inputs, rounded):
    q = inputs[0]
    out = rounded(q)
    for transform in (torch.func.jacfwd, torch.func.grad):
        assert_same_bits(inside(transform, rounded)(q), inside(transform, lambda _: out)(q))
    with torch.no_grad():
        assert_same_bits(mapped(rounded)(q.requires_grad_()), out)
        actual = inside(torch.func.jacfwd, mapped(rounded))(q)
        assert_same_bits(actual, inside(torch.func.jacfwd, lambda _: out)(q))


def test_transforms_compile_without_derivatives_only(inputs, rounded):
    torch._dynamo.reset()
    q = inputs[0]
    compiled = torch.compile(mapped(rounded), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(q), rounded(q))
    with pytest.raises(RuntimeError, match='precision="fp8" has no derivatives'):
        compiled(q.requires_grad_())


def test_gradients(inputs, rounded):
    q = inputs[0]
    graph = make_fx(rounded)(q)
    with pytest.raises(NotImplementedError, match=r'precision="fp8" has no'):
        torch.func.grad(lambda q: rounded(q).sum())(q)
    with pytest.raises(NotImplementedError, match=r'^query requires grad, but precision="fp8" has no backward pass'):
        rounded(q.requires_grad_())
    with pytest.raises(NotImplementedError, match=r'^precision="fp8" has no derivatives'):
        graph(q).sum().backward()


def test_another_gpu(kernel, interpreter, inputs):
    with pytest.raises(NotImplementedError, match=r'^precision="fp8" needs a GPU of compute capability 9.0'):
        kernel.na2d(*inputs, 3, precision="fp8")
