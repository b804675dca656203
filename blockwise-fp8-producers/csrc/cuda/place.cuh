// Where a thread works, and how its team talks.
#pragma once

#include "../formulas.h"
#include "plan.h"

namespace fp8 {

constexpr uint32_t kWholeWarp = 0xffffffff;

// Threads past the end read the last row or group again and drop their results. So loads need no mask, and every
// thread reaches every shuffle and barrier.
struct Place {
  uint32_t lane, row, row_in_block, row_to_read, first_group, step, last_group;
  uint32_t end_group;  // 0 in a thread without a real row
  bool pads;

  __device__ __forceinline__ Place(const Plan& plan, uint32_t rows, uint32_t padded_rows, uint32_t groups) {
    const uint32_t team_in_block = threadIdx.x / kTeam, team = blockIdx.x * plan.teams_per_block + team_in_block;
    lane = threadIdx.x % kTeam;
    step = plan.teams_per_row.value;
    row = plan.teams_per_row.into(team);
    row_in_block = plan.teams_per_row.into(team_in_block);
    row_to_read = min(row, rows - 1);
    first_group = team - row * step;
    last_group = groups - 1;
    const bool employed = team_in_block < plan.teams_per_block;
    end_group = employed && row < rows ? groups : 0;
    pads = employed && row >= rows && row < padded_rows;
  }

  // For a block with exactly one row, whose address the compiler can then keep in registers that a warp shares.
  __device__ __forceinline__ Place(const Plan& plan, uint32_t groups) {
    const uint32_t team = threadIdx.x / kTeam;
    lane = threadIdx.x % kTeam;
    step = plan.teams_per_row.value;
    row = row_to_read = blockIdx.x;
    row_in_block = 0;
    first_group = min(team, step - 1);
    last_group = groups - 1;
    end_group = team < step ? groups : 0;
    pads = false;
  }

  __device__ __forceinline__ uint32_t group(int slot) const { return first_group + slot * step; }
  __device__ __forceinline__ bool owns(int slot) const { return group(slot) < end_group; }
  __device__ __forceinline__ uint32_t group_to_read(int slot) const {
    return slot ? min(group(slot), last_group) : first_group;
  }
  __device__ __forceinline__ uint32_t column(int slot) const { return group_to_read(slot) * kGroup + lane * kRun; }
};

__device__ __forceinline__ float from_lane(float value, int distance) {
  return __shfl_xor_sync(kWholeWarp, value, distance);
}

template <int kDistance = 1, class Combine>
__device__ __forceinline__ float across_team(float value, Combine combine) {
  if constexpr (kDistance == kTeam) {
    return value;
  } else {
    return across_team<2 * kDistance>(combine(value, from_lane(value, kDistance)), combine);
  }
}

// Adds up each of N values across the team, and returns the sum of value `lane % N`. The order of additions is that of
// `across_team`, with fewer shuffles: at each step, two lanes split the values between them.
template <int kDistance = 1, int N>
__device__ __forceinline__ float team_sums(const float (&values)[N], uint32_t lane) {
  if constexpr (N == 1) {
    return across_team<kDistance>(values[0], [](float a, float b) { return a + b; });
  } else {
    const bool odd = lane & kDistance;
    float kept[N / 2];
    FP8_EACH(i, N / 2) {
      const float a = values[2 * i], b = values[2 * i + 1];
      kept[i] = (odd ? b : a) + from_lane(odd ? a : b, kDistance);
    }
    return team_sums<2 * kDistance>(kept, lane);
  }
}

}  // namespace fp8
