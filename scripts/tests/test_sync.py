import pytest
from conftest import REPO

from hub_kernels.sync import stale_copies

MANIFEST = """
[folders]
"toy-op/torch-ext/toy_op/_common" = ["*.py", "device/*.py"]
"toy-op/tests/common" = ["tests/*.py"]
"a-kernel-that-was-removed/tests/common" = ["tests/*.py"]
"""
COPIES = "torch-ext/toy_op/_common"


@pytest.fixture
def common(toy):
    folder = toy.parent / "common"
    files = {
        "sync.toml": MANIFEST,
        "__init__.py": 'PACKAGE = "{kernel}"\n',
        "device/dot.py": "A = 1\n",
        "tests/helper.py": "B = 2\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_the_repositorys_copies_are_current():
    assert list(stale_copies(REPO, within=REPO)) == []


def test_sync_writes_marked_copies_once(tool, toy, common):
    assert len(tool("sync").out.splitlines()) == 3
    header, line = (toy / COPIES / "__init__.py").read_text().splitlines()
    assert header.startswith("# Generated from common/__init__.py")
    assert line == 'PACKAGE = "toy_op"'
    assert (toy / "tests/common/helper.py").read_text().endswith("\nB = 2\n")
    assert not (toy.parent / "a-kernel-that-was-removed").exists()
    assert tool("sync").out == ""


@pytest.mark.parametrize("change", ["edit the copy", "edit the source", "delete the copy", "delete the source"])
def test_check_finds_drift_and_sync_mends_it(tool, toy, common, change):
    tool("sync")
    path = (common if "source" in change else toy / COPIES) / "device/dot.py"
    if "edit" in change:
        path.write_text("A = 3\n")
    else:
        path.unlink()
    result = tool("check")
    assert result.status == 1
    assert f"copies FAILED\n  {COPIES}/device/dot.py differs from common/" in result.out
    tool("sync")
    assert list(stale_copies(toy.parent, within=toy)) == []
    assert (toy / COPIES / "device/dot.py").exists() == (change != "delete the source")


def test_sync_needs_a_checkout(tool, toy):
    result = tool("sync")
    assert result.status == 1
    assert "has no common/" in result.err
