"""`sharded_decode` on gloo processes, against dense attention over all the keys."""

import random
import re
from itertools import accumulate, pairwise

import pytest
import torch
import torch.distributed as dist
from common.cluster import Cluster, error_of, moved, traffic
from common.loading import internal
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, capture, index_qkv, random_qkv, reference

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")

HEADER = 24  # bytes
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def cluster(kernel, tmp_path_factory):
    processes = Cluster(kernel, tmp_path_factory)
    yield processes
    processes.stop()


def decode(kernel, group, call, device):
    """On a rank: the output, the lse and the traffic."""
    with traffic() as counts:
        results = kernel.sharded_decode(**moved(call, device), group=group, return_lse=True)
    assert all(x.is_contiguous() and x.device.type == device for x in results)
    return *(x.cpu() for x in results), counts


def shares(call, spans):
    return [call | {"k": k, "v": v} for k, v in zip(call["k"].split(spans, 2), call["v"].split(spans, 2), strict=True)]


def poisoned(call):
    """With NaN in the slots past each row's length."""
    if "kv_lengths" not in call:
        return call
    unused = (torch.arange(call["k"].shape[2]) >= call["kv_lengths"][:, None])[:, None, :, None]
    return call | {name: call[name].float().masked_fill(unused, torch.nan).to(call[name].dtype) for name in "kv"}


def assert_merged(out, lse, call):
    """As `support.assert_right`, with room for two more roundings: of a rank's states, and of their merge."""
    call = {name: x for name, x in call.items() if name != "batch_invariant"}
    expected, expected_lse = reference(**call)
    magnitude, _ = reference(**call | {"v": call["v"].double().abs()})
    eps = 1e-5 if out.dtype == torch.float32 else torch.finfo(out.dtype).eps
    assert (out.shape, out.dtype, lse.dtype) == (expected.shape, call["q"].dtype, torch.float32)
    assert ((out - expected).abs() <= 2.1 * eps * magnitude + 1e-7).all()
    assert (out - expected).norm() <= 1.5 * eps * expected.norm() + 1e-7
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=2e-5)


def check(cluster, call, spans, device, told=False):
    calls = shares(poisoned(call) | ({"spans": spans} if told else {}), spans)
    results = cluster.run(decode, [(each, device) for each in calls])
    out, lse, _ = results[0]
    assert_merged(out, lse, call)
    gathered = [HEADER] * (not told) + [out.nbytes + lse.nbytes] * bool(out.numel())
    for *state, counts in results:
        assert_same_bits(state, [out, lse])
        assert vars(counts) == {"gathered": gathered, "sent": 0, "received": 0}
    return out


def random_case(seed, dtypes, queries):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, keys = rng.randint(1, 3), rng.choice([rng.randint(0, 12), rng.randint(13, 90)])
    call = dict(
        zip("qkv", random_qkv("cpu", batch, 4, 2, rng.choice(queries), keys, 16, rng.choice(dtypes)), strict=True)
    )
    for chance, name, value in (
        (0.3, "is_causal", False),
        (0.7, "sliding_window", rng.choice([rng.randint(1, 6), rng.randint(1, keys + 3)])),
        (0.6, "sink_tokens", rng.choice([rng.randint(1, 4), rng.randint(0, keys + 3)])),
        (0.4, "sink_logits", 2 * torch.randn(4)),
        (0.5, "kv_lengths", torch.randint(-1, keys + 3, (batch,), dtype=rng.choice([torch.int32, torch.int64]))),
        (0.2, "scale", rng.choice([0.4, 0.0, -0.3])),
        (0.2, "softcap", 1.5),
        (0.1, "batch_invariant", True),
    ):
        if rng.random() < chance:
            call[name] = value
    if rng.random() < 0.2:
        call |= {name: call[name].to(torch.float8_e4m3fn) for name in "kv"}
        call |= {
            name: rng.choice([0.5, torch.rand(2) + 0.5, torch.rand(batch, 2) + 0.5]) for name in ("k_scale", "v_scale")
        }
    if seed % 4 == 0:
        call["v"] = call["v"][..., :8]
    cuts = sorted(
        rng.choice([rng.randint(0, keys), max(keys - rng.randint(0, 5), 0)]) for _ in range(rng.randint(1, 3))
    )
    return call, [stop - start for start, stop in pairwise([0, *cuts, keys])]


@pytest.mark.parametrize("device", DEVICES)
def test_any_options_on_any_spans(cluster, device):
    dtypes = [torch.float32, torch.float32, torch.bfloat16, torch.float16] if device == "cpu" else [torch.bfloat16]

    @settings(max_examples=150 if device == "cpu" else 16)
    @given(st.integers(0, 2**32), st.booleans())
    def run(seed, told):
        check(cluster, *random_case(seed, dtypes, [1, 1, 2, 4, 9] if device == "cpu" else [1, 4]), device, told)

    run()


@pytest.mark.parametrize("device", DEVICES)
def test_which_keys_are_seen(cluster, device):
    def mean_index(spans, queries=1, batch=1, **options):
        call = dict(zip("qkv", index_qkv("cpu", queries, sum(spans), batch), strict=True))
        return pytest.approx(check(cluster, call | options, spans, device)[..., 0].flatten().tolist(), abs=1e-4)

    assert mean_index([3, 0, 7]) == [4.5]
    assert mean_index([10]) == [4.5]
    assert mean_index([4, 4, 2, 0], sliding_window=3) == [8]
    assert mean_index([1, 4, 4, 1], sliding_window=2, sink_tokens=2) == [(0 + 1 + 8 + 9) / 4]
    assert mean_index([8, 1, 1], queries=3) == [3.5, 4, 4.5]  # The new tokens lie on three ranks.
    assert mean_index([3, 3, 3], sink_logits=torch.zeros(1)) == [36 / 10]  # The sink counts once.
    assert mean_index([4, 4], batch=4, kv_lengths=torch.tensor([0, 3, 5, 99]), sliding_window=2) == [0, 1.5, 3.5, 6.5]
    assert mean_index([0, 0], sink_logits=torch.ones(1)) == [0]
    assert mean_index([2, 2], batch=0) == []


def merged_spans(kernel, call, spans):
    """What the ranks compute, in one process."""
    attend, options = internal(kernel, "_sharded.span").attend, internal(kernel, "_sharded.decode").DEFAULTS | call
    parts = zip(shares(call, spans), [0, *accumulate(spans)], strict=False)
    states = [x for part, first in parts for x in attend(call["q"], part["k"], part["v"], first, sum(spans), options)]
    return kernel.merge_states(*zip(*states, strict=True))


def windowed_call(device):
    call = dict(zip("qkv", random_qkv(device, 2, 4, 2, 3, 60, 16, torch.float16), strict=True))
    return call | {"sliding_window": 20, "sink_tokens": 3, "kv_lengths": torch.tensor([31, 50], device=device)}


def test_the_device_code_clamps_intervals_to_a_span(kernel, triton_device):
    call = windowed_call(triton_device)
    assert_merged(*merged_spans(kernel, call, [30, 30]), call)


@pytest.mark.gpu
def test_a_spans_work_replays_in_a_graph(kernel):
    call = windowed_call("cuda")
    merged_spans(kernel, call, [30, 30])
    graph, results = capture(lambda: merged_spans(kernel, call, [30, 30]))
    call["kv_lengths"] += 9
    graph.replay()
    assert_merged(*results, call)


def attempt(kernel, group, call, device):
    return error_of(kernel.sharded_decode, **moved(call, device), group=group)


@pytest.mark.parametrize("device", DEVICES)
def test_all_ranks_raise_whichever_is_wrong(cluster, device):
    call = dict(zip("qkv", random_qkv("cpu", 2, 4, 2, 1, 12, 16), strict=True))
    calls = shares(call, [4, 4, 4])
    q, k, v = calls[0].values()
    cases = {
        ValueError: [
            (r"shape of q, but rank 0 has \[1, 4, 1, 16\] and rank 1 has \[2, ", {"q": q[:1], "k": k[:1], "v": v[:1]}),
            ("shape of q", {"q": q.repeat(1, 1, 2, 1)}),
            ("shape of k", {"k": k[:, :1], "v": v[:, :1]}),
            ("dtype of q", {"q": q.half(), "k": k.half(), "v": v.half()}),
            ("dtype of k", {"k": k.to(torch.float8_e4m3fn), "v": v.to(torch.float8_e4m3fn)}),
            ("on is_causal", {"is_causal": False}),
            ("on sliding_window", {"sliding_window": 5}),
            ("on sink_tokens", {"sink_tokens": 1}),
            ("on sink_logits", {"sink_logits": torch.zeros(4)}),
            ("on scale", {"scale": 0.5}),
            ("on softcap", {"softcap": 30}),
            ("on kv_lengths", {"kv_lengths": torch.tensor([3, 4])}),
            ("on return_lse", {"return_lse": True}),
            ("v must have k's shape", {"v": v[:, :, :3]}),
            ("q must have shape", {"q": q[0]}),
            ("sliding_window must be at least 1", {"sliding_window": 0}),
            ("kv_lengths must have shape", {"kv_lengths": torch.tensor([3])}),
        ],
        TypeError: [("q must be a dense tensor", {"q": None}), ("keyword argument 'causal'", {"causal": True})],
        NotImplementedError: [
            ("k requires grad, but sharded_decode has no", {"k": k.clone().requires_grad_()}),
            ("attn_mask must be left at its default", {"attn_mask": torch.ones(1, 4, dtype=torch.bool)}),
            ("alibi_slopes must be left at its default", {"alibi_slopes": torch.ones(4)}),
            ("attention_chunk must be left at its default", {"attention_chunk": 8}),
            ("precision must be left at its default", {"precision": "fp8"}),
            ("out must be left at its default", {"out": torch.empty(1)}),
            ("dropout_p must be left at its default", {"dropout_p": 0.1}),
        ],
    }  # fmt: skip
    for kind, wrongs in cases.items():
        for at, (pattern, changes) in enumerate(wrongs):
            errors = cluster.run(
                attempt, [(x | changes if rank == at % 3 else x, device) for rank, x in enumerate(calls)]
            )
            assert all(error and error[0] is kind and re.search(pattern, error[1]) for error in errors), errors
    for spans in ([4, 4], [5, 5, 2], [4, 4, -4], 12):
        errors = cluster.run(attempt, [(each | {"spans": spans}, device) for each in calls])
        assert all(error[1].startswith("spans must") for error in errors), errors

    spellings = [{"softcap": 30}, {"softcap": 30.0, "is_causal": True}, {"sink_tokens": 0, "softcap": 30}]
    assert cluster.run(attempt, [(a | b, device) for a, b in zip(calls, spellings, strict=True)]) == [None] * 3
    check(cluster, call, [4, 4, 4], device)  # The group is still in step.
