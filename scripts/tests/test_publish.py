import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants
from loopback_hub import TOKEN, serving

from hub_kernels import check
from hub_kernels.build import OPS_MODULE
from hub_kernels.native import compile_library
from hub_kernels.project import Project, cache_folder, read_tree, write_tree
from hub_kernels.recipe import Recipe
from hub_kernels.variant import declared_metadata, digest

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
def release(toy, compiled, git):
    """Makes a compiled variant as Nix leaves it: with a commit in its id, and no record of its sources."""

    def release(strip=False):
        git(toy, "init")
        git(toy, "add", ".")
        git(toy, "commit", "-m", "First")
        project, identity = Project.open(toy), f"_toy_op_cpu_{git(toy, 'rev-parse', '--short', 'HEAD')}"
        recipe = Recipe.of(project, "cpu")
        ops = OPS_MODULE.format(namespace=identity, library=f"from . import {identity}").encode()
        files = project.package_files() | {"_ops.py": ops, f"{identity}.abi3.so": compile_library(recipe, identity)}
        write_tree(variant := toy / "build" / recipe.variant, files)
        if strip:
            subprocess.run(["strip", variant / f"{identity}.abi3.so"], check=True)
        built = {"id": identity, "backend": {"type": "cpu"}, "digest": digest(read_tree(variant))}
        (variant / "metadata.json").write_text(json.dumps(declared_metadata(project) | built))
        return variant

    return release


@pytest.fixture
def released(release):
    return release()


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


@pytest.mark.parametrize("fault", [None, ("commit/v2", "drop before")])
def test_a_new_version_inherits_no_build_from_main_and_keeps_the_card(tool, toy, hub, edit, quick, fault):
    tool("publish", "toy-op")
    hub.files(REPO, "main").update({"build/torch-xpu/__init__.py": b"", "benchmarks/old.txt": b""})
    edit(toy / "build.toml", "version = 1", "version = 2")
    if fault:
        hub.fault = fault
        assert tool("publish", "toy-op").status == 1
    assert tool("publish", "toy-op").status == 0
    assert set(hub.files(REPO, "v2")) == {*hub.files(REPO, "v1"), "README.md"}

    edit(toy / "build.toml", "version = 2", "version = 1")
    edit(toy / INIT, "x + x", "2 * x")
    assert tool("publish", "toy-op").status == 0
    assert b"2 * x" in hub.files(REPO, "v1")["build/torch-cpu/__init__.py"]
    assert b" v2 " in hub.files(REPO, "main")["README.md"]


def test_private_never_uploads_to_a_public_repo(tool, toy, hub, edit, quick):
    tool("publish", "toy-op")
    before = dict(hub.branches[REPO])
    edit(toy / INIT, "x + x", "2 * x")
    result = tool("publish", "toy-op", "--private")
    assert result.status == 1 and "exists and is public" in result.err and hub.branches[REPO] == before


def test_a_file_that_git_does_not_track_is_refused(tool, toy, hub, git):
    git(toy, "init")
    git(toy, "add", ".")
    (toy / "torch-ext/toy_op/scratch.py").write_text("")
    assert "git does not track torch-ext/toy_op/scratch.py" in tool("publish", "toy-op").err
    assert hub.requests == []


def test_a_dry_run_needs_no_login_and_sends_nothing(tool, hub, monkeypatch, quick):
    monkeypatch.delenv("HF_TOKEN")
    result = tool("publish", "toy-op", "--dry-run")
    assert result.status == 0
    assert f"Would upload to {REPO}, branch v1:\n  benchmarks/benchmark.py\n  build/torch-cpu\n" in result.out
    assert "not logged in" in tool("publish", "toy-op").err
    assert hub.requests == []


@pytest.mark.parametrize("client", ["1.11.0", "2.2.0"])
def test_an_old_client_creates_nothing(tool, hub, monkeypatch, quick, client):
    monkeypatch.setattr("huggingface_hub.__version__", client)
    result = tool("publish", "toy-op")
    assert result.status == 1 and result.err.startswith("error: publish needs huggingface_hub 2.3 or later")
    assert tool("publish", "toy-op", "--dry-run").status == 0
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
        ("CARD.md", "repo_id", "repoid", "'repoid' is undefined"),
        ("CARD.md", "{{ version }}", "{{ 'v' + version }}", "cannot fill"),
        (INIT, '["double"]', 'sorted(["double"])', "`__all__` must be a list of literals"),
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
    result = tool("publish", "toy-op")
    assert result.status == 0 and "warning: no variant is for cuda" in result.err
    assert all(hub.files(REPO, "v1")[f"build/{released.name}/{name}"] == data for name, data in before.items())


def without_digest(toy, variant):
    metadata = json.loads((variant / "metadata.json").read_text())
    del metadata["digest"]
    (variant / "metadata.json").write_text(json.dumps(metadata))


def test_without_a_digest_the_commit_in_the_id_is_not_believed(tool, toy, released):
    without_digest(toy, released)
    os.utime(toy / "csrc/factor.cpp", (2**32, 2**32))
    assert "toy-op: built" in tool("build", "--backend", "cpu").out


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
        (
            lambda toy, variant: (toy / "flake.nix").write_text(f"{(toy / 'flake.nix').read_text()}#"),
            "flake.nix changed",
        ),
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


@pytest.mark.parametrize("strip", [False, True])
def test_a_release_that_needs_a_new_c_library_is_refused(tool, toy, hub, edit, release, quick, strip):
    edit(toy / "csrc/factor.cpp", "int factor", "double grow(double x) { return __builtin_exp(x); }\nint factor")
    release(strip)
    assert "needs GLIBC 2.29, which is too new" in tool("publish", "toy-op").err
    assert hub.requests == []


def test_a_release_that_does_not_load_is_refused(tool, toy, hub, edit, release):
    edit(toy / INIT, "ops.times", "ops.missing")
    assert f"{release().name} does not load" in tool("publish", "toy-op").err
    assert hub.requests == []


def test_the_owner_of_a_standalone_kernels_neighbours_stays(tool, toy, monkeypatch, tmp_path):
    other = shutil.copytree(toy, toy.with_name("other"))
    monkeypatch.delenv("HUB_KERNELS_ROOT")
    monkeypatch.chdir(toy)
    assert tool("owner", "acme").out == "acme/toy-op\n"
    assert Project.open(other).general["hub"] == {"repo-id": REPO}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(shutil.copytree(other, cache_folder() / "bundled/other"))
    assert "bundled kernels cannot be edited" in tool("owner", "acme").err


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
