// A design applied to a problem: the launch's shape, and the numbers that the kernel needs to find its work.
#pragma once

#include <algorithm>

#include "design.h"

namespace fp8 {

struct Plan {
  IntegerDivisor teams_per_row;
  uint32_t teams_per_block;  // whole rows, for a norm
  Design design;
  uint32_t leading_rows;  // the rows below this one prefetch a later row
  uint32_t rows_ahead;    // how much later that row is
  uint32_t strips;
  IntegerDivisor strips_per_batch;
  uint32_t threads, blocks;
};
// With a wider alignment the compiler loads the fields in pairs and holds on to them, and the norms spill more.
static_assert(alignof(Plan) == 4);

constexpr uint32_t threads_for(uint32_t teams) { return ceil_div(teams * kTeam, kWarp) * kWarp; }

// Each of an SM's four schedulers has a quarter of the registers.
constexpr uint32_t threads_per_sm(Op op, Build build) {
  constexpr uint32_t kSchedulers = 4, kRegistersPerScheduler = 16384;
  return kRegistersPerScheduler / (registers(op, build) * kWarp) * kSchedulers * kWarp;
}

// About 128 threads, or up to 256 if that leaves fewer than an eighth of them idle.
constexpr uint32_t norm_teams_per_block(uint32_t per_row) {
  uint32_t teams = per_row > 16 ? per_row : 16 / per_row * per_row;
  while (8 * teams * kTeam < 7 * threads_for(teams) && teams + per_row <= 32) teams += per_row;
  return teams;
}

// Whether `make_plan` gives a plan that computes the problem.
constexpr bool can_run(const Problem& p, const Design& design) {
  const Build build = design.build;
  if (!exists(p.op, build) || is_plain(p) == (build.variant == Variant::kGeneral)) return false;
  if ((build.walk == Walk::kCounted) != (p.counts.data != nullptr)) return false;
  const bool needs_even_rows =
      build.walk == Walk::kStrips || build.walk == Walk::kWarps || build.variant == Variant::kStreaming;
  if (needs_even_rows && (p.first.skip || p.second.skip || p.codes.skip || p.sum.skip)) return false;
  if (!is_norm(p.op)) return true;
  return threads_for(ceil_div(p.groups, build.slots)) <= std::min<uint32_t>(kMaxThreads, threads_per_sm(p.op, build));
}

constexpr Plan make_plan(const Problem& p, const Design& design, uint32_t sms) {
  const Build build = design.build;
  const uint32_t per_row = ceil_div(p.groups, build.slots), team = build.walk == Walk::kWarps ? kWarp : kTeam;
  Plan plan{};
  plan.design = design;
  plan.teams_per_row = IntegerDivisor(per_row);
  plan.teams_per_block = design.threads / team;
  if (is_norm(p.op)) plan.teams_per_block = build.walk == Walk::kStrips ? per_row : norm_teams_per_block(per_row);
  plan.threads = is_norm(p.op) ? threads_for(plan.teams_per_block) : design.threads;
  if (design.lead_kib) {
    plan.rows_ahead = ceil_div(design.lead_kib * 1024 / (2 * kGroup), p.groups);
    plan.leading_rows = p.rows - std::min(plan.rows_ahead, p.rows);
  }
  if (build.walk == Walk::kStrips) {
    // A strip keeps its vectors, so it ends where its batch does.
    const uint32_t batch_rows = p.op == Op::kAdaptiveLayerNorm ? p.batch_rows.value : p.rows;
    plan.strips_per_batch = IntegerDivisor(ceil_div(batch_rows, design.depth));
    plan.strips = p.rows / batch_rows * plan.strips_per_batch.value;
  }
  plan.blocks = ceil_div((build.walk == Walk::kStrips ? plan.strips : p.padded_rows) * per_row, plan.teams_per_block);
  if (build.walk == Walk::kCounted) {
    plan.blocks = std::min(plan.blocks, sms * (threads_per_sm(p.op, build) / plan.threads));
  }
  return plan;
}

}  // namespace fp8
