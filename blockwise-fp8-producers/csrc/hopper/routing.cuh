// Which rows the experts have, from their counts or offsets.
//
// A row tile is up to `tile_rows` rows of one expert. Those that have rows are numbered from 0, expert by expert.
#pragma once

#include "ptx.cuh"
#include "shape.h"

namespace fp8::hopper {

// With counts, rows are numbered within their expert.
struct Rows {
  int expert;
  int first;
  int stop;  // The rows end here, which may be before the first.
};

// A warp reads 32 experts at a time, and keeps its place from one search to the next.
class Routing {
 public:
  __device__ explicit Routing(const Product& p) : p_(p) {}

  // Returns the number of row tiles, or -1 if the offsets decrease.
  __device__ int count() const {
    constexpr int kAtOnce = 4;  // The loads of this many turns are in flight together.
    uint32_t tiles = 0;
    bool decreases = false;
#pragma unroll 1
    for (int first = 0; first < p_.experts; first += kAtOnce * kWarp) {
#pragma unroll
      for (int turn = 0; turn < kAtOnce; ++turn) {
        const int expert = first + turn * kWarp + lane();
        tiles += tiles_of(rows_of(expert));
        decreases |= bound_of(expert) < start_of(expert);
      }
    }
    if (p_.grouping == Grouping::kOffsets && __any_sync(kAllLanes, decreases)) return -1;
    return __reduce_add_sync(kAllLanes, tiles);
  }

  // The number must be below the count.
  __device__ Rows find(int number) {
    if (number < tiles_before_) first_expert_ = tiles_before_ = 0;
#pragma unroll 1
    for (; first_expert_ < p_.experts; first_expert_ += kWarp) {
      const Rows rows = rows_of(first_expert_ + lane());
      const int tiles = tiles_of(rows);
      const int tiles_after = tiles_before_ + int(__reduce_add_sync(kAllLanes, tiles));
      if (number < tiles_after) {
        const int end = tiles_before_ + sum_up_to_lane(tiles);
        const int owner = __ffs(__ballot_sync(kAllLanes, number < end)) - 1;
        const int first = rows.first + (number - end + tiles) * p_.tiling.tile_rows;
        return {first_expert_ + owner, __shfl_sync(kAllLanes, first, owner), __shfl_sync(kAllLanes, rows.stop, owner)};
      }
      tiles_before_ = tiles_after;
    }
    return {};
  }

  // An expert past the last has none.
  __device__ Rows rows_of(int expert) const {
    const int stop = clamped(bound_of(expert));
    return {expert, clamped(start_of(expert)), expert < p_.experts ? stop : 0};
  }

  __device__ const char* address_of(int expert) const {
    return p_.vector.data + min(max(expert, 0), p_.experts - 1) * p_.vector.column_stride;
  }

 private:
  // Returns an expert's count or offset, or the nearest one's. It has no branch, which would make loads take turns.
  __device__ int64_t bound_of(int expert) const {
    const bool is_wide = p_.vector.type == Type::kInt64;
    const int32_t* words = reinterpret_cast<const int32_t*>(address_of(expert));
    // An int32 is read twice, and gives its sign to the high word.
    const int32_t high = words[is_wide] >> (is_wide ? 0 : 31);
    return int64_t(uint64_t(high) << 32 | uint32_t(words[0]));
  }

  __device__ int64_t start_of(int expert) const {
    const int64_t previous = bound_of(expert - 1);
    return p_.grouping == Grouping::kOffsets && expert > 0 ? previous : 0;
  }

  __device__ int clamped(int64_t bound) const { return min(max(bound, int64_t{0}), int64_t{p_.rows}); }

  __device__ int tiles_of(Rows rows) const {
    const int tile_rows = p_.tiling.tile_rows;  // It is a power of two.
    return (max(rows.stop - rows.first, 0) + tile_rows - 1) >> (__ffs(tile_rows) - 1);
  }

  __device__ static int sum_up_to_lane(int value) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane() >= distance) value += earlier;
    }
    return value;
  }

  const Product& p_;
  int first_expert_ = 0;
  int tiles_before_ = 0;
};

// The rows of no expert get zeros. If the offsets decrease, all rows get NaN. A row is one warp's, of `warps` in all.
__device__ inline void clear_idle_rows(const Product& p, int warp, int warps) {
  const Routing routing(p);
  const bool by_counts = p.grouping == Grouping::kCounts;
  const bool is_valid = by_counts || routing.count() >= 0;
  const uint32_t word = is_valid ? 0 : 0x7FFF7FFF;  // This is NaN in all three types.
  const int first = by_counts || !is_valid ? 0 : routing.rows_of(p.experts - 1).stop;
  int expert = 0;
  for (int row = first + warp;; row += warps) {
    // With counts, a step past one expert's rows goes on in the next one's.
    for (; row >= p.rows; row -= p.rows) {
      if (!by_counts || ++expert == p.experts) return;
    }
    if (by_counts && row < routing.rows_of(expert).stop) continue;
    uint4* pieces = reinterpret_cast<uint4*>(p.out.data + expert * p.out.expert_stride + row * p.out.row_stride);
#pragma unroll 1
    for (int piece = lane(); piece < p.out.row_stride / 16; piece += kWarp) pieces[piece] = {word, word, word, word};
  }
}

}  // namespace fp8::hopper
