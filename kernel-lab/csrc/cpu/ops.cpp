// The CPU backend: plain loops, shared out among torch's threads.
#include "../ops.h"

#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cmath>

namespace lab::cpu {
namespace {

using torch::stable::parallel_for;

constexpr int64_t kGrain = 32768;  // the fewest elements that are worth a thread
constexpr int64_t kTile = 32;

// Calls `function` with a value of the C++ type that `dtype` names.
template <class Function>
void with_type(Dtype dtype, Function function) {
  switch (dtype) {
    case Dtype::kFloat32: return function(float());
    case Dtype::kBfloat16: return function(torch::headeronly::BFloat16());
    case Dtype::kFloat16: return function(torch::headeronly::Half());
  }
}

template <class T>
void add(const T* x, const T* y, T* out, int64_t length) {
  parallel_for(0, length, kGrain, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i] = T(float(x[i]) + float(y[i]));
  });
}

template <class T>
void softmax(const T* x, T* out, int64_t columns) {
  float top = -INFINITY;
  for (int64_t i = 0; i < columns; ++i) top = std::max(top, float(x[i]));
  double sum = 0;  // one long chain of fp32 additions would lose the small terms
  for (int64_t i = 0; i < columns; ++i) sum += std::exp(float(x[i]) - top);
  const float scale = 1 / sum;
  for (int64_t i = 0; i < columns; ++i) out[i] = T(std::exp(float(x[i]) - top) * scale);
}

// By tiles, so that a cache line is used up before it is evicted.
template <class T>
void transpose_tile(Matrix x, T* out, int64_t top, int64_t left) {
  for (int64_t column = left; column < std::min(left + kTile, x.columns); ++column) {
    for (int64_t row = top; row < std::min(top + kTile, x.rows); ++row) {
      out[column * x.rows + row] = static_cast<const T*>(x.data)[row * x.stride + column];
    }
  }
}

}  // namespace

void vector_add(Dtype dtype, const void* x, const void* y, void* out, int64_t length) {
  with_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    add(static_cast<const T*>(x), static_cast<const T*>(y), static_cast<T*>(out), length);
  });
}

void row_softmax(Dtype dtype, Matrix x, void* out) {
  with_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(0, x.rows, ceil_div(kGrain, x.columns), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        softmax(static_cast<const T*>(x.data) + row * x.stride, static_cast<T*>(out) + row * x.columns, x.columns);
      }
    });
  });
}

void transpose(Dtype dtype, Matrix x, void* out) {
  const int64_t down = ceil_div(x.rows, kTile), across = ceil_div(x.columns, kTile);
  with_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(0, down * across, kGrain / (kTile * kTile), [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        transpose_tile(x, static_cast<T*>(out), tile % down * kTile, tile / down * kTile);
      }
    });
  });
}

}  // namespace lab::cpu
