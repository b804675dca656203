"""Forward-mode derivatives, judged by torch's own of dense attention in fp64."""

from functools import partial

import pytest
import torch
from cases import VIEWS, geometries
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, assert_same_bits, bind, on_each_device, random_inputs, reference, seeded_like, table
from torch.autograd import forward_ad
from torch.func import jvp


def tangents_of(function, inputs, directions):
    """The tangents of the results, through `forward_ad`. An input whose direction is None has no tangent."""
    with forward_ad.dual_level():
        duals = [x if d is None else forward_ad.make_dual(x, d) for x, d in zip(inputs, directions, strict=True)]
        return [forward_ad.unpack_dual(x).tangent for x in function(*duals)]


def assert_right_tangents(function, dense, inputs, moving=None, spoil=list):
    """Weights, their tangents, the output and the result are each rounded once, by half an eps at most.

    Only the inputs with an index in `moving` have tangents. `function` gets both as `spoil` changes them.
    """
    directions = seeded_like(inputs)
    moves = [moving is None or index in moving for index in range(len(inputs))]
    spoiled = [d if move else None for d, move in zip(spoil(directions), moves, strict=True)]
    out, lse = tangents_of(function, spoil(inputs), spoiled)
    exact = tuple(d.double() * move for d, move in zip(directions, moves, strict=True))
    _, (expected, expected_lse) = jvp(dense, tuple(x.double() for x in inputs), exact)
    dtype = inputs[0].dtype
    eps = {torch.float32: 4e-6, torch.float64: 1e-13}.get(dtype, torch.finfo(dtype).eps)
    assert (out.dtype, lse.dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    torch.testing.assert_close(lse.double(), expected_lse, rtol=2e-5, atol=4e-5)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=2 * eps * max(expected.abs().max().item(), 1))
    assert (out - expected).norm() <= 1.5 * eps * max(expected.norm(), 0.2 * out.numel() ** 0.5)


def check(kernel, inputs, moving=None, spoil=list, **options):
    function = bind(kernel.neighborhood_attention_generic, return_lse=True, **options)
    assert_right_tangents(function, bind(reference.neighborhood_attention, **options), inputs, moving, spoil)


def small(device):
    """The inputs of every test that needs no others, so that those tests share their kernels."""
    return random_inputs(device, (9,), batch=2)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_any_window_and_options(kernel, device, rank, request):
    @settings(max_examples={"cpu": 15, "interpreter": 4, "cuda": 2}[request.node.callspec.params["device"]])
    @given(st.data())
    def run(data):
        def sometimes(value):
            return data.draw(st.sampled_from([value, None]))

        torch.manual_seed(0)
        grid, window = data.draw(geometries(rank, wrap=True))
        dtype = data.draw(st.sampled_from(DTYPES))
        extras = sometimes(5)
        inputs = random_inputs(device, grid, 2, kv_heads=sometimes(1), v_dim=sometimes(24), extras=extras, dtype=dtype)
        if sometimes(True):
            inputs.append(table(inputs[0], *window["kernel_size"]))
        for dim, causal in enumerate(window["is_causal"], 1):
            first = data.draw(st.integers(0, grid[dim - 1] - 1)) if causal else 0
            inputs[0] = inputs[0].narrow(dim, first, grid[dim - 1] - first)
        periods = zip(window["circular"], window["stride"], window["dilation"], strict=True)
        steps = [stride * dilation if circular and stride > 1 else 1 for circular, stride, dilation in periods]
        sizes = [data.draw(st.integers(0, size // step)) * step for size, step in zip(grid, steps, strict=True)]
        check(
            kernel,
            inputs,
            moving=data.draw(st.none() | st.sets(st.integers(0, len(inputs) - 1), min_size=1)),
            scale=sometimes(-0.3),
            key_padding_mask=sometimes(torch.rand(2, *grid, device=device) < 0.3),
            additional_padding_mask=extras and sometimes(torch.rand(2, extras, device=device) < 0.5),
            grid_sizes=sometimes(torch.tensor([sizes, grid], device=device)),
            **window,
        )

    run()


@pytest.mark.parametrize(
    ("dim", "v_dim", "dtype"),
    [(64, 64, torch.bfloat16), (72, 72, torch.float16), (128, 128, torch.bfloat16), (136, 260, torch.bfloat16)],
)
def test_head_dims_over_several_boxes(kernel, device, dim, v_dim, dtype):
    inputs = random_inputs(device, (7, 10), heads=1, dim=dim, v_dim=v_dim, extras=40, dtype=dtype)
    check(kernel, inputs, kernel_size=(7, 8))


@pytest.mark.parametrize("moving", range(6))
def test_one_tangent_at_a_time_in_fp64(kernel, moving):
    inputs = random_inputs("cpu", (14, 5), extras=3, dtype=torch.float64)
    check(kernel, [*inputs, table(inputs[0], 4, 1).double()], moving={moving}, kernel_size=(4, 1))


def test_nan_behind_masks_and_queries_without_keys(kernel, device):
    inputs = random_inputs(device, (6, 7), batch=3, heads=1, dim=40, extras=4, dtype=torch.bfloat16)
    padding = torch.rand(3, 6, 7, device=device) < 0.3
    padding[0, :4] = True
    extra_padding = torch.tensor([[True] * 4, [False, True] * 2, [False] * 4], device=device)
    outside = torch.ones_like(padding)
    sizes = [(6, 7), (2, 5), (0, 7)]
    for sample, (rows, columns) in enumerate(sizes):
        outside[sample, :rows, :columns] = False
    hidden = [outside, outside | padding, outside | padding, extra_padding, extra_padding]

    def spoil(tensors):
        *tokens, rpb = tensors
        return [*(x.masked_fill(mask[..., None, None], torch.nan) for x, mask in zip(tokens, hidden, strict=True)), rpb]

    check(
        kernel,
        [*inputs, table(inputs[0], 3, 1)],
        spoil=spoil,
        kernel_size=(3, 1),
        key_padding_mask=padding,
        additional_padding_mask=extra_padding,
        grid_sizes=torch.tensor(sizes, device=device),
    )


def test_nan_in_a_key_or_its_tangent_reaches_only_the_queries_that_see_it(kernel, device):
    inputs = small(device)
    directions = seeded_like(inputs)
    function = partial(kernel.na1d, kernel_size=3, return_lse=True)
    clean = tangents_of(function, inputs, directions)
    inputs[1][0, 0] = torch.nan
    directions[1][1, 0] = torch.nan
    for actual, expected in zip(tangents_of(function, inputs, directions), clean, strict=True):
        assert actual[:, :2].isnan().all()
        assert_same_bits(actual[:, 2:], expected[:, 2:])


@pytest.mark.parametrize("size", [1e3, 1e15])
def test_with_huge_scores_the_tangent_is_that_of_the_best_value(kernel, device, size):
    """The scores' tangents are in the thousands, so any rounding of them that does not cancel shows."""
    q, k, v = random_inputs(device, (70,), heads=1, dtype=torch.bfloat16)
    inputs = q * size, k * size, v
    tangent_q, tangent_k, tangent_v = seeded_like(inputs)
    directions = tangent_q * (1e3 / size), tangent_k * (1e3 / size), tangent_v
    out, lse = tangents_of(partial(kernel.na1d, kernel_size=50, return_lse=True), inputs, directions)
    dense = partial(reference.neighborhood_attention, kernel_size=50)
    _, (expected, expected_lse) = jvp(dense, *(tuple(x.double() for x in each) for each in (inputs, directions)))
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=1e-2)
    torch.testing.assert_close(out.double(), expected, rtol=2**-7, atol=4e-3)


def test_a_sample_whose_size_is_outside_the_grid_gets_nan(kernel, triton_device):
    inputs = small(triton_device)
    sizes = torch.tensor([[10], [5]], device=triton_device)
    for x in tangents_of(partial(kernel.na1d, kernel_size=3, grid_sizes=sizes, return_lse=True), inputs, inputs):
        assert x[0].isnan().all()
        assert x[1].isfinite().all()


@on_each_device("causal", everywhere=[True], without_gpu=[False])
def test_packed_sequences(kernel, device, causal):
    lengths = [3, 0, 70, 4], [5, 2, 40, 0]
    q = random_inputs(device, (80,), dtype=torch.bfloat16)[0]
    _, k, v = random_inputs(device, (50,), kv_heads=1, dtype=torch.bfloat16)
    mask = torch.zeros(80, 50, dtype=torch.bool)
    blocks = [torch.ones(*shape, dtype=torch.bool) for shape in zip(*lengths, strict=True)]
    mask[:77, :47] = torch.block_diag(*(x.tril() if causal else x for x in blocks))
    q_lengths, k_lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    function = partial(kernel.attention, is_causal=causal, seqlens_Q=q_lengths, seqlens_KV=k_lengths, return_lse=True)
    assert_right_tangents(function, partial(reference.masked_attention, mask=mask), [q, k, v])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(2, 5, 40), (2, 5, 0), (2, 0, 5), (0, 5, 5)])
def test_full_attention_of_any_size(kernel, device, batch, queries, keys):
    inputs = [random_inputs(device, (queries,), batch)[0], *random_inputs(device, (keys,), batch)[1:]]
    function = partial(kernel.attention, return_lse=True)
    if batch and queries and keys:
        mask = torch.ones(queries, keys, dtype=torch.bool)
        assert_right_tangents(function, partial(reference.masked_attention, mask=mask), inputs)
    else:
        zeros = [torch.zeros_like(x) for x in function(*inputs)]
        assert_same_bits(tangents_of(function, inputs, seeded_like(inputs)), zeros)


def test_merged_branches_and_an_empty_one_that_holds_nan(kernel, device):
    def merged(q, k, v):
        branches = [kernel.attention(q, k[:, part], v[:, part], return_lse=True) for part in (slice(4), slice(4, 9))]
        out, lse = branches[0]
        branches.append((out * torch.nan, (lse * 0).log()))  # This lse is -inf, and its tangent is NaN.
        return kernel.merge_attentions(*zip(*branches, strict=True))

    dense = partial(reference.masked_attention, mask=torch.ones(9, 9, dtype=torch.bool))
    assert_right_tangents(merged, dense, small(device))


@pytest.mark.parametrize("layout", ["packed", "channels first"])
def test_strided_inputs_and_tangents(kernel, device, layout):
    check(kernel, small(device), spoil=lambda tensors: [VIEWS[layout](x) for x in tensors], kernel_size=3)


def test_tangents_of_another_dtype_and_without_memory(kernel, device):
    q, k, v = inputs = small(device)
    function = partial(kernel.na1d, kernel_size=3, return_lse=True)
    zeros = torch._efficientzerotensor(k.shape, dtype=k.dtype, device=k.device)
    expected = tangents_of(function, inputs, [v, k * 0, q])
    torch.testing.assert_close(tangents_of(function, inputs, [v.double(), zeros, q]), expected)


def test_the_primal_has_the_bits_of_a_plain_call_that_has_a_guard(kernel, device):
    inputs = tuple(small(device))
    function = partial(kernel.na1d, kernel_size=3)
    expected = [function(*inputs) for _ in range(2)][1]
    primal, tangent = jvp(function, inputs, inputs)
    assert_same_bits(primal, expected)
    assert_same_bits([tangent], tangents_of(lambda *x: [function(*x)], inputs, inputs))
    with torch.no_grad():
        assert_same_bits(jvp(function, inputs, inputs), (primal, tangent))
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(function(*inputs)).tangent is None


def with_forward_ad(function, primals, tangents):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(*map(forward_ad.make_dual, primals, tangents))))


def consistency_step(attend, weight, x, differentiate):
    def network(x):
        return attend(*(x @ weight).unflatten(-1, (3, 2, 16)).movedim(-3, 0).contiguous()).flatten(-2).sin()

    out, tangent = differentiate(network, (x,), (x.cos(),))
    return (out - (out + tangent).detach()).square().sum()


@pytest.mark.parametrize("differentiate", [jvp, with_forward_ad])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_consistency_models_training_step(kernel, device, differentiate, compiled):
    x = torch.randn(2, 9, 8, device=device)
    weight = (torch.randn(8, 96, device=device) / 3).requires_grad_()
    step = partial(consistency_step, partial(kernel.na1d, kernel_size=3), differentiate=differentiate)
    if compiled:
        torch._dynamo.reset()
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
    actual = torch.autograd.grad(step(weight, x), weight)
    loss = consistency_step(lambda *qkv: reference.neighborhood_attention(*qkv, 3)[0], weight.double(), x.double(), jvp)
    torch.testing.assert_close(actual, torch.autograd.grad(loss, weight), rtol=1e-4, atol=1e-4)


def test_no_grad_holds_for_a_parameter_that_is_an_input(kernel):
    q, k, v = small("cpu")
    rpb = torch.nn.Parameter(torch.zeros(2, 5))
    with torch.no_grad():
        results = jvp(lambda q: kernel.na1d(q, k, v, 3, rpb=rpb), (q,), (v,))
    assert not any(x.requires_grad for x in results)


def test_a_tangent_under_inference_mode_is_right_or_an_error(kernel):
    inputs = tuple(small("cpu"))
    function = partial(kernel.na1d, kernel_size=3)
    expected = jvp(function, inputs, inputs)
    with torch.inference_mode():
        try:
            actual = jvp(function, inputs, inputs)
        except RuntimeError as error:
            assert "use torch.no_grad()" in str(error)
            assert not jvp(torch.sin, inputs[:1], inputs[:1])[1].any()  # It raises only where torch itself is wrong.
        else:
            assert_same_bits(actual, expected)


def test_autocast(kernel, device):
    inputs = tuple(random_inputs(device, (70,), heads=1))
    function = partial(kernel.na1d, kernel_size=50)
    rounded = tuple(x.bfloat16() for x in inputs)
    with torch.autocast(device, torch.bfloat16):
        actual = jvp(function, inputs, inputs)
    assert_same_bits(actual, jvp(function, rounded, rounded))


def test_every_second_derivative_raises(kernel):
    q, k, v = small("cpu")

    def loss(q):
        return kernel.na1d(q, k, v, 3).sum()

    def slope(q, direction=v, differentiate=jvp):
        return differentiate(loss, (q,), (direction,))[1]

    def backward_in_forward_mode():
        with forward_ad.dual_level():
            loss(forward_ad.make_dual(leaf, v)).backward()

    def backward_of_a_dual_gradient():
        out = kernel.na1d(leaf, k, v, 3)
        with forward_ad.dual_level():
            out.backward(forward_ad.make_dual(v, v))

    leaf = q.clone().requires_grad_()
    for attempt in (
        lambda: slope(leaf).backward(),
        lambda: slope(q, leaf).backward(),
        lambda: slope(leaf, v, with_forward_ad).backward(),
        lambda: slope(q, leaf, with_forward_ad).backward(),
        lambda: torch.func.grad(slope)(q),
        lambda: jvp(slope, (q,), (v,)),
        lambda: jvp(partial(slope, q), (v,), (v,)),
        lambda: jvp(torch.func.grad(loss), (q,), (v,)),
        lambda: torch.func.grad(lambda q: torch.func.grad(loss)(q).sum())(q),
        lambda: torch.func.hessian(lambda factor: loss(q * factor))(torch.ones(())),
        backward_in_forward_mode,
        backward_of_a_dual_gradient,
    ):
        with pytest.raises(NotImplementedError, match="second-order"):
            attempt()


@pytest.mark.gpu
def test_memory_is_linear_in_the_tokens(kernel):
    inputs = tuple(random_inputs("cuda", (2**16,), heads=1, dim=64, dtype=torch.bfloat16))
    jvp(kernel.attention, inputs, inputs)  # A first call may check the Hopper kernels on a sample of its own.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    jvp(kernel.attention, inputs, inputs)
    assert torch.cuda.max_memory_allocated() - before < 4 * inputs[0].nbytes
