"""`torch.vmap` and the other transforms of `torch.func`, eager and traced."""

import contextlib
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, random_inputs, reference
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

SAMPLES = 2
assert_close = partial(torch.testing.assert_close, rtol=2e-5, atol=2e-5, check_dtype=False)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def sample_by_sample(function, in_dims, *arguments):
    """What vmap means, in fp64."""
    arguments = [x.double() if x.is_floating_point() else x for x in arguments]
    pairs = list(zip(arguments, in_dims, strict=True))
    results = [function(*(x if dim is None else x.select(dim, index) for x, dim in pairs)) for index in range(SAMPLES)]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def with_derivatives(function, floats):
    """A function that also returns gradients and tangents for the first `floats` arguments."""

    def run(*arguments):
        primals = arguments[:floats]

        def bound(*primals):
            return function(*primals, *arguments[floats:])

        results, pull_back = vjp(bound, *primals)
        cotangents = tuple(x.clamp(min=-9).cos() for x in results)
        return *results, *pull_back(cotangents), *jvp(bound, primals, tuple(x.cos() for x in primals))[1]

    return run


def draw_stacks(data, samples):
    """Return `in_dims` and arguments, given a list of arguments for each sample. At least one is mapped."""
    in_dims = [data.draw(st.none() | st.integers(0, x.ndim)) for x in samples[0]]
    if all(dim is None for dim in in_dims):
        in_dims[data.draw(st.integers(0, len(in_dims) - 1))] = 0
    stacks = zip(zip(*samples, strict=True), in_dims, strict=True)
    return tuple(in_dims), [each[0] if dim is None else torch.stack(each, dim) for each, dim in stacks]


def every_option(function):
    def run(q, k, v, extra_k, extra_v, rpb, padding, extra_padding, sizes):
        return function(
            q,
            k,
            v,
            (2, 3),
            is_causal=(True, False),
            additional_keys=extra_k,
            additional_values=extra_v,
            rpb=rpb,
            key_padding_mask=padding,
            additional_padding_mask=extra_padding,
            grid_sizes=sizes,
        )

    return run


def sample_with_every_option(device, batch):
    q, *others = random_inputs(device, (3, 4), batch, kv_heads=1, extras=3)
    masks = [torch.rand(batch, *shape, device=device) < 0.3 for shape in ((3, 4), (3,))]
    sizes = torch.randint(2, 4, (batch, 2), device=device)
    return [q[:, 1:].clone(), *others, torch.randn(2, 3, 5, device=device), *masks, sizes]


@settings(max_examples=10)
@given(data=st.data())
def test_any_in_dims_with_derivatives(kernel, data):
    torch.manual_seed(0)
    batch = data.draw(st.integers(1, 3))
    in_dims, arguments = draw_stacks(data, [sample_with_every_option("cpu", batch) for _ in range(SAMPLES)])
    floats = data.draw(st.sampled_from([5, 6]))
    function = with_derivatives(every_option(partial(kernel.na2d, return_lse=True)), floats)
    dense = with_derivatives(every_option(reference.neighborhood_attention), floats)
    assert_close(vmap(function, in_dims)(*arguments), sample_by_sample(dense, in_dims, *arguments))


@pytest.mark.parametrize(
    ("in_dims", "floats"),
    [
        ((0, 0, 0, 0, 0, None, 0, 0, 0), 5),
        ((None, None, None, None, None, None, 0, None, None), 5),
        ((0, None, 0, None, 0, 0, None, 0, None), 6),
    ],
    ids=["one call", "only a mask", "a call for each"],
)
def test_vmap_with_derivatives_on_every_backend(kernel, device, in_dims, floats):
    samples = zip(*(sample_with_every_option(device, batch=1) for _ in range(SAMPLES)), strict=True)
    arguments = [each[0] if dim is None else torch.stack(each) for each, dim in zip(samples, in_dims, strict=True)]
    function = with_derivatives(every_option(partial(kernel.na2d, return_lse=True)), floats)
    dense = with_derivatives(every_option(reference.neighborhood_attention), floats)
    assert_close(vmap(function, in_dims)(*arguments), sample_by_sample(dense, in_dims, *arguments))


@pytest.mark.parametrize("offsets_dim", [None, 1])
def test_packed_sequences(kernel, device, offsets_dim):
    def packed(q, k, v, offsets):
        sums = {"cumulative_seqlen_Q": offsets, "cumulative_seqlen_KV": offsets}
        return kernel.attention(q, k, v, **sums, max_seqlen_Q=9, max_seqlen_KV=9, return_lse=True)

    def dense(q, k, v, offsets):
        sequence = (torch.arange(9, device=device)[:, None] >= offsets).sum(1)
        return reference.masked_attention(q, k, v, (sequence[:, None] == sequence) & (sequence < 3))

    q, k, v = (x[:, None] for x in random_inputs(device, (9,), batch=SAMPLES))
    offsets = torch.tensor([[0, 0], [3, 5], [8, 9]], dtype=torch.int32, device=device)
    arguments = q, k[0], v, offsets[:, 0] if offsets_dim is None else offsets
    in_dims = 0, None, 0, offsets_dim
    expected = sample_by_sample(with_derivatives(dense, 3), in_dims, *arguments)
    assert_close(vmap(with_derivatives(packed, 3), in_dims)(*arguments), expected)


def test_both_kernel_families_take_keys_that_the_samples_share(kernel, gpu_path):
    """Such keys have a batch stride of 0, as have the output and the stats when only the gradient is mapped."""
    q, k, v = (x[:, None] for x in random_inputs("cuda", (300,), SAMPLES, dim=128, dtype=torch.bfloat16))

    def results(function, q, k, v):
        def of_query(q):
            return function(q, k[0], v[0])

        out, pull_back = vjp(of_query, q[0])
        return out, *vmap(pull_back)(v), *jvp(vmap(of_query), (q,), (v,))

    mask = reference.neighborhood_mask((300,), 200)
    expected = results(lambda *qkv: reference.masked_attention(*qkv, mask)[0], q.double(), k.double(), v.double())
    assert_close(results(partial(kernel.na1d, kernel_size=200), q, k, v), expected, rtol=2e-2, atol=2e-2)


def pair(kernel):
    """`na1d` and its dense definition."""
    return partial(kernel.na1d, kernel_size=3), lambda *qkv: reference.neighborhood_attention(*qkv, 3)[0]


def test_tangents_count_as_many_flops_as_gradients(kernel):
    inputs = tuple(random_inputs("meta", (9,), heads=1))
    with FlopCounterMode(display=False) as counter:
        jvp(pair(kernel)[0], inputs, inputs)
    assert counter.get_total_flops() == 9 * 3 * (4 + 10) * 16


def test_nested_maps_make_one_call_and_autograd_sums_over_them(kernel, device):
    q, k, v = (x.requires_grad_() for x in random_inputs(device, (9,), batch=2))
    function, dense = pair(kernel)
    with FlopCounterMode(display=False) as counter:
        out = vmap(vmap(function, (0, None, None)), (None, 0, None))(q[:, None], k[:, None], v[:1])
    assert counter.get_total_flops() == 4 * 2 * 9 * 3 * 4 * 16
    expected = dense(q.repeat(2, 1, 1, 1), k.repeat_interleave(2, 0), v[:1].expand(4, -1, -1, -1)).view(out.shape)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), (q, k, v)) for x in (out, expected)))


@pytest.mark.parametrize("jacobian", [jacfwd, jacrev])
def test_jacobians(kernel, device, jacobian):
    inputs = random_inputs(device, (9,))

    def of(function):
        def outputs(factors):
            return function(*(x * factor for x, factor in zip(inputs, factors, strict=True)))[0, :2, 0, 0]

        return jacobian(outputs)(torch.ones(3, device=device))

    assert_close(*map(of, pair(kernel)))


def test_a_jvp_of_a_map_and_a_map_of_an_eager_calls_backward_pass(kernel, device):
    q, k, v = stacks = tuple(x[:, None] for x in random_inputs(device, (9,), batch=2))

    def of(function):
        leaf = q[0].clone().requires_grad_()
        out = function(leaf, k[0], v[0])
        grads = vmap(lambda cotangent: torch.autograd.grad(out, leaf, cotangent, retain_graph=True))(v)
        return grads, jvp(vmap(function), stacks, (v, q, k))

    def dense(q, k, v):
        return reference.masked_attention(q, k, v, mask)[0]

    mask = reference.neighborhood_mask((9,), 3)
    assert_close(of(pair(kernel)[0]), of(dense))


def test_an_ensemble_of_modules_and_per_sample_gradients(kernel):
    models = [kernel.NeighborhoodAttention1D(8, 2, 3, rel_pos_bias=True) for _ in range(SAMPLES)]
    x = torch.randn(SAMPLES, 1, 9, 8)

    def loss(parameters, x):
        return torch.func.functional_call(models[0], parameters, x).square().sum()

    def gradients(model, x):
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    ensemble = vmap(grad(loss), (0, None))(torch.func.stack_module_state(models)[0], x[0])
    per_sample = vmap(grad(loss), (None, 0))(dict(models[0].named_parameters()), x)
    for index, model in enumerate(models):
        assert_close([each[index] for each in ensemble.values()], gradients(model, x[0]))
        assert_close([each[index] for each in per_sample.values()], gradients(models[0], x[index]))


def test_merging_along_any_dim(kernel, device):
    def merge(first, second, first_lse, second_lse):
        return kernel.merge_attentions([first, second], [first_lse, second_lse])

    first, second = torch.randn(2, 1, 5, SAMPLES, 2, 8, device=device)
    first_lse, second_lse = torch.randn(2, 1, 5, SAMPLES, 2, device=device)
    weight = (first_lse - second_lse).sigmoid()[..., None]
    expected = second.lerp(first, weight), first_lse.logaddexp(second_lse)
    assert_close(vmap(merge, 2, 2)(first, second, first_lse, second_lse), expected)


def test_a_map_over_no_samples(kernel):
    q, k, v = random_inputs("cpu", (9,))
    assert vmap(lambda q: kernel.na1d(q, k, v, 3))(q[None][:0]).shape == (0, *q.shape)
    with pytest.raises(NotImplementedError, match="0 samples"):
        vmap(lambda rpb: kernel.na1d(q, k, v, 3, rpb=rpb))(torch.zeros(0, 2, 5))


def test_errors_speak_of_one_sample(kernel):
    q, k, v = random_inputs("cpu", (9,), batch=2)
    with pytest.raises(ValueError, match=r"query must have shape .* got \[9, 2, 16\]"):
        vmap(partial(kernel.na1d, kernel_size=3))(q, k, v)


TRANSFORMS = {
    "vmap": lambda function: lambda *qkv: vmap(function)(*(x[:, None] for x in qkv)),
    "jvp": lambda function: lambda *qkv: jvp(function, qkv, tuple(x.cos() for x in qkv)),
    "vmap of grad": lambda function: TRANSFORMS["vmap"](grad(lambda *qkv: function(*qkv).sin().sum())),
}


@pytest.mark.parametrize(("name", "dynamic"), [("vmap", True), ("jvp", True), ("vmap of grad", False)])
def test_transforms_compile_as_one_graph(kernel, device, name, dynamic):
    inputs = random_inputs(device, (9,), batch=2)
    function = TRANSFORMS[name](lambda *qkv: kernel.na1d(*qkv, 3))
    backend = "inductor" if device == "cuda" else "aot_eager"  # On the CPU, Inductor needs a C++ compiler.
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)
    assert_close(compiled(*inputs), function(*inputs))


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_a_compiled_tangent_that_needs_gradients_is_an_error(kernel):
    q, k, v = random_inputs("cpu", (9,))
    compiled = torch.compile(TRANSFORMS["jvp"](lambda *qkv: kernel.na1d(*qkv, 3)), backend="aot_eager")
    with pytest.raises(RuntimeError, match="detach the tangent"):
        compiled(q.requires_grad_(), k, v)[1].sum().backward()


def test_tangents_from_outside_a_graph_are_right_or_an_error(kernel):
    q, k, v = random_inputs("cpu", (9,))

    def function(q):
        return kernel.na1d(q, k, v, 3)

    expected = jvp(function, (q,), (v,))
    compiled = torch.compile(function, backend="aot_eager")
    compiled(q)
    traced = make_fx(function)(q)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q, v)
        with pytest.raises(NotImplementedError, match="traced without them"):
            traced(dual)
        with contextlib.suppress(NotImplementedError):  # torch 2.11 runs a graph here, and later releases do not.
            assert_same_bits(tuple(forward_ad.unpack_dual(compiled(dual))), expected)
    with pytest.raises(NotImplementedError, match="traced without them"):
        jvp(traced, (q,), (v,))
    assert_same_bits(make_fx(lambda q, v: jvp(function, (q,), (v,)))(k.sin(), k.cos())(q, v), expected)
