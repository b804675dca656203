// Adding up the sums of a cluster whose blocks have split the groups of their only item.
//
// A fragment is cut into shares, of which each has one block as its owner. The others send it their sums through shared
// memory, where the ring has fallen free. The owner adds them in the order of the ranks, so the result repeats.
#pragma once

#include <algorithm>

#include "write.cuh"

namespace fp8::hopper {

// Returns how many of the consumers' threads have a row, in a tile of `rows` rows.
template <typename B>
__device__ uint32_t threads_with_rows(uint32_t rows) {
  const uint32_t upper_rows = rows / kWarpRows * 8 + min(rows % kWarpRows, 8u);
  return upper_rows * 4 * (kGroup / B::kWidth);
}

template <typename B, int kSplits>
__device__ void merge_among(Fragment<B>& sums, const Product& p, const Room& room, Patch patch, int tile_rows) {
  constexpr int kRuns = B::kWidth / kRunColumns;
  constexpr int kShare = std::max(kRuns / kSplits, 2);  // Runs are written in twos, so some blocks may own none.
  static_assert(kSplits * kShare * kConsumerWarps * kWarp * sizeof(Run) <= kMergeBytes);
  const int rank = rank_in_cluster();
  const bool is_owner = rank < kRuns / kShare;
  const bool has_row = lane() / 4 < patch.rows;
  const uint32_t barrier = Ring(p.tiling, room).merged();
  const auto place = [&](int sender, int run) {
    const uint32_t index = (sender * kShare + run) * kConsumerWarps * kWarp + threadIdx.x;
    return shared_start() + room.tiles + index * uint32_t{sizeof(Run)};
  };
  if (is_owner && threadIdx.x == 0) {
    arrive_and_expect(barrier, kSplits * kShare * threads_with_rows<B>(tile_rows) * sizeof(Run));
  }
  if (rank == 0) add_bias(sums, p, patch.corner.column);
  meet_cluster();
  if (has_row) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      send_four(sums[run].upper, sums[run].lower, place(rank, run % kShare), barrier, run / kShare);
    }
  }
  if (!is_owner || patch.rows <= 0) return;

  wait_for_cluster(barrier);
  Run totals[kShare] = {};
#pragma unroll
  for (int sender = 0; sender < kSplits; ++sender) {
#pragma unroll
    for (int run = 0; run < kShare; ++run) {
      const float4 four = load_four(place(sender, run));
      totals[run] = totals[run] + Run{{four.x, four.y}, {four.z, four.w}};
    }
  }
  patch.corner.column += rank * kShare * kRunColumns;
  write_directly<typename B::Out>(totals, p, patch);
}

template <typename B>
__device__ void merge(Fragment<B>& sums, const Product& p, const Room& room, const Patch& patch, int tile_rows) {
  switch (p.tiling.splits) {
    case 2: return merge_among<B, 2>(sums, p, room, patch, tile_rows);
    case 4: return merge_among<B, 4>(sums, p, room, patch, tile_rows);
    default: return merge_among<B, 8>(sums, p, room, patch, tile_rows);
  }
}

}  // namespace fp8::hopper
