#include "step.cuh"

constexpr int kTile = 32, kLines = kThreads / kTile;

// 1. The definition, with a thread for each element. A warp's loads are neighbours, but its stores lie a row apart.
__global__ void scatter(const float* x, float* out, int64_t rows, int64_t columns) {
  const int64_t row = blockIdx.y * kLines + threadIdx.y, column = blockIdx.x * kTile + threadIdx.x;
  if (row < rows && column < columns) out[column * rows + row] = x[row * columns + column];
}

STEP(transpose_1) {
  const dim3 grid(ceil_div(columns, kTile), ceil_div(rows, kLines));
  scatter<<<grid, dim3(kTile, kLines), 0, stream>>>(x, out, rows, columns);
}

// 2. A tile turns over in shared memory, so the stores are neighbours too. But the 32 elements of a tile's column all
// lie in one of shared memory's 32 banks, which serves them one by one.
// 3. With one unused element in each row of the tile, they lie in 32 different banks.
template <int kPadding>
__global__ void through_tile(const float* x, float* out, int64_t rows, int64_t columns) {
  __shared__ float tile[kTile][kTile + kPadding];
  const int64_t top = blockIdx.y * kTile, left = blockIdx.x * kTile;
  const int lane = threadIdx.x;
  for (int n = 0, line = threadIdx.y; n < kTile / kLines; ++n, line += kLines) {
    if (top + line < rows && left + lane < columns) tile[line][lane] = x[(top + line) * columns + left + lane];
  }
  __syncthreads();
  for (int n = 0, line = threadIdx.y; n < kTile / kLines; ++n, line += kLines) {
    if (left + line < columns && top + lane < rows) out[(left + line) * rows + top + lane] = tile[lane][line];
  }
}

static dim3 tiles(int64_t rows, int64_t columns) { return dim3(ceil_div(columns, kTile), ceil_div(rows, kTile)); }

STEP(transpose_2) { through_tile<0><<<tiles(rows, columns), dim3(kTile, kLines), 0, stream>>>(x, out, rows, columns); }
STEP(transpose_3) { through_tile<1><<<tiles(rows, columns), dim3(kTile, kLines), 0, stream>>>(x, out, rows, columns); }
