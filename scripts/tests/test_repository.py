"""The real kernels, through the commands that the docs give."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

REPO = Path(__file__).parents[2]
KERNELS = sorted(config.parent.name for config in REPO.glob("*/build.toml"))
RUN_EXAMPLES = r"""
import pathlib, re, sys

for page in sys.argv[1:]:
    blocks = re.findall(r"(?s)```python\n(.*?)```", pathlib.Path(page).read_text())
    exec(compile("".join(blocks), page, "exec"), {})
    print(len(blocks))
"""


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns("build", "lib", "__pycache__", ".*")
    for name in [*KERNELS, "scripts", "requirements"]:
        shutil.copytree(REPO / name, tmp_path / "a checkout" / name, ignore=ignored)
    shutil.copy(REPO / "pyproject.toml", tmp_path / "a checkout")
    return tmp_path / "a checkout"


def run(*command, cwd):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("HUB_KERNELS_ROOT", "PYTEST_ADDOPTS")
    }
    environment |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
    }
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=True).stdout


def assert_examples_run(pages, checkout):
    blocks = run(sys.executable, "-P", "-c", RUN_EXAMPLES, *pages, cwd=checkout)
    assert "0" not in blocks.split() and len(blocks.split()) == len(pages)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_fresh_checkout_benchmarks_and_runs_its_examples(checkout, git, kernel):
    git(checkout, "init", "-q")
    git(checkout, "add", ".")
    git(checkout, "commit", "-qm", "All")
    report = run("scripts/run", "bench", kernel, "--suite", "full", "--json", "out.json", cwd=checkout)
    assert "small CPU cases" in report
    results = json.loads((checkout / "out.json").read_text())
    assert {row["kernel"] for row in results["rows"]} == {kernel}
    assert (results["commit"], results["dirty"]) == (git(checkout, "rev-parse", "HEAD"), False)
    assert not (checkout / ".venv").exists()
    assert run(sys.executable, "example.py", cwd=checkout / kernel)
    if kernel == "natten":
        assert "dense masked attention" in run(sys.executable, "example_video.py", cwd=checkout / kernel)
    manuals = [page for page in sorted(REPO.glob(f"{kernel}/docs/*.md")) if "\n```python\n" in page.read_text()]
    assert_examples_run([REPO / kernel / "README.md", *manuals], checkout)


def test_the_examples_of_the_shared_pages_run(checkout, monkeypatch):
    run("scripts/run", "build", "natten", "kernel-lab", cwd=checkout)
    monkeypatch.setenv("LOCAL_KERNELS", "my-org/kernel-lab=kernel-lab")
    assert_examples_run([REPO / "README.md", REPO / "docs/publishing.md", REPO / "docs/layers.md"], checkout)


def test_hydras_bench_script_prints_its_line(checkout):
    line = run(sys.executable, "benchmarks/bench_decode.py", "--tokens", "99", "--window", "8", cwd=checkout / "hydra")
    assert re.fullmatch(r"hydra_decode B=1 H=32 Hkv=8 Tkv=99 D=128 window=8 iters=100 ms_per_iter=\d+\.\d{4}\n", line)


def test_nattens_bench_script_prints_its_table(checkout):
    flags = "--size", "13", "--heads", "1", "--head-dim", "8", "--dtype", "float16"
    table = run(sys.executable, "benchmarks/bench_na2d.py", *flags, cwd=checkout / "natten").splitlines()
    assert table[:2] == [
        "device=cpu dtype=float16 layout=13x13 heads=1 head_dim=8",
        f"{'kernel':>24} {'ms':>10}    vs SDPA",
    ]
    rows = [re.fullmatch(r" +(.*?) +\d+\.\d{3} +\d+\.\d\dx", line)[1] for line in table[2:]]
    assert rows == ["sdpa (full self-attn)", "na2d k=7x7", "na2d k=13x13"]


def test_the_fp8_bench_script_prints_its_csv(checkout, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Inductor would compile for minutes
    script = "benchmarks/bench_producers.py", "--warmup", "0", "--iters", "1"
    header, *lines = run(sys.executable, *script, cwd=checkout / "blockwise-fp8-producers").splitlines()
    assert header == "kind,shape,artifact_us,eager_us,compile_us,eager_speedup,compile_speedup"
    rows = [re.fullmatch(r"(\w+),(\d+x\d+)(,\d+\.\d{3}){3}(,\d+\.\d\dx){2}", line).group(1, 2) for line in lines]
    assert rows[:4] == [(kind, "51x4096") for kind in ("quantize", "layer_norm", "rms_norm", "gelu_bias")]
    assert len(rows) == 12


def test_hydras_shape_sweep_checks_and_times_its_cases(checkout):
    code = """
from bench_shapes import *
from bench_shapes import _tool

decoding, prefill = (list(rows.values()) for rows in TABLES.values())
meter, kernel = Meter("hydra", torch.device("cpu")), _tool.load(_tool.KERNEL)
low, high = map(float, cell([decoding[0][0][0], prefill[0][1][0]], kernel, meter, "SDPA").split(" to "))
assert 0 < low <= high
print(*(case.batch * case.kv_heads * case.keys * 512 / 1e6 for row in decoding for case in row[-1]))
"""
    megabytes = run(sys.executable, "-c", code, cwd=checkout / "hydra/benchmarks").split()
    assert {round(float(size)) for size in megabytes} <= {199, 200} and megabytes


def test_hydras_mixes_are_judged_and_timed_beside_their_parts(checkout):
    flags = "--queries", "1", "300", "--seeds", "0", "1"
    lines = run(sys.executable, "benchmarks/bench_mixes.py", *flags, cwd=checkout / "hydra").splitlines()
    rows = [re.fullmatch(r"\| (\w+).* \+ [\d,.]+ \| (\d+\.\d\d) \| \S+ \|", line) for line in lines]
    assert [row[1] for row in rows if row] == ["1", "300", "1", "300", "Seed", "Seed"]
    assert lines[-1] == f"The worst ratio is {max(float(row[2]) for row in rows if row):.2f}."
    code = """
import _tool, pytest, serving, torch
from hub_kernels.bench import WrongResult

for work in serving.workloads(_tool.load(_tool.KERNEL), torch.device("cpu")):
    ((q, k, v, *rest),) = work.inputs(1)
    judge = work.judge(q, k, v, *rest)
    judge(work.run(q, k, v, *rest))
    with pytest.raises(WrongResult):
        judge(work.run(q, v, k, *rest))
    assert work.floor_flops == 4 * 8 * 64 * sum(range(161, 201))
"""
    run(sys.executable, "-c", code, cwd=checkout / "hydra/benchmarks")


def test_the_fp8_option_sweep_judges_every_case_with_its_options(checkout):
    code = """
import pytest
from bench_options import *
from bench_options import _tool
from hub_kernels.bench import WrongResult

cpu, kernel = torch.device("cpu"), load_from(Project.open(_tool.KERNEL), "source", None)
torch.manual_seed(0)
for case in (case for kind in KINDS for cases in columns(kind, 2**17).values() for case in cases):
    work = workload(case, kernel, cpu)
    (inputs,) = work.inputs(1)
    judge = work.judge(*inputs)
    judge(work.run(*inputs))
    if case.options:
        with pytest.raises(WrongResult):
            judge(workload(replace(case, options={}), kernel, cpu).run(*inputs))
    print(inputs[0][0].dtype, inputs[0][-1].dtype, *case.options)
"""
    lines = run(sys.executable, "-c", code, cwd=checkout / "blockwise-fp8-producers/benchmarks")
    assert set(lines.replace("torch.", "").splitlines()) == {
        "bfloat16 bfloat16",
        "float16 float16",
        "bfloat16 float32",
        *(f"bfloat16 bfloat16 {option}" for option in ("weight_offset", "limit", "round_intermediate")),
    }


@pytest.mark.parametrize("kernel", ["hydra", "overhead-mre"])
def test_a_kernel_copied_out_alone_passes_its_tests(checkout, tmp_path, kernel):
    """One of each kind, which must find its code unaided. `.ci/real_builder.py` tests all of them alone."""
    alone = shutil.move(checkout / kernel, tmp_path / kernel)
    if "[torch-noarch]" not in (alone / "build.toml").read_text():  # in place of Nix
        run(checkout / "scripts/run", "build", alone, cwd=tmp_path)
    assert " passed" in run(sys.executable, "-m", "pytest", "-m", "kernels_ci", "-k", "cpu and not accuracy", cwd=alone)


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_flake_has_the_same_lock(kernel):
    assert (REPO / kernel / "flake.lock").read_bytes() == (REPO / "flake.lock").read_bytes()


def test_the_lock_covers_the_dependencies_by_name_and_version():
    lines = (REPO / "requirements/locked.txt").read_text().splitlines()
    locked = dict(re.fullmatch(r"([\w.-]+)==([\w.]+)( ; .*)?", line).group(1, 2) for line in lines)
    wanted = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted += [line for line in (REPO / "requirements/constraints.txt").read_text().splitlines() if line[0] != "#"]
    assert [r.name for r in map(Requirement, wanted) if locked[r.name] not in r.specifier] == []
