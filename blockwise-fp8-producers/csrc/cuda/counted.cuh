// The kernel for calls with counts. Its grid fills the GPU once, whatever the counts are.
//
// A task is one warp's work: four neighbouring groups of one expert. The tasks of all experts are numbered through, and
// the warps take them in turn. So the work is even under any routing, and a row that needs nothing is never visited.
#pragma once

#include "steps.cuh"

namespace fp8 {

constexpr uint32_t kTeamsPerWarp = kWarp / kTeam;

// The sum over this lane and those before it.
__device__ __forceinline__ uint32_t running_total(uint32_t value, uint32_t lane) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane >= distance) value += earlier;
  }
  return value;
}

// How many of an expert's rows get a value or padding. The last expert also takes the padding after all rows.
__device__ __forceinline__ uint32_t rows_to_visit(const Problem& p, uint32_t expert, uint32_t count) {
  if (expert >= p.counts.experts || !(p.counts.fills_codes || p.counts.fills_scales)) return count;
  return p.batch_rows.value + (expert + 1 == p.counts.experts ? p.padded_rows - p.rows : 0);
}

template <Op op, class Half>
__device__ __forceinline__ void run_task(const Problem& p, const Plan& plan, uint32_t expert, uint32_t count,
                                         uint32_t task) {
  // An index numbers the groups of this expert's rows.
  const uint32_t lane = threadIdx.x % kTeam, index = task * kTeamsPerWarp + threadIdx.x % kWarp / kTeam;
  const uint32_t counted = count * p.groups;
  uint32_t row, group;
  const auto move_to = [&](uint32_t target) {
    const uint32_t row_in_expert = plan.teams_per_row.into(target);
    row = expert * p.batch_rows.value + row_in_expert;
    group = target - row_in_expert * p.groups;
  };

  if (task * kTeamsPerWarp < counted) {
    // A team past the count reads the last group that counts again, and drops its result.
    move_to(min(index, counted - 1));
    const uint32_t column = group * kGroup + lane * kRun;
    const Piece piece = load_piece(p.first.at(row), column);
    Piece second;
    if constexpr (has_second_input(op)) second = load_piece(p.second.at(row), column);
    Values x;
    Half::unpack(piece.pairs, x);
    transform<op, Half>(p, {}, x, [&](Values& out) { Half::unpack(second.pairs, out); }, Absent{}, Absent{});
    const float scale = divide_by_scale<op>(p, team_peak(x), x);
    if (index < counted) {
      store_codes(p.codes.at(row), column, x);
      if (lane == 0) store_scale(p, row, group, scale);
    }
  }
  if (index >= counted && index < rows_to_visit(p, expert, count) * p.groups) {
    move_to(index);
    if (p.counts.fills_codes) store_zero_codes(p.codes.at(row), group, lane);
    if (p.counts.fills_scales && lane == 0) store_scale(p, row, group, 1.f);
  }
}

template <Op op, class Half, Variant kVariant>
__global__ __maxnreg__(registers(op, {Walk::kCounted, kVariant, 1})) void produce_counted(const Problem problem,
                                                                                          const Plan plan) {
  const Problem p = kVariant == Variant::kPlain ? assuming_plain<op>(problem) : problem;
  const uint32_t lane = threadIdx.x % kWarp, warps = gridDim.x * blockDim.x / kWarp;
  const auto read_count = [&](uint32_t expert) { return expert < p.counts.experts ? p.counted_rows(expert) : 0; };
  // The kernel before this one may still be writing the counts.
  wait_for_earlier_kernels();

  // Each lane looks at one of 32 experts, and `task` is numbered from the first of those.
  uint32_t task = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp, next_count = read_count(lane);
  for (uint32_t first_expert = 0; first_expert < p.counts.experts; first_expert += kWarp) {
    const uint32_t count = next_count;
    next_count = read_count(first_expert + kWarp + lane);
    const uint32_t tasks = ceil_div(rows_to_visit(p, first_expert + lane, count) * p.groups, kTeamsPerWarp);
    const uint32_t total = __reduce_add_sync(kWholeWarp, tasks);
    if (task < total) {
      const uint32_t start = running_total(tasks, lane) - tasks;
      for (; task < total; task += warps) {
        // Of the experts that start at or before this task, the last is the one that has it.
        const uint32_t owner = __popc(__ballot_sync(kWholeWarp, start <= task)) - 1;
        const uint32_t owners_count = __shfl_sync(kWholeWarp, count, owner);
        run_task<op, Half>(p, plan, first_expert + owner, owners_count, task - __shfl_sync(kWholeWarp, start, owner));
      }
    }
    task -= total;
  }
}

}  // namespace fp8
