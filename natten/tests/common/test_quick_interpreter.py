# Generated from common/tests/test_quick_interpreter.py by `scripts/run sync`. Edit that file, not this one.
"""The short cuts of `quick_interpreter.py`, against Triton's own interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import support
import torch

STOCK = """
import sys, pathlib, support, torch
from common.loading import import_package

kernel = import_package(pathlib.Path(sys.argv[1]), "_stock")
support.pretend_gpu(kernel, setattr, **support.INTERPRETED_GPU)
torch.save(support.sample_results(kernel), sys.argv[2])
"""


def test_both_interpreters_give_the_same_bits(kernel, interpreter, tmp_path):
    path = os.pathsep.join(filter(None, [str(Path(support.__file__).parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-c", STOCK, Path(kernel.__file__).parent, tmp_path / "stock.pt"]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": path})
    results = support.sample_results(kernel)
    assert all(x.isfinite().all() and x.any() for x in results)
    torch.testing.assert_close(results, torch.load(tmp_path / "stock.pt"), rtol=0, atol=0)
