// How a problem is spread over the GPU: a pure function of its shape and the number of SMs.
//
// A team of 8 threads holds a group, 16 elements each. It takes `slots` groups of one row, `teams_per_row` apart.
#pragma once

#include <cmath>

#include "../problem.h"

namespace fp8 {

constexpr int kWarp = 32, kTeam = 8, kPiece = kGroup / kTeam, kRun = kPiece / 2;
constexpr int kMaxThreads = 1024, kMaxTeams = kMaxThreads / kTeam, kMaxSlots = 4;
static_assert(kMaxTeams * kMaxSlots == kMaxNormGroups);

constexpr uint32_t ceil_div(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

// Divides numbers below 2^31 with one multiplication (Granlund and Montgomery, 1994).
struct IntegerDivisor {
  uint32_t value, shift = 0, multiplier = 0;

  constexpr explicit IntegerDivisor(uint32_t divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < value) ++shift;
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }
  FP8_INLINE constexpr uint32_t into(uint32_t n) const {
    return (uint32_t(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }
};

// Which build of the kernel runs.
enum class Variant {
  kGeneral,  // tests the options as it goes
  kPlain,    // has none, which saves a norm 5 to 12% on large inputs and 0.2 us on small ones
  kLean,     // a plain norm with 2 slots and fewer registers, so that more rows are in flight
};

constexpr int registers(Variant variant) { return variant == Variant::kLean ? 56 : 64; }

// Whether a call has no option that changes the formula and no fp32 vector, and, if it is a norm, lacks no vector.
constexpr bool is_plain(const Problem& p) {
  const bool complete = (!is_norm(p.op) || p.weight.data) && (p.op != Op::kLayerNorm || p.bias.data);
  return complete && !p.weight.fp32 && !p.bias.fp32 && !p.round_intermediate && p.weight_offset == 0.f &&
         p.limit == INFINITY;
}

struct Plan {
  Variant variant;
  uint32_t slots;
  IntegerDivisor teams_per_row;
  uint32_t teams_per_block;  // whole rows, for a norm
  uint32_t threads, blocks;
  bool prefetch_rows;
};

// Groups per SM at which the rules change, from sweeps on an H100 over widths of 128 to 65,536.
constexpr uint32_t kFewGroups = 64;         // up to here latency counts, and a row should have many threads
constexpr uint32_t kPrefetchedGroups = 96;  // beyond it, prefetching rows that the L2 already holds costs 0.1 to 0.3 us
constexpr uint32_t kManyGroups = 1024;      // beyond it only the bytes in flight count

constexpr uint32_t threads_for(uint32_t teams) { return ceil_div(teams * kTeam, kWarp) * kWarp; }

constexpr uint32_t norm_slots(Op op, uint32_t groups, bool few, Variant variant) {
  constexpr uint32_t kRegistersPerSm = 65536, kWidestSingle = 96;
  if (groups > 2 * kMaxTeams) return kMaxSlots;
  // The residual op moves twice the bytes for the same work, so one slot keeps the memory busy.
  if (groups == 1 || (groups <= kWidestSingle && (few || op == Op::kResidualRmsNorm))) return 1;
  // A block that has an SM to itself leaves the memory idle while it computes.
  const bool alone = 2 * threads_for(ceil_div(groups, 2)) * registers(variant) > kRegistersPerSm;
  return alone && !few && op != Op::kResidualRmsNorm ? kMaxSlots : 2;
}

// About 128 threads, or up to 256 if that leaves fewer than an eighth of them idle.
constexpr uint32_t norm_teams_per_block(uint32_t per_row) {
  uint32_t teams = per_row > 16 ? per_row : 16 / per_row * per_row;
  while (8 * teams * kTeam < 7 * threads_for(teams) && teams + per_row <= 32) teams += per_row;
  return teams;
}

constexpr Plan choose_plan(Op op, bool plain, uint32_t rows, uint32_t groups, uint32_t sms) {
  const uint32_t load = ceil_div(rows * groups, sms);
  Variant variant = plain ? Variant::kPlain : Variant::kGeneral;
  uint32_t slots = 1, per_block = op == Op::kQuantize && load > kFewGroups ? 32 : 16;
  if (is_norm(op)) {
    const Variant for_two = plain && load > kManyGroups ? Variant::kLean : variant;
    slots = norm_slots(op, groups, load <= kFewGroups || rows <= sms / 2, for_two);
    variant = slots == 2 ? for_two : variant;
    per_block = norm_teams_per_block(ceil_div(groups, slots));
  }
  const uint32_t per_row = ceil_div(groups, slots), blocks = ceil_div(rows * per_row, per_block);
  return {
      variant, slots, IntegerDivisor(per_row), per_block, threads_for(per_block), blocks, load <= kPrefetchedGroups};
}

}  // namespace fp8
