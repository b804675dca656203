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
#include "csrc/cuda/choice.h"
using namespace fp8;

bool fits(const Problem& problem, const Plan& p) {
  const Op op = problem.op;
  const Build build = p.design.build;
  const bool strips = build.walk == Walk::kStrips, counted = build.walk == Walk::kCounted;
  const uint32_t rows = strips ? p.strips : problem.padded_rows, groups = problem.groups;
  const uint32_t team = build.walk == Walk::kWarps ? kWarp : kTeam;
  const uint32_t per_row = p.teams_per_row.value, last = p.blocks * p.teams_per_block - 1;
  const bool covers = per_row * build.slots >= groups && (counted ? p.blocks > 0 : last >= rows * per_row - 1);
  const bool deep = !strips || (p.design.depth <= kTeam && p.strips * p.design.depth >= problem.rows);
  const bool launches = p.threads <= kMaxThreads && p.threads % kWarp == 0 && p.threads >= p.teams_per_block * team &&
                        p.threads * registers(op, build) <= 65536;
  const uint32_t quads = p.teams_per_block / per_row * ceil_div(groups, 4);
  const bool shares = !is_norm(op) || (p.teams_per_block % per_row == 0 && quads <= kMaxTeams);
  const bool divides = p.teams_per_row.into(last) == last / per_row && p.teams_per_row.into(per_row - 1) == 0;
  const bool prefetches_inside = !p.leading_rows || p.leading_rows + p.rows_ahead <= problem.rows;
  const bool serves = is_plain(problem) == (build.variant != Variant::kGeneral) && counted == !!problem.counts.data;
  return covers && deep && launches && divides && shares && prefetches_inside && serves && exists(op, build);
}

bool all_fit(const Problem& p, uint32_t sms) {
  const Plan chosen = choose_plan(p, sms);
  if (!fits(p, chosen) || !can_run(p, chosen.design) || !is_chosen(p.op, chosen.design.build)) return false;
  for (Walk walk : {Walk::kRows, Walk::kStrips, Walk::kWarps})
    for (Variant variant : {Variant::kPlain, Variant::kStreaming})
      for (uint32_t slots : {1, 2, 4}) {
        const Design design{{walk, variant, slots}, 256, walk == Walk::kStrips ? 8u : 1u, 2048};
        if (can_run(p, design) && !fits(p, make_plan(p, design, sms))) return false;
      }
  return true;
}

enum Kind { kPlain, kGeneral, kUneven, kCounted };

Problem make_problem(Op op, int kind, uint32_t rows, uint32_t groups) {
  Problem p{op};
  p.rows = p.padded_rows = rows;
  p.groups = groups;
  p.limit = INFINITY;
  p.weight.data = p.bias.data = "";
  p.batch_rows = IntegerDivisor(rows % 3 ? rows : rows / 3);
  p.round_intermediate = kind == kGeneral;
  p.first.skip = kind == kUneven;
  p.counts.data = kind == kCounted && takes_counts(op) ? "" : nullptr;
  return p;
}

int main() {
  for (int op = 0; op <= int(Op::kAdaptiveLayerNorm); ++op)
    for (uint32_t groups = 1; groups <= kMaxNormGroups; ++groups)
      for (uint32_t rows = kMaxGroups / groups; rows; rows /= 3)
        for (uint32_t sms : {1, 46, 132})
          for (int kind : {kPlain, kGeneral, kUneven, kCounted})
            if (!all_fit(make_problem(Op(op), kind, rows, groups), sms))
              return printf("op %d, kind %d, %u x %u, %u SMs", op, kind, rows, groups, sms);
  printf("all fit");
}
"""


@pytest.mark.skipif(
    not shutil.which("c++") or not (PROJECT / "csrc").is_dir(), reason="needs a compiler and the sources"
)
def test_every_plan_covers_its_problem_and_fits_a_block(tmp_path):
    command = ["c++", "-std=c++17", "-O1", "-I", PROJECT, "-x", "c++", "-", "-o", tmp_path / "plans"]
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
