import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
import torch
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from hub_kernels.project import Project
from hub_kernels.recipe import Recipe


def make(tool, *flags):
    result = tool("wheel", "toy-op", "--out", "-my wheels", *flags)
    assert result.status == 0, result.err
    path = Path(result.out.splitlines()[-1])
    assert parse_wheel_filename(path.name)[3] & set(sys_tags())
    with zipfile.ZipFile(path) as archive:
        archive.extractall("site")
    (metadata,) = Path("site").glob(f"{'-'.join(path.name.split('-')[:2])}.dist-info/METADATA")
    return path, message_from_bytes(metadata.read_bytes()), result.err


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], cwd="site", text=True).strip()


def test_a_noarch_wheel_fits_every_machine_and_changes_its_version_with_its_contents(tool, toy, edit):
    path, metadata, err = make(tool)
    assert path.name.endswith("-py3-none-any.whl") and err == ""
    assert (metadata["Name"], metadata["Requires-Dist"]) == ("hub-kernels-toy-op", "torch>=2.11")
    assert python("import toy_op; print(toy_op.double(2))") == "4"
    assert make(tool)[0] == path
    edit(toy / "torch-ext/toy_op/__init__.py", "x + x", "x * x")
    assert sorted([path, make(tool)[0]]) == sorted(path.parent.iterdir())
    assert not (toy / "build").exists()


def test_a_compiled_wheel_loads_beside_a_hub_build(tool, toy, compiled):
    path, metadata, _ = make(tool, "--backend", "cpu")
    assert "-cp39-abi3-" in path.name and metadata["Version"].startswith("1+cpu.")
    variant = tool("build", "--backend", "cpu").out.splitlines()[-1]
    code = f"import kernels, pathlib, toy_op; hub = kernels.get_local_kernel(pathlib.Path({variant!r}), backend='cpu')"
    assert python(f"{code}; print(hub.times(2), toy_op.times(3))") == "4 6"


def test_a_wheel_is_not_only_for_this_machines_gpu(toy, compiled, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (8, 0))
    assert len(Recipe.of(Project.open(toy), "cuda", for_any_gpu=True).capabilities) == 4


def test_a_taken_module_name_is_warned_of_and_can_be_avoided(tool, toy):
    (toy / "wheel.toml").write_text('module-taken-by = "toy-core"')
    assert "warning: this wheel and the package toy-core both install `toy_op`" in make(tool)[2]
    _, metadata, err = make(tool, "--module", "my_toy")
    assert (metadata["Name"], err) == ("hub-kernels-my-toy", "")
    assert python("import my_toy._ops as a, toy_op._ops as b; print(a.ops is b.ops)") == "False"


def test_a_stand_in_is_found_under_its_modules_name(tool, toy):
    (toy / "wheel.toml").write_text('module-taken-by = "toy-core"\nstands-in-for-version = "3.14"')
    make(tool, "--module", "my_toy")
    assert not list(Path("site").glob("*.egg-info"))
    make(tool)
    assert python("from importlib.metadata import version; print(version('toy_op'))") == "3.14"


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        *((["--module", name], None, "--module") for name in ("", "a-b", "../a", "class", "json", "torch")),
        (["--out", "taken"], None, "--out taken is not a directory"),
        *(([], text, "wheel.toml") for text in ("typo = 'a'", "module-taken-by = 1", "[")),
        *(([], f"module-taken-by = 'a'\nstands-in-for-version = {v}", "stands-in-for") for v in (1, "''", "'../1'")),
    ],
)
def test_bad_input_writes_nothing(tool, toy, flags, config, message):
    Path("taken").write_text("kept")
    if config:
        (toy / "wheel.toml").write_text(config)
    result = tool("wheel", "toy-op", *flags)
    assert result.status == 1 and message in result.err
    assert Path("taken").read_text() == "kept" and not Path("dist").exists()
