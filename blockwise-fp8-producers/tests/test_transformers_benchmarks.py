"""The scripts that run whole models, at a tiny size."""

import importlib
import re
import sys

import pytest
import torch
from fp8_models import no_downloaded_kernels as no_downloaded_kernels
from fp8_models import transformers
from loading import PROJECT

SHRUNK = ["--shrink", "--layers", "2", "--batches", "1", "3", "--new-tokens", "2"]


@pytest.fixture
def run(kernel, monkeypatch, capsys):
    """A kernel's folder may be tested alone, so a script is given the kernel in place of loading it with the tool."""
    if not (PROJECT / "benchmarks").is_dir():
        pytest.skip("kernel-builder does not copy the benchmarks")
    monkeypatch.syspath_prepend(PROJECT / "benchmarks")

    def run(name, *flags):
        script = importlib.import_module(name)
        monkeypatch.setattr(script, "load_kernel", lambda arguments: kernel)
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        script.main()
        return capsys.readouterr().out

    return run


def test_the_moe_script_prints_a_row_for_each_batch_and_mode(run, device):
    rows = re.findall(
        r"(?m)^\| (\d) \| ([\w ]+) \| .* \| (0\.\d+) \|$", run("bench_moe_model", *SHRUNK, "--device", device)
    )
    modes = "Eager", "CUDA graph" if device == "cuda" else "Static cache"
    assert [row[:2] for row in rows] == [(batch, mode) for batch in "13" for mode in modes]
    assert all(float(row[2]) > 0.01 for row in rows)


def test_the_moe_script_fails_if_the_experts_are_wrong(run, kernel, monkeypatch):
    switch = kernel.use_in_transformers

    def mix_up_experts(model):
        for layer in switch(model).model.layers:
            weight = layer.mlp.experts.down_proj
            weight.data = weight.view(torch.uint8).roll(1, 0).view(weight.dtype)

    monkeypatch.setattr(kernel, "use_in_transformers", mix_up_experts)
    with pytest.raises(SystemExit, match="logits differ"):
        run("bench_moe_model", *SHRUNK, "--device", "cpu")


@pytest.fixture
def gpt2_folder(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=96, n_embd=128, n_layer=2, n_head=2, n_positions=32, initializer_range=0.1
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.GPT2Tokenizer(vocab={chr(33 + place): place for place in range(94)}, merges=[]).save_pretrained(
        tmp_path
    )
    return tmp_path


def test_the_perplexity_script_takes_a_local_folder(run, gpt2_folder, device):
    printed = run("perplexity", "--model", gpt2_folder, "--windows", 8, "--tokens", 32, "--device", device)
    bf16, fp32, *fp8 = map(float, re.findall(r"(?m)^\| [^|]+ \| ([\d.]+) \|", printed))
    assert fp32 == pytest.approx(bf16, rel=0.01)
    assert fp8 == pytest.approx([bf16, bf16], rel=0.03)
    assert bf16 not in fp8


def test_the_perplexity_script_names_a_bad_flag(run, gpt2_folder, capsys):
    with pytest.raises(SystemExit, match="--windows must be at most"):
        run("perplexity", "--model", gpt2_folder, "--windows", 10**6, "--tokens", 32)
    with pytest.raises(SystemExit):
        run("perplexity", "--model", gpt2_folder)
    assert "--tokens must be from 2 to 32" in capsys.readouterr().err
    transformers.LlamaConfig().save_pretrained(gpt2_folder)
    with pytest.raises(SystemExit, match="--model must be a GPT-2"):
        run("perplexity", "--model", gpt2_folder)
