# Generated from common/tests/busy_gpu.py by `scripts/run sync`. Edit that file, not this one.
"""A second process on the GPU, so that the driver keeps interrupting our kernels to give it a turn."""

import subprocess
import sys
from contextlib import contextmanager

import torch

# It ends when its input closes, so it cannot outlive a test that is killed.
PROGRAM = """
import select, sys, torch

x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
(x @ x).sum().item()
print("busy", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    for _ in range(50):
        x @ x
    torch.cuda.synchronize()
"""


@contextmanager
def busy_gpu():
    command = [sys.executable, "-c", PROGRAM]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "busy\n", "the second process did not start"
        yield
        assert process.poll() is None, "the second process ended early"


def disturbed_runs(run, same, repeats):
    """How many runs beside a busy process differ from one before it started. `same` compares two results."""
    expected = run()
    torch.cuda.synchronize()
    with busy_gpu():
        return sum(not all(map(same, run(), expected)) for _ in range(repeats))
