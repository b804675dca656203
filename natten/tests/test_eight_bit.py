"""`precision="fp8"`, against the reference in fp64."""

from functools import partial

import pytest
import torch
from common.busy_gpu import disturbed_runs
from common.eight_bit import MAX_ERROR, ON_CPU_AND_HOPPER, assert_near, error_of, skip_unless_served
from common.loading import internal, kernels_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, bind, random_inputs, reference

pytestmark = ON_CPU_AND_HOPPER
halves = partial(random_inputs, dim=128, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def _served(device):
    skip_unless_served(device)


def rounded(kernel, inputs, *window, **options):
    return bind(kernel.na2d, *window, precision="fp8", return_lse=True, **options)(*inputs)


def exact(inputs, kernel_size, stride=1, dilation=1, is_causal=False, **options):
    """The queries are the last positions of the keys' grid."""
    q, k, *others = (x.double().nan_to_num() for x in inputs)
    grid = k.shape[1:-2]
    tokens = torch.arange(grid.numel(), device=q.device).view(grid)
    queries = tokens[tuple(slice(-length, None) for length in q.shape[1:-2])].flatten()
    mask = reference.neighborhood_mask(grid, kernel_size, stride, dilation, is_causal, queries)
    return bind(partial(reference.masked_attention, mask=mask), **options)(q, k, *others)


def check(kernel, inputs, *window, **options):
    assert_near(rounded(kernel, inputs, *window, **options), exact(inputs, *window, **options))
    # With queries of zeros, the lse counts the keys that each one sees.
    blind = [inputs[0] * 0, *inputs[1:]]
    lse = rounded(kernel, blind, *window, **options)[1]
    torch.testing.assert_close(lse.double(), exact(blind, *window, **options)[1], rtol=0, atol=2e-5)


def only_gpu(device):
    if device == "cpu":
        pytest.skip("this is about the GPU")


@settings(max_examples=25)
@given(data=st.data(), causal=st.booleans(), dilation=st.integers(2, 4))
def test_any_line(kernel, device, data, causal, dilation):
    torch.manual_seed(0)
    keys = data.draw(st.integers(3 * dilation, 900))
    window = data.draw(st.integers(3, keys // dilation))
    q, k, v = halves(device, (keys,), batch=2)
    queries = data.draw(st.integers(1, keys)) if causal else keys
    check(kernel, [q[:, -queries:], k, v], window, 3, dilation, causal)


@pytest.mark.parametrize(
    ("grid", "window", "stride", "dilation", "causal"),
    [
        ((33, 47), (20, 31), 1, 1, False),
        ((41, 50), (7, 12), (2, 5), (3, 2), (True, False)),
        ((10, 16, 24), (6, 8, 16), (4, 8, 8), 1, False),
        ((7, 13, 19), (3, 9, 1), 1, (2, 1, 1), (True, False, False)),
    ],
)
def test_grids(kernel, device, grid, window, stride, dilation, causal):
    check(kernel, halves(device, grid), window, stride, dilation, causal)


def test_the_last_frames_of_a_stream(kernel, device):
    q, k, v = halves(device, (9, 12, 20), heads=5, dim=64, dtype=torch.float16)
    check(kernel, [q[:, -2:], k, v], (4, 7, 9), 1, 1, (True, False, False))


@pytest.mark.parametrize("extras", [0, 77, 256])
def test_groups_strides_and_additional_keys(kernel, device, extras):
    q, k, v, extra_k, extra_v = halves(device, (21, 30), batch=2, heads=6, kv_heads=2, v_dim=64, extras=extras)
    channels_first = k.movedim(-1, 1).contiguous().movedim(1, -1)
    check(kernel, [q, channels_first + 20, v, extra_k + 20, extra_v], 13, scale=-0.08)


def test_padding_hides_what_it_holds(kernel, device):
    inputs = halves(device, (21, 30), batch=3, extras=150)
    masks = {"key_padding_mask": torch.rand(3, 21, 30) < 0.3, "additional_padding_mask": torch.rand(3, 150) < 0.5}
    masks = {name: mask.to(device) for name, mask in masks.items()}
    for mask, keys in zip(masks.values(), (inputs[1:3], inputs[3:]), strict=True):
        mask[2] = True
        for x in keys:
            x[mask] = torch.nan
    check(kernel, inputs, 13, **masks)


@pytest.mark.parametrize("value", [0.0, 1e4, 3e38, torch.nan])
@pytest.mark.parametrize("which", [1, 2])
def test_a_token_does_not_reach_the_queries_that_miss_it(kernel, device, which, value):
    inputs = halves(device, (33, 47))
    expected = exact(inputs, (20, 31))
    inputs[which][:, 0, 24] = inputs[which][:, 0, 24].sign() * value  # The centre takes this key as a sample.
    out, lse = rounded(kernel, inputs, (20, 31))
    reached = reference.neighborhood_mask((33, 47), (20, 31))[:, 24].view(33, 47).to(device)
    assert_near((out[:, ~reached], lse[:, ~reached]), [x[:, ~reached] for x in expected])
    if value != value:
        assert out[:, reached].isnan().all()


def test_an_empty_batch(kernel, device):
    out, lse = rounded(kernel, halves(device, (9, 9), batch=0), 3)
    assert (out.shape, lse.shape) == ((0, 9, 9, 2, 128), (0, 9, 9, 2))


def test_it_compiles_and_maps(kernel, device):
    torch._dynamo.reset()
    inputs = halves(device, (33, 47), batch=2)

    def function(*inputs):
        return kernel.na2d(*inputs, (20, 31), precision="fp8")

    out = function(*inputs)
    assert not torch.equal(out, kernel.na2d(*inputs, (20, 31)))
    assert_same_bits(torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs), out)
    assert_same_bits(torch.vmap(function)(*(x[:, None] for x in inputs))[:, 0], out)
    for _ in range(3):  # The last goes through a guard.
        assert_same_bits(function(*inputs), out)


def test_a_video_takes_only_its_codes_and_repeats_beside_a_busy_process(kernel, device):
    only_gpu(device)
    inputs = halves(device, (30, 48, 80), extras=200)
    function = partial(bind(kernel.na3d, (18, 24, 24), (16, 8, 8), precision="fp8"), *inputs)
    function()
    assert kernels_of(function) == {"find_centres", "quantise", "eight_bit_forward"}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = function()
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= sum(x.numel() for x in inputs) * (1 + 8 / 128)
    assert error_of(out, bind(kernel.na3d, (18, 24, 24), (16, 8, 8))(*inputs).double()) <= MAX_ERROR
    assert disturbed_runs(lambda: [function()], torch.equal, repeats=100) == 0


def test_an_untested_triton_would_trust_it(kernel, device):
    only_gpu(device)
    ((result, expected),) = internal(kernel, "_gpu.choose")._EIGHT_BIT_SAMPLE(torch.device("cuda", 0))
    assert 0.01 < error_of(result, expected.double()) <= MAX_ERROR
