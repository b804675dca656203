"""The benchmark of a long context, at a tiny size."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch
from common.loading import internal
from tiny_models import transformers

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
FLAGS = ["--shrink", "64", "--tokens", "14", "--new-tokens", "3", "--vocabulary", "99"]


@pytest.fixture
def script(kernel, monkeypatch):
    """It runs on the CPU. A kernel's folder may be tested alone, so the parts of the monorepo's tool are replaced."""
    if not BENCHMARKS.is_dir():
        pytest.skip("kernel-builder does not copy the benchmarks")
    tool = type(sys)("tool")
    vars(tool).update(KERNEL=BENCHMARKS.parent, load=lambda repo: kernel, card=str)
    for name in ("_tool", "hub_kernels.bench.machine"):
        monkeypatch.setitem(sys.modules, name, tool)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["bench_long_context.py", *FLAGS])
    spec = importlib.util.spec_from_file_location("bench_long_context", BENCHMARKS / "bench_long_context.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_it_prints_a_row_for_each_model_and_attention(script, capsys):
    script.main()
    printed = capsys.readouterr().out
    rows = re.findall(r"(?m)^\| (\w+), .*B \| (\w+) \| [\d.,]+ \| [\d.,]+ \| not measured \| [\d.,]+ \|", printed)
    assert rows == [(model, attention) for model in ("gemma4", "llama4") for attention in ("hydra", "SDPA")]
    assert printed.count("differ from SDPA's by") == 4


def test_it_reports_a_lack_of_memory_and_fails_on_a_wrong_mask(script, kernel, capsys, monkeypatch):
    sdpa = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]

    def without_room_to_train(module, *arguments, **keywords):
        if module.training:
            raise torch.OutOfMemoryError
        return sdpa(module, *arguments, **keywords)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", without_room_to_train)
    monkeypatch.setattr(internal(kernel, "_transformers.plans").Band, "window_size", lambda band: (-1, 0))
    sys.argv += ["--models", "gemma4"]
    with pytest.raises(SystemExit, match="differ from SDPA's by more than 10%"):
        script.main()
    printed = capsys.readouterr().out
    assert re.search(r"(?m)^\| gemma4, .* \| SDPA \| .* \| out of memory \| out of memory \|$", printed)
    assert "gradients are not compared" in printed


def test_a_small_gradient_that_is_wrong_does_not_vanish_in_the_whole(script, capsys):
    theirs = script.Result((), None, {"large": torch.ones(9), "small": torch.full((9,), 0.01)})
    ours = theirs._replace(values=theirs.values | {"small": torch.zeros(9)})
    assert script.agree("gradients", theirs, theirs)
    assert not script.agree("gradients", ours, theirs)
    assert "most in small, by 100.00%" in capsys.readouterr().out


def test_an_error_in_one_run_does_not_cost_the_others(script, kernel, capsys, monkeypatch):
    switch = kernel.use_in_transformers
    monkeypatch.setattr(kernel, "use_in_transformers", lambda model: switch(model) if "Llama" in str(model) else 1 / 0)
    with pytest.raises(SystemExit, match=r"these runs failed: gemma4 on hydra$"):
        script.main()
    printed = capsys.readouterr()
    assert len(re.findall(r"(?m)^\| \w+, .*B \|", printed.out)) == 3
    assert printed.out.count("differ from SDPA's by") == 2
    assert "ZeroDivisionError" in printed.err
