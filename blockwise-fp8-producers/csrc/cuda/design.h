// The ways in which a problem can be spread over the GPU. They all give the same bytes.
//
// A team of 8 threads holds a group, 16 elements each. It takes `slots` groups of one row, `teams_per_row` apart.
#pragma once

#include <cmath>

#include "../problem.h"

namespace fp8 {

constexpr int kTeam = 8, kPiece = kGroup / kTeam, kRun = kPiece / 2;
constexpr int kMaxThreads = 1024, kMaxTeams = kMaxThreads / kTeam, kMaxSlots = 4;
static_assert(kMaxTeams * kMaxSlots == kMaxNormGroups);

// Which kernel runs. Each has a file of its name.
enum class Walk {
  kRows,     // a team takes its groups of one row
  kStrips,   // a team takes its groups of several rows, one row after another
  kWarps,    // a whole warp takes one group
  kCounted,  // a fixed number of warps share out the rows that count
};

enum class Variant {
  kGeneral,    // tests the options as it goes
  kPlain,      // has none, which saves a norm 5 to 12% on large inputs and 0.2 us on small ones
  kLean,       // a plain norm with 2 slots and fewer registers, so that more rows are in flight
  kStreaming,  // plain, with few registers, for evenly spaced rows that it can prefetch long before it loads them
};

// What is fixed when a kernel is compiled.
struct Build {
  Walk walk;
  Variant variant;
  uint32_t slots;

  constexpr bool operator==(const Build& other) const {
    return walk == other.walk && variant == other.variant && slots == other.slots;
  }
};

struct Design {
  Build build;
  uint32_t threads;           // in a block, except in a norm, whose blocks hold whole rows
  uint32_t depth = 1;         // rows in a strip, at most `kTeam`
  uint32_t lead_kib = 0;      // how far ahead in the input a streaming kernel or a strip prefetches, if at all
  bool prefetch_own = false;  // whether the other kernels prefetch their own input while they wait to start
  bool early_start = true;    // programmatic dependent launch, where the GPU has it
};

// Whether the kernels' code can be compiled like this.
constexpr bool exists(Op op, Build build) {
  const bool plain = build.variant == Variant::kPlain, streaming = build.variant == Variant::kStreaming;
  if (build.variant == Variant::kLean) return build.walk == Walk::kRows && is_norm(op) && build.slots == 2;
  switch (build.walk) {
    case Walk::kRows:
      if (is_norm(op)) return !streaming || build.slots == 2;
      return build.slots == 1 || (streaming && (build.slots == 2 || op != Op::kSiluMul));
    case Walk::kStrips:
      if (op == Op::kResidualRmsNorm) return false;
      return plain ? build.slots <= 2 : streaming && is_norm(op) && build.slots == 2;
    case Walk::kWarps: return plain && !is_norm(op) && build.slots == 1;
    default: return !streaming && takes_counts(op) && build.slots == 1;
  }
}

// The most that a thread may use. An SM has 65,536, so this decides how many warps it holds.
constexpr int registers(Op op, Build build) {
  if (build.walk == Walk::kStrips) {
    if (build.variant == Variant::kStreaming) return is_layer_norm(op) ? 72 : 56;
    if (op == Op::kQuantize) return build.slots == 1 ? 48 : 72;
    if (op == Op::kRmsNorm) return build.slots == 1 ? 64 : 112;
    return build.slots == 1 ? 72 : 128;
  }
  if (build.walk == Walk::kCounted && op == Op::kQuantize) return 48;
  if (build.variant == Variant::kGeneral || build.variant == Variant::kPlain) return 64;
  if (is_norm(op)) return build.variant == Variant::kStreaming && is_layer_norm(op) ? 64 : 56;
  const int without_slots = op == Op::kQuantize ? 24 : op == Op::kGelu ? 32 : 40;
  return without_slots + kPiece / 2 * build.slots;
}

// Whether a call has no option that changes the formula and no fp32 vector, and, if it is a norm, lacks no vector.
constexpr bool is_plain(const Problem& p) {
  const bool complete = (!is_norm(p.op) || p.weight.data) && (!is_layer_norm(p.op) || p.bias.data);
  return complete && !p.weight.fp32 && !p.bias.fp32 && !p.round_intermediate && p.weight_offset == 0.f &&
         p.limit == INFINITY;
}

}  // namespace fp8
