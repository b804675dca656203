"""The examples of hydra's and natten's functions for several GPUs."""

import os
import shutil
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("kernel", "line"), [("hydra", "put [24, 8320] bytes"), ("natten", "sent 49,152 bytes")])
def test_the_example_runs_under_torchrun(tool, repo, tmp_path, kernel, line):
    folder = shutil.copytree(
        repo / kernel, tmp_path / kernel, ignore=shutil.ignore_patterns("build", ".*", "__pycache__")
    )
    assert tool("build", folder).status == 0
    torchrun = "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = sys.executable, "-m", *torchrun, folder / "example_sharded.py"
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert f"rank 1 {line}" in result.stdout
    assert list(folder.glob("build/**/*.pyc")) == []
