"""Large windows in half precision, on the warp-specialised kernels and on the portable ones."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from common.loading import deterministic, forget_calls, internal, kernels_of, pass_first_use
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_right, assert_same_bits, bind, check, random_inputs, reference, with_gradients
from test_partial_grids import check as check_with_nan
from test_runtime import capture

pytestmark = pytest.mark.gpu
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="no GPU of sm_90"
)
FUSED = {"hopper_forward", "begin_backward", "hopper_backward", "end_backward"}


def large(heads=8, dim=128):
    return random_inputs("cuda", (70, 90), heads=heads, dim=dim, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("window", "stride", "causal", "shape"),
    [
        ((300,), 1, False, {}),
        ((256,), 128, False, {"dtype": torch.float16}),
        ((77,), 5, True, {"kv_heads": 1}),
        ((13, 20), 1, False, {"kv_heads": 1}),
        ((16, 32), 16, False, {}),
        ((9, 11), (3, 2), (True, False), {"dtype": torch.float16}),
        ((4, 7, 9), 1, (True, False, False), {}),
        ((6, 8, 8), (4, 8, 8), False, {}),
        ((5, 6, 7), (2, 3, 4), (False, True, True), {"kv_heads": 1}),
        ((3, 9, 5), 1, False, {"dim": 256}),
        ((13, 20), 1, False, {"dim": 64}),
        ((13, 20), 1, False, {"dim": 72}),
        ((77,), 1, True, {"dim": 96, "v_dim": 64, "dtype": torch.float16}),
        ((16, 32), 16, False, {"dim": 192, "v_dim": 128, "kv_heads": 1}),
        ((300,), 1, False, {"dim": 64, "v_dim": 200}),
    ],
    ids=str,
)
def test_any_grid(kernel, few_blocks, window, stride, causal, shape):
    spare = {1: 900, 2: 30, 3: 9}[len(window)]

    @settings(max_examples=12)
    @given(st.tuples(*(st.integers(side, side + spare) for side in window)), st.integers(1, 2))
    def run(grid, batch):
        inputs = random_inputs("cuda", grid, batch, **{"dim": 128, "dtype": torch.bfloat16, **shape})
        check(kernel, inputs, window, stride=stride, is_causal=causal)

    run()


@pytest.mark.parametrize(
    ("window", "options", "masks", "shape"),
    [
        ((6, 8, 8), {"stride": (4, 8, 8)}, "", {"extras": True}),
        ((6, 8, 8), {"stride": (4, 8, 8)}, "extras", {"extras": True, "kv_heads": 1}),
        ((13, 20), {}, "keys", {}),
        ((13, 20), {"dilation": (3, 2)}, "", {}),
        ((16, 32), {"stride": 16, "circular": True}, "", {}),
        ((200,), {"circular": True}, "keys", {"dim": 64, "dtype": torch.float16}),
        ((3, 7, 9), {"dilation": (1, 2, 2), "circular": (False, True, True)}, "both", {"extras": True, "dim": 72}),
        ((9, 11), {"dilation": (2, 1), "circular": (False, True)}, "both", {"extras": True, "dim": 256, "kv_heads": 1}),
    ],
    ids=str,
)
def test_options_with_nan_in_the_padding(kernel, few_blocks, window, options, masks, shape):
    spare = {1: 500, 2: 20, 3: 5}[len(window)]
    dilation = options.get("dilation", (1,) * len(window))
    period = 16 if options.get("circular") and "stride" in options else 1

    @settings(max_examples=8)
    @given(
        st.tuples(*(st.integers(side, side + spare) for side in window)),
        st.sampled_from([1, 77, 128, 300]),
        st.sampled_from([0.01, 0.5, 1.0]),
    )
    def run(lengths, extras, share):
        grid = [(length + -length % period) * step for length, step in zip(lengths, dilation, strict=True)]
        sizes = {"dim": 128, "dtype": torch.bfloat16, **shape, "extras": extras if "extras" in shape else None}
        given_masks = {}
        if masks in ("keys", "both"):  # This one is not contiguous.
            given_masks["key_padding_mask"] = (torch.rand(*grid, 2, device="cuda") < share).movedim(-1, 0)
        if masks in ("extras", "both"):
            given_masks["additional_padding_mask"] = torch.rand(2, extras, device="cuda") < share
        check_with_nan(kernel, random_inputs("cuda", grid, 2, **sizes), window, **options, **given_masks)

    run()


@pytest.mark.parametrize(
    ("grid", "window", "stride", "circular", "shape"),
    [
        ((40, 48), (16, 32), 16, [False, False], {"dim": 128}),
        ((40, 48), (13, 20), 1, [False, True], {"dim": 128, "extras": 5}),
        ((700,), (300,), 1, [False], {"dim": 256}),
    ],
    ids=str,
)
def test_queries_from_any_stretch_of_the_keys(kernel, few_blocks, grid, window, stride, circular, shape):
    rank = len(grid)
    options = {"stride": [stride] * rank, "dilation": [1] * rank, "circular": circular}
    for causal, first, count in ((False, 16, 16), (False, 0, 19), (False, 21, 7), (True, grid[0] - 9, 9)):
        q, *others = random_inputs("cuda", grid, 2, dtype=torch.bfloat16, **shape)
        offsets = first, *[0] * (rank - 1)
        is_causal = causal, *[False] * (rank - 1)
        check_with_nan(kernel, [q[:, first : first + count], *others], window, offsets, is_causal=is_causal, **options)


def test_keys_that_all_samples_share(kernel, few_blocks):
    q, *others = random_inputs("cuda", (19, 21), batch=3, dim=128, extras=5, dtype=torch.bfloat16)
    check(kernel, [q, *(x[:1].expand_as(x) for x in others)], (13, 20))


def test_a_nan_in_one_head_stays_there(kernel, few_blocks):
    """A tile is wider than a head of 72 dims, and the next head follows it in memory."""
    inputs = random_inputs("cuda", (19, 21), dim=72, dtype=torch.bfloat16)
    for x in inputs:
        x[..., 1, :] = torch.nan
    assert all(x[..., 0, :].isfinite().all() for x in with_gradients(bind(kernel.na2d, (13, 20)), inputs))


def test_the_sweeps_repeat_bit_for_bit(kernel, few_blocks):
    inputs = random_inputs("cuda", (6, 20, 20), dim=256, dtype=torch.bfloat16)
    step = partial(with_gradients, bind(kernel.na3d, (3, 9, 5)), inputs)
    with deterministic():
        first = step()
        assert not sum((x != y).sum() for _ in range(100) for x, y in zip(step(), first, strict=True))


def test_views_with_nan_around_them_and_unequal_head_strides(kernel, gpu_path):
    q, k, v = random_inputs("cuda", (19, 21), batch=2, heads=3, dim=128, dtype=torch.bfloat16)
    padded = torch.full((2, 40, 40, 3, 256), torch.nan, dtype=q.dtype, device="cuda")
    q = padded[:, 3:22, 5:26, :, 64:192].copy_(q)
    check(kernel, [q, k.movedim(3, 1).contiguous().movedim(1, 3), v], (13, 20), scale=0.05)


@pytest.mark.parametrize(("queries", "keys", "causal"), [(700, 130, False), (130, 700, True), (700, 130, True)])
def test_full_attention(kernel, few_blocks, queries, keys, causal):
    q, k, v = (torch.randn(2, n, 2, 128, device="cuda").bfloat16() for n in (queries, keys, keys))
    mask = torch.ones(queries, keys, dtype=torch.bool)
    function = partial(kernel.attention, is_causal=causal, return_lse=True)
    assert_right(function, [q, k, v], mask.tril() if causal else mask)


@pytest.mark.parametrize("size", [-20000.0, -30.0, 1000.0, 60000.0])
def test_equal_scores_of_any_size_give_the_mean(kernel, gpu_path, size):
    q, k, v = random_inputs("cuda", (333,), dim=128, dtype=torch.float16)
    expected, _ = reference.masked_attention(
        *(x.double() for x in (q * 0, k * 0, v)), reference.neighborhood_mask((333,), 300)
    )
    torch.testing.assert_close(
        kernel.na1d(q.fill_(size), k.fill_(abs(size)), v, 300).double(), expected, rtol=2e-3, atol=1e-4
    )


def test_keys_beyond_the_grid_add_nothing_when_all_scores_are_very_low(kernel, gpu_path):
    q, k, v = random_inputs("cuda", (333,), dim=128, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = -8 * math.sqrt(128), 16
    assert all(x.isfinite().all() for x in with_gradients(bind(kernel.na1d, 300), [q, k, v]))


@pytest.mark.parametrize("dim", [128, 256])
def test_1000_runs_give_the_same_bits(kernel, gpu_path, dim):
    run = partial(kernel.na2d, *large(dim=dim), 49, return_lse=True)
    first = run()
    assert not sum((x != y).sum() for _ in range(1000) for x, y in zip(run(), first, strict=True))


@on_hopper
def test_the_plan_and_the_ways_to_ask_for_repeatable_gradients(kernel):
    pass_first_use(kernel)
    inputs, repeatable = large(), {"hopper_forward", "query_gradients", "key_gradients"}
    step = partial(with_gradients, bind(kernel.na2d, 64, 16), inputs, inputs[:1])
    assert kernels_of(step) == FUSED
    kernel.use_deterministic_algorithms(True)
    try:
        assert kernels_of(step) == repeatable
        expected = step()
    finally:
        kernel.use_deterministic_algorithms(False)
    with deterministic():
        assert not sum((x != y).sum() for _ in range(1000) for x, y in zip(step(), expected, strict=True))


@on_hopper
def test_fused_gradients_on_a_fresh_thread_and_in_a_graph(kernel):
    pass_first_use(kernel)
    inputs = large()
    step = partial(with_gradients, bind(kernel.na2d, 64, 16), inputs, inputs[:1])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(kernels_of, step).result() == FUSED
    graph, results = capture(step)
    for _ in range(20):
        inputs[0].normal_()
        graph.replay()
        with deterministic():
            expected = step()
        assert_same_bits(results[0], expected[0])
        assert all((x - y).norm() < 0.005 * y.norm() for x, y in zip(results, expected, strict=True))


@on_hopper
@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_an_untested_triton_is_checked_once(kernel, monkeypatch, recwarn, fault):
    forget_calls(kernel, monkeypatch.setattr)  # A prepared call keeps the `run` that this test replaces.
    checker, backward = internal(kernel, "_common.trust"), internal(kernel, "_gpu.hopper.backward").Backward
    forward, fused, calls = partial(kernel.na2d, *large(), 64, 16), backward.run, []

    def spy(self, inputs, outcome, stream):
        calls.append(stream)
        if fault == "raises":
            raise RuntimeError("a changed compiler")
        grads = fused(self, inputs, outcome, stream)
        grads[1].mul_(1.1 if fault else 1.0)
        return grads

    monkeypatch.setattr(backward, "run", spy)
    monkeypatch.setattr(checker, "_verdict", None)
    monkeypatch.setattr(checker, "_passed", set())
    monkeypatch.setattr(checker, "TESTED", False)
    capture(forward)
    assert checker._verdict is None and not checker._passed
    state = torch.cuda.get_rng_state()
    names = kernels_of(forward) and kernels_of(forward)
    assert_same_bits(torch.cuda.get_rng_state(), state)
    assert (len(calls), names) == (1, {"forward" if fault else "hopper_forward"})
    assert sum("cannot use its Hopper kernels" in str(each.message) for each in recwarn) == bool(fault)


@on_hopper
@pytest.mark.parametrize(("error", "verdict"), [(torch.cuda.OutOfMemoryError, True), (TypeError, False)])
def test_a_later_failure_takes_the_portable_kernels(kernel, monkeypatch, recwarn, error, verdict):
    forget_calls(kernel, monkeypatch.setattr)  # A prepared call keeps the `run` that this test replaces.
    checker = internal(kernel, "_common.trust")
    inputs = large()
    step = partial(with_gradients, bind(kernel.na2d, 64, 16), inputs, inputs[:1])
    with deterministic():
        expected = step()
    for name, value in {"TESTED": False, "_verdict": True}.items():
        monkeypatch.setattr(checker, name, value)
    monkeypatch.setattr(internal(kernel, "_gpu.hopper.backward").Backward, "run", Mock(side_effect=error))
    assert_same_bits(step(), expected)
    assert checker._verdict is verdict
    assert sum("cannot use its Hopper kernels" in str(each.message) for each in recwarn) == (not verdict)
