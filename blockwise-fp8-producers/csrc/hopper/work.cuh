// Which rows, columns and groups a block takes. Each warp works that out for itself, and all get the same answer.
//
// A row tile is up to `tile_rows` rows of one expert. Those that have rows are numbered from 0, expert by expert. A work
// item is a row tile and `parts` times 128 columns. Paired blocks take an item of two row tiles together.
#pragma once

#include "ptx.cuh"
#include "shape.h"

namespace fp8::hopper {

__device__ inline uint32_t ceil_div(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

// Returns an expert's count or offset.
__device__ inline int64_t bound_of(const Product& p, int expert) {
  const char* address = p.vector.data + expert * p.vector.column_stride;
  if (p.vector.type == Type::kInt64) return *reinterpret_cast<const int64_t*>(address);
  return *reinterpret_cast<const int32_t*>(address);
}

// With counts, rows are numbered within their expert.
struct Rows {
  int expert;
  int first;
  int stop;  // The rows end here, which may be before the first.
};

// The row tiles of experts. A warp reads 32 experts at a time, and keeps its place from one search to the next.
class Routing {
 public:
  __device__ explicit Routing(const Product& p) : p_(p) {}

  // Returns the number of row tiles, or -1 if the offsets decrease.
  __device__ int count() const {
    uint32_t tiles = 0;
    bool decreases = false;
#pragma unroll 4
    for (int expert = threadIdx.x % kWarp; expert < p_.experts; expert += kWarp) {
      tiles += tiles_of(rows_of(expert));
      decreases |= p_.grouping == Grouping::kOffsets && bound_of(p_, expert) < start_of(expert);
    }
    return __any_sync(kAllLanes, decreases) ? -1 : int(__reduce_add_sync(kAllLanes, tiles));
  }

  // The number must be below the count.
  __device__ Rows find(int number) {
    const int lane = threadIdx.x % kWarp;
    if (number < tiles_before_) first_expert_ = tiles_before_ = 0;
#pragma unroll 1
    for (; first_expert_ < p_.experts; first_expert_ += kWarp) {
      const Rows rows = rows_of(first_expert_ + lane);
      const int tiles = tiles_of(rows);
      const int end = tiles_before_ + sum_up_to_lane(tiles);
      if (const uint32_t later = __ballot_sync(kAllLanes, number < end)) {
        const int owner = __ffs(later) - 1;
        const int first = rows.first + (number - end + tiles) * p_.tiling.tile_rows;
        return {first_expert_ + owner, __shfl_sync(kAllLanes, first, owner), __shfl_sync(kAllLanes, rows.stop, owner)};
      }
      tiles_before_ = __shfl_sync(kAllLanes, end, kWarp - 1);
    }
    return {};
  }

  __device__ Rows rows_of(int expert) const {
    if (expert >= p_.experts) return {};
    return {expert, clamped(start_of(expert)), clamped(bound_of(p_, expert))};
  }

 private:
  __device__ int64_t start_of(int expert) const {
    return p_.grouping == Grouping::kOffsets && expert > 0 ? bound_of(p_, expert - 1) : 0;
  }
  __device__ int clamped(int64_t bound) const { return bound < 0 ? 0 : bound > p_.rows ? p_.rows : int(bound); }
  __device__ int tiles_of(Rows rows) const {
    const int tile_rows = p_.tiling.tile_rows;  // With experts, it is a power of two.
    return (max(rows.stop - rows.first, 0) + tile_rows - 1) >> (__ffs(tile_rows) - 1);
  }

  __device__ static int sum_up_to_lane(int value) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (threadIdx.x % kWarp >= distance) value += earlier;
    }
    return value;
  }

  const Product& p_;
  int first_expert_ = 0;
  int tiles_before_ = 0;
};

struct Work {
  Rows rows;
  int first_column;
};

__device__ inline uint32_t rank_in_cluster() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The first dim of the codes, their scales and the result.
__device__ inline int outer_of(const Product& p, Rows rows) {
  return p.grouping == Grouping::kCounts ? rows.expert : 0;
}

struct Groups {
  int first;
  int stop;
};

__device__ inline Groups groups_of(const Product& p) {
  if (p.tiling.splits == 1) return {0, p.groups};
  const uint32_t split = rank_in_cluster();
  return {int(split * p.groups / p.tiling.splits), int((split + 1) * p.groups / p.tiling.splits)};
}

// A cluster's items.
template <typename K>
class Schedule {
 public:
  // For experts this reads memory, so it must follow the previous kernel.
  __device__ explicit Schedule(const Product& p) : p_(p), routing_(p), item_(__clusterIdx().x) {
    row_tiles_ = K::kIsDense ? ceil_div(p.rows, item_rows()) : max(routing_.count(), 0);
  }

  // Items go down a band of row tiles and then across, so that those which run together share their operands.
  __device__ bool next(Work& work) {
    const uint32_t column_tiles = ceil_div(p_.columns, K::kParts * kGroup);
    if (item_ >= row_tiles_ * column_tiles) return false;
    const uint32_t band_start = item_ / (column_tiles * p_.tiling.band) * p_.tiling.band;
    const uint32_t height = min(row_tiles_ - band_start, uint32_t(p_.tiling.band));
    const uint32_t within = item_ - band_start * column_tiles;
    const int number = band_start + within % height;
    work.first_column = within / height * (K::kParts * kGroup);
    if constexpr (K::kIsDense) {
      const int offset = p_.tiling.paired ? rank_in_cluster() * p_.tiling.tile_rows : 0;
      work.rows = {0, number * item_rows() + offset, p_.rows};
    } else {
      work.rows = routing_.find(number);
    }
    work.rows.stop = min(work.rows.stop, work.rows.first + p_.tiling.tile_rows);
    item_ += __clusterGridDimInClusters().x;
    return true;
  }

 private:
  __device__ int item_rows() const { return p_.tiling.tile_rows << p_.tiling.paired; }

  const Product& p_;
  Routing routing_;
  uint32_t item_;
  uint32_t row_tiles_;
};

}  // namespace fp8::hopper
