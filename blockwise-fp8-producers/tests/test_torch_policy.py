"""How every function behaves toward torch, on every route: shapes, watchers, lazy values, versions and gradients."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from support import LAYOUTS, OPS, assert_same, bits, buffers_like, make_tensors, producer
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.kernels_ci

SUM = "residual_add_rms_norm"
NO_DERIVATIVE = "the derivative of .* is not implemented"
OVERWRITTEN = "modified by an inplace operation"

# Each function with the buffers that it is given, which decide its route.
CALLS = [
    *((op, given) for op in OPS for given in ("", "all")),
    ("rms_norm", "output"),
    ("rms_norm", "scale"),
    (SUM, "residual_out"),
    ("fp8_linear", ""),
    ("quantize_weight", ""),
    ("FP8Linear", ""),
]
WRITING_CALLS = [entry for entry in CALLS if entry[1]]


def make_call(kernel, device, name, given):
    """A function of tensors, the buffers last, that returns a tuple. It has run, so any shortcut is ready."""
    weight = torch.randn(128, 256).to(device)
    (x,) = make_tensors("quantize", (4, 256), device)
    bias = torch.randn(128).bfloat16().to(device)
    buffers = {}

    def layer(x, weight, scales, bias):
        module = torch.nn.Module()
        vars(module).update(weight=weight, weight_scale_inv=scales, bias=bias)
        return (kernel.layers.FP8Linear.forward(module, x),)

    def linear(*tensors):
        return (kernel.fp8_linear(*tensors),)

    def produce(*tensors):
        return producer(kernel, name)(*tensors[: len(inputs)], **dict(zip(keys, tensors[len(inputs) :], strict=True)))

    if name == "quantize_weight":
        function, inputs = kernel.quantize_weight_fp8_block128, [weight]
    elif name == "fp8_linear":
        quantised = *kernel.quantize_fp8_block128_bf16(x), *kernel.quantize_weight_fp8_block128(weight)
        function, inputs = linear, [*quantised, bias]
    elif name == "FP8Linear":
        function, inputs = layer, [x, *kernel.quantize_weight_fp8_block128(weight), bias]
    else:
        function, inputs = produce, make_tensors(name, (4, 256), device)
        every = buffers_like(producer(kernel, name)(*inputs))
        buffers = {key: buffer for key, buffer in every.items() if given in ("all", key)}
    keys = list(buffers)
    tensors = [*inputs, *buffers.values()]
    wanted = [result.clone() for result in function(*tensors)]
    for buffer in buffers.values():
        bits(buffer).fill_(1)
    return SimpleNamespace(function=function, inputs=inputs, buffers=buffers, tensors=tensors, wanted=wanted)


@pytest.fixture(params=CALLS, ids="-".join)
def call(request, kernel, device):
    return make_call(kernel, device, *request.param)


@pytest.fixture(params=WRITING_CALLS, ids="-".join)
def writing_call(request, kernel, device):
    return make_call(kernel, device, *request.param)


def replaced(tensors, place, tensor):
    return [*tensors[:place], tensor, *tensors[place + 1 :]]


def wide_inputs(call):
    """torch has no arithmetic on FP8 tensors, so it cannot negate or zero them lazily."""
    return [(place, x) for place, x in enumerate(call.inputs) if x.itemsize > 1]


def freed(x):
    """A view with an offset, whose address is therefore not null."""
    view = x.new_empty(2, *x.shape)[1]
    view.untyped_storage().resize_(0)
    return view


def is_ours(kernel, operator):
    return getattr(operator, "namespace", None) == kernel._library.NAMESPACE


def described(results):
    return [(result.shape, result.dtype) for result in results]


def test_meta_tensors_give_shapes(call):
    results = call.function(*(x.to("meta") for x in call.tensors))
    assert described(results) == described(call.wanted) and all(result.is_meta for result in results)


@pytest.mark.filterwarnings("error::UserWarning")
def test_fake_tensors_give_shapes(call):
    mode = FakeTensorMode()
    fakes = [mode.from_tensor(x) for x in call.tensors]
    with mode:
        inside = call.function(*fakes)
    for results in inside, call.function(*fakes):
        assert described(results) == described(call.wanted)
        assert all(result.fake_mode is mode and result.device == call.inputs[0].device for result in results)


def test_a_dispatch_mode_sees_the_operator(kernel, call):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Watch():
        results = call.function(*call.tensors)
    assert_same(results, call.wanted)
    assert is_ours(kernel, seen[-1]) and seen[-1]._overloadname == "default"


def test_a_function_mode_sees_the_operator(kernel, call):
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Watch():
        results = call.function(*call.tensors)
    assert_same(results, call.wanted)
    assert {operator._overloadname for operator in seen if is_ours(kernel, operator)} == {"default"}


def test_a_wrapper_subclass_sees_the_operator(call):
    results = call.function(*(TwoTensor(x, x.clone()) for x in call.tensors))
    assert_same([result.a for result in results], call.wanted)
    assert_same([result.b for result in results], call.wanted)


def test_a_negated_input_counts_as_its_values(call):
    for place, x in wide_inputs(call):
        assert_same(call.function(*replaced(call.tensors, place, torch._neg_view(-x))), call.wanted)


def test_a_negated_buffer_is_refused(writing_call):
    call = writing_call
    for place, (key, buffer) in enumerate(call.buffers.items(), len(call.inputs)):
        with pytest.raises(ValueError, match=f"^{key} must not be a negated"):
            call.function(*replaced(call.tensors, place, torch._neg_view(buffer)))
    assert all((bits(buffer) == 1).all() for buffer in call.buffers.values())


def test_a_zero_tensor_counts_as_zeros(call):
    for place, x in wide_inputs(call):
        wanted = [result.clone() for result in call.function(*replaced(call.tensors, place, torch.zeros_like(x)))]
        for zero in torch._efficientzerotensor((2, *x.shape), dtype=x.dtype, device=x.device):
            assert_same(call.function(*replaced(call.tensors, place, zero)), wanted)


def test_a_tensor_without_memory_is_refused(call):
    for place, x in enumerate(call.tensors):
        with pytest.raises(ValueError, match="has no storage"):
            call.function(*replaced(call.tensors, place, freed(x)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.device("cpu")])
def test_autograd_notices_an_overwritten_buffer(writing_call, mode):
    call = writing_call
    for inputs in call.inputs, [torch._neg_view(-x) for x in call.inputs]:  # the shortcut, then the operator
        gain = torch.ones((), device=inputs[0].device, requires_grad=True)
        losses = [Saves.apply(gain, buffer) for buffer in call.buffers.values()]
        versions = [x._version for x in inputs]
        with mode():
            assert_same(call.function(*inputs, *call.buffers.values()), call.wanted)
        assert [x._version for x in inputs] == versions
        for loss in losses:
            with pytest.raises(RuntimeError, match=OVERWRITTEN):
                loss.backward()


class Saves(torch.autograd.Function):
    """Saves a tensor of any dtype for its backward pass, as a matmul on codes would."""

    @staticmethod
    def forward(ctx, gain, tensor):
        ctx.save_for_backward(tensor)
        return gain.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].float().sum(), None


def traced(how, function, tensors):
    """The function as a tracer records it from tensors that need no gradient."""

    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    examples = tuple(x.detach().clone() for x in tensors)
    torch._dynamo.reset()
    if how == "export":
        return torch.export.export(Module(), examples).module()
    if how == "make_fx":
        return make_fx(Module())(*examples)
    if how == "compile":
        return torch.compile(function, fullgraph=True, backend="inductor" if tensors[0].is_cuda else "aot_eager")
    return function


TRACERS = ["eager", "compile", "export", "make_fx"]


@pytest.mark.parametrize("how", TRACERS)
def test_a_traced_call_marks_its_buffers_too(kernel, device, how):
    call = make_call(kernel, device, SUM, "all")
    function = traced(how, call.function, call.tensors)
    versions = [buffer._version for buffer in call.buffers.values()]
    assert_same(function(*call.tensors), call.wanted)
    assert all(buffer._version > version for buffer, version in zip(call.buffers.values(), versions, strict=True))


def test_no_gradient_is_cut(call):
    for place, x in enumerate(call.inputs):
        tracked = x.clone().requires_grad_()
        tensors = [*replaced(call.inputs, place, tracked), *(x.clone() for x in call.buffers.values())]
        results = call.function(*tensors)
        assert_same(results, call.wanted)
        for result in results[-2:]:
            with pytest.raises(NotImplementedError, match=NO_DERIVATIVE):
                torch.autograd.grad(tracked.float().sum() + result.float().sum(), tracked)


@pytest.mark.parametrize("how", TRACERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_residual_branch_raises_in_backward(kernel, device, how, layout):
    weight = kernel.quantize_weight_fp8_block128(torch.randn(256, 256).to(device))

    def block(x):
        quantised = kernel.quantize_fp8_block128_bf16(x, scale_layout=layout)
        return x + kernel.fp8_linear(*quantised, *weight) + kernel.fp8_linear(*quantised, *weight)

    (x,) = make_tensors("quantize", (5, 256), device)
    wanted = block(x)
    out = traced(how, block, [x])(x.requires_grad_())
    torch.testing.assert_close(out, wanted, rtol=0.02, atol=0.5)  # Inductor adds in fp32.
    with pytest.raises(NotImplementedError, match=NO_DERIVATIVE):
        out.sum().backward()


@pytest.mark.parametrize("how", TRACERS)
@pytest.mark.parametrize("target", ["new", "buffer", "in place", "view", "all buffers"])
def test_the_sum_has_its_gradient(kernel, device, how, target):
    def block(a, b, weight, old):
        residual, whole = 2 * a, torch.cat([old, old])
        buffers = {
            "new": {},
            "buffer": {"residual_out": 1 * old},
            "in place": {"residual_out": residual},
            "view": {"residual_out": whole[:2].view(6, 256)},
            "all buffers": {
                "residual_out": residual,
                "output": a.new_empty(a.shape, dtype=torch.float8_e4m3fn),
                "scale": a.new_empty(6, 2, dtype=torch.float32),
            },
        }[target]
        total, _, _ = kernel.residual_add_rms_norm_fp8_block128_bf16(residual, b, weight, **buffers)
        return (whole[:2] if target == "view" else buffers.get("residual_out", total)) + whole[2:]

    a, b, weight = make_tensors(SUM, (2, 3, 256), device)
    leaves = [a, b, weight, torch.randn_like(a)]
    function = traced(how, block, leaves)
    grad = torch.randn_like(a)
    found = torch.autograd.grad(function(*(x.requires_grad_() for x in leaves)), leaves, grad, materialize_grads=True)
    torch.testing.assert_close(found, (2 * grad, grad, torch.zeros_like(weight), grad), rtol=0, atol=0)


def test_an_overwritten_value_has_no_gradient_left(kernel, device):
    (x,) = make_tensors("quantize", (4, 256), device)
    codes, scales = kernel.quantize_fp8_block128_bf16(x)
    old = torch.ones(8, 2, device=device, requires_grad=True)
    whole = 3 * old
    kernel.quantize_fp8_block128_bf16(x, output=codes, scale=whole[:4])
    assert_same([whole[:4]], [scales])
    whole.sum().backward()
    assert old.grad[:, 0].tolist() == [0] * 4 + [3] * 4


def test_a_leaf_is_overwritten_only_without_gradients(writing_call):
    call = writing_call
    for place, (key, buffer) in enumerate(call.buffers.items(), len(call.inputs)):
        leaf = buffer.clone().requires_grad_()
        with torch.no_grad():
            assert_same(call.function(*replaced(call.tensors, place, leaf)), call.wanted)
        for target in leaf, leaf[:]:
            with pytest.raises(ValueError, match=f"^{key} requires a gradient"):
                call.function(*replaced(call.tensors, place, target))


def test_buffers_serve_again_and_again_outside_no_grad(kernel, device):
    """They may be cut from a workspace in any way, and a whole tensor does not keep an earlier call's graph."""
    x, weight = make_tensors("rms_norm", (4, 256), device)
    wanted = kernel.rms_norm_fp8_block128_bf16(x, weight)
    whole = buffers_like(wanted)
    chunks = {key: buffer.new_empty(8, buffer.shape[1]).chunk(2)[1] for key, buffer in whole.items()}
    with torch.no_grad():
        slices = {key: buffer.new_empty(8, buffer.shape[1])[4:] for key, buffer in whole.items()}
    parameters = []
    for buffers in [chunks, slices] * 2 + [whole] * 2:
        gain = torch.nn.Parameter(weight)
        parameters.append(weakref.ref(gain))
        results = kernel.rms_norm_fp8_block128_bf16(x, gain, **buffers)
        assert_same(results, wanted)
        assert all(result is buffers[key] and result.requires_grad for key, result in zip(whole, results, strict=True))
    assert parameters[-2]() is None


def test_without_gradients_nothing_is_recorded(call):
    tracked = [x.clone().requires_grad_() for x in call.inputs]
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            results = call.function(*tracked, *call.buffers.values())
        assert_same(results, call.wanted)
        assert not any(result.requires_grad for result in results)
    assert all(result.requires_grad for result in call.function(*tracked, *call.buffers.values()))


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_selective_checkpointing(kernel, device, policy):
    def block(a, b):
        return kernel.residual_add_rms_norm_fp8_block128_bf16(a, b, None)[0].square()

    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: policy)

    a, b, _ = make_tensors(SUM, (4, 256), device)
    checkpoint(block, a.requires_grad_(), b, use_reentrant=False, context_fn=contexts).sum().backward()
    assert_same([a.grad], [2 * (a + b)])


def test_a_tangent_is_refused(call):
    for place, x in enumerate(call.tensors):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
            call.function(*replaced(call.tensors, place, forward_ad.make_dual(x, x.clone())))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_is_right_or_an_error(call):
    place, x = wide_inputs(call)[0]
    batch = torch.stack([2 * x, x])

    def function(x):
        return call.function(*replaced(call.tensors, place, x))

    def loss(x):
        return function(x)[-1].float().sum()

    with pytest.raises(NotImplementedError, match="no derivatives under"):
        torch.func.grad(loss)(x)
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(loss, (x,), (x,))
    if call.buffers:
        with pytest.raises(RuntimeError, match="Batching rule not implemented"):
            torch.vmap(function)(batch)
        return
    assert_same([result[1] for result in torch.vmap(function)(batch)], call.wanted)
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(torch.vmap(loss), (batch,), (batch,))
    with pytest.raises(NotImplementedError, match=NO_DERIVATIVE):
        torch.vmap(loss)(batch.requires_grad_()).sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_sees_the_operator(kernel, device):
    call = make_call(kernel, device, "quantize", "")
    (other,) = make_tensors("quantize", (4, 256), device)
    module = torch.jit.trace(call.function, (other,), check_trace=False)
    assert_same(module(*call.inputs), call.wanted)
    with pytest.raises(RuntimeError, match=NO_DERIVATIVE):
        module(other.requires_grad_())[1].sum().backward()


def test_more_kinds_of_call_than_there_are_guards(kernel, device):
    (x,) = make_tensors("quantize", (1, 128), device)
    wanted = kernel.quantize_fp8_block128_bf16(x)
    buffers = buffers_like(wanted)
    for step in range(200):
        shape = *[1] * (step % 20), 128
        for view in x.view(shape), torch._neg_view(-x).view(shape):
            assert_same(kernel.quantize_fp8_block128_bf16(view, **buffers), wanted)
