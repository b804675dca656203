// Which design a problem gets: a pure function of its shape, its options and the number of SMs.
#pragma once

#include "plan.h"

namespace fp8 {

// Groups per SM at which the rules change, from sweeps on an H100 over widths of 128 to 65,536.
constexpr uint32_t kFewGroups = 64;         // up to here latency counts, and a row should have many threads
constexpr uint32_t kPrefetchedGroups = 96;  // beyond it, prefetching rows that the L2 already holds costs 0.1 to 0.3 us
constexpr uint32_t kManyGroups = 1024;      // beyond it only the bytes in flight count

// The next two functions give the designs that plain calls prefer at either end. benchmarks/sweep_designs.py times the
// alternatives, and prints them in this form.

// For an op that is no norm, up to `kFewGroups` groups per SM. After one of torch's kernels, an early start would cost
// it half a microsecond. It would save one in a chain of producers, which no model has.
constexpr Design small_design(Op) { return {{Walk::kWarps, Variant::kPlain, 1}, 256, 1, 0, false, false}; }

// Beyond `kManyGroups` groups per SM, from a sweep on an H200.
constexpr Design large_design(Op op) {
  switch (op) {
    case Op::kQuantize: return {{Walk::kRows, Variant::kStreaming, 1}, 128, 1, 0, false, true};
    case Op::kGelu: return {{Walk::kStrips, Variant::kPlain, 1}, 128, 8, 24, false, true};
    case Op::kSiluMul: return {{Walk::kRows, Variant::kPlain, 1}, 128, 1, 0, false, true};
    case Op::kLayerNorm: return {{Walk::kRows, Variant::kStreaming, 2}, 0, 1, 8192, false, true};
    case Op::kRmsNorm: return {{Walk::kStrips, Variant::kStreaming, 2}, 0, 4, 0, false, true};
    case Op::kResidualRmsNorm: return {{Walk::kRows, Variant::kPlain, 1}, 0, 1, 0, false, true};
    default: return {{Walk::kRows, Variant::kLean, 2}, 0, 1, 0, false, true};
  }
}

// A block that has an SM to itself leaves the memory idle while it computes.
constexpr bool is_alone(Op op, Build build, uint32_t groups) {
  return 2 * threads_for(ceil_div(groups, build.slots)) > threads_per_sm(op, build);
}

// Whether a design for large inputs can run the problem, and would keep its threads and all SMs busy.
constexpr bool suits(const Problem& p, const Design& design, uint32_t load) {
  const Build build = design.build;
  if (!can_run(p, design) || (is_norm(p.op) && is_alone(p.op, build, p.groups))) return false;
  const bool fills_slots = 7 * ceil_div(p.groups, build.slots) * build.slots <= 8 * uint64_t{p.groups};
  const bool fills_blocks = !is_norm(p.op) || build.walk != Walk::kStrips || p.groups >= 16 * build.slots;
  const bool fills_strips = p.op != Op::kAdaptiveLayerNorm || p.batch_rows.value >= 8 * (design.depth - 1);
  return fills_slots && fills_blocks && fills_strips && 2 * load >= kManyGroups * design.depth;
}

constexpr uint32_t norm_slots(Op op, uint32_t groups, bool few, Variant variant) {
  constexpr uint32_t kWidestSingle = 96;
  if (groups > 2 * kMaxTeams) return kMaxSlots;
  // The residual op moves twice the bytes for the same work, so one slot keeps the memory busy.
  if (groups == 1 || (groups <= kWidestSingle && (few || op == Op::kResidualRmsNorm))) return 1;
  return is_alone(op, {Walk::kRows, variant, 2}, groups) && !few && op != Op::kResidualRmsNorm ? kMaxSlots : 2;
}

// A design for any problem. `load` is its groups per SM.
constexpr Design fallback_design(const Problem& p, uint32_t load, uint32_t sms) {
  const bool plain = is_plain(p);
  Design design{{Walk::kRows, plain ? Variant::kPlain : Variant::kGeneral, 1}, 128};
  if (p.counts.data) {
    design.build.walk = Walk::kCounted;
    return design;
  }
  design.prefetch_own = load <= kPrefetchedGroups;
  if (p.op == Op::kQuantize && load > kFewGroups) design.threads = 256;
  if (is_norm(p.op)) {
    const Variant for_two = plain && load > kManyGroups ? Variant::kLean : design.build.variant;
    design.build.slots = norm_slots(p.op, p.groups, load <= kFewGroups || p.padded_rows <= sms / 2, for_two);
    if (design.build.slots == 2) design.build.variant = for_two;
  }
  return design;
}

constexpr Plan choose_plan(const Problem& p, uint32_t sms) {
  const uint32_t load = ceil_div(p.padded_rows * p.groups, sms);
  if (load > kManyGroups && suits(p, large_design(p.op), load)) return make_plan(p, large_design(p.op), sms);
  if (load <= kFewGroups && !is_norm(p.op) && can_run(p, small_design(p.op))) {
    return make_plan(p, small_design(p.op), sms);
  }
  return make_plan(p, fallback_design(p, load, sms), sms);
}

// Whether `choose_plan` can ask for a build that exists. The library has no others.
constexpr bool is_chosen(Op op, Build build) {
  if (build == large_design(op).build || (!is_norm(op) && build == small_design(op).build)) return true;
  return build.walk == Walk::kCounted || (build.walk == Walk::kRows && build.variant != Variant::kStreaming);
}

}  // namespace fp8
