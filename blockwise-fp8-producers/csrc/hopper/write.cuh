// From a consumer's sums to the result.
#pragma once

#include "ring.cuh"
#include "values.cuh"
#include "wgmma.cuh"
#include "work.cuh"

namespace fp8::hopper {

// The result's rows and columns that a warp has in one fragment.
struct Patch {
  Corner corner;
  int rows;  // Up to 16 of these are the warp's. There may be none.
};

// Each thread loads some of the biases, and fetches those that it needs from its neighbours.
template <int kRuns>
__device__ void add_bias(Run (&sums)[kRuns], const Product& p, int first_column) {
  if (!p.vector.data) return;
  float biases[kRuns * kRunColumns / kWarp];
  load_values(biases, p.vector.type, [&](int index) {
    return p.vector.data + min(first_column + index * kWarp + lane(), p.columns - 1) * p.vector.column_stride;
  });
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const float held = biases[run * kRunColumns / kWarp];
    const int holder = run * kRunColumns % kWarp + lane() % 4 * 2;
    const float2 bias{__shfl_sync(kAllLanes, held, holder), __shfl_sync(kAllLanes, held, holder + 1)};
    sums[run] = sums[run] + Run{bias, bias};
  }
}

// Writes a row's values in two neighbouring runs. Its four threads fill whole sectors of 32 bytes in each store.
template <typename Out>
__device__ void write_row(Out* row, float2 left, float2 right, int columns) {
  const int quarter = lane() % 4;
  if constexpr (std::is_same_v<Out, float>) {
    if (2 * quarter < columns) reinterpret_cast<float2*>(row)[quarter] = left;
    if (2 * quarter + kRunColumns < columns) reinterpret_cast<float2*>(row + kRunColumns)[quarter] = right;
  } else {
    // Neighbours swap a word, so that the even one has four columns of the left run, and the odd one of the right.
    const bool is_odd = quarter % 2;
    const uint32_t words[] = {rounded<Out>(left), rounded<Out>(right)};
    const uint32_t got = __shfl_xor_sync(kAllLanes, is_odd ? words[0] : words[1], 1);
    const int column = is_odd * kRunColumns + quarter / 2 * 4;
    const uint2 four = is_odd ? uint2{got, words[1]} : uint2{words[0], got};
    if (column < columns) *reinterpret_cast<uint2*>(row + column) = four;
  }
}

template <typename Out, int kRuns>
__device__ void write_directly(const Run (&sums)[kRuns], const Product& p, const Patch& patch) {
  const auto [column, first_row, outer] = patch.corner;
  const int row = lane() / 4;
  Out* upper = reinterpret_cast<Out*>(p.out.data + outer * p.out.expert_stride + (first_row + row) * p.out.row_stride);
  Out* lower = upper + int64_t{8} * p.columns;
  const int upper_end = row < patch.rows ? p.columns : 0;
  const int lower_end = row + 8 < patch.rows ? p.columns : 0;
#pragma unroll
  for (int run = 0; run < kRuns; run += 2) {
    const int at = column + run * kRunColumns;
    write_row(upper + at, sums[run].upper, sums[run + 1].upper, upper_end - at);
    write_row(lower + at, sums[run].lower, sums[run + 1].lower, lower_end - at);
  }
}

// Hands 16 whole rows to the copy engine, which writes them while the next item is multiplied.
template <typename Out, int kRuns>
__device__ void write_staged(const Run (&sums)[kRuns], const Maps& maps, Corner corner, int warp) {
  constexpr int kBoxRuns = kBoxColumns / kRunColumns;
  static_assert(kRuns == kWarpBoxes * kBoxRuns, "each fragment must start with the first buffer");
  const uint32_t row = lane() % kWarpRows;
#pragma unroll
  for (int box = 0; box < kWarpBoxes; ++box) {
    const uint32_t buffer = shared_start() + (warp * kWarpBoxes + box) * kBoxBytes;
    wait_for_boxes<kWarpBoxes - 1>();
    __syncwarp();
#pragma unroll
    for (int run = 0; run < kBoxRuns; run += 2) {
      const Run& left = sums[box * kBoxRuns + run];
      const Run& right = sums[box * kBoxRuns + run + 1];
      const uint32_t swizzled_run = (run + lane() / kWarpRows) ^ row % 8;
      const uint32_t words[] = {rounded<Out>(left.upper), rounded<Out>(left.lower), rounded<Out>(right.upper),
                                rounded<Out>(right.lower)};
      store_matrices(buffer + (row * kBoxRuns + swizzled_run) * 16, words);
    }
    publish_stores();
    __syncwarp();
    if (is_elected()) store_box(maps.out, {corner.column + box * kBoxColumns, corner.row, corner.outer}, buffer);
  }
}

template <typename B>
__device__ void write(Fragment<B>& sums, const Product& p, const Maps& maps, const Patch& patch, int warp) {
  using Out = typename B::Out;
  if (patch.rows <= 0) return;
  if constexpr (B::kIsDense) add_bias(sums, p, patch.corner.column);
  if constexpr (!B::kIsFlat && sizeof(Out) == 2) {
    // The map would not cut a box off at the end of an expert's rows.
    if (p.tiling.staged && patch.rows >= kWarpRows) return write_staged<Out>(sums, maps, patch.corner, warp);
  }
  write_directly<Out>(sums, p, patch);
}

}  // namespace fp8::hopper
