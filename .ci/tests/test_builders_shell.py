"""What the builder's Nix shells run, on the releases of Triton and huggingface_hub that they have."""

import re
import shutil
import subprocess

import pytest

PYTEST = """
import importlib.metadata, sys, pytest, torch

assert importlib.metadata.version("triton").startswith("3.7.")  # An import would come before TRITON_INTERPRET is set.
torch.version.cuda = None  # The builds are for the CPU, and the loader goes by what torch was built for.
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.fixture
def passed(run, built, environments, tmp_path):
    """How many tests pass, out of the files that Nix would see. A build from the newest torch runs on the oldest."""

    def passed(kernel, *selection):
        (variant,) = shutil.copytree(built / kernel / "build", tmp_path / "build").glob("torch*-cpu*")
        output = run(
            *(environments / "locked/bin/python", "-c", PYTEST),
            *(built / "sources" / kernel / "tests", "-p", "no:cacheprovider", "-q", *selection),
            PYTHONPATH=f"{variant}:{environments / 'shell-triton'}",
            LOCAL_KERNELS=f"owner/{kernel}={variant.parent}",
        )
        assert "interpreter tests skipped" not in output
        return int(re.search(r"(\d+) passed", output)[1])

    return passed


def test_the_builders_ci_test(passed, kernel):
    assert passed(kernel, "-m", "kernels_ci") >= 5


@pytest.mark.parametrize("kernel", ["hydra", "natten", "blockwise-fp8-producers"])
def test_the_gluon_kernels_compile(passed, kernel):
    """Gluon has no interpreter, so `kernels_ci` never reaches it, and it changes with every release.

    The FP8 kernel has no Gluon, so its case compiles its Triton kernels.
    """
    selection = "hopper_kernels_compile or eight_bit_kernels_compile or the_sweeps_fit or take_all_their_options"
    selection += " or (sparse_gradients or top_keys or test_it_compiles) and compiles_and_fits[90]"
    assert passed(kernel, "-k", selection) >= (4 if kernel == "hydra" else 1)


@pytest.mark.about("natten")
def test_the_shells_client_is_refused_before_it_makes_a_repo(hub, built, environments, tmp_path, monkeypatch):
    for name, value in hub.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(environments / "shell-hub-client"), prepend=":")
    command = environments / "locked/bin/python", "-m", "hub_kernels", "publish", built / "natten"
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and hub.requests == []
    assert re.fullmatch(r"error: publish needs huggingface_hub .*, and this is 1\.11\.0: .*\n", result.stderr)
