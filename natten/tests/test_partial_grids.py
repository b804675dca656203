"""`grid_sizes`, `additional_padding_mask`, windows of 1, and queries that cover only a stretch of the keys' grid."""

import random

import pytest
import torch
import torch._dynamo.testing
from cases import WINDOW
from common.loading import deterministic, internal
from support import (
    assert_like,
    assert_right,
    assert_same_bits,
    bind,
    force_small_boxes,
    force_tiles,
    on_each_device,
    random_inputs,
    reference,
    seeded_like,
    table,
    with_gradients,
)


def outside(x, sizes, offsets=None):
    """Whether each token of `[batch, *grid, heads, dim]` is outside its sample's corner."""
    places = torch.ones(x.shape[1:-2]).nonzero() + torch.tensor(offsets or 0)
    return (places.to(x.device) >= sizes[:, None]).any(-1).view(x.shape[:-2])


def spoilt(x, mask):
    return x if mask is None else x.masked_fill(mask[..., None, None], torch.nan)


def attend_from(kernel, offsets):
    """`na2d` for queries that start at any token of the keys' grid, which only `sharded_na` asks for."""
    arguments = internal(kernel, "_call.arguments")

    def function(q, k, v, kernel_size, return_lse, additional_keys=None, additional_values=None, **options):
        window = [kernel_size, *(options[name] for name in WINDOW[1:])]
        spec = arguments.Spec(tuple(map(arguments.Axis, *window, offsets)), q.shape[-1] ** -0.5)
        inputs = arguments.Inputs(q, k, v, additional_keys, additional_values, options.get("rpb"))._replace(
            padding=options.get("key_padding_mask"),
            extra_padding=options.get("additional_padding_mask"),
            grid_sizes=options.get("grid_sizes"),
        )
        # A new function is a new request, so no earlier call vouches for this one.
        return internal(kernel, "_route.dispatch").attend(lambda _: spec, inputs, (), return_lse)[:2]

    return function


def check(kernel, inputs, kernel_size, offsets=None, **options):
    """Judge a call by the reference. All that it must ignore holds NaN."""
    function = kernel.na2d if offsets is None else attend_from(kernel, offsets)
    dense = bind(reference.neighborhood_attention, kernel_size, offsets=offsets, **options)
    q, k, v, *more = inputs
    if (sizes := options.get("grid_sizes")) is not None:
        last = [keys - queries for keys, queries in zip(k.shape[1:-2], q.shape[1:-2], strict=True)]
        q = spoilt(q, outside(q, sizes, offsets or last))
        k, v = (spoilt(x, outside(x, sizes)) for x in (k, v))
    k, v = (spoilt(x, options.get("key_padding_mask")) for x in (k, v))
    more[:2] = (spoilt(x, options.get("additional_padding_mask")) for x in more[:2])
    assert_like(bind(function, kernel_size, return_lse=True, **options), dense, inputs, [q, k, v, *more])


def random_axis(rng, longest, batch, sized, shifted):
    """The keys' length, the first query, the number of queries, each sample's size, and the entries of `WINDOW`."""
    dilation = rng.choice([1, 1, 2, 3])
    window = rng.randint(1, max(longest // dilation // rng.choice([1, 2]), 1))
    stride = rng.choice([1, rng.randint(1, window)])
    kind = rng.choice(["plain", "causal", "circular"])
    period = stride * dilation if kind == "circular" and stride > 1 else 1
    length = rng.randint(window * dilation, max(longest, window * dilation))
    length += -length % period
    first, queries = 0, length
    if shifted and kind != "circular":
        first = rng.randrange(length)
        queries = rng.randint(1, length - first)
    sizes = [rng.choice([length, rng.randint(1, length)]) if sized else length for _ in range(batch)]
    sizes = [size if size < window * dilation else size - size % period for size in sizes]
    return length, first, queries, sizes, window, stride, dilation, kind == "causal", kind == "circular"


def check_random_call(kernel, device, seed, rank, dtype, sized, shifted):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch = 2 if sized else 1
    axes = [random_axis(rng, {1: 70, 2: 12, 3: 6}[rank], batch, sized, shifted) for _ in range(rank)]
    grid, offsets, q_grid, sizes, *window = zip(*axes, strict=True)
    options = dict(zip(WINDOW, window, strict=True))
    shape = {"batch": batch, "heads": rng.choice([1, 1, 2]), "kv_heads": 1, "dtype": dtype}
    inputs = random_inputs(device, grid, extras=rng.choice([None, 5]), **shape)
    inputs[0] = random_inputs(device, q_grid, **shape)[0]
    if len(inputs) > 3 and rng.random() < 0.7:
        options["additional_padding_mask"] = torch.rand(batch, 5, device=device) < 0.5
    if rng.random() < 0.3:
        options["key_padding_mask"] = torch.rand(batch, *grid, device=device) < 0.3
    if rng.random() < 0.4:
        inputs.append(table(inputs[0], *window[0]))
        inputs[-1] = inputs[-1].to(torch.promote_types(dtype, torch.float32))
    if sized:
        options["grid_sizes"] = torch.tensor(sizes, dtype=rng.choice([torch.int32, torch.int64]), device=device).T
    check(kernel, inputs, offsets=offsets if shifted else None, **options)


@pytest.mark.kernels_ci
@on_each_device(
    "kind",
    everywhere=[(1, "shifted"), (2, "sized"), (2, "both"), (3, "both")],
    without_gpu=[(1, "sized"), (1, "both"), (2, "shifted"), (3, "sized"), (3, "shifted")],
)
def test_random_calls(kernel, device, monkeypatch, request, kind):
    rank, options = kind
    sized = options in ("sized", "both")
    shifted = options in ("shifted", "both")
    on_triton = device == "cuda" or "interpreter" in request.fixturenames
    calls = 1 if device == "cuda" else 2 if on_triton else 20  # On a GPU, each one compiles.
    for call in range(calls):
        if call == calls // 2 and device != "cuda":
            force_small_boxes(kernel, monkeypatch, 32, on_triton)
        seed = 1000 * call + 100 * rank + 10 * sized + shifted
        check_random_call(kernel, device, seed, rank, torch.bfloat16 if on_triton else torch.float64, sized, shifted)


# The tests of a video below share their kernels.
VIDEO = {"kernel_size": (2, 3), "is_causal": (True, False)}


def video(device, batch=3, extras=5):
    return random_inputs(device, (4, 9), batch=batch, heads=1, extras=extras, dtype=torch.bfloat16)


def prompts(device, lengths=(5, 2, 0)):
    return torch.arange(5, device=device) >= torch.tensor(lengths, device=device)[:, None]


def sizes_on(device, *sizes):
    return torch.tensor(sizes, device=device)


def test_samples_that_are_whole_thinner_than_the_window_and_empty(kernel, device):
    sizes = sizes_on(device, (4, 9), (1, 2), (3, 0))
    check(kernel, video(device), **VIDEO, grid_sizes=sizes, additional_padding_mask=prompts(device))


def test_a_sample_equals_a_call_on_it_alone(kernel, device):
    q, k, v = random_inputs(device, (6, 7), batch=2, heads=1, dtype=torch.float16)
    out = kernel.na2d(q, k, v, 3, grid_sizes=sizes_on(device, (6, 7), (4, 5)))
    rounding = {"rtol": 2e-3, "atol": 2e-3}  # Another kernel may take other boxes, and round its weights otherwise.
    torch.testing.assert_close(out[:1], kernel.na2d(q[:1], k[:1], v[:1], 3), **rounding)
    torch.testing.assert_close(out[1:, :4, :5], kernel.na2d(*(x[1:, :4, :5] for x in (q, k, v)), 3), **rounding)
    assert not out[1, 4:].any() and not out[1, :, 5:].any()


def test_with_sizes_the_window_need_not_fit_in_the_padded_grid(kernel, device):
    inputs = random_inputs(device, (1, 2), batch=3, heads=1, extras=5, dtype=torch.bfloat16)
    sizes = sizes_on(device, (1, 2), (1, 1), (1, 2))
    check(kernel, inputs, **VIDEO, grid_sizes=sizes, additional_padding_mask=prompts(device))


def test_the_gradient_outside_a_corner_may_hold_anything(kernel, device):
    inputs, sizes = video(device), sizes_on(device, (3, 5), (4, 9), (0, 0))
    function = bind(kernel.na2d, **VIDEO, grid_sizes=sizes, additional_padding_mask=prompts(device), return_lse=True)
    grad_out, grad_lse = seeded_like(function(*inputs))
    blank = outside(inputs[0], sizes)
    cotangents = [spoilt(grad_out, blank), grad_lse.masked_fill(blank[..., None], torch.nan)]
    out, lse, *grads = actual = with_gradients(function, inputs, cotangents)
    assert_same_bits(actual, with_gradients(function, inputs))
    assert not any(x[blank].any() for x in (out, *grads[:3]))
    assert not any(x[prompts(device)].any() for x in grads[3:])
    assert (lse[blank] == -torch.inf).all()


@pytest.mark.parametrize("size", [-1, 10, 2**31 - 1, 2**32 + 3, -(2**63)])
def test_a_size_outside_the_grid_makes_its_sample_nan(kernel, triton_device, size):
    def run(size):
        sizes = sizes_on(triton_device, (4, 9), (2, size), (3, 4))
        options = {"grid_sizes": sizes, "additional_padding_mask": prompts(triton_device), "return_lse": True}
        return with_gradients(bind(kernel.na2d, **VIDEO, **options), inputs)

    inputs = video(triton_device)
    actual = run(size)
    assert all(x[1].isnan().all() for x in actual)
    assert all(not x[::2].isnan().any() for x in actual)
    if size == -1:
        assert_same_bits([x[::2] for x in actual], [x[::2] for x in run(9)])


@pytest.mark.parametrize("exact", [False, True])
def test_a_size_that_a_circular_stride_does_not_divide_makes_the_bias_gradient_nan(kernel, triton_device, exact):
    inputs = [*random_inputs(triton_device, (8,), batch=2, heads=1, dtype=torch.float16), torch.zeros(1, 7)]
    function = bind(kernel.na1d, 4, stride=2, circular=True, grid_sizes=sizes_on(triton_device, (6,), (7,)))
    with deterministic(exact):
        out, *_, grad_rpb = with_gradients(function, [x.to(triton_device) for x in inputs])
    assert out[0].isfinite().all() and out[1].isnan().all() and grad_rpb.isnan().all()


def test_blocks_outside_a_corner_do_no_sweep(kernel, interpreter, monkeypatch):
    products = internal(kernel, "_device.products")
    dot, steps = products.dot, []
    monkeypatch.setattr(products, "dot", lambda *arguments: steps.append(1) or dot(*arguments))

    def count(length):
        steps.clear()
        inputs = random_inputs("cpu", (length,), heads=1, dtype=torch.float16)
        with_gradients(bind(kernel.na1d, 5, grid_sizes=torch.tensor([[20]])), inputs)
        return len(steps)

    assert count(400) == count(20) > 0


def test_a_sample_shorter_than_a_window_that_boxes_fit_exactly(kernel, triton_device, monkeypatch):
    force_tiles(kernel, monkeypatch, 32, 32)
    inputs = random_inputs(triton_device, (8, 8), batch=2, heads=1, dtype=torch.bfloat16)
    check(kernel, inputs, (4, 8), stride=(4, 8), grid_sizes=sizes_on(triton_device, (7, 8), (3, 5)))


@pytest.mark.parametrize("first", [4, 3])
def test_queries_that_start_at_or_within_a_stride_group(kernel, triton_device, monkeypatch, first):
    force_tiles(kernel, monkeypatch, 32, 32, tma=True)
    q, k, v = random_inputs(triton_device, (12, 8), heads=1, dtype=torch.bfloat16)
    window = dict(zip(WINDOW, [(4, 8), (4, 8), (1, 1), (False,) * 2, (False,) * 2], strict=True))
    check(kernel, [q[:, first : first + 6], k, v], offsets=(first, 0), **window)


def test_the_gradients_of_padded_additional_keys_are_split_over_more_blocks_than_a_sample_needs(kernel, device):
    inputs = random_inputs(device, (600,), batch=2, heads=1, extras=70, dtype=torch.float16)
    mask = (torch.rand(70, 2, device=device) < 0.5).T
    check(kernel, inputs, 3, grid_sizes=sizes_on(device, (130,), (7,)), additional_padding_mask=mask)


def test_a_query_whose_keys_are_all_padding(kernel, device):
    everything = torch.ones(3, 4, 9, dtype=torch.bool, device=device)
    check(kernel, video(device), **VIDEO, key_padding_mask=everything, additional_padding_mask=prompts(device))


@on_each_device(
    "geometry",
    everywhere=[((1, 5, 6), (1, 3, 3)), ((5, 2, 3), (3, 1, 1))],
    without_gpu=[((1,), (1,)), ((70,), (1,))],
)
def test_a_window_of_one(kernel, device, geometry):
    grid, window = geometry
    inputs = random_inputs(device, grid, heads=1, extras=3, dtype=torch.float16)
    check(kernel, inputs, window)


def test_a_window_of_one_token_returns_its_value(kernel, device):
    q, k, v = random_inputs(device, (3, 5), heads=1, dtype=torch.bfloat16)
    assert_same_bits(kernel.na2d(q, k, v, 1), v)


@on_each_device("window", everywhere=[(3, 1)], without_gpu=[(1, 3)])
def test_the_unfused_ops_take_a_window_of_one(kernel, device, window):
    def chain(qk, av):
        return lambda q, k, v, rpb: av(qk(q, k, window, rpb=rpb).softmax(-1), v, window)

    inputs = [*torch.randn(3, 1, 1, 4, 5, 16), torch.randn(1, *(2 * size - 1 for size in window))]
    ours = chain(kernel.functional.na2d_qk, kernel.functional.na2d_av)
    actual = with_gradients(ours, [x.to(device) for x in inputs])
    expected = with_gradients(chain(reference.window_scores, reference.window_sums), [x.double() for x in inputs])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_dtype=False, check_device=False)


@on_each_device("frames", everywhere=[3], without_gpu=[1])
def test_new_frames_attend_to_cached_ones(kernel, device, frames):
    q, *others = random_inputs(device, (9, 6), heads=1, extras=3, dtype=torch.float16)
    inputs = [q[:, -frames:], *others, torch.randn(1, 5, 5, device=device)]
    check(kernel, inputs, 3, dilation=(2, 1), is_causal=(True, False))


def test_streaming_equals_one_call_even_from_a_cache_of_one_window(kernel, device):
    q, k, v = random_inputs(device, (6, 5), heads=1, dtype=torch.float16)
    function = bind(kernel.na2d, 3, is_causal=(True, False))
    whole = function(q, k, v)
    for stop in range(3, 7):
        for start in (0, stop - 3):
            new = function(q[:, stop - 1 : stop], k[:, start:stop], v[:, start:stop])
            torch.testing.assert_close(new, whole[:, stop - 1 : stop], rtol=2e-3, atol=2e-3)


def test_queries_that_lie_past_2_to_the_31_elements_of_the_keys_grid(kernel, triton_device):
    """Their tensor is small, but has a stride that the keys' length multiplies to that."""
    q, k, v = random_inputs(triton_device, (1100,), heads=1, dtype=torch.float16)
    spread = q.new_zeros(1, 2, 1, 2**21)[..., :16].copy_(q[:, -2:])
    assert_same_bits(kernel.na1d(spread, k, v, 3, is_causal=True), kernel.na1d(q[:, -2:], k, v, 3, is_causal=True))


def test_no_new_frames(kernel, device):
    q, *others = video(device, batch=1)
    out, *grads = with_gradients(bind(kernel.na2d, **VIDEO), [q[:, :0], *others])
    assert out.shape == (1, 0, 9, 1, 16)
    assert not any(x.any() for x in grads)


@pytest.mark.parametrize("tile", [(1, 2), (3, 4)], ids=str)
def test_a_stride_of_the_tile_is_sliding_tile_attention(kernel, tile):
    """Each tile sees the three by three tiles around it, shifted inwards at a border, and the text."""
    tiles = (5, 4)
    grid = [count * side for count, side in zip(tiles, tile, strict=True)]
    own = torch.ones(grid).nonzero() // torch.tensor(tile)
    centre = own.clamp(torch.tensor(1), torch.tensor(tiles) - 2)
    mask = ((own - centre[:, None]).abs() <= 1).all(-1)
    function = bind(kernel.na2d, [3 * side for side in tile], stride=tile, return_lse=True)
    assert_right(function, random_inputs("cpu", grid, extras=4, dtype=torch.float64), mask)


def streamed(kernel, sizes, mask):
    options = {"grid_sizes": sizes, "additional_padding_mask": mask}
    return lambda q, *others: bind(kernel.na2d, **VIDEO, **options)(q[:, -2:], *others)


@pytest.mark.parametrize("dynamic", [False, True])
def test_fullgraph_equals_eager(kernel, device, dynamic):
    torch._dynamo.reset()
    function = streamed(kernel, sizes_on(device, (4, 9), (3, 4), (1, 7)), prompts(device))
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)
    inputs = video(device)
    assert_same_bits(with_gradients(compiled, inputs), with_gradients(function, inputs))


def test_a_cache_that_grows_settles_on_one_dynamic_graph(kernel):
    torch._dynamo.reset()
    counter = torch._dynamo.testing.CompileCounter()
    function = bind(kernel.na2d, **VIDEO)
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for frames in range(3, 8):
        q, k, v = random_inputs("cpu", (frames, 4))
        q = q[:, -1:].clone(memory_format=torch.contiguous_format)
        assert_same_bits(compiled(q, k, v), function(q, k, v))
    assert counter.frame_count == 2


@pytest.mark.gpu
def test_a_graph_reads_new_sizes_and_masks_at_each_replay(kernel):
    inputs, sizes, mask = video("cuda"), sizes_on("cuda", (4, 9), (4, 9), (4, 9)), prompts("cuda")
    function = streamed(kernel, sizes, mask)
    cotangents = [torch.randn_like(inputs[0][:, -2:])]
    with_gradients(function, inputs, cotangents)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_gradients(function, inputs, cotangents)
    sizes.copy_(sizes_on("cuda", (3, 2), (0, 9), (4, 6)))
    mask.logical_not_()
    graph.replay()
    assert_same_bits(results, with_gradients(function, inputs, cotangents))


@pytest.mark.parametrize("option", ["grid_sizes", "streaming"])
def test_a_call_that_the_hopper_kernels_would_take_if_it_were_whole(kernel, gpu_path, option):
    q, k, v = random_inputs("cuda", (700,), batch=2, dim=128, dtype=torch.bfloat16)
    if option == "grid_sizes":
        check(kernel, [q, k, v], 300, is_causal=True, grid_sizes=sizes_on("cuda", (700,), (450,)))
    else:
        check(kernel, [q[:, -200:], k, v], 300, is_causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["grid_sizes", "streaming"])
def test_tuned_tiles_for_a_large_window(kernel, option):
    q, k, v, *extras = random_inputs("cuda", (10, 20, 24), batch=2, heads=1, dim=128, extras=77, dtype=torch.bfloat16)
    options = {"additional_padding_mask": torch.rand(2, 77, device="cuda") < 0.5, "is_causal": (True, False, False)}
    if option == "grid_sizes":
        options["grid_sizes"] = sizes_on("cuda", (10, 17, 24), (5, 20, 13))
    else:
        q = q[:, -2:]
    check(kernel, [q, k, v, *extras], (8, 16, 16), stride=(1, 8, 8), **options)
