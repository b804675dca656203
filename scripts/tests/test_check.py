import pytest

from hub_kernels.check import CHECKS
from hub_kernels.project import Project

INIT = "torch-ext/toy_op/__init__.py"


def test_a_good_kernel_passes(tool, toy):
    result = tool("check")
    assert result.status == 0
    assert result.out.splitlines() == [f"toy-op: {name} ok" for name in CHECKS]


def test_a_finding_fails_the_command(tool, toy, edit):
    edit(toy / "build.toml", '"cpu", "cuda"', '"cpu"')
    edit(toy / INIT, "__all__", "import triton\n__all__")
    result = tool("check")
    assert result.status == 1
    assert "load FAILED\n  torch-cpu does not load" in result.out


@pytest.mark.parametrize(
    ("check", "file", "old", "new", "message"),
    [
        ("config", "build.toml", "edition = 5", "edition = 6", "edition = 5"),
        ("config", "build.toml", "[torch-noarch]", "[torch-noarch]\ntypo = 1", "typo"),
        ("config", "build.toml", "version = 1", 'version = 1\npython-depends = ["triton"]', "must not list triton"),
        ("config", "build.toml", 'repo-id = "someone/toy-op"', "", "repo-id"),
        ("config", "flake.nix", "kernels/8", "kernels/9", "must pin kernel-builder"),
        ("imports", INIT, "__all__", "import numpy\n__all__", ":2: numpy is not"),
        ("imports", INIT, "    return", "    import transformers\n    return", "transformers is not"),
        ("imports", INIT, "    return", "    from toy_op.a import b\n    return", "import toy_op relatively"),
        ("imports", INIT, "__all__", "match 1:\n    case 1: pass\n__all__", "not Python 3.9"),
        ("imports", "tests/test_toy.py", "import os", "import hub_kernels", "without the tool"),
        ("op names", INIT, "def", '@torch.library.custom_op("toy::double")\ndef', "add_op_namespace_prefix"),
        ("op names", "tests/test_toy.py", "def", '@op.register_kernel("cpu")\ndef', "add_op_namespace_prefix"),
    ],
)
def test_a_broken_rule_is_found(toy, edit, check, file, old, new, message):
    edit(toy / file, old, new)
    assert message in "\n".join(CHECKS[check](Project.open(toy)))


def test_only_a_lazy_adapter_may_import_transformers(toy, edit):
    (toy / "torch-ext/toy_op/_transformers.py").write_text("import transformers\n")
    assert not list(CHECKS["imports"](Project.open(toy)))
    edit(toy / INIT, "__all__", "from . import _transformers\n__all__")
    assert "import of transformers halted" in next(CHECKS["load"](Project.open(toy)))


@pytest.mark.parametrize("name", ["_ops.py", "toy_op", "json.py"])
def test_a_forbidden_file_is_found(toy, name):
    (toy / "torch-ext/toy_op" / name).touch()
    (finding,) = CHECKS["layout"](Project.open(toy))
    assert finding.startswith(f"torch-ext/toy_op/{name} ")


def test_a_library_in_a_noarch_kernel_is_found(toy, edit):
    edit(toy / "build.toml", "[torch-noarch]", '[torch-noarch]\npyext = ["py", "so"]')
    (toy / "torch-ext/toy_op/fast.so").touch()
    assert list(CHECKS["ABI"](Project.open(toy))) == ["fast.so: a noarch kernel must not ship a library"]
