"""Graphs, streams, threads, repeatability and memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from common.loading import internal, load_copy, make_gpu
from support import assert_right, assert_same_bits, capture, force_schedule, make_problem, random_qkv

# Merged in place, merged by a second kernel, and not split.
SHAPES = [(2, 32, 8, 1, 6000), (1, 32, 1, 2, 6000), (2, 32, 8, 1500, 1500)]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("warm", [True, False])
def test_graph_replay_follows_inputs_and_lengths(kernel, tmp_path, shape, warm):
    captured = kernel if warm else load_copy(Path(kernel.__file__).parent, tmp_path, f"_hydra_cold_{shape[3]}")
    qkv = random_qkv("cuda", *shape)
    lengths = torch.full(shape[:1], 1, device="cuda")
    options = {"kv_lengths": lengths, "sliding_window": 3000, "return_lse": True}
    if warm:
        kernel.hydra(*qkv, **options)
    graph, result = capture(lambda: captured.hydra(*qkv, **options))
    for length in (shape[-1], 0, 65, 1000):
        lengths.fill_(length)
        for x in qkv:
            x.normal_()
        graph.replay()
        assert_same_bits(result, kernel.hydra(*qkv, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES[:2])
@pytest.mark.parametrize("graphed", [False, True])
def test_streams_overlap(kernel, shape, graphed):
    """The graphs are all captured on one stream, and replayed on several."""
    problems = [random_qkv("cuda", *shape) for _ in range(4)]
    expected = [kernel.hydra(*qkv) for qkv in problems]
    jobs = [lambda qkv=qkv: [kernel.hydra(*qkv) for _ in range(50)] for qkv in problems]
    graphs = [capture(job) for job in jobs] if graphed else []
    gate, results = torch.cuda.Event(), []
    torch.cuda._sleep(200_000_000)  # holds every stream back until all have their work
    gate.record()
    for index, job in enumerate(jobs):
        with torch.cuda.stream(torch.cuda.Stream()):
            gate.wait()
            if graphed:
                graphs[index][0].replay()
            results.append(graphs[index][1] if graphed else job())
    torch.cuda.synchronize()
    for outputs, right in zip(results, expected, strict=True):
        assert_same_bits(outputs, [right] * 50)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES[:2])
def test_threads_share_a_stream(kernel, shape):
    problems = [random_qkv("cuda", *shape) for _ in range(4)]
    expected = [kernel.hydra(*qkv) for qkv in problems]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda qkv: torch.stack([kernel.hydra(*qkv) for _ in range(500)]), problems))
    for outputs, right in zip(results, expected, strict=True):
        assert (outputs == right).all()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_the_first_cuda_work_of_a_thread(kernel, shape):
    qkv = random_qkv("cuda", *shape)
    expected = kernel.hydra(*qkv).clone()  # leaves a block in the allocator's cache, so the thread makes no cudaMalloc
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(kernel.hydra, *qkv).result(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("with_lengths", [False, True])
def test_a_call_sees_keys_and_lengths_written_just_before(kernel, with_lengths):
    q, k, v = random_qkv("cuda", *SHAPES[0])
    lengths = torch.full((2,), 3000, device="cuda") if with_lengths else None

    def steps(between):
        keys, values, now, outputs = k.clone(), v.clone(), lengths, []
        for _ in range(10):
            keys.mul_(-1.25)
            values.add_(1)
            now = now + 100 if with_lengths else None
            between()
            outputs.append(kernel.hydra(q, keys, values, kv_lengths=now))
        return outputs

    expected = steps(torch.cuda.synchronize)
    graph, outputs = capture(lambda: steps(lambda: None))
    graph.replay()
    assert_same_bits(outputs, expected)


@pytest.mark.gpu
def test_graphs_work_when_the_reserve_is_spent(kernel, monkeypatch):
    qkv = random_qkv("cuda", *SHAPES[0])
    expected = kernel.hydra(*qkv)
    reserves = internal(kernel, "_common.splits.scratch")._reserves
    monkeypatch.setitem(reserves, expected.device, reserves[expected.device][:3])
    graph, out = capture(lambda: kernel.hydra(*qkv))
    graph.replay()
    graph.replay()
    assert_same_bits(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_repeated_calls_give_the_same_bits(kernel, shape):
    qkv = random_qkv("cuda", *shape)
    first = kernel.hydra(*qkv)
    assert all(torch.equal(kernel.hydra(*qkv), first) for _ in range(300))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_a_call_sees_the_output_of_the_one_before(kernel, shape):
    """Kernels start before their predecessor ends, and must not read early."""
    q, k, v = random_qkv("cuda", *shape)

    def chain(between):
        x = q
        for _ in range(20):
            x = kernel.hydra(x, k, v, scale=2.0)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    graph, out = capture(lambda: chain(lambda: None))
    graph.replay()
    assert_same_bits(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("growth", ["view", "copy"])
def test_a_growing_cache_is_planned_and_compiled_once(kernel, monkeypatch, growth):
    import triton

    q, k, v = random_qkv("cuda", heads=8, keys=1100, dim=72)
    kernel.hydra(q, k[:, :, :1], v[:, :, :1])
    slow = []
    monkeypatch.setattr(
        triton.compiler.CompiledKernel, "__getitem__", lambda *args, **kwargs: slow.append("ordinary launch")
    )
    monkeypatch.setattr(internal(kernel, "_gpu.portable.forward"), "plan", lambda *args: slow.append("plan"))
    for keys in range(2, 1100):
        cache = [x[:, :, :keys] if growth == "view" else x[:, :, :keys].clone() for x in (k, v)]
        out = kernel.hydra(q, *cache)
        assert not slow
        if keys % 61 == 0:
            assert_right(out, q, *cache)


@pytest.mark.gpu
def test_a_broken_direct_route_warns_once_and_stays_right(kernel, tmp_path, monkeypatch):
    fresh = load_copy(Path(kernel.__file__).parent, tmp_path, "_hydra_indirect")
    monkeypatch.setattr(internal(fresh, "_common.launcher").Launcher, "go_direct", lambda self, route: route.changed)
    qkv = random_qkv("cuda", *SHAPES[1])
    with pytest.warns(RuntimeWarning, match="cannot launch kernels directly") as caught:
        outputs = [fresh.hydra(*qkv) for _ in range(3)]
    assert sum("directly" in str(warning.message) for warning in caught) == 1
    assert_same_bits(outputs, [kernel.hydra(*qkv)] * 3)


def test_a_probe_without_memory_is_tried_again(kernel, triton_device, tmp_path, monkeypatch, recwarn):
    launcher = internal(
        load_copy(Path(kernel.__file__).parent, tmp_path, f"_hydra_{triton_device}_full"), "_common.launcher"
    )
    with monkeypatch.context() as full:
        full.setattr(torch, "zeros", Mock(side_effect=torch.OutOfMemoryError))
        assert not launcher.direct_route_works() and not launcher.direct_route_works()
        assert torch.zeros.call_count == 2
    assert not [warning for warning in recwarn if "directly" in str(warning.message)]
    assert triton_device == "cpu" or launcher.direct_route_works()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 32, 8, 1, 131072), (17, 64, 8, 8, 4096), (1, 128, 1, 4, 65536), (1, 8, 2, 32768, 32768)]
)
def test_extra_memory_is_bounded(kernel, tmp_path, shape):
    fresh = load_copy(Path(kernel.__file__).parent, tmp_path, f"_hydra_memory_{shape[3]}")
    qkv = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in random_qkv("cuda", *shape, dim=256)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = fresh.hydra(*qkv)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 32e6


def test_counters_are_ready_for_the_next_call(kernel, triton_device, monkeypatch):
    force_schedule(kernel, monkeypatch, splits=3)
    for _ in range(3):
        qkv = random_qkv(triton_device, batch=2, keys=500)
        assert_right(kernel.hydra(*qkv), *qkv)


def test_a_short_cache_with_many_rows_is_not_split(kernel):
    pytest.importorskip("triton")
    plan = partial(internal(kernel, "_gpu.portable.plan").plan, gpu=make_gpu(kernel, (9, 0), 132))
    many, few = (plan(make_problem(kernel, batch=batch)) for batch in (11, 3))
    assert [many.splits(keys) for keys in (0, 257, 2000)] == [1, 1, 3]
    assert few.splits(257) == 5  # Each split has a tile of 64 keys.


def test_work_follows_the_window(kernel, interpreter, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    dot, counts = InterpreterBuilder.create_dot, []
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *args: counts.append(counts.pop() + 1) or dot(*args))
    for keys in (1024, 65536):
        counts.append(0)
        kernel.hydra(*random_qkv("cpu", keys=keys), sliding_window=128, sink_tokens=4)
    assert counts[0] == counts[1] > 0


def test_cpu_memory_is_linear(kernel):
    qkv = random_qkv("cpu", heads=2, queries=8192, keys=8192, dim=8)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        kernel.hydra(*qkv)
    all_scores = 2 * 8192**2 * 4
    assert 0 < max(event.cpu_memory_usage for event in profile.function_events) <= all_scores / 16
