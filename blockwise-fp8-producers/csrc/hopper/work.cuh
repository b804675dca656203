// Which rows, columns and groups a block takes. Each warp works that out for itself, and all get the same answer.
//
// A work item is a row tile and `parts` times 128 columns. Paired blocks take an item of two row tiles together.
#pragma once

#include "routing.cuh"

namespace fp8::hopper {

struct Work {
  Rows rows;
  int first_column;
};

// Returns the index in the first dim of the codes, their scales and the result.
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

// A cluster's items. A warp that has one has also waited for the previous kernel: for experts before it read their
// routing, and otherwise at the last moment, in `next`.
template <typename B>
class Schedule {
 public:
  __device__ explicit Schedule(const Product& p)
      : p_(p), routing_(p), item_(__clusterIdx().x), column_tiles_(ceil_div(p.columns, B::kParts * kGroup)) {
    if constexpr (B::kIsDense) {
      row_tiles_ = ceil_div(p.rows, item_rows());
    } else {
      wait_for_previous_kernel();
      row_tiles_ = max(routing_.count(), 0);
    }
  }

  __device__ bool is_done() const { return item_ >= row_tiles_ * column_tiles_; }

  __device__ Work next() {
    const Work work = peek();
    item_ += __clusterGridDimInClusters().x;
    wait_for_previous_kernel();
    return work;
  }

  // Items go down a band of row tiles and then across, so that those which run together share their operands.
  __device__ Work peek() {
    const uint32_t band_start = item_ / (column_tiles_ * p_.tiling.band) * p_.tiling.band;
    const uint32_t height = min(row_tiles_ - band_start, uint32_t(p_.tiling.band));
    const uint32_t within = item_ - band_start * column_tiles_;
    Rows rows = rows_of(band_start + within % height);
    rows.stop = min(rows.stop, rows.first + p_.tiling.tile_rows);
    return {rows, int(within / height * B::kParts * kGroup)};
  }

 private:
  __device__ int item_rows() const { return p_.tiling.tile_rows << p_.tiling.paired; }

  __device__ Rows rows_of(int number) {
    if constexpr (!B::kIsDense) return routing_.find(number);
    const int offset = p_.tiling.paired ? rank_in_cluster() * p_.tiling.tile_rows : 0;
    return {0, number * item_rows() + offset, p_.rows};
  }

  const Product& p_;
  Routing routing_;
  uint32_t item_;
  uint32_t column_tiles_;
  uint32_t row_tiles_;
};

}  // namespace fp8::hopper
