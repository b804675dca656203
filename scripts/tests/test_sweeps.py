"""The sweeps of the tuning rules, without a GPU: the harness on a toy kernel, and the real ones in the interpreter."""

import json
import os
import re
import subprocess
import sys
import warnings
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hub_kernels.bench import clocks, sweep_command, sweeps

errors = pytest.importorskip("triton.runtime.errors")

REPO = Path(__file__).parents[2]
US_BY_TILE = {16: 12.0, 32: 10.0, 64: 1.0}
WRONG_TILE = 64
UNFIT_TILE = 128


@dataclass(frozen=True)
class ToyCase:
    size: int

    @property
    def description(self):
        return f"size {self.size}"

    def inputs(self, device):
        return (torch.randn(self.size),)

    def run(self, kernel, x):
        return kernel.run(x)


SWEEP = sweeps.Sweep(
    name="tiles",
    summary="a toy",
    rule="_gpu.portable.plan.tile",
    cases=[ToyCase(8), ToyCase(0)],
    candidates=lambda kernel, choice, size: [16, 32, UNFIT_TILE],
)


@pytest.fixture
def kernel(monkeypatch):
    """A kernel that remembers its plan, as the real ones do, and a clock that goes by its tile."""
    plan = SimpleNamespace(plan=None, tile=lambda size: 16, factor=lambda: 2)
    kernel = SimpleNamespace(__name__="toy", plan=plan, known={})

    def run(x):
        if not len(x):
            return x
        tile = kernel.known.setdefault("tile", plan.tile(len(x)))
        if tile == UNFIT_TILE:
            raise errors.OutOfResources(2, 1, "shared memory")
        return x * plan.factor() * (1.01 if tile == WRONG_TILE else 1)

    def sampler(function, sets):
        assert len({inputs[0].data_ptr() for inputs in sets}) == 3
        output = function(*sets[0])
        us = US_BY_TILE[kernel.known["tile"]]
        return lambda: us, output

    kernel.run = run
    monkeypatch.setitem(sys.modules, "toy._gpu.portable.plan", plan)
    monkeypatch.setitem(sys.modules, "toy._common.prepared", kernel)
    monkeypatch.setattr(clocks, "device_sampler", sampler)
    monkeypatch.setattr(clocks, "cold_sets", lambda device, size: 3)
    monkeypatch.setattr(sweep_command, "card", lambda device: "a card")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return kernel


@pytest.fixture
def command(kernel, monkeypatch):
    def run(*arguments, sweep=SWEEP):
        monkeypatch.setattr(sys, "argv", ["sweep.py", *arguments])
        sweep_command.main([sweep, replace(SWEEP, name="other")], lambda folder: kernel, Path("toy"))

    return run


def test_the_table_has_the_choice_the_best_and_the_loss(command, capsys):
    command("tiles", "--each")
    out = capsys.readouterr().out
    assert out.splitlines()[-6:] == [
        "| size 8 | 16 | 12.0 | 32 | 10.0 | 20.0% | 2 | 1 |",
        "|  |  |  | 32 | 10.0 |",
        "|  |  |  | 16 | 12.0 |",
        "| size 0 | does not come to this rule |",
        "",
        "The mean loss is 20.0%, and the largest 20.0%: size 8",
    ]
    assert "## other" not in out


def test_a_wrong_candidate_cannot_win_and_fails_the_run_at_its_end(command, capsys):
    with pytest.raises(SystemExit, match="some candidates gave other results"):
        command(sweep=replace(SWEEP, candidates=lambda *_: [WRONG_TILE]))
    out, err = capsys.readouterr()
    assert "| size 8 | 16 | 12.0 | 16 | 12.0 | 0.0% | 1 | 0 |" in out
    assert "## other" in out
    assert "size 8: 64 disagrees" in err


def test_a_choice_that_disagrees_with_itself_stops_the_run(kernel, command):
    factors = iter(range(1, 9))
    kernel.plan.factor = lambda: next(factors)
    with pytest.raises(SystemExit, match="two different results"):
        command()


def test_a_fallback_from_the_hopper_kernels_stops_the_run(kernel, command):
    kernel.plan.factor = lambda: warnings.warn("toy cannot use its Hopper kernels", RuntimeWarning, stacklevel=1)
    with pytest.raises(SystemExit, match="cannot use its Hopper kernels"):
        command()
    assert "cannot use its Hopper kernels" in (REPO / "common/trust.py").read_text()


def test_the_processes_run_every_candidate_between_them_and_time_none(kernel, command, monkeypatch, capsys):
    ran = []
    run = kernel.run
    kernel.run = lambda x: ran.append((len(x), kernel.plan.tile(len(x)))) or run(x)
    monkeypatch.setattr(clocks, "device_sampler", pytest.fail)
    for share in range(2):
        command("tiles", "--jobs=2", f"--share={share}", sweep=replace(SWEEP, cases=[*map(ToyCase, (8, 9, 10))]))
    assert set(ran) == set(product((8, 9, 10), (16, 32, UNFIT_TILE)))
    assert len(ran) == 3 * 4  # Each case first asks the rule.
    assert not capsys.readouterr().out


def test_each_process_gets_the_command_line_and_ends_before_the_timing(tmp_path, monkeypatch):
    program = tmp_path / "a sweep.py"
    program.write_text("import sys, time\ntime.sleep(0.2)\nopen(sys.argv[0] + '.log', 'a').write(f'{sys.argv[1:]}\\n')")
    monkeypatch.setattr(sys, "argv", [str(program), "--", "tiles"])
    sweep_command.compile_in_processes(2)
    lines = sorted((tmp_path / "a sweep.py.log").read_text().splitlines())
    assert lines == [str([f"--share={share}", "--", "tiles"]) for share in range(2)]


def test_the_heat_reaches_the_clock(command, monkeypatch):
    heats = []
    monkeypatch.setattr(clocks, "medians", lambda samplers, _, heat: heats.append(heat) or dict.fromkeys(samplers, 1))
    command("tiles", "--heat=0.01")
    assert heats == [0.01]


@pytest.mark.parametrize("argument", ["--jobs=0", "--jobs=1000", "--heat=-1", "--heat=nan", "--heat=inf"])
def test_a_number_out_of_range_is_named(command, capsys, argument):
    with pytest.raises(SystemExit):
        command(argument)
    assert f"{argument.partition('=')[0]} must be from" in capsys.readouterr().err


def test_rules_are_held_during_a_sweep_and_restored_after_it(kernel):
    kernel.plan.factor = pytest.fail
    before = dict(vars(kernel.plan))
    sweeps.measure(replace(SWEEP, held={"_gpu.portable.plan.factor": 3}), ToyCase(8), kernel, "cpu")
    assert vars(kernel.plan) == before
    assert not kernel.known


def test_results_agree_within_rounding_and_never_with_nan():
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert sweeps.agree((x * 1.003).bfloat16(), x.bfloat16())
    assert not sweeps.agree(x * 1.003, x)
    assert not sweeps.agree((x, x * torch.nan), (x, x))


def test_an_unknown_name_and_a_missing_gpu_are_errors(command, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        command("tile")
    assert "there is no sweep 'tile': choose from tiles, other" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="NVIDIA GPU, and torch finds none"):
        command()


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    program = [sys.executable, Path(__file__).with_name("interpreted_sweeps.py"), tmp_path_factory.mktemp("kernels")]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_real_sweep_steers_its_kernel_in_the_interpreter(interpreted):
    for name, result in interpreted.items():
        assert len(result["us"]) == 2, (name, result)
        assert result["different_launches"] == 2, name


@pytest.mark.parametrize("name", ["hydra", "natten", "blockwise-fp8-producers"])
def test_the_rules_and_the_docs_name_the_sweeps_that_the_interpreter_ran(interpreted, name):
    declared = {key.removeprefix(f"{name} ") for key in interpreted if key.startswith(name)}
    source = "".join(path.read_text() for path in (REPO / name).glob("torch-ext/*/_gpu/**/*.py"))
    mentions = " ".join(re.findall(r"Sweeps?: ([^.]*)", source))
    assert set(re.findall(r"`(.*?)`", mentions)) == declared
    assert declared <= set(re.findall(r"`([a-z-]+)`", (REPO / "docs/tuning.md").read_text()))
