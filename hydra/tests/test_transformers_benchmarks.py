"""The benchmarks of long contexts, at a tiny size."""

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
SPARSE_FLAGS = ["--shrink", "64", "--tokens", "200", "--batches", "1", "2", "--layers", "2", "--steps", "1"]


@pytest.fixture
def script(kernel, monkeypatch):
    return load("bench_long_context", FLAGS, kernel, monkeypatch)


@pytest.fixture
def sparse_script(kernel, monkeypatch):
    return load("bench_sparse_model", SPARSE_FLAGS, kernel, monkeypatch)


def load(name, flags, kernel, monkeypatch):
    """It runs on the CPU. A kernel's folder may be tested alone, so the parts of the monorepo's tool are replaced."""
    if not BENCHMARKS.is_dir():
        pytest.skip("kernel-builder does not copy the benchmarks")
    tool = type(sys)("tool")
    vars(tool).update(KERNEL=BENCHMARKS.parent, load=lambda repo: kernel, card=str)
    for part in ("_tool", "hub_kernels.bench.machine"):
        monkeypatch.setitem(sys.modules, part, tool)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", [f"{name}.py", *flags])
    spec = importlib.util.spec_from_file_location(name, BENCHMARKS / f"{name}.py")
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


def test_the_sparse_model_is_compared_at_the_longest_context_that_fits(sparse_script, capsys, monkeypatch):
    sdpa = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]

    def with_little_room(module, query, key, *arguments, **keywords):
        if len(key) * key.shape[2] > 200:
            raise torch.OutOfMemoryError
        return sdpa(module, query, key, *arguments, **keywords)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", with_little_room)
    sparse_script.main()
    printed = capsys.readouterr().out
    rows = [" ".join(row) for row in re.findall(r"(?m)^\| (\w+) \| (\d) \| (\d+) \| [\d.,]+ \|", printed)]
    assert rows == ["hydra 1 200", "hydra 2 200", "SDPA 1 200", "SDPA 2 100", "hydra 2 100"]
    assert "| SDPA | 2 | 200 | out of memory |" in printed
    assert printed.count("differs from SDPA's by") == 2


def test_the_sparse_model_fails_on_a_wrong_choice_of_keys(sparse_script, kernel, monkeypatch):
    def bottom_keys(q, k, weights, *arguments, **keywords):
        return kernel.top_keys(q, k, -weights, *arguments, **keywords)

    monkeypatch.setattr(internal(kernel, "_transformers.indexer"), "top_keys", bottom_keys)
    with pytest.raises(SystemExit, match="differ from SDPA's by more than 10%"):
        sparse_script.main()
