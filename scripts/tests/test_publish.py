import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants
from loopback_hub import TOKEN, serving

from hub_kernels import check
from hub_kernels.project import Project, read_tree

REPO = "someone/toy-op"
INIT = "torch-ext/toy_op/__init__.py"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path, toy):
    with serving() as hub:
        for name, value in hub.environment(tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        # It has read the environment already.
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        (toy / "CARD.md").write_text("{{ repo_id }} v{{ version }} has {{ functions | join }}, under {{ license }}")
        (toy / "benchmarks/benchmark.py").write_text("# for the Hub")
        yield hub


@pytest.fixture
def quick(monkeypatch):
    """Without the seconds that loading each variant in a process of its own takes."""
    monkeypatch.setattr(check, "load_findings", lambda variant, backend: ())


@pytest.fixture
def released(tool, toy, compiled, edit, git, quick):
    """A compiled variant as Nix leaves it: with a commit in its id, and no record of its sources."""
    git(toy, "init")
    git(toy, "add", ".")
    git(toy, "commit", "-m", "First")
    tool("build", "--backend", "cpu")
    (variant,) = (toy / "build").iterdir()
    metadata = json.loads((variant / "metadata.json").read_text())
    old, new = metadata["id"], f"_toy_op_cpu_{git(toy, 'rev-parse', '--short', 'HEAD')}"
    (variant / f"{old}.abi3.so").rename(variant / f"{new}.abi3.so")
    del metadata["compiled-from"], metadata["compiled-with"]
    (variant / "metadata.json").write_text(json.dumps(metadata).replace(old, new))
    return variant


def load_from_hub(expression, version=1):
    code = f"from kernels import get_kernel; k = get_kernel({REPO!r}, version={version}, trust_remote_code=True)"
    return subprocess.check_output([sys.executable, "-c", f"{code}; print({expression})"], text=True).strip()


def test_what_is_published_loads_by_its_version(tool, toy, hub, edit):
    result = tool("publish", "toy-op")
    assert (result.status, result.out.splitlines()[-1]) == (0, f"{hub.url}/kernels/{REPO}/tree/v1")
    built = {f"build/{name}": data for name, data in read_tree(toy / "build").items()}
    assert {"build/torch-cpu/_ops.py", "build/torch-cuda/metadata.json"} < set(built)
    assert hub.files(REPO, "v1") == built | {"benchmarks/benchmark.py": b"# for the Hub"}
    assert hub.files(REPO, "main") == {"README.md": b"someone/toy-op v1 has double, under apache-2.0"}

    edit(toy / "build.toml", "version = 1", "version = 2")
    edit(toy / INIT, "x + x", "x * x")
    assert tool("publish", "toy-op").status == 0
    assert (load_from_hub("k.double(3)"), load_from_hub("k.double(3)", version=2)) == ("6", "9")
    assert not hub.private


def test_a_second_upload_replaces_its_own_variants_only(tool, toy, hub, quick):
    (toy / "torch-ext/toy_op/extra.py").write_text("# soon gone")
    tool("publish", "toy-op", "--repo-id", "other/name", "--private")
    hub.files("other/name", "v1")["build/torch-xpu/__init__.py"] = b""
    (toy / "torch-ext/toy_op/extra.py").unlink()
    (toy / "benchmarks/benchmark.py").unlink()
    assert tool("publish", "toy-op", "--repo-id", "other/name").status == 0
    built = {f"build/{name}" for name in read_tree(toy / "build")}
    assert set(hub.files("other/name", "v1")) == built | {"build/torch-xpu/__init__.py"}
    assert hub.files("other/name", "main")["README.md"].startswith(b"other/name v1")
    assert hub.private == set(hub.branches) == {"other/name"}


def test_a_dry_run_needs_no_login_and_sends_nothing(tool, hub, monkeypatch, quick):
    monkeypatch.delenv("HF_TOKEN")
    result = tool("publish", "toy-op", "--dry-run")
    assert result.status == 0
    assert f"Would upload to {REPO}, branch v1:\n  benchmarks/benchmark.py\n  build/torch-cpu\n" in result.out
    assert "not logged in" in tool("publish", "toy-op").err
    assert hub.requests == []


@pytest.mark.parametrize(("token", "message"), [("hf_expired", "refused the login"), ("hf_é x", "not ASCII")])
def test_a_refused_login(tool, hub, monkeypatch, quick, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    result = tool("publish", "toy-op")
    assert result.status == 1 and message in result.err.splitlines()[-1]
    assert token[:4] not in result.out + result.err.replace("hf auth", "")
    assert hub.branches == {}


@pytest.mark.parametrize("fault", ["drop before", "drop after", 403, 400])
@pytest.mark.parametrize("step", ["repos/create", "branch/v1", "commit/v1", "commit/main"])
def test_a_failed_upload_can_be_repeated(tool, toy, hub, quick, step, fault):
    hub.fault = step, fault
    result = tool("publish", "toy-op")
    assert result.status == 1 and hub.fault is None
    assert ("may not write" if fault == 403 else "safe to run this command again") in result.err.splitlines()[-1]
    assert TOKEN not in result.out + result.err
    left = {branch: hub.files(REPO, branch) for branch in hub.branches.get(REPO, ())}

    assert tool("publish", "toy-op").status == 0
    assert left.get("v1", {}) in ({}, hub.files(REPO, "v1"))
    assert left.get("v1") or not left.get("main")
    assert len(hub.files(REPO, "v1")) == 7 and list(hub.files(REPO, "main")) == ["README.md"]


@pytest.mark.parametrize("repo_id", ["", "toy", "a/b/c", "a/../b", "a b/c", "a/b--c", "a/b.git", "é/b", "a/b\n"])
def test_a_bad_repo_id(tool, hub, repo_id):
    assert "--repo-id must be OWNER/NAME" in tool("publish", "toy-op", "--repo-id", repo_id).err
    assert hub.requests == []


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (INIT, "__all__", "import numpy\n__all__", "numpy is not torch"),
        (INIT, "__all__", "1 / 0\n__all__", "torch-cpu does not load"),
        ("CARD.md", "{{ version }}", "{% if", "cannot fill"),
        ("build.toml", "someone/toy-op", "nobody", "build.toml: repo-id must be"),
    ],
)
def test_a_kernel_that_fails_a_check_is_refused(tool, toy, hub, edit, file, old, new, message):
    edit(toy / file, old, new)
    result = tool("publish", "toy-op")
    assert result.status == 1 and message in result.err
    assert hub.requests == []


def test_a_compiled_kernel_needs_a_release_build(tool, toy, hub, compiled):
    assert "it has no build" in tool("publish", "toy-op").err
    tool("build", "--backend", "cpu")
    result = tool("publish", "toy-op", "--dry-run")
    assert result.status == 1 and "is a development build" in result.err and "build-and-copy" in result.err
    assert hub.requests == []


def test_a_release_goes_up_as_it_is_whatever_the_clocks_say(tool, toy, hub, released, git):
    before = read_tree(released)
    (toy / "README.md").write_text("No part of the build")
    git(toy, "commit", "-am", "Second")
    os.utime(toy / "csrc/factor.cpp", (2**32, 2**32))
    assert "up to date" in tool("build", "--backend", "cpu").out
    assert tool("publish", "toy-op").status == 0
    assert all(hub.files(REPO, "v1")[f"build/{released.name}/{name}"] == data for name, data in before.items())


def without_digest(toy, variant):
    metadata = json.loads((variant / "metadata.json").read_text())
    del metadata["digest"]
    (variant / "metadata.json").write_text(json.dumps(metadata))


def edited_during_the_build(toy, variant):
    (toy / "csrc/include/factor.h").write_text("#define FACTOR 3")
    os.utime(toy / "csrc/include/factor.h", (0, 0))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (edited_during_the_build, "csrc/include/factor.h changed since it was built"),
        (lambda toy, variant: (toy / INIT).write_text(""), "__init__.py changed since it was built"),
        (lambda toy, variant: next(variant.glob("*.so")).write_text(""), "it is damaged"),
        (lambda toy, variant: (variant / "metadata.json").unlink(), "it is damaged"),
        (without_digest, "it is unchecked"),
        (lambda toy, variant: shutil.rmtree(toy / ".git"), "its sources are unknown"),
    ],
)
def test_a_release_that_cannot_be_trusted_is_refused_and_kept(tool, toy, hub, released, spoil, message):
    spoil(toy, released)
    before = read_tree(toy / "build")
    result = tool("publish", "toy-op")
    assert result.status == 1 and f"{released.name}: {message}" in result.err
    assert (hub.requests, read_tree(toy / "build")) == ([], before)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_owner_is_set_for_all_kernels_at_once(tool, toy, edit, ending):
    other = shutil.copytree(toy, toy.with_name("other"))
    edit(other / "build.toml", '[general.hub]\nrepo-id = "someone/toy-op"', "")
    text = (toy / "build.toml").read_text().replace("someone/toy-op", "someone/renamed").replace("= 1", "= 1  # kept")
    (toy / "build.toml").write_text(text, newline=ending)
    assert tool("owner", "acme").out == "acme/toy-op\nacme/renamed\n" == tool("owner").out
    assert (toy / "build.toml").read_bytes() == text.replace("someone", "acme").replace("\n", ending).encode()
    for name in ("", "a/b", 'a"\nb'):
        assert "NAME must be a Hub account" in tool("owner", name).err
    assert Project.open(other).general["hub"] == {"repo-id": "acme/toy-op"}
