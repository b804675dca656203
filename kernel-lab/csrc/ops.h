// What the binding asks of a backend. It mentions no torch, so that nvcc need not compile torch's headers.
#pragma once

#include <cstdint>

namespace lab {

enum class Dtype { kFloat32, kBfloat16, kFloat16 };

// An input whose rows are contiguous, and start `stride` elements apart.
struct Matrix {
  const void* data;
  int64_t rows, columns, stride;
};

// No input is empty. `out` is contiguous, and on a GPU it starts at a multiple of 16 bytes.
namespace cpu {
void vector_add(Dtype dtype, const void* x, const void* y, void* out, int64_t length);
void row_softmax(Dtype dtype, Matrix x, void* out);
void transpose(Dtype dtype, Matrix x, void* out);
}  // namespace cpu

namespace cuda {
void vector_add(Dtype dtype, const void* x, const void* y, void* out, int64_t length, void* stream);
void row_softmax(Dtype dtype, Matrix x, void* out, void* stream);
void transpose(Dtype dtype, Matrix x, void* out, void* stream);
}  // namespace cuda

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace lab
