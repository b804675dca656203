"""The two clocks.

Each contender is timed in its own heat, because a GPU at its power limit stays slow for a while.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .workload import Inputs

# The samples of each contender.
DEVICE_ROUNDS = 8
CALL_ROUNDS = 6
# On a GPU, a contender runs for this long before its samples count.
HEAT_SECONDS = 0.25
SHORT_HEAT_SECONDS = 0.05  # Scripts that time about a hundred shapes heat for this long.
# How long one sample lasts: long enough to drown the cost of starting and stopping it.
DEVICE_SAMPLE_US, CALL_SAMPLE_US = 4_000, 20_000
SLOW_CALL_US = 200_000  # A call this long is a sample by itself.
MIN_CALLS_PER_GRAPH = 8
L2_MULTIPLE = 4
MATMUL_SIZE = 8192

Sampler = Callable[[], float]
"""Takes one sample, in microseconds per call."""


def cold_sets(device: torch.device, bytes_per_set: int) -> int:
    """How many input sets a graph must cycle through for each to have left the L2 before its next turn."""
    return math.ceil(L2_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size / bytes_per_set)


def device_sampler(function: Callable[..., Any], sets: Sequence[Inputs]) -> tuple[Sampler, Any]:
    """Replays a CUDA graph of calls. Also returns the replayed output for the first set."""
    calls = list(sets) * math.ceil(MIN_CALLS_PER_GRAPH / len(sets))
    for inputs in sets:
        function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function(*calls[0])
        for inputs in calls[1:]:
            function(*inputs)

    def replay(times: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the host queues the rest
        start.record()
        for _ in range(times):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / times

    times = math.ceil(DEVICE_SAMPLE_US / replay(1))
    return lambda: replay(times) / len(calls), output


def call_sampler(function: Callable[..., Any], inputs: Inputs, device: torch.device) -> Sampler:
    """An eager loop over one set of inputs."""
    time_calls(function, inputs, device, 1)
    slow = time_calls(function, inputs, device, 1) > SLOW_CALL_US
    calls = 1 if slow else max(math.ceil(CALL_SAMPLE_US / time_calls(function, inputs, device, 3)), 3)
    return lambda: time_calls(function, inputs, device, calls)


def time_calls(function: Callable[..., Any], inputs: Inputs, device: torch.device, calls: int) -> float:
    """Microseconds per call, host cost included, with one synchronise at the end."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(*inputs)
    synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def medians(samplers: Mapping[str, Sampler], rounds: int, heat_seconds: float | None = None) -> dict[str, float]:
    """Return each contender's median of `rounds` samples. It takes half in the given order, and half in the reverse."""
    if heat_seconds is None:
        heat_seconds = HEAT_SECONDS if torch.cuda.is_available() else 0.0
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for order, count in ((list(samplers), math.ceil(rounds / 2)), (list(reversed(list(samplers))), rounds // 2)):
        for name in order:
            hot_from = time.perf_counter() + heat_seconds
            while time.perf_counter() < hot_from:
                samplers[name]()
            samples[name] += [samplers[name]() for _ in range(count)]
    return {name: statistics.median(times) for name, times in samples.items()}


def arithmetic_sampler(flops: float, device: torch.device) -> Sampler:
    """The time of `flops` at the practical ceiling for compute-bound work, which is a large bf16 matrix product."""
    a, b = torch.randn(2, MATMUL_SIZE, MATMUL_SIZE, device=device, dtype=torch.bfloat16)
    matmul = call_sampler(torch.matmul, (a, b), device)
    return lambda: matmul() * flops / (2 * MATMUL_SIZE**3)


def matmul_tflops(device: torch.device) -> float:
    return 1e6 / medians({"": arithmetic_sampler(1e12, device)}, CALL_ROUNDS)[""]
