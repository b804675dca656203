"""Graphs, streams, threads, repeatability and memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from common.loading import internal, load_copy
from support import assert_same_bits, bind, random_inputs, with_gradients

WINDOWS = [7, 47]  # without tensor maps in the forward pass, and with them


def step(kernel, window):
    """Inputs, and a function that gives the results and gradients for what they then hold."""
    inputs = random_inputs("cuda", (60, 70), heads=4, kv_heads=2, dim=64, extras=9, dtype=torch.bfloat16)
    return inputs, lambda module=kernel: with_gradients(bind(module.na2d, window), inputs, inputs[:1])


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.gpu
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("warm", [True, False])
def test_graph_replay_follows_its_inputs(kernel, tmp_path, window, warm):
    inputs, run = step(kernel, window)
    run()
    captured = kernel if warm else load_copy(Path(kernel.__file__).parent, tmp_path, f"_natten_cold_{window}")
    graph, results = capture(lambda: run(captured))
    for _ in range(3):
        for x in inputs:
            x.normal_()
        graph.replay()
        assert_same_bits(results, run())


@pytest.mark.gpu
def test_graph_replay_follows_sequence_lengths(kernel):
    inputs, lengths = random_inputs("cuda", (500,), dtype=torch.float16), torch.full((3,), 9, device="cuda").int()

    def run():
        return with_gradients(bind(kernel.attention, seqlens_Q=lengths, seqlens_KV=lengths), inputs, inputs[:1])

    run()
    graph, results = capture(run)
    for now in ([500, 0, 0], [1, 300, 65]):
        lengths.copy_(torch.tensor(now))
        graph.replay()
        assert_same_bits(results, run())


@pytest.mark.gpu
@pytest.mark.parametrize("window", WINDOWS)
def test_repeated_inference_follows_its_inputs_and_stream(kernel, window):
    for _ in range(3):
        inputs = random_inputs("cuda", (60, 70), heads=4, kv_heads=2, dim=64, dtype=torch.bfloat16)[:3]
        run = partial(kernel.na2d, *inputs, window, return_lse=True)
        wanted = kernel.na2d(*(x.clone().requires_grad_() for x in inputs), window, return_lse=True)
        assert_same_bits(run(), wanted)
        graph, replayed = capture(run)
        graph.replay()
        assert_same_bits(replayed, wanted)
        assert torch.equal(kernel.na2d(*inputs, window), wanted[0])


@pytest.mark.gpu
@pytest.mark.parametrize("window", WINDOWS)
def test_results_repeat_bit_for_bit_on_any_thread_and_stream(kernel, window):
    _, run = step(kernel, window)
    first = run()
    torch.cuda.synchronize()

    def repeats(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(all(map(torch.equal, run(), first)) for _ in range(40))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeats, range(4)))


@pytest.mark.gpu
def test_the_first_cuda_work_of_a_thread(kernel):
    inputs, _ = step(kernel, 47)
    function = bind(kernel.na2d, 47)
    expected = function(*inputs).clone()  # leaves a block in the allocator's cache, so the thread makes no cudaMalloc
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(function, *inputs).result(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("window", WINDOWS)
def test_a_call_sees_the_results_of_the_one_before(kernel, window):
    """Kernels start before their predecessor ends, and must not read early."""
    start = random_inputs("cuda", (60, 70), dim=64, dtype=torch.bfloat16)

    def chain(between):
        q, k, v = start
        for _ in range(6):
            v, _, _, q = with_gradients(bind(kernel.na2d, window, scale=1.0), [q, k, v], [v])
            between()
        return q, v

    expected = chain(torch.cuda.synchronize)
    graph, results = capture(lambda: chain(lambda: None))
    graph.replay()
    assert_same_bits(results, expected)


@pytest.mark.gpu
def test_a_broken_direct_route_warns_once_and_stays_right(kernel, tmp_path, monkeypatch):
    fresh = load_copy(Path(kernel.__file__).parent, tmp_path, "_natten_indirect")
    monkeypatch.setattr(internal(fresh, "_common.launcher").Launcher, "go_direct", lambda self, route: route.changed)
    _, run = step(kernel, 47)
    with pytest.warns(RuntimeWarning, match="cannot launch kernels directly") as caught:
        results = [run(fresh) for _ in range(3)]
    assert sum("directly" in str(warning.message) for warning in caught) == 1
    assert_same_bits(results, [run()] * 3)


def test_a_probe_without_memory_is_tried_again(kernel, triton_device, tmp_path, monkeypatch, recwarn):
    launcher = internal(
        load_copy(Path(kernel.__file__).parent, tmp_path, f"_natten_{triton_device}_full"), "_common.launcher"
    )
    with monkeypatch.context() as full:
        full.setattr(torch, "zeros", Mock(side_effect=torch.OutOfMemoryError))
        assert not launcher.direct_route_works() and not launcher.direct_route_works()
        assert torch.zeros.call_count == 2
    assert not [warning for warning in recwarn if "directly" in str(warning.message)]
    assert triton_device == "cpu" or launcher.direct_route_works()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_extra_memory_is_a_few_floats_for_each_token_and_head(kernel, dtype):
    packed = torch.randn(1, 16, 256, 256, 3, 2, 32, device="cuda", dtype=dtype)
    inputs = [x.requires_grad_() for x in packed.unbind(-3)]
    grad, rows = torch.randn_like(inputs[0]), 16 * 256 * 256 * 2

    def extra_bytes(function):
        torch.cuda.reset_peak_memory_stats()
        before, results = torch.cuda.memory_allocated(), function()
        return torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results), results

    extra, outputs = extra_bytes(lambda: [kernel.na3d(*inputs, (3, 5, 5))])
    assert extra <= 8 * rows + 2**20  # Two numbers describe each softmax.
    extra, _ = extra_bytes(lambda: torch.autograd.grad(outputs, inputs, grad))
    assert extra <= 16 * rows + 2**20


@pytest.mark.parametrize("name", ["na1d", "attention"])
def test_cpu_memory_is_linear(kernel, name):
    inputs = random_inputs("cpu", (8192,), heads=1, dim=4)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        with_gradients(bind(kernel.na1d, 4096) if name == "na1d" else kernel.attention, inputs)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.function_events) <= 4 * 8192**2 / 32


def test_work_follows_the_window(kernel, interpreter, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    dot, calls = InterpreterBuilder.create_dot, []
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *args: calls.append(args[2].data.size) or dot(*args))
    kernel.na2d(*random_inputs("cpu", (24, 32), heads=1, dtype=torch.float16), 7)
    keys_per_box = sum(calls) / (2 * 16) / (24 * 32 // 64)  # two products of 16 dims
    assert 7 * 7 < keys_per_box <= 16 * 16  # 8x8 queries see 14x14 keys.
