"""The CUDA code, from outside: its plans, and what compute-sanitizer makes of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from loading import PROJECT

PLANS = r"""
#include <cstdio>
#include <initializer_list>
#include "csrc/cuda/plan.h"
using namespace fp8;

bool fits(Op op, bool plain, uint32_t rows, uint32_t groups, uint32_t sms) {
  const Plan p = choose_plan(op, plain, rows, groups, sms);
  const uint32_t per_row = p.teams_per_row.value, last = p.blocks * p.teams_per_block - 1;
  const bool covers = per_row * p.slots >= groups && last >= rows * per_row - 1;
  const bool launches = p.threads <= kMaxThreads && p.threads % kWarp == 0 && p.threads >= p.teams_per_block * kTeam;
  const bool compiled = (is_norm(op) || p.slots == 1) && (p.variant != Variant::kLean || p.slots == 2);
  const uint32_t quads = p.teams_per_block / per_row * ceil_div(groups, 4);
  const bool shares = !is_norm(op) || (p.teams_per_block % per_row == 0 && quads <= kMaxTeams);
  const bool divides = p.teams_per_row.into(last) == last / per_row && p.teams_per_row.into(per_row - 1) == 0;
  return covers && launches && compiled && divides && shares && plain == (p.variant != Variant::kGeneral);
}

int main() {
  for (int op = 0; op <= int(Op::kResidualRmsNorm); ++op)
    for (uint32_t groups = 1; groups <= kMaxNormGroups; ++groups)
      for (uint32_t rows = kMaxGroups / groups; rows; rows /= 3)
        for (uint32_t sms : {1, 46, 132})
          for (bool plain : {false, true})
            if (!fits(Op(op), plain, rows, groups, sms)) return printf("op %d, %u x %u, %u SMs", op, rows, groups, sms);
  printf("all fit");
}
"""


@pytest.mark.skipif(
    not shutil.which("c++") or not (PROJECT / "csrc").is_dir(), reason="needs a compiler and the sources"
)
def test_every_plan_covers_its_problem_and_fits_a_block(tmp_path):
    command = ["c++", "-std=c++17", "-I", PROJECT, "-x", "c++", "-", "-o", tmp_path / "plans"]
    subprocess.run(command, input=PLANS, text=True, check=True)
    assert subprocess.run([tmp_path / "plans"], capture_output=True, text=True).stdout == "all fit"


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_the_sanitizer_finds_nothing(kernel, tool):
    script = Path(__file__).with_name("sanitized.py")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, script, tool]
    # Without torch's allocator, each tensor ends where its allocation does.
    environment = {
        **os.environ,
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "KERNEL_VARIANT": str(Path(kernel.__file__).parent),
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert " calls\n" in result.stdout and "SUMMARY: 0 " in result.stdout
