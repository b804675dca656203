// From sums to the result.
#pragma once

#include "ring.cuh"
#include "values.cuh"
#include "wgmma.cuh"
#include "work.cuh"

namespace fp8::hopper {

// The consumers are the block's first warps.
__device__ inline int first_row_of_warp(const Work& work) { return work.rows.first + warp_in_block() * kWarpRows; }

// Each thread loads four of the part's biases, and fetches those that it needs from its neighbours.
__device__ inline void add_bias(Fragment& sums, const Product& p, int first_column) {
  if (!p.vector.data) return;
  const int lane = threadIdx.x % kWarp;
  float biases[kGroup / kWarp];
  load_values(biases, p.vector.type, [&](int index) {
    return p.vector.data + min(first_column + index * kWarp + lane, p.columns - 1) * p.vector.column_stride;
  });
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
#pragma unroll
    for (int neighbour = 0; neighbour < 2; ++neighbour) {
      const float bias = __shfl_sync(kAllLanes, biases[run / 4], run % 4 * 8 + lane % 4 * 2 + neighbour);
      sums[4 * run + neighbour] += bias;
      sums[4 * run + 2 + neighbour] += bias;
    }
  }
}

// Writes a thread's values straight from its registers.
template <typename Out>
class RunWriter {
 public:
  __device__ RunWriter(const Product& p, const Work& work, int first_column) : row_stride_(p.out.row_stride) {
    const int row = first_row_of_warp(work) + threadIdx.x % kWarp / 4;
    const int column = first_column + threadIdx.x % 4 * 2;
    start_ = p.out.data + outer_of(p, work.rows) * p.out.expert_stride + row * row_stride_ + column * sizeof(Out);
    rows_left_ = work.rows.stop - row;
    columns_left_ = p.columns - column;
  }

  __device__ void write(int run, float4 values) const {
    using Pair = decltype(rounded_pair<Out>(0, 0));
    const bool exists = 8 * run < columns_left_;
    char* upper = start_ + 8 * run * sizeof(Out);
    if (exists && rows_left_ > 0) *reinterpret_cast<Pair*>(upper) = rounded_pair<Out>(values.x, values.y);
    if (exists && rows_left_ > 8) *reinterpret_cast<Pair*>(upper + 8 * row_stride_) = rounded_pair<Out>(values.z, values.w);
  }

 private:
  char* start_;
  int64_t row_stride_;
  int rows_left_;
  int columns_left_;
};

// Hands a warp's rows of one part to the copy engine, which writes them while the next item is multiplied.
template <typename Out>
__device__ void stage(const Fragment& sums, const Product& p, const Maps& maps, const Work& work, int part) {
  const uint32_t lane = threadIdx.x % kWarp;
  const bool alternates = p.tiling.staged_parts == 2;
  const uint32_t buffer = warp_in_block() * p.tiling.staged_parts + (alternates ? part : 0);
  const uint32_t boxes = shared_start() + buffer * 2 * kBoxBytes;
  alternates ? wait_for_boxes<1>() : wait_for_boxes<0>();
  __syncwarp();
#pragma unroll
  for (int run = 0; run < kRuns; run += 2) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = rounded_pair<Out>(sums[4 * run + 2 * i], sums[4 * run + 2 * i + 1]);
    store_matrices(boxes + run / 8 * kBoxBytes + swizzled(lane % kWarpRows, run % 8 + lane / kWarpRows), words);
  }
  publish_stores();
  __syncwarp();
  const Corner corner{work.first_column + part * kGroup, first_row_of_warp(work), outer_of(p, work.rows)};
  if (is_elected()) {
    store_box(maps.out, corner, boxes);
    store_box(maps.out, {corner.column + kBoxColumns, corner.row, corner.expert}, boxes + kBoxBytes);
    commit_boxes();
  }
}

template <typename K>
__device__ void write(Fragment& sums, const Product& p, const Maps& maps, const Work& work, int part) {
  using Out = typename K::Out;
  const int first_column = work.first_column + part * kGroup;
  if constexpr (K::kIsDense) add_bias(sums, p, first_column);
  if constexpr (K::kConsumers == 2 && sizeof(Out) == 2) {
    // The map would not cut a box off at the end of an expert's rows.
    const bool is_whole = first_row_of_warp(work) + kWarpRows <= work.rows.stop;
    if (p.tiling.staged_parts && is_whole) return stage<Out>(sums, p, maps, work, part);
  }
  const RunWriter<Out> writer(p, work, first_column);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    writer.write(run, {sums[4 * run], sums[4 * run + 1], sums[4 * run + 2], sums[4 * run + 3]});
  }
}

// The blocks of a cluster have split the groups of their only item. They deal out its runs, and each sends its sums to
// the run's owner, who adds them in the order of the ranks. The stages are free by then, and take what arrives.
template <typename K>
__device__ void merge(Fragment& sums, const Product& p, const Room& room, const Work& work) {
  const uint32_t splits = p.tiling.splits;
  const uint32_t rank = rank_in_cluster();
  const uint32_t barrier = Ring(p.tiling, room).merged();
  const auto place = [&](uint32_t turn, uint32_t sender) {
    return shared_start() + room.tiles + ((turn * splits + sender) * K::kConsumers * kWarpgroup + threadIdx.x) * 16;
  };
  if (threadIdx.x == 0) {
    const uint32_t senders = splits * ceil_div(work.rows.stop - work.rows.first, kWarpRows) * kWarp;
    arrive_and_expect(barrier, ceil_div(kRuns - rank, splits) * senders * 16);
  }
  if (rank == 0) add_bias(sums, p, work.first_column);
  meet_cluster();
  if (first_row_of_warp(work) >= work.rows.stop) return;

  uint32_t turn = 0;
  uint32_t owner = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    send_four(sums + 4 * run, place(turn, rank), barrier, owner);
    turn += ++owner == splits;
    owner = owner == splits ? 0 : owner;
  }
  const RunWriter<typename K::Out> writer(p, work, work.first_column);
  wait(barrier, 0);
#pragma unroll 1
  for (turn = 0; turn * splits + rank < kRuns; ++turn) {
    float4 total = load_four(place(turn, 0));
#pragma unroll 1
    for (uint32_t sender = 1; sender < splits; ++sender) {
      const float4 four = load_four(place(turn, sender));
      total = {total.x + four.x, total.y + four.y, total.z + four.z, total.w + four.w};
    }
    writer.write(turn * splits + rank, total);
  }
}

// The rows of no expert get zeros. If the offsets decrease, all rows get NaN. A row is one warp's, of `warps` in all.
__device__ inline void clear_idle_rows(const Product& p, int warp, int warps) {
  const Routing routing(p);
  const bool is_valid = routing.count() >= 0;
  const uint32_t word = is_valid ? 0 : 0x7FFF7FFF;  // This is NaN in all three types.
  const bool by_counts = p.grouping == Grouping::kCounts;
  const int64_t first = by_counts || !is_valid ? 0 : routing.rows_of(p.experts - 1).stop;
  int expert = 0;
  for (int64_t row = first + warp;; row += warps) {
    for (; row >= p.rows; row -= p.rows) {
      if (!by_counts || ++expert == p.experts) return;
    }
    if (by_counts && row < routing.rows_of(expert).stop) continue;
    uint4* pieces = reinterpret_cast<uint4*>(p.out.data + expert * p.out.expert_stride + row * p.out.row_stride);
#pragma unroll 1
    for (int piece = threadIdx.x % kWarp; piece < p.out.row_stride / 16; piece += kWarp) {
      if (p.tiling.evict == 2) __stcs(pieces + piece, uint4{word, word, word, word});
      else pieces[piece] = {word, word, word, word};
    }
  }
}

}  // namespace fp8::hopper
