// out = exp(x - max) / sum(exp(x - max)) along each row.
//
// No element can be written before the whole row has been read, and reading it again would add half to the traffic. So
// a team of threads takes a row in chunks, and holds on to them: the last in registers, and earlier ones in shared
// memory, as far as that goes.
#include <algorithm>

#include "launch.cuh"
#include "pack.cuh"
#include "summary.cuh"

namespace lab::cuda {
namespace {

constexpr int kPacks = 4;  // of a chunk, for each thread
constexpr int kMinBlock = 128, kMaxBlock = 1024;

struct Plan {
  dim3 block;  // block.y teams of block.x threads
  int chunks;  // in a row
  int kept;    // how many of them have room in shared memory
};

template <class T>
__global__ void __launch_bounds__(kMaxBlock) row_softmax_kernel(Matrix x, T* result, Plan plan) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t length = index < x.rows ? x.columns : 0;  // A spare team must still take part in its warp's shuffles.
  const T* row = static_cast<const T*>(x.data) + index * x.stride;
  T* out = result + index * x.columns;

  // Packs start at the last aligned address before out's row, so an odd width is slow only at the row's two ends. That
  // suits x too, unless it is a view that is aligned differently. Then all its loads go element by element.
  constexpr int kSize = Pack<T>::kSize;
  const int overhang = index * x.columns % kSize;
  const int first = int(threadIdx.x) * kSize - overhang, step = blockDim.x * kSize;
  const auto origin = [&](int chunk) { return first + int64_t(chunk) * kPacks * step; };

  // A thread reads back only what it stored itself, so this needs no barrier.
  extern __shared__ uint4 shared[];
  const auto shelf = [&](int chunk, int p) -> uint4& {
    return shared[(chunk * kPacks + p) * blockDim.x + threadIdx.x];
  };

  Pack<T> packs[kPacks];
  const auto read = [&](int chunk) {  // All the loads are under way before the first is needed.
    const Window window(row, length, origin(chunk));
    for (int p = 0; p < kPacks; ++p) packs[p] = window.load(p * step, T(-INFINITY));
  };

  Summary summary;
  for (int chunk = 0; chunk < plan.chunks; ++chunk) {
    read(chunk);
    if (chunk < plan.kept) {
      for (int p = 0; p < kPacks; ++p) shelf(chunk, p) = packs[p].bits;
    }
    summary.add(packs);
  }
  summary = merge_team(summary);

  const float scale = 1 / summary.sum;
  for (int chunk = plan.chunks - 1; chunk >= 0; --chunk) {
    if (chunk < plan.kept) {
      for (int p = 0; p < kPacks; ++p) packs[p].bits = shelf(chunk, p);
    } else if (chunk < plan.chunks - 1) {
      read(chunk);
    }
    const Window window(out, length, origin(chunk));
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      window.store(p * step,
                   Pack<T>::of([&](int i) { return fast_exp(float(packs[p].get(i)) - summary.top) * scale; }));
    }
  }
}

// `room` is the shared memory that a block may have, in packs.
Plan choose_plan(int64_t packs, int room) {
  if (packs <= kWarp * kPacks) {
    int team = 1;
    while (team * kPacks < packs) team *= 2;
    return {dim3(team, kMinBlock / team), 1, 0};
  }
  // Two blocks in an SM are better than one twice as large: one loads while the other computes.
  const int most = packs <= room / 2 ? kMaxBlock / 2 : kMaxBlock;
  const int chunks = ceil_div(packs, most * kPacks);
  const int team = ceil_div(packs, int64_t(chunks) * kPacks * kWarp) * kWarp;
  return {dim3(team), chunks, std::min(chunks - 1, room / (team * kPacks))};
}

}  // namespace

void row_softmax(Dtype dtype, Matrix x, void* out, void* stream) {
  with_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kSize = Pack<T>::kSize;
    const int most_overhang = x.columns % kSize ? kSize - 1 : 0;
    const int64_t packs = ceil_div(most_overhang + x.columns, kSize);
    const int room = shared_bytes_per_block() - kSummaryBytes;
    const Plan plan = choose_plan(packs, room / sizeof(uint4));
    const int bytes = plan.kept * kPacks * plan.block.x * sizeof(uint4);
    if (bytes) check(cudaFuncSetAttribute(row_softmax_kernel<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, room));
    const int64_t blocks = ceil_div(x.rows, plan.block.y);
    row_softmax_kernel<<<blocks, plan.block, bytes, cudaStream_t(stream)>>>(x, static_cast<T*>(out), plan);
  });
  check(cudaGetLastError());
}

}  // namespace lab::cuda
