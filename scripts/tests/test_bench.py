import json
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hub_kernels.bench import Workload, WrongResult, clocks
from hub_kernels.bench.measure import Meter
from hub_kernels.bench.results import Row, read_results

INIT = "torch-ext/toy_op/__init__.py"


def test_a_run_is_printed_saved_and_drawn(tool, toy):
    result = tool("bench", "--suite", "full", "--json", "out.json", "--plot", "out.svg")
    assert result.status == 0
    assert "[bold]small $\\x$" in result.out
    assert ("No GPU found" in result.out) != torch.cuda.is_available()
    assert "<svg" in Path("out.svg").read_text()
    saved = json.loads(Path("out.json").read_text())
    assert saved["format_version"] == 1
    assert saved["versions"]["torch"] == torch.__version__
    assert saved["card"] in result.out
    assert [row["workload"] for row in saved["rows"]] == ["[bold]small $\\x$", "large"]
    assert list(saved["rows"][0]["peers_us"]) == ["multiply", "other"]
    assert list(saved["rows"][0]["skipped_peers"]) == ["mistaken", "broken"]
    assert read_results(Path("out.json")).to_json() == Path("out.json").read_text()


def test_a_wrong_result_fails_the_run_and_has_no_time(tool, toy, edit):
    edit(toy / INIT, "x + x", "x")
    result = tool("bench", "--json", "out.json", "--plot", "out.png")
    assert result.status == 1
    assert "wrong result: not twice the input" in result.out
    assert read_results(Path("out.json")).rows[0].us is None


def test_installed_runs_the_artifact_and_not_the_source(tool, toy, edit):
    artifact = shutil.copytree(tool("build").out.splitlines()[-1], "artifact")
    edit(toy / INIT, "x + x", "x")
    assert tool("bench", "--backend", "installed", "--artifact", artifact).status == 0
    assert tool("bench").status == 1


@pytest.mark.parametrize("impostor", [False, True])
def test_installed_falls_back_to_the_package(tool, toy, monkeypatch, tmp_path, impostor):
    assert "cannot import toy_op" in tool("bench", "--backend", "installed").err
    (tmp_path / "toy_op.py").write_text("" if impostor else (toy / INIT).read_text())
    monkeypatch.syspath_prepend(tmp_path)
    result = tool("bench", "--backend", "installed")
    del sys.modules["toy_op"]
    assert (result.status, "is not the toy-op kernel" in result.err) == (impostor, impostor)


def test_the_call_clock_counts_microseconds_per_call(monkeypatch):
    calls = []
    monkeypatch.setattr(time, "perf_counter", lambda: len(calls) * 250e-6)
    assert clocks.call_sampler(calls.append, (None,), torch.device("cpu"))() == pytest.approx(250)


@pytest.mark.parametrize(("seconds", "calls_per_sample"), [(0.001, 20), (0.1, 3), (0.3, 1)])
def test_a_sample_of_slower_calls_has_fewer(monkeypatch, seconds, calls_per_sample):
    calls = []
    monkeypatch.setattr(time, "perf_counter", lambda: len(calls) * seconds * 1.01)
    sample = clocks.call_sampler(calls.append, (None,), torch.device("cpu"))
    calls.clear()
    assert sample() == pytest.approx(seconds * 1.01e6)
    assert len(calls) == calls_per_sample


def test_contenders_change_their_order_and_outliers_do_not_count(monkeypatch):
    monkeypatch.setattr(clocks, "HEAT_SECONDS", 0.0)
    ticks = iter([1, 900, 10, 20, 30, 3])
    assert clocks.medians({"a": ticks.__next__, "b": ticks.__next__}, 3) == {"a": 3, "b": 20}


def test_on_a_gpu_each_contender_is_timed_in_its_own_heat(monkeypatch):
    runs = []

    def contender(name):
        def sample():
            """Take a tenth of a second, and seem slow until three samples have passed since another contender's."""
            runs.append(name)
            return 1.0 if runs[-4:] == [name] * 4 else 9.0

        return sample

    monkeypatch.setattr(clocks.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(clocks.time, "perf_counter", lambda: len(runs) / 10)
    assert clocks.medians({"a": contender("a"), "b": contender("b")}, 2) == {"a": 1.0, "b": 1.0}


@pytest.mark.parametrize(
    ("floor", "floor_flops", "floor_us"),
    [(None, 0, None), (torch.neg, 0, 5), (None, 3 * 2 * 4**3, 21), (torch.neg, 3 * 2 * 4**3, 26)],
)
def test_a_floor_is_its_reading_plus_its_arithmetic_at_a_matmuls_rate(monkeypatch, floor, floor_flops, floor_us):
    monkeypatch.setattr(clocks, "HEAT_SECONDS", 0.0)
    monkeypatch.setattr(clocks, "MATMUL_SIZE", 4)
    monkeypatch.setattr(clocks, "device_sampler", lambda *_: (lambda: 5.0, None))
    monkeypatch.setattr(clocks, "call_sampler", lambda *_: lambda: 7.0)
    workload = Workload("w", "", list, torch.abs, float, bytes=1, floor=floor, floor_flops=floor_flops)
    row = Row("k", "w", "", "device", bytes=1, flops=None)
    row = Meter("k", torch.device("cpu"))._time(row, workload, [()], lambda output: 0.0)
    assert (row.us, row.floor_us, row.peers_us) == (5, floor_us, {})
    assert clocks.matmul_tflops(torch.device("cpu")) == pytest.approx(2 * 4**3 / 7 / 1e6)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_device_clock_uses_cold_sets_and_judges_the_replay():
    counts = []

    def inputs(count):
        counts.append(count)
        return [(torch.ones(2**20, device="cuda"),) for _ in range(count)]

    def error(out):
        if not (out == 3).all():
            raise WrongResult("not 3")
        return 0.0

    workload = Workload("w", "", inputs, lambda x: (x + 1) + 1, lambda x: error, bytes=2**23, floor=torch.neg)
    (row,) = Meter("k", torch.device("cuda")).measure(workload)
    assert counts[0] * 2**23 >= 4 * torch.cuda.get_device_properties().L2_cache_size
    assert (row.wrong, row.clock, row.peak_extra_bytes) == (None, "device", 2**22)
    assert row.us > 0 and row.floor_us > 0
    wrong_in_graphs = replace(workload, run=lambda x: x + 2 + torch.cuda.is_current_stream_capturing())
    assert Meter("k", torch.device("cuda")).measure(wrong_in_graphs)[0].wrong == "not 3"


def test_a_compiled_peer_finds_the_globals_of_its_module(toy, tool, edit):
    (toy / "benchmarks/peers.py").write_text("FACTOR = 2\ndef scale(x):\n    return x * FACTOR\n")
    compiled = 'torch.compile(__import__("peers").scale, backend="eager", fullgraph=True)'
    edit(toy / "benchmarks/workloads.py", "lambda x: x * 2", compiled)
    assert tool("bench", "--json", "out.json").status == 0
    assert "multiply" in read_results(Path("out.json")).rows[0].peers_us
    assert "peers" not in sys.modules
