// One checked call, as plain data. It is all that the backends see, so they include nothing of torch.
#pragma once

#include <cstdint>
#include <type_traits>

#include "sizes.h"

#ifdef __CUDACC__
#define FP8_INLINE __host__ __device__ __forceinline__
#else
#define FP8_INLINE inline
#endif

namespace fp8 {

constexpr int kMaxNormGroups = 512;                        // a norm keeps its row in one block's registers
constexpr int kAlignment = 16;                             // bytes, of every row and vector
constexpr int64_t kMaxGroups = (int64_t{1} << 31) - 1024;  // in a call, so that they are counted in 32 bits

enum class Op { kQuantize, kGelu, kSiluMul, kLayerNorm, kRmsNorm, kResidualRmsNorm, kAdaptiveLayerNorm };

constexpr bool is_norm(Op op) { return op >= Op::kLayerNorm; }
constexpr bool is_layer_norm(Op op) { return op == Op::kLayerNorm || op == Op::kAdaptiveLayerNorm; }
constexpr bool has_second_input(Op op) { return op == Op::kSiluMul || op == Op::kResidualRmsNorm; }
constexpr bool has_bias(Op op) { return op == Op::kGelu || is_layer_norm(op); }
constexpr bool takes_counts(Op op) { return op == Op::kQuantize || op == Op::kSiluMul; }

// Divides numbers below 2^31 with one multiplication (Granlund and Montgomery, 1994).
struct IntegerDivisor {
  uint32_t value = 1, shift = 0, multiplier = 0;

  constexpr IntegerDivisor() = default;
  constexpr explicit IntegerDivisor(uint32_t divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < value) ++shift;
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }
  FP8_INLINE constexpr uint32_t into(uint32_t n) const {
    return (uint32_t(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }
};

// Rows that are `stride` bytes apart, and `skip` bytes more after every `run` of them.
struct Rows {
  char* data;
  int64_t stride, skip;
  uint32_t run;

  FP8_INLINE char* at(uint32_t row) const {
    char* address = data + row * stride;
    return skip ? address + row / run * skip : address;
  }
};

// A weight or a bias: in fp32, in the input's type, or null.
struct Vector {
  const char* data;
  bool fp32;
};

struct Scales {
  char* data;
  int64_t row_stride, column_stride;  // bytes
  bool packed;                        // a column is an int32 with the exponents of four groups
};

// How many rows of each expert count. Only a backend reads them, since they lie on the input's device.
struct Counts {
  const char* data;  // null if all rows count
  int64_t stride;    // bytes
  uint32_t experts;
  bool int64;
  bool fills_codes, fills_scales;  // whether the other rows become padding there, or stay as they are
};

struct Problem {
  Op op;
  bool fp16, power_of_two, round_intermediate;
  uint32_t rows, groups;
  uint32_t padded_rows;             // of codes and scales; the padding gets codes of 0 and scales of 1
  float eps, weight_offset, limit;  // an infinite limit is none
  Rows first, second;               // the inputs
  Vector weight, bias;
  Rows codes, sum;
  Scales scales;
  // These are set only in a call with counts or modulations. The rows of one expert or one sample are a batch.
  IntegerDivisor batch_rows;
  int64_t weight_stride, bias_stride;  // bytes from one batch's vector to the next
  Counts counts;

  FP8_INLINE void select_vectors(uint32_t batch) {
    weight.data += batch * weight_stride;
    bias.data += batch * bias_stride;
  }

  FP8_INLINE uint32_t counted_rows(uint32_t expert) const {
    const char* address = counts.data + expert * counts.stride;
    const int64_t count =
        counts.int64 ? *reinterpret_cast<const int64_t*>(address) : *reinterpret_cast<const int32_t*>(address);
    return count < 0 ? 0 : count < batch_rows.value ? count : batch_rows.value;
  }
};

// Calls `function` with `op` as a compile-time constant.
template <class Function>
auto with_constant(Op op, Function function) {
  switch (op) {
    case Op::kQuantize: return function(std::integral_constant<Op, Op::kQuantize>{});
    case Op::kGelu: return function(std::integral_constant<Op, Op::kGelu>{});
    case Op::kSiluMul: return function(std::integral_constant<Op, Op::kSiluMul>{});
    case Op::kLayerNorm: return function(std::integral_constant<Op, Op::kLayerNorm>{});
    case Op::kRmsNorm: return function(std::integral_constant<Op, Op::kRmsNorm>{});
    case Op::kResidualRmsNorm: return function(std::integral_constant<Op, Op::kResidualRmsNorm>{});
    default: return function(std::integral_constant<Op, Op::kAdaptiveLayerNorm>{});
  }
}

void run_on_cpu(const Problem& problem);
// The GPUs that this process sees, or 0 if CUDA cannot tell.
int count_gpus();
// `device` must be the current one.
void run_on_cuda(const Problem& problem, int device, void* stream);

}  // namespace fp8
