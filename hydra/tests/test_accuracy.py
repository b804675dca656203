"""Random inputs against the fp64 reference."""

import pytest
import torch
from common.loading import forget_calls, internal, make_gpu
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import DTYPES, check, force_schedule, random_qkv, reference


@st.composite
def options_for(draw, device, batch, heads, keys):
    lengths = draw(st.none() | st.lists(st.integers(0, keys), min_size=batch, max_size=batch))
    return {
        "is_causal": draw(st.booleans()),
        "sliding_window": draw(st.none() | st.integers(1, keys + 2)),
        "sink_tokens": draw(st.integers(0, 3) | st.integers(0, keys + 2)),
        "sink_logits": torch.randn(heads, device=device) * 3 if draw(st.booleans()) else None,
        "kv_lengths": None if lengths is None else torch.tensor(lengths, device=device),
    }


@pytest.mark.parametrize("shard", range(8))
def test_any_problem(kernel, device, shard):
    @seed(shard)
    @settings(max_examples=6 if device == "cuda" else 15)  # On the GPU, each one compiles.
    @given(st.data())
    def run(data):
        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        batch, kv_heads, group = (data.draw(st.integers(1, top)) for top in (3, 3, 7))
        queries, keys = data.draw(st.sampled_from([1, 2, 5, 16, 33, 70])), data.draw(st.integers(1, 400))
        dim, dtype = 8 * data.draw(st.integers(1, 32)), data.draw(st.sampled_from(DTYPES))
        options = data.draw(options_for(device, batch, kv_heads * group, keys))
        options["softcap"] = data.draw(st.sampled_from([None, None, 1.0, 30.0]))
        options["scale"] = data.draw(st.sampled_from([None, None, 0.03, -0.1]))
        check(kernel, *random_qkv(device, batch, kv_heads * group, kv_heads, queries, keys, dim, dtype), **options)

    run()


@pytest.mark.parametrize(("queries", "tiles"), [(1, (16, 16, 1, 3)), (5, (16, 32, 4, 3)), (90, (64, 128, 4, 2))])
@pytest.mark.parametrize("splits", [1, 3, 40])
def test_any_mask_on_any_split(kernel, triton_device, monkeypatch, queries, tiles, splits):
    force_schedule(kernel, monkeypatch, tiles=tiles, splits=splits)

    @settings(max_examples=60 if triton_device == "cuda" else 10)
    @given(st.integers(1, 700).flatmap(lambda keys: st.tuples(st.just(keys), options_for(triton_device, 1, 3, keys))))
    def run(case):
        keys, options = case
        check(kernel, *random_qkv(triton_device, 1, 3, 1, queries, keys, 32, torch.float16), **options)

    run()


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [8, 64, 80, 96, 128, 256])
@pytest.mark.parametrize("queries", [1, 70])
def test_head_dims(kernel, device, dtype, dim, queries):
    check(kernel, *random_qkv(device, queries=queries, keys=270, dim=dim, dtype=dtype))


@pytest.mark.parametrize(
    "options", [{"scale": 0.0}, {"scale": -0.2}, {"softcap": 0.1}, {"softcap": 2}, {"softcap": 1e6}]
)
def test_scales_and_caps(kernel, device, options):
    check(kernel, *random_qkv(device, queries=40, dtype=torch.float32), **options)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_sink_logits_of_any_float_dtype(kernel, device, dtype):
    check(kernel, *random_qkv(device, batch=2, queries=3), sink_logits=torch.randn(4, device=device).to(dtype) + 4)


def test_more_kv_heads_than_a_section(kernel, device):
    check(kernel, *random_qkv(device, batch=3, heads=7, kv_heads=7, queries=130, keys=130, dim=16))


@pytest.mark.parametrize("options", [{}, {"sliding_window": 300, "sink_tokens": 5}])
def test_tensor_maps_in_the_interpreter(kernel, interpreter, monkeypatch, options):
    from dataclasses import replace

    launch = internal(kernel, "_gpu.portable.forward")
    plan = launch.plan
    monkeypatch.setattr(launch, "plan", lambda *given: replace(p := plan(*given), config=replace(p.config, tma=True)))
    check(kernel, *random_qkv("cpu", batch=2, queries=100, keys=500, dim=80), **options)


def test_cpu_prefill_in_many_blocks(kernel):
    check(kernel, *random_qkv("cpu", queries=700, keys=900, dim=16), sliding_window=300, sink_tokens=3)


def test_autocast_changes_nothing(kernel, device):
    qkv = [x.requires_grad_() for x in random_qkv(device, dtype=torch.float32)]

    def step():
        out = kernel.hydra(*qkv)
        return out, *torch.autograd.grad(out, qkv, qkv[0])

    expected = step()
    with torch.autocast(device):
        assert all(map(torch.equal, step(), expected))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (1, 32, 8, 1, 40001),
        (11, 32, 8, 1, 3001),
        (12, 32, 8, 1, 3001),
        (12, 32, 8, 4, 3001),
        (17, 32, 8, 1, 3001),
        (33, 32, 8, 1, 999),
        (50, 32, 8, 1, 999),
        (70, 32, 8, 1, 999),
        (1, 32, 1, 1, 9001),
        (19, 32, 1, 1, 3001),
        (2, 32, 8, 7, 9001),
        (1, 32, 8, 200, 9001),
        (1, 32, 8, 640, 9001),
        (1, 8, 2, 6201, 6201),
    ],
)
@pytest.mark.parametrize("featured", [False, True])
def test_every_tuned_schedule(kernel, gpu_path, shape, featured):
    batch, heads, *_, keys = shape
    options = {
        "sliding_window": 4500,
        "sink_tokens": 5,
        "softcap": 20.0,
        "sink_logits": torch.randn(heads, device="cuda") + 6,
        "kv_lengths": torch.randint(keys * 3 // 4, keys, (batch,), device="cuda"),
    }
    check(kernel, *random_qkv("cuda", *shape, dim=128), **(options if featured else {}))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "dim"), [(1, 128), (200, 64), (200, 256)])
def test_fp32_follows_the_matmul_precision(kernel, queries, dim):
    qkv = random_qkv("cuda", queries=queries, keys=500, dim=dim, dtype=torch.float32)
    expected, _ = reference(*qkv)
    errors = {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors[precision] = (kernel.hydra(*qkv) - expected).norm() / expected.norm()
    assert errors["highest"] < 2e-6 < errors["high"] < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "dtype"), [(256, torch.bfloat16), (256, torch.float32), (128, torch.float16)])
@pytest.mark.parametrize("queries", [1, 300])
def test_the_plans_of_a_smaller_gpu(kernel, monkeypatch, dim, dtype, queries):
    gpu = make_gpu(kernel, (8, 6), 84, 101376)
    monkeypatch.setattr(internal(kernel, "_common.runtime"), "describe", lambda device: gpu)
    forget_calls(kernel, monkeypatch.setattr)
    check(kernel, *random_qkv("cuda", queries=queries, keys=1000, dim=dim, dtype=dtype))
