"""Views, and sizes past the limits of 32-bit offsets and of CUDA's grid."""

import pytest
import torch
from common.loading import internal
from support import assert_right, assert_same_bits, check, random_qkv, shifted

VIEWS = {
    "tokens first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "packed": lambda x: torch.stack([x * torch.nan, x, x * torch.nan], 3)[:, :, :, 1],
    "odd row stride": lambda x: torch.nn.functional.pad(x, (0, 3), value=torch.nan)[..., :-3],
    "dim first": lambda x: x.mT.contiguous().mT,
    "shifted base": shifted,
    "broadcast batch": lambda x: x[:1].expand(x.shape),
    "broadcast tokens": lambda x: x[:, :, :1].expand(x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("queries", [1, 70])
def test_views(kernel, device, view, queries):
    """After a dense call of the same signature, whose compiled kernel assumes alignment."""
    dense = random_qkv(device, batch=2, queries=queries, keys=210, dim=40)
    kernel.hydra(*dense, return_lse=True)
    for viewed in ("q", "v", "qkv"):
        check(kernel, *(VIEWS[view](x) if name in viewed else x for name, x in zip("qkv", dense, strict=True)))


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_that_grows_from_one_key(kernel, device, view):
    q, k, v = random_qkv(device, batch=2, keys=24, dim=40)
    k, v = VIEWS[view](k), VIEWS[view](v)
    for keys in (1, 2, 20):
        check(kernel, q, k[:, :, :keys], v[:, :, :keys])


def test_a_growing_cache_needs_no_new_signature(kernel, device, monkeypatch):
    q, k, v = random_qkv(device, keys=40)
    options = {"kv_lengths": torch.tensor([30], device=device), "sliding_window": 19}
    cases = [(k[:, :, :n].clone(), v[:, :, :n]) for n in (1, 17, 17, 40)]
    wanted = [kernel.hydra(q, *case, **options) for case in cases]
    monkeypatch.setattr(internal(kernel, "_route.dispatch"), "_attend_in_general", None)
    for case, expected in zip(cases, wanted, strict=True):
        assert_same_bits(kernel.hydra(q, *case, **options), expected)


def test_many_shapes_in_turn_make_few_guards_and_a_steady_one_gets_its_own(kernel, monkeypatch):
    dispatch, made = internal(kernel, "_route.dispatch"), []
    make = dispatch.make_guard
    monkeypatch.setattr(dispatch, "make_guard", lambda *given: made.append(1) or make(*given))
    *others, steady = (random_qkv("cpu", queries=n, keys=20, dim=8) for n in range(1, 12))
    for qkv in 10 * others:
        kernel.hydra(*qkv, sliding_window=23)
    assert dispatch.MAX_GUARDS <= len(made) <= dispatch.MAX_GUARDS + 2
    for _ in range(internal(kernel, "_common.prepared").MISSES_PER_GUARD):
        expected = kernel.hydra(*steady, sliding_window=23)
    monkeypatch.setattr(dispatch, "_attend_in_general", None)
    assert_same_bits(kernel.hydra(*steady, sliding_window=23), expected)


def test_most_layers_of_each_step_find_a_guard_though_the_batch_changes(kernel, monkeypatch):
    dispatch, missed = internal(kernel, "_route.dispatch"), []
    general = dispatch._attend_in_general
    monkeypatch.setattr(dispatch, "_attend_in_general", lambda *given: missed.append(1) or general(*given))
    for batch in (*range(1, 12), *range(1, 12)):
        qkv = random_qkv("cpu", batch=batch, keys=20, dim=8)
        missed.clear()
        for window in 8 * (24, 25):  # Two kinds of layer take turns.
            kernel.hydra(*qkv, sliding_window=window)
        assert len(missed) <= 2 * 3


def test_negated_views_and_one_tensor_twice(kernel, device):
    q, k, v = random_qkv(device, keys=40)
    for _ in range(2):
        assert_same_bits(kernel.hydra(q, k, -v), kernel.hydra(q, k, torch._neg_view(v)))
        assert_same_bits(kernel.hydra(q, k, k.clone()), kernel.hydra(q, k, k))


def test_strided_lengths_and_sinks(kernel, device):
    qkv = random_qkv(device, batch=3)
    lengths, sinks = torch.arange(10, 80, 10, device=device), torch.randn(9, device=device)
    check(kernel, *qkv, kv_lengths=lengths[:3], sink_logits=sinks[:4])
    check(kernel, *qkv, kv_lengths=lengths[1::2], sink_logits=sinks[1::2])
    check(kernel, *qkv, kv_lengths=lengths[3].expand(3), sink_logits=sinks[3].expand(4))


def test_dims_of_size_one_may_have_any_stride(kernel, device):
    q, k, v = random_qkv(device, heads=1, kv_heads=1)
    odd = [x.as_strided(x.shape, (3, 0, x.stride(2), 1)) for x in (q, k, v)]
    assert_same_bits(kernel.hydra(*odd), kernel.hydra(q, k, v))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(kernel, device, axis):
    """Only the few pages that the views touch are ever committed on the CPU."""
    compact = random_qkv(device, batch=3, heads=3, kv_heads=3, queries=3, keys=3, dim=16)
    storage = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device=device)
    strides = [144, 48, 16, 1]
    strides[axis] = 2**30
    spread = [storage.as_strided(x.shape, strides, 1024 * i).copy_(x) for i, x in enumerate(compact)]
    assert_same_bits(kernel.hydra(*spread), kernel.hydra(*compact))


@pytest.mark.gpu
def test_the_last_rows_of_a_huge_packed_qkv(kernel):
    q, k, v = torch.randn(1, 101_000, 3, 56, 128, dtype=torch.bfloat16, device="cuda").permute(2, 0, 3, 1, 4)
    tail = q[:, :, -100:].contiguous(), k[:, :, -400:].contiguous(), v[:, :, -400:].contiguous()
    assert_right(kernel.hydra(q, k, v, sliding_window=300)[:, :, -100:].contiguous(), *tail, sliding_window=300)
    assert_same_bits(*(kernel.hydra(x[:, :, -1:], y, z, sliding_window=300) for x, y, z in ((q, k, v), tail)))


@pytest.mark.gpu
def test_an_output_past_32_bits(kernel):
    q, k, v = random_qkv("cuda", heads=1, kv_heads=1, queries=270_000, keys=270_000, dim=128)
    out = kernel.hydra(q.expand(1, 64, -1, -1), k, v, sliding_window=1)
    assert_same_bits(out[:, -1:], v)


@pytest.mark.parametrize(
    ("device", "queries"), [("cpu", 1), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (1, 8))]
)
def test_more_blocks_than_a_grid_axis_holds(kernel, device, queries):
    qkv = random_qkv(device, batch=70_000, heads=2, queries=queries, keys=8, dim=16)
    halves = torch.cat([kernel.hydra(*half) for half in zip(*(x.chunk(2) for x in qkv), strict=True)])
    assert_right(halves, *qkv)
    assert_same_bits(kernel.hydra(*qkv), halves)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_tensors_on_another_gpu(kernel):
    qkv = random_qkv("cuda:1", keys=3000)
    with torch.cuda.device(0):
        check(kernel, *qkv)
        out, lse = kernel.hydra(*qkv, return_lse=True)
        assert_same_bits(kernel.merge_states([out], [lse])[0], out)
        assert torch.cuda.current_device() == 0
