"""`precision="fp8"`, against the reference in fp64. The CPU rounds as the GPU does, so both take the same tests."""

import pytest
import torch
from common.busy_gpu import disturbed_runs
from common.eight_bit import MAX_ERROR, ON_CPU_AND_HOPPER, assert_near, error_of, skip_unless_served
from common.loading import internal, kernels_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, capture, flip, random_qkv, reference, starts

pytestmark = ON_CPU_AND_HOPPER


@pytest.fixture(autouse=True)
def _served(device):
    skip_unless_served(device)


def rounded(kernel, *qkv, **options):
    return kernel.hydra(*qkv, precision="fp8", return_lse=True, **options)


def check(kernel, *qkv, **options):
    assert_near(rounded(kernel, *qkv, **options), reference(*map(torch.nan_to_num, qkv), **options))


def only_gpu(device):
    if device == "cpu":
        pytest.skip("this is about the GPU")


MASKS = st.fixed_dictionaries(
    {"is_causal": st.booleans(), "sliding_window": st.none() | st.integers(1, 400)},
)


@settings(max_examples=25)
@given(queries=st.integers(1, 450), keys=st.integers(0, 700), lengths=st.tuples(*[st.integers(0, 700)] * 2), mask=MASKS)
def test_any_lengths_and_mask(kernel, device, queries, keys, lengths, mask):
    torch.manual_seed(0)
    q, k, v = random_qkv(device, batch=2, queries=queries, keys=keys, dim=128)
    for row, length in enumerate(lengths):
        k[row, :, length:] = v[row, :, length:] = torch.nan
    options = {"kv_lengths": torch.tensor(lengths, device=device), **mask}
    check(kernel, q, k, v, **options)
    # With queries of zeros, the lse counts the keys that each one sees.
    lse = rounded(kernel, q * 0, k, v, **options)[1]
    torch.testing.assert_close(lse.double(), reference(q * 0, k.nan_to_num(), v, **options)[1], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim", "heads", "kv_heads"),
    [(torch.float16, 64, 64, 9, 3), (torch.bfloat16, 64, 128, 5, 5), (torch.float16, 128, 64, 6, 1)],
)
def test_dims_dtypes_and_groups(kernel, device, dtype, dim, v_dim, heads, kv_heads):
    qkv = random_qkv(device, 2, heads, kv_heads, queries=333, keys=515, dim=dim, dtype=dtype, v_dim=v_dim)
    check(kernel, *qkv)


@pytest.mark.parametrize("scale", [-0.1, 0.0, 1e-12])
def test_any_scale(kernel, device, scale):
    check(kernel, *random_qkv(device, queries=200, keys=300, dim=128), scale=scale)


def test_sinks_chunks_strides_and_a_buffer(kernel, device):
    q, k, v = (x[..., 1:129] for x in random_qkv(device, queries=500, keys=500, dim=130))
    options = {"sink_logits": torch.tensor([-torch.inf, 0.0, 5.0, 30.0], device=device), "attention_chunk": 150}
    out = torch.full(q.shape, torch.nan, dtype=q.dtype, device=device)
    result = rounded(kernel, q, k, v, out=out, **options)
    assert result[0] is out
    assert_near(result, reference(q, k, v, **options))


@settings(max_examples=12)
@given(lengths=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 400)), min_size=1, max_size=5), mask=MASKS)
def test_packed_sequences_equal_calls_of_their_own(kernel, device, lengths, mask):
    torch.manual_seed(0)
    queries, keys = zip(*lengths, strict=True)
    q, k, v = (flip(x)[0] for x in random_qkv(device, queries=sum(queries) + 3, keys=sum(keys) + 3, dim=64))
    k[-3:] = v[-3:] = torch.nan
    options = {"causal": mask["is_causal"], "window_size": (mask["sliding_window"] or -1, 7)}
    options |= {"precision": "fp8", "return_attn_probs": True}
    offsets = starts(queries, device), starts(keys, device)
    out, lse, _ = kernel.flash_attn_varlen_func(q, k, v, *offsets, max(queries), max(keys), **options)
    assert not out[-3:].any()
    parts = zip(q[:-3].split(queries), k[:-3].split(keys), v[:-3].split(keys), strict=True)
    alone = [kernel.flash_attn_func(*(x[None] for x in part), **options) for part in parts]
    assert_same_bits(out[:-3], torch.cat([each[0][0] for each in alone]))
    assert_same_bits(lse[:, :-3], torch.cat([each[1][0] for each in alone], 1))


@pytest.mark.parametrize("offset", [10.0, 200.0])
def test_a_common_offset_of_the_keys_costs_nothing(kernel, device, offset):
    q, k, v = random_qkv(device, batch=2, queries=200, keys=1000, dim=128, dtype=torch.float16)
    check(kernel, q, k + offset * torch.randn_like(k[:, :, :1]), v)


def test_outlying_channels(kernel, device):
    q, k, v = random_qkv(device, batch=8, queries=200, keys=1000, dim=128)
    q[..., 5] *= 8
    k[..., 77] *= 8
    v[..., :8] *= 100
    out, _ = rounded(kernel, q * 0.5, k, v)
    expected, _ = reference(q * 0.5, k, v)
    assert error_of(out, expected) <= MAX_ERROR
    assert error_of(out[..., 8:], expected[..., 8:]) <= MAX_ERROR


@pytest.mark.parametrize("sink_score", [0.0, 12.0])
def test_the_error_does_not_grow_with_the_keys(kernel, device, sink_score):
    """The last key may outweigh any other by far, and has no value. A head's rows share much of their error."""

    def error_with(keys):
        q, k, v = random_qkv(device, heads=1, kv_heads=1, queries=32, keys=keys, dim=128)
        q[..., 0] = 128**0.5
        k[..., 0] = 0
        k[:, :, -1, 0] = sink_score
        v[:, :, -1] = 0
        return error_of(rounded(kernel, q, k, v, is_causal=False)[0], reference(q, k, v, is_causal=False)[0])

    short = sum(error_with(4096) for _ in range(16)) / 16
    long = sum(error_with(262144) for _ in range(4)) / 4
    assert max(short, long) <= MAX_ERROR
    assert long <= 1.1 * short


def test_a_value_of_nan_shows_even_where_its_weight_underflows(kernel, device):
    q, k, v = random_qkv(device, heads=2, kv_heads=2, queries=200, keys=200, dim=128)
    k[:, :, 3] = -40 * q[:, :, 10]
    v[:, :, 3] = torch.nan
    assert rounded(kernel, q, k, v)[0][:, :, 10].isnan().all()


@pytest.mark.parametrize("value", [0.0, 1e4, 3e38, torch.inf, torch.nan])
@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_token_does_not_reach_the_queries_that_miss_it(kernel, device, which, value):
    qkv = random_qkv(device, queries=400, keys=400, dim=128)
    qkv[1] += 5
    expected = reference(*qkv, sliding_window=60)
    qkv[which][:, :, 206] = qkv[which][:, :, 206].sign() * value  # The centre takes this key as a sample.
    out, lse = rounded(kernel, *qkv, sliding_window=60)
    position = torch.arange(400, device=device)
    reached = (position == 206) if which == 0 else (position >= 206) & (position < 266)
    assert_near((out[:, :, ~reached], lse[:, :, ~reached]), [x[:, :, ~reached] for x in expected])
    if value <= 1e4:
        assert out.isfinite().all()
    elif not value < torch.inf:
        assert out[:, :, reached].isnan().all()


@pytest.mark.parametrize("value", [0.0, 50.0, 1e30])
def test_a_prompt_ignores_what_most_of_its_buffer_holds(kernel, device, value):
    """The causal mask hides that, but the centre is made of it."""
    q, k, v = random_qkv(device, queries=2000, keys=2000, dim=128)
    k[:, :, 150:] = v[:, :, 150:] = value * torch.randn(128, device=device).bfloat16()
    result = rounded(kernel, q, k, v)
    assert_near([x[:, :, :150] for x in result], reference(*(x[:, :, :150] for x in (q, k, v))))


def test_keys_of_zeros_beside_a_large_offset(kernel, device):
    q, k, v = random_qkv(device, queries=200, keys=500, dim=128)
    k += 30 * torch.randn_like(k[:, :, :1])
    k[:, :, ::7] = 0
    check(kernel, q, k, v)


def test_a_huge_value_counts_by_its_weight(kernel, device):
    q, k, v = random_qkv(device, queries=300, keys=300, dim=128)
    q[..., 0] = 128**0.5 / 4
    k[:, :, 100, 0] = -4 * 12
    v[:, :, 100] *= 1e5
    check(kernel, q, k, v)


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_tensor_of_zeros(kernel, device, which):
    qkv = random_qkv(device, queries=200, keys=300, dim=128)
    qkv[which].zero_()
    check(kernel, *qkv)


def test_huge_scores_choose_their_key(kernel, device):
    _, k, v = random_qkv(device, heads=2, queries=300, keys=300, dim=128)
    out, _ = rounded(kernel, k * 1e9, k, v)
    assert error_of(out, v.double()) <= MAX_ERROR


def test_it_compiles(kernel, device):
    torch._dynamo.reset()
    qkv = [flip(x) for x in random_qkv(device, queries=70, keys=200, dim=128)]

    def function(*qkv):
        return kernel.flash_attn_func(*qkv, causal=True, precision="fp8")

    assert_same_bits(torch.compile(function, fullgraph=True, backend="aot_eager")(*qkv), function(*qkv))
    assert not torch.equal(function(*qkv), kernel.flash_attn_func(*qkv, causal=True))


def test_the_gpu_rounds_as_the_cpu_does(kernel, device):
    only_gpu(device)
    q, k, v = random_qkv(device, batch=2, queries=700, keys=900, dim=128)
    k[0, :, 300] *= 50
    v[1, :, 400] *= 1e4
    results = rounded(kernel, q, k + 9, v)
    for ours, emulated in zip(results, rounded(kernel, q.cpu(), k.cpu() + 9, v.cpu()), strict=True):
        assert error_of(ours.cpu(), emulated.double()) <= MAX_ERROR / 10
    assert kernels_of(lambda: rounded(kernel, q, k, v)) == {"find_centres", "quantise", "eight_bit_forward"}


def test_a_graph_follows_its_lengths(kernel, device):
    only_gpu(device)
    qkv = random_qkv(device, batch=2, queries=200, keys=900, dim=128)
    lengths = torch.tensor([900, 900], device=device)
    rounded(kernel, *qkv, kv_lengths=lengths)
    graph, result = capture(lambda: rounded(kernel, *qkv, kv_lengths=lengths))
    for changed in ([300, 0], [129, 777]):
        lengths.copy_(torch.tensor(changed))
        graph.replay()
        assert_near(result, reference(*qkv, kv_lengths=lengths))


def test_it_takes_only_the_codes_and_their_scales(kernel, device):
    only_gpu(device)
    qkv = random_qkv(device, heads=32, kv_heads=8, queries=8192, keys=8192, dim=128)
    kernel.hydra(*qkv, precision="fp8")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = kernel.hydra(*qkv, precision="fp8")
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= sum(x.numel() for x in qkv) * (1 + 8 / 128)


def test_it_repeats_beside_a_busy_process(kernel, device):
    only_gpu(device)
    q, k, v = random_qkv(device, heads=32, kv_heads=8, queries=8192, keys=8192, dim=128)
    k[:, :, ::1000] *= 20
    assert disturbed_runs(lambda: rounded(kernel, q, k, v), torch.equal, repeats=100) == 0


def test_an_untested_triton_would_trust_it(kernel, device):
    only_gpu(device)
    ((result, expected),) = internal(kernel, "_gpu.choose")._EIGHT_BIT_SAMPLE(torch.device("cuda", 0))
    assert 0.01 < error_of(result, expected.double()) <= MAX_ERROR
